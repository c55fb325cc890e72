"""One training run, from its settings to its finished folder."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import ceil
from pathlib import Path
from time import perf_counter
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities.exceptions import SIGTERMException

from lm_dynamics.checkpoints.loading import load
from lm_dynamics.core.errors import SettingError, collected_warnings
from lm_dynamics.core.folders import FolderLock, new_folder, refuse_if_used
from lm_dynamics.core.summary import About, BestScores, Scores, provenance
from lm_dynamics.core.tables import write_table
from lm_dynamics.models.families import REGISTRIES
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.trainable import Trainable
from lm_dynamics.pipeline.probes.settings import forget_unreached, probe_steps
from lm_dynamics.text.corpus import prepare_corpus
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.training.callbacks import BetweenSteps, FolderLogger, StartingWeights, WholeUpdates
from lm_dynamics.training.devices import check_disk, choose_devices
from lm_dynamics.training.lightning_internals import skip_to
from lm_dynamics.training.perplexity import loss_measures, ngram_baseline, split_loss
from lm_dynamics.training.processes import other_processes
from lm_dynamics.training.record import RunRecord
from lm_dynamics.training.resume import extend, saved_run
from lm_dynamics.training.settings import TrainSettings
from lm_dynamics.training.signals import StopRequest
from lm_dynamics.training.start import corpus_for, make_module, model_to_fine_tune
from lm_dynamics.training.trainer import (
    make_callbacks,
    make_trainer,
    place_checkpoints,
    warn_of_caveats,
)


class TrainingRun:
    """Making one checks all that can be checked and prepares the folder; `fit` then trains.

    With several devices every process makes its own, and only the first has a `record`.
    `callbacks` join those that the settings name.
    """

    def __init__(
        self,
        settings: TrainSettings,
        command: str | None = None,
        callbacks: Sequence[pl.Callback] = (),
    ) -> None:
        trial = bool(settings.trainer.fast_dev_run)
        out = Path(settings.out).expanduser() if settings.out and not trial else None
        with collected_warnings() as self._early_warnings:
            settings, device = choose_devices(settings)
            warn_of_caveats(settings.trainer)
        # Only a Trainer knows this process's place in a cluster, and its device.
        located = make_trainer(settings.trainer, device)
        self.is_first, self._device = located.is_global_zero, located.strategy.root_device
        self._passed, self.callbacks = callbacks, [*make_callbacks(settings), *callbacks]
        self.stop, self.folder = StopRequest(), out
        self.record: RunRecord | None = None
        self._claim: FolderLock | None = None
        if out and self.is_first and not settings.resume:
            refuse_if_used(out, ", or add resume=true to continue that run")
        elif out and self.is_first and out.is_dir():
            # Before last.ckpt is read: the job that this one replaces may still be saving.
            self._claim = FolderLock(out, reuse=True)
        try:
            self.summary = self._prepare(settings, out, command)
            if self.is_first and not trial:
                shape = self.module.settings.model
                self.folder = out or new_folder(f"{shape.level}-{shape.cell}")
                self._claim = self._claim or FolderLock(self.folder)
            place_checkpoints(self.callbacks, self.folder)
            if self._claim and self.folder:
                self.record = self.module.record = self._open_record(self.folder)
        except BaseException:
            if self._claim:
                self._claim.abandon()
            raise

    def _prepare(
        self, settings: TrainSettings, out: Path | None, command: str | None
    ) -> dict[str, Any]:
        """Read the corpus and make or restore the module. Gives the summary so far."""
        self._saved = saved = saved_run(out) if out and settings.resume else None
        summary = saved.summary if saved else provenance("training", command).entries()
        warnings = summary.setdefault("warnings", [])
        forget_unreached(warnings)
        warnings += [each for each in self._early_warnings if each not in warnings]
        with collected_warnings(warnings):
            start, init, self._init_ids = perf_counter(), None, None
            began = saved.model.origin.data_hash if saved else None
            if settings.init:
                init = saved.model if saved else model_to_fine_tune(settings)
                self.corpus = corpus_for(init, settings.data, began)
            else:
                self.corpus = prepare_corpus(settings.data, settings.model.level, data_hash=began)
            if init and settings.init_corpus:
                earlier = DataSettings(path=settings.init_corpus, seed=settings.data.seed)
                self._init_ids = corpus_for(init, earlier).valid.ids
            self._data_seconds = perf_counter() - start
            self.module = make_module(settings, self.corpus, self._device, saved, init)
        self.progress = self.module.progress
        if extend(self.progress, self.module.settings.trainer.max_steps or 0):
            # Each phase has its own schedule, so only all the commands in turn repeat the run.
            commands = filter(None, [About.of(summary).command, command])
            summary |= About(command=" && ".join(commands) or None).entries()
        with collected_warnings(warnings):
            self.probe_steps = set(probe_steps(self.progress.max_steps, settings.probes))
        return summary

    def _open_record(self, folder: Path) -> RunRecord:
        module, step = self.module, self.progress.step if self._saved else -1
        settings = module.settings = module.settings.model_copy(update={"out": str(folder)})
        snapshots = sum(planned > step for planned in self.probe_steps)
        check_disk(folder, module.network.architecture, settings, snapshots)
        record = RunRecord(folder, self.summary)
        record.note(
            About(precision=self.progress.precision, resumable=True, working_folder=str(Path.cwd()))
        )
        record.watch.add("data", self._data_seconds)
        module.network.to(self._device)
        record.prepare(self.corpus, module.model, settings.probes)
        record.roll_back(step)
        write_table(folder / "config.yaml", settings.model_dump(mode="json"))
        return record

    def fit(self, watchers: Sequence[pl.Callback] = (), loggers: Sequence[Logger] = ()) -> None:
        """Train until the end or a signal; `stop.signal` tells which.

        `watchers` are callbacks of the first process alone.
        """
        record, status = self.record, "failed"
        with self.stop, collected_warnings(self.summary["warnings"]):
            try:
                self._train(watchers if self.is_first else (), loggers)
                if record and self.finished:
                    self._score(record)
                status = "finished" if self.finished else "interrupted"
            finally:
                reached = About(status=status, steps=self.progress.step, tokens=self.module.tokens)
                self.summary |= reached.entries()
                if record:
                    record.flush()

    @property
    def finished(self) -> bool:
        return self.progress.finished

    def close(self) -> None:
        if self._claim:
            self._claim.release()

    def _train(self, watchers: Sequence[pl.Callback], loggers: Sequence[Logger]) -> None:
        module, progress, settings = self.module, self.progress, self.module.settings
        state = self._saved.state if self._saved else None
        between = BetweenSteps(module, self.probe_steps, self.stop, state, self._init_ids)
        between.save_best()  # the run may have been killed between last.ckpt and best.ckpt
        if self._saved and self.finished:
            return
        start = StartingWeights(between, bool(self._saved), bool(self.callbacks))
        callbacks = [between, *self.callbacks, *watchers, start]
        if self.callbacks:
            callbacks.append(WholeUpdates())
            loggers = [*loggers, FolderLogger(between, start)]
            torch.manual_seed(settings.seed + 2**31)  # for weights that a callback draws
        epoch = module.streams.steps_per_epoch
        others = partial(_run_of_another_process, settings, self._passed, REGISTRIES)
        with other_processes(settings.trainer, others), suppress(SIGTERMException):
            trainer = make_trainer(
                settings.trainer,
                self._device,
                progress.precision,
                callbacks,
                loggers,
                self.folder,
                epochs=ceil(progress.max_steps / epoch) or 1,
            )
            skip_to(trainer, progress.step, epoch)
            try:
                trainer.fit(module)
            except MisconfigurationException as error:
                raise SettingError(
                    f"Lightning cannot go on: {error}\nChange that setting, or leave it out."
                ) from error

    def _score(self, record: RunRecord) -> None:
        """Record the scores of the last and the best weights, once the run has finished."""
        progress, level = self.progress, self.module.settings.model.level
        assert progress.valid_loss is not None and progress.best_loss is not None
        record.note(Scores(**loss_measures("valid", progress.valid_loss, level)))
        with record.watch("test"):
            # A callback may have changed the live weights after last.ckpt was written.
            last = load(record.checkpoints / "last.ckpt") if self.callbacks else self.module.model
            test = self._test_loss(last)
            record.note(Scores(**loss_measures("test", test, level)))
            record.note(About(ngram=ngram_baseline(self.corpus)))
            if progress.best_step != progress.step:
                test = self._test_loss(load(record.checkpoints / "best.ckpt"))
        best = {"step": progress.best_step, **loss_measures("valid", progress.best_loss, level)}
        record.note(About(best=BestScores.of(best | loss_measures("test", test, level))))

    def _test_loss(self, model: LanguageModel) -> float:
        assert isinstance(model.network, Trainable)
        return split_loss(model.network.to(self._device), self.corpus.test.ids)


def _run_of_another_process(
    settings: TrainSettings, callbacks: Sequence[pl.Callback], classes: Sequence[dict[str, Any]]
) -> TrainingRun:
    for registry, entries in zip(REGISTRIES, classes, strict=True):
        registry.update(entries)
    return TrainingRun(settings, callbacks=callbacks)
