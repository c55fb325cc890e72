"""What is analysed: a model, the series that it ends, the run that it came from, and a text."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from lm_dynamics.api.settings import AnalyzeSettings
from lm_dynamics.checkpoints.lineage import Lineage
from lm_dynamics.checkpoints.loading import load
from lm_dynamics.checkpoints.series import Snapshot, find_series, run_folder_of
from lm_dynamics.errors import CheckpointError, SettingError
from lm_dynamics.models.hardware import choose_device
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.probes.reading import reads_alike
from lm_dynamics.probes.settings import ProbeSettings
from lm_dynamics.store.downloads import resolve
from lm_dynamics.store.tables import read_table
from lm_dynamics.text.corpus import prepare_corpus
from lm_dynamics.text.documents import Document
from lm_dynamics.text.held_out import HeldOut
from lm_dynamics.text.reading import parse_text, read_text

log = logging.getLogger(__name__)

Source = str | Path | nn.Module | LanguageModel


class Subject:
    def __init__(
        self, source: Source, vocab: Any, text: str | None, settings: AnalyzeSettings
    ) -> None:
        """`text` is the text itself, if the caller gave that and not a path."""
        self._vocab, self._settings = vocab, settings
        self.device = choose_device(settings.accelerator)
        found = find_series(source) if isinstance(source, str | Path) else []
        self.snapshots: list[Snapshot] = found if len(found) > 1 else []
        self.lineage = Lineage()
        self.model = self.load(found[-1].path if self.snapshots else source, vocab)
        self.run = run_folder_of(self.model)
        origin = dataclasses.replace(
            self.model.origin, seed=self.run_table("config.yaml").get("seed")
        )
        self.model = dataclasses.replace(self.model, origin=origin)
        self.documents: Sequence[Document] = self.model.readable(self._read(text), "the text")

    def open(self, path: Path) -> LanguageModel:
        """Another snapshot, which reads the text as the last one does."""
        model = self.load(path, self._vocab)
        if not reads_alike(model, self.model):
            raise CheckpointError(
                f"{path} has another vocabulary or tokeniser than {self.model.origin.path}.\n"
                "A series must be of one run: narrow the folder or the glob."
            )
        snapshot = next(snapshot for snapshot in self.snapshots if snapshot.path == path)
        self.lineage.add(snapshot, model.network.state_dict())
        origin = dataclasses.replace(model.origin, seed=self.model.origin.seed)
        return dataclasses.replace(model, origin=origin)

    def load(self, source: Source, vocab: Any) -> LanguageModel:
        model = load(source, vocab, **self._settings.load.model_dump(exclude_unset=True))
        model.network.to(self.device)
        return model

    def _read(self, text: str | None) -> list[Document]:
        if text is not None:
            return parse_text(text, self.model.tokenizer)
        if self._settings.text:
            return read_text(self._settings.text, self.model.tokenizer, self._settings.data)
        if self.held_out is None:
            raise SettingError(
                "this model is not in a run folder of ours, so it brings no held-out text.\n"
                "Name a text to map it on: text=FILE_OR_FOLDER"
            )
        return self.held_out.documents

    def models(self) -> Iterator[LanguageModel]:
        """Each snapshot in turn, or else the one model. Every origin has its step."""
        for snapshot in self.snapshots:
            yield _at_step(self.open(snapshot.path), snapshot.step)
        if not self.snapshots:
            yield _at_step(self.model, self.model.origin.step or 0)

    def run_table(self, name: str) -> dict[str, Any]:
        """A file of the training run, if the model still sits in one."""
        return read_table(self.run / name) if self.run and (self.run / name).exists() else {}

    @cached_property
    def held_out(self) -> HeldOut | None:
        """Of the corpus that the user names, or else of the run."""
        data, model = self._settings.data, self.model
        if data.path:
            # Only words are kept, so a vocabulary that cannot encode the corpus is not needed.
            vocabulary = None if model.vocabulary.unknown is None else model.vocabulary
            level = model.tokenizer.level
            return prepare_corpus(data, level, vocabulary, model.tokenizer).held_out()
        return HeldOut.load(self.run / "probes") if self.run else None

    @property
    def seed(self) -> int:
        """Never the training seed: runs that differ only in that get the same trials."""
        settings = self._settings
        if settings.seed is not None:
            return settings.seed
        trained = self.run_table("config.yaml").get("data", {})
        return int((trained | settings.data.model_dump(exclude_unset=True)).get("seed", 0))

    def probe_settings(self, has_own_probes: bool) -> ProbeSettings | None:
        """The run's own, with the user's on top. None if there is to be no probing."""
        asked = self._settings.probes.model_dump(exclude_unset=True)
        wanted = bool(asked or has_own_probes or self._settings.data.path)
        if not asked.get("enabled", True) or not (self.snapshots or wanted):
            return None
        if self.held_out is None:
            if wanted:
                raise SettingError(
                    "probes need the model's corpus, for word frequencies and topics.\n"
                    "Add data.path=FILE_OR_FOLDER."
                )
            log.info("Add data.path= (their corpus) to get concentration and SVCCA as well.")
            return None
        trained = self.run_table("config.yaml").get("probes", {})
        # A run folder may come from anyone, so it never chooses code to run.
        if trained.pop("custom", None) and "custom" not in asked:
            log.info("This run had probes of its own. To repeat them, name them: probes.custom=")
        treebank = None if "treebank" in asked else trained.get("treebank")
        kept = self.run and (self.run / "probes" / "taggers" / "pos.pt").exists()
        if treebank and not kept and not resolve(treebank, "treebank").exists():
            raise SettingError(
                f"the run names the treebank {treebank}, which is not found from here.\n"
                "Say where it is with probes.treebank=FILE, or add probes=none."
            )
        return ProbeSettings(**trained | asked | {"enabled": True})


def _at_step(model: LanguageModel, step: int) -> LanguageModel:
    return dataclasses.replace(model, origin=dataclasses.replace(model.origin, step=step))
