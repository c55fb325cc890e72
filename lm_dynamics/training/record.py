"""The folder of a model in training, whether our Trainer runs it or someone else's loop."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd

from lm_dynamics.analyses import ANALYSES, ProbeSettings
from lm_dynamics.checkpoints import huggingface, native
from lm_dynamics.checkpoints.check import model_facts
from lm_dynamics.core.errors import collected_warnings
from lm_dynamics.core.metrics import History, Row, rows_table
from lm_dynamics.core.outputs import SAMPLES, SUMMARY
from lm_dynamics.core.summary import FORMAT_VERSION, About, Record, Stopwatch
from lm_dynamics.core.tables import upgrade_folder, write_table
from lm_dynamics.models.hardware import describe_device
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.prediction import lead_of
from lm_dynamics.models.trainable import Trainable
from lm_dynamics.pipeline.probes.interface import Probe
from lm_dynamics.pipeline.suite import ProbeSuite
from lm_dynamics.text.codec import Codec
from lm_dynamics.text.corpus import Corpus

_SEEDS, _SAMPLE_TOKENS, _SAMPLE_CHARACTERS = (0, 1, 2), 30, 120


class Mirror(Protocol):
    """Somewhere else that the numbers also go, such as W&B."""

    def log_metrics(self, metrics: pd.DataFrame) -> None: ...

    def log_checkpoint(self, path: Path) -> None: ...


class RunRecord:
    """`summary` is what summary.json holds; its `warnings` and `seconds` are kept up to date."""

    def __init__(self, folder: Path, summary: dict[str, Any]) -> None:
        upgrade_folder(folder)
        self.folder, self.summary = folder, summary
        self.checkpoints = folder / "checkpoints"
        self.warnings: list[str] = summary.setdefault("warnings", [])
        self.watch = Stopwatch(summary.setdefault("seconds", {}))
        self.mirror: Mirror | None = None
        self._history = History(folder)
        self._suite: ProbeSuite | None = None

    @property
    def about(self) -> About:
        return About.of(self.summary)

    def note(self, record: Record) -> None:
        """Add to the summary, which `flush` writes."""
        self.summary.update(record.entries())

    def prepare(
        self,
        corpus: Corpus,
        model: LanguageModel,
        settings: ProbeSettings,
        extra: Sequence[Probe] = (),
    ) -> None:
        """Keep the held-out text, so that the run outlives its corpus, and train the taggers."""
        self.note(About(format_version=FORMAT_VERSION, status="running"))
        self.note(About(device=describe_device(model.network.device), data_hash=corpus.fingerprint))
        self.note(model_facts(model))
        write_table(self.folder / SUMMARY.file, self.summary)
        with self.watch("data"):
            held_out = corpus.held_out()
            held_out.save(self.folder / "probes")
        if settings.enabled:
            with self.watch("probes"), collected_warnings(self.warnings):
                self._suite = ProbeSuite(
                    ANALYSES, held_out, model, settings, self.folder / "probes", extra
                )
            self.watch.move(self._suite.tagger_seconds, "probes", "taggers")
            self.summary["probes"] = self._suite.summary

    def log(self, rows: Iterable[Row], step: int, tokens: int | None) -> None:
        table = rows_table(rows, step, tokens)
        self._history.add_metrics(table)
        self.note(About(steps=step, tokens=tokens))
        if self.mirror:
            self.mirror.log_metrics(table)

    def snapshot(self, model: LanguageModel) -> None:
        """Save `model` under the step of its origin, and probe it."""
        step = model.origin.step or 0
        if isinstance(model.network, Trainable):
            self.save(model, f"step-{step:06}.ckpt")
        else:
            with self.watch("checkpoints"):
                huggingface.save(model, self.checkpoints / f"checkpoint-{step}")
        if self._suite:
            with self.watch("probes"), collected_warnings(self.warnings):
                rows, words = self._suite.measure(model)
                self.log(rows, step, model.origin.tokens)
                self._history.add_words(step, words)
        self.flush()

    def save(self, model: LanguageModel, name: str, resume: dict[str, Any] | None = None) -> None:
        with self.watch("checkpoints"):
            native.save(model, self.checkpoints / name, {"resume": resume} if resume else None)
        if self.mirror and not resume:
            self.mirror.log_checkpoint(self.checkpoints / name)

    def write_samples(self, corpus: Corpus, last: int) -> None:
        """Draw text from three snapshots, with the same seeds so that only the weights differ."""
        snapshots = self.snapshots() | {last: self.checkpoints / "last.ckpt"}
        steps = sorted(step for step in snapshots if step) or [0]
        # Snapshots crowd at the start of a run, where a model changes fastest.
        chosen = sorted({steps[0], steps[len(steps) // 2], steps[-1]})
        tokenizer, rows = corpus.tokenizer, []
        begins = len(lead_of(Codec(tokenizer, corpus.vocabulary))) > 0
        commonest = corpus.vocabulary.decode(np.argsort(-corpus.token_counts, kind="stable"))
        prompt = "" if begins else next(filter(str.isalpha, commonest), commonest[0])
        length = _SAMPLE_CHARACTERS if tokenizer.level == "char" else _SAMPLE_TOKENS
        for step in chosen:
            model = native.from_content(native.read(snapshots[step]), snapshots[step])
            rows += [(step, n, prompt, model.generate(prompt, length, seed=n)) for n in _SEEDS]
        write_table(self.folder / SAMPLES.file, pd.DataFrame(rows, columns=SAMPLES.names))

    def flush(self) -> None:
        self._history.flush()
        write_table(self.folder / SUMMARY.file, self.summary)

    def snapshots(self) -> dict[int, Path]:
        paths = [*self.checkpoints.glob("step-*.ckpt"), *self.checkpoints.glob("checkpoint-*")]
        return {int(path.stem.partition("-")[2]): path for path in paths}

    def roll_back(self, step: int) -> None:
        """Remove the rows and snapshots that came after `step`."""
        self._history.roll_back(step)
        (self.folder / SAMPLES.file).unlink(missing_ok=True)  # the run's end will write them again
        for later, path in self.snapshots().items():
            if later > step:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
