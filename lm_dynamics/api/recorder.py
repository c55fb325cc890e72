"""Probes in someone else's training loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import inf
from pathlib import Path
from time import monotonic
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from pydantic import JsonValue, NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn

from lm_dynamics.analyses import ANALYSES, ProbeSettings
from lm_dynamics.checkpoints.loading import load
from lm_dynamics.core.cache import fingerprint
from lm_dynamics.core.errors import DataError, LMDynamicsError, collected_warnings, warn
from lm_dynamics.core.folders import FolderLock, refuse_if_used
from lm_dynamics.core.metrics import Row
from lm_dynamics.core.outputs import CONFIG, SUMMARY
from lm_dynamics.core.randomness import random_streams_kept
from lm_dynamics.core.settings import Settings
from lm_dynamics.core.summary import Scores
from lm_dynamics.core.tables import read_about, read_stored, write_table
from lm_dynamics.models.language_model import LanguageModel, Origin
from lm_dynamics.models.prediction import mean_loss
from lm_dynamics.models.trainable import Trainable
from lm_dynamics.pipeline.material import corpus_in_words
from lm_dynamics.pipeline.probes.interface import Probe
from lm_dynamics.pipeline.probes.settings import probe_steps, warn_of_unreached
from lm_dynamics.report.dashboard import history_rows
from lm_dynamics.text.corpus import Corpus, prepare_corpus
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.text.sources import find_source
from lm_dynamics.training.perplexity import loss_measures, split_loss
from lm_dynamics.training.record import RunRecord, RunSummary

_LOG_EVERY = 10
_FLUSH_SECONDS = 60
_HIGHEST_LOSS = 700  # beyond it, and at NaN, a model has diverged and has no perplexity
_CUT = 0.75  # a rate that was steady and falls below this share of itself has been cut


class _Loop(Settings):
    max_steps: NonNegativeFloat | None
    """How many updates the loop will make, if that is known."""
    first_step: NonNegativeInt
    """How many updates the model has had already."""
    seed: NonNegativeInt | None
    """Of the loop's own training."""
    config: dict[str, JsonValue] | None
    """Its other settings, as plain values."""


class Recorder:
    """Snapshots and probes `model` while your own loop trains it, and changes nothing in it.

    `data` is the training corpus, as `data.path` takes it (or a dict of `data.` settings), and
    `vocab` is what `load` takes: for a `transformers` model, its tokenizer. With `max_steps` it
    probes at the same steps as train.py, and otherwise at every power of two. `settings` are those
    under `probes.`, and `load` holds those under `load.`. A loop that resumes at `first_step`
    continues the run in `out`.

    Each snapshot is scored on the validation split, unless `validate` is false. Runs that differ
    only in `seed`, by default PyTorch's, are pooled; `config` names what else tells them apart.

    >>> with lm_dynamics.Recorder(module, "corpus/", words, "runs/loop", taggers=[]) as recorder:
    ...     for batch in batches:
    ...         recorder.step(update(module, batch))
    """

    def __init__(
        self,
        model: nn.Module,
        data: str | Path | dict[str, Any],
        vocab: Any,
        out: str | Path,
        *,
        max_steps: int | None = None,
        first_step: int = 0,
        custom_probes: Sequence[Probe] = (),
        load: dict[str, Any] | None = None,
        seed: int | None = None,
        config: dict[str, Any] | None = None,
        validate: bool = True,
        _mirror: Callable[[pd.DataFrame], None] = lambda _: None,
        **settings: Any,
    ) -> None:
        self._module, self._vocab, self._overrides = model, vocab, load or {}
        self._probes = ProbeSettings(**settings)
        self._data = DataSettings(**(data if isinstance(data, dict) else {"path": data}))
        length = None if max_steps == inf else max_steps
        loop = _Loop(max_steps=length, first_step=first_step, seed=seed, config=config)
        self._step = loop.first_step
        self._snapshot_step = loop.first_step  # a resumed run has been measured up to here
        self._losses: list[Tensor] = []
        self._rates: list[float] = []  # the last three
        self._tokens: int | None = None
        self._validates, self._scores = validate, dict[str, float]()
        self._closed, self._flushed_at, self._mirror = False, monotonic(), _mirror
        with random_streams_kept(), collected_warnings() as warnings:
            if loop.max_steps is not None:
                self._planned = probe_steps(int(loop.max_steps), self._probes)
            elif self._probes.steps is not None:
                self._planned = list(self._probes.steps)
            else:
                self._planned = [2**power for power in range(40)]
            self._open(Path(out).expanduser(), loop, custom_probes, warnings)

    def _open(
        self, out: Path, loop: _Loop, custom_probes: Sequence[Probe], warnings: list[str]
    ) -> None:
        model = load(self._module, self._vocab, **self._overrides)
        self._codec, architecture = model.codec, model.network.describe()
        earlier = read_about(out)
        corpus = _corpus_of(model, self._data, earlier.data_hash)
        self._config = _config_of(self._module, architecture, loop, out if self._step else None)
        self._config |= {"data": self._data.model_dump(), "probes": self._probes.model_dump()}
        seed = self._config["seed"]
        self._origin = Origin(data_hash=corpus.fingerprint, seed=seed, data=corpus.recipe)
        self._valid = corpus.valid if self._validates and model.network.readout else None
        if self._valid and corpus.vocabulary != model.vocabulary:
            self._valid = None
            warn("No validation loss is recorded: the vocabulary cannot encode all of the corpus.")
        if all(part.split is None for part in find_source(self._data.path).parts):
            warn(
                "The corpus does not come split, so the text that is held out for validation and "
                "probes may be text that your loop trains on. Pass a folder with your train, valid "
                "and test files."
            )
        began_with = earlier.data_hash, earlier.architecture
        if self._step and (earlier.resumable or began_with != (corpus.fingerprint, architecture)):
            refuse_if_used(out, ": it is not an earlier part of this run")
        about = RunSummary.opened(read_stored(out, SUMMARY) if self._step else None, None, warnings)
        self._claim = FolderLock(out, reuse=self._step > 0)
        try:
            self._record = record = RunRecord(out, about)
            record.on_metrics = self._mirror
            model = self._placed(model)
            record.prepare(corpus, model, self._probes, custom_probes)
            record.roll_back(self._step)
            self._write_config()
            if not record.snapshots():
                self._measure(model)
        except BaseException:
            self._claim.abandon()
            raise

    def step(
        self,
        loss: Tensor | float | None = None,
        *,
        learning_rate: float | None = None,
        tokens: int | None = None,
    ) -> None:
        """Call it after each update. `tokens` is how many the model has trained on in all."""
        self._step, self._tokens = self._step + 1, tokens
        if loss is not None:
            self._losses.append(torch.as_tensor(loss).detach().float().mean())
        cut = learning_rate is not None and self._note_rate(float(learning_rate))
        if self._step % _LOG_EVERY == 0:
            self._log_loss()
        if self._step in self._planned or (cut and self._probes.steps is None):
            self._snapshot()
        elif monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Write the rows so far. Call it when you save, so that a resumed run lacks none."""
        self._flushed_at = monotonic()
        with self._aside("The rows were not written"):
            self._write_config()
            self._record.flush()

    def close(self, status: str = "finished") -> None:
        """Measure the last step, and write the report. Leaving the `with` block does this."""
        if self._closed:
            return
        self._closed = True
        try:
            self._log_loss()
            if status == "finished" and self._step > self._snapshot_step:
                self._snapshot()
            if status == "finished" and self._probes.steps:  # the loop may have ended early
                with collected_warnings(self._record.about.warnings):
                    warn_of_unreached(self._planned, self._step)
            self._record.about.status, self._record.about.steps = status, self._step
            if status == "finished":
                self._record.about.add(Scores(**self._scores))
            with self._aside("The report was not written"):
                from lm_dynamics.api.reports import write_report

                self._write_config()
                self._record.flush()
                write_report(self._record.folder)
        finally:
            self._claim.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(status_after(kind))

    def _placed(self, copy: LanguageModel) -> LanguageModel:
        """Label the copy with this step, and move it to the module's device if it has just one."""
        device, *others = {weight.device for weight in self._module.parameters()}
        if not others and device.type != "meta":
            copy.network.to(device)
        origin = replace(self._origin, step=self._step, tokens=self._tokens)
        return LanguageModel(copy.network, self._codec.vocabulary, self._codec.tokenizer, origin)

    def _snapshot(self) -> None:
        self._snapshot_step, self._scores = self._step, {}
        vocab: Any = self._codec.tokenizer if self._codec.by_subword else self._codec.vocabulary
        with self._aside(f"Step {self._step} was not measured"):
            self._measure(self._placed(load(self._module, vocab, **self._overrides)))

    def _measure(self, model: LanguageModel) -> None:
        if valid := self._valid:
            with self._record.watch("validation"):
                if isinstance(network := model.network, Trainable):
                    loss = split_loss(network, valid.ids)
                else:
                    loss = mean_loss(network, model.codec, valid.ids.astype(np.int64))
            if loss < _HIGHEST_LOSS:
                self._scores = loss_measures("valid", loss, model.tokenizer.level, valid)
                self._log(*(Row(*score) for score in self._scores.items()))
        self._record.snapshot(model)

    def _write_config(self) -> None:
        write_table(self._record.folder / CONFIG.file, {"out": self._record.folder} | self._config)

    @contextmanager
    def _aside(self, failure: str) -> Iterator[None]:
        """Keep the random streams, and turn our errors into warnings so that training goes on."""
        with random_streams_kept(), collected_warnings(self._record.about.warnings):
            try:
                yield
            except LMDynamicsError as error:
                warn(f"{failure}: {error}")

    def _note_rate(self, rate: float) -> bool:
        """Remember the learning rate, and say whether it has just been cut."""
        loop = self._config["loop"]
        loop["highest_rate"] = max(rate, loop.get("highest_rate", rate))
        rates = self._rates = [*self._rates[-2:], rate]
        if cut := len(rates) == 3 and rates[0] == rates[1] and rate < _CUT * rates[1]:
            self._log(Row("rate_cut", rate))
        return cut

    def _log_loss(self) -> None:
        if self._losses:
            self._log(Row("train_loss", float(torch.stack(self._losses).mean())))
            self._losses.clear()
            if self._rates:
                self._log(Row("learning_rate", self._rates[-1]))

    def _log(self, *rows: Row) -> None:
        self._record.log(rows, self._step, self._tokens)


def _config_of(
    module: nn.Module, architecture: str, loop: _Loop, resumed: Path | None
) -> dict[str, Any]:
    """The seed, and under `loop` all that is known to tell this run from another's seeds."""
    earlier = (resumed and read_stored(resumed, CONFIG)) or {}
    seed = earlier.get("seed", torch.initial_seed() % 2**32) if loop.seed is None else loop.seed
    # The printed module shows dropout and the like, which its weights do not.
    steps = loop.max_steps and int(loop.max_steps)
    known: dict[str, Any] = {"architecture": architecture, "max_steps": steps}
    known |= (loop.config or {}) | {"printed_module": fingerprint(repr(module))}
    return {"seed": seed, "loop": earlier.get("loop", {}) | known}


def _corpus_of(model: LanguageModel, data: DataSettings, data_hash: str | None) -> Corpus:
    tokenizer, vocabulary = model.tokenizer, model.vocabulary
    if model.codec.by_subword:
        corpus = prepare_corpus(data, "subword", vocabulary, tokenizer)
        # A run of an earlier release knew its corpus by its words alone.
        is_older = data_hash and data_hash != corpus.fingerprint
        if is_older and (words := corpus_in_words(data, model)).fingerprint == data_hash:
            return replace(corpus, fingerprint=words.fingerprint)
        return corpus
    try:
        return prepare_corpus(data, tokenizer.level, vocabulary, tokenizer, data_hash)
    except DataError:
        if vocabulary.unknown is not None:
            raise
    # The vocabulary cannot encode all of the corpus. The probes need only its words, and they
    # leave out the sentences that the model cannot read.
    return prepare_corpus(data, tokenizer.level, None, tokenizer, data_hash)


def log_to(loggers: Sequence[Any], metrics: pd.DataFrame, prefix: str = "") -> None:
    """Hand rows of metrics.csv to Lightning's loggers."""
    for row in history_rows(metrics, ANALYSES):
        step = row.pop("step")
        for logger in loggers:
            logger.log_metrics({prefix + key: value for key, value in row.items()}, step=step)


def status_after(error: type[BaseException] | None) -> str:
    if error is None:
        return "finished"
    return "failed" if issubclass(error, Exception) else "interrupted"
