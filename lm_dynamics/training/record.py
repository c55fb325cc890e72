"""The folder of a model in training, whether our Trainer runs it or someone else's loop."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import Field

from lm_dynamics.analyses import ANALYSES, ProbeSettings
from lm_dynamics.checkpoints import native
from lm_dynamics.checkpoints.check import model_facts
from lm_dynamics.core.errors import collected_warnings
from lm_dynamics.core.metrics import History, Row, rows_table
from lm_dynamics.core.outputs import SAMPLES, SUMMARY
from lm_dynamics.core.summary import FORMAT_VERSION, About, Record, Stopwatch, provenance
from lm_dynamics.core.tables import upgrade_folder, write_table
from lm_dynamics.models.arithmetic import describe_device
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.prediction import lead_of
from lm_dynamics.models.trainable import Trainable
from lm_dynamics.pipeline.probes.interface import Probe
from lm_dynamics.pipeline.probes.settings import forget_unreached
from lm_dynamics.pipeline.suite import ProbeSuite, probed_tables
from lm_dynamics.text.codec import Codec
from lm_dynamics.text.corpus import Corpus

_SEEDS, _SAMPLE_TOKENS, _SAMPLE_CHARACTERS = (0, 1, 2), 30, 120


class RunSummary(About):
    """All of a run's summary.json."""

    probes: dict[str, Any] = Field(default_factory=dict)
    """A `ProbeSummary`, with the parts that the analyses' probes add."""

    @classmethod
    def opened(cls, stored: dict[str, Any] | None, command: str | None, new: list[str]) -> Self:
        """That of a run that begins, or goes on from the `stored` one, with `new` warnings."""
        summary = cls.of(stored or provenance("training", command).entries())
        forget_unreached(summary.warnings)
        summary.warnings = list(dict.fromkeys([*summary.warnings, *new]))
        return summary

    def add(self, record: Record) -> None:
        for name in record.model_fields_set:
            setattr(self, name, getattr(record, name))


class RunRecord:
    """`flush` writes `about` as summary.json. Rows and snapshots also go to the two `on_` hooks."""

    def __init__(self, folder: Path, about: RunSummary) -> None:
        upgrade_folder(folder)
        self.folder, self.about, self.checkpoints = folder, about, folder / "checkpoints"
        self.watch = Stopwatch(about.seconds)
        self.on_metrics: Callable[[pd.DataFrame], None] = lambda _: None
        self.on_checkpoint: Callable[[Path], None] = lambda _: None
        self._history = History(folder)
        self._suite: ProbeSuite | None = None

    def prepare(
        self,
        corpus: Corpus,
        model: LanguageModel,
        settings: ProbeSettings,
        extra: Sequence[Probe] = (),
    ) -> None:
        """Keep the held-out text, so that the run outlives its corpus, and train the taggers."""
        about, probes = self.about, self.folder / "probes"
        about.format_version, about.status = FORMAT_VERSION, "running"
        about.device, about.data_hash = describe_device(model.network.device), corpus.fingerprint
        about.add(model_facts(model))
        write_table(self.folder / SUMMARY.file, about.entries())
        with self.watch("data"):
            held_out = corpus.held_out()
            held_out.save(probes)
        if settings.enabled:
            with self.watch("probes"), collected_warnings(about.warnings):
                self._suite = ProbeSuite(
                    ANALYSES, held_out, model, settings, probes, extra, corpus=corpus
                )
            self.watch.add("probes", -self._suite.tagger_seconds)
            self.watch.add("taggers", self._suite.tagger_seconds)
            self._suite.check_continues(about.probes)
            about.probes = self._suite.summary

    def log(self, rows: Iterable[Row], step: int, tokens: int | None) -> None:
        table = rows_table(rows, step, tokens)
        self._history.add_metrics(table)
        self.about.steps, self.about.tokens = step, tokens
        self.on_metrics(table)

    def snapshot(self, model: LanguageModel) -> None:
        """Save `model` under the step of its origin, and probe it."""
        step = model.origin.step or 0
        if isinstance(model.network, Trainable):
            self.save(model, f"step-{step:06}.ckpt")
        else:
            with self.watch("checkpoints"):
                model.save_pretrained(self.checkpoints / f"checkpoint-{step}")
        if self._suite:
            with self.watch("probes"), collected_warnings(self.about.warnings):
                rows, tables = self._suite.measure(model)
                self.log(rows, step, model.origin.tokens)
                for table, content in tables.items():
                    self._history.add_rows(table, step, content)
        self.flush()

    def save(self, model: LanguageModel, name: str, resume: dict[str, Any] | None = None) -> None:
        with self.watch("checkpoints"):
            native.save(model, self.checkpoints / name, {"resume": resume} if resume else None)
        if not resume:
            self.on_checkpoint(self.checkpoints / name)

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
            model, _ = native.opened(native.read(snapshots[step]), snapshots[step])
            rows += [(step, n, prompt, model.generate(prompt, length, seed=n)) for n in _SEEDS]
        write_table(self.folder / SAMPLES.file, pd.DataFrame(rows, columns=SAMPLES.names))

    def flush(self) -> None:
        self._history.flush()
        write_table(self.folder / SUMMARY.file, self.about.entries())

    def snapshots(self) -> dict[int, Path]:
        paths = [*self.checkpoints.glob("step-*.ckpt"), *self.checkpoints.glob("checkpoint-*")]
        return {int(path.stem.partition("-")[2]): path for path in paths}

    def roll_back(self, step: int) -> None:
        """Remove the rows and snapshots that came after `step`."""
        self._history.roll_back(step, probed_tables(ANALYSES))
        (self.folder / SAMPLES.file).unlink(missing_ok=True)  # the run's end will write them again
        for later, path in self.snapshots().items():
            if later > step:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
