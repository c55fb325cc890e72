"""One training run, from its settings to its finished folder."""

from collections.abc import Sequence
from contextlib import suppress
from math import ceil
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.exceptions import SIGTERMException

from lm_dynamics.checkpoints import native
from lm_dynamics.checkpoints.loading import load
from lm_dynamics.errors import SettingError, collected_warnings, warn
from lm_dynamics.models.hardware import has_bfloat16
from lm_dynamics.models.language_model import LanguageModel, Origin
from lm_dynamics.models.protocol import readout_of
from lm_dynamics.models.recurrent.cells import CELLS
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from lm_dynamics.probes.settings import forget_unreached, probe_steps
from lm_dynamics.store.folders import FolderLock, new_folder, refuse_if_used
from lm_dynamics.store.summary import provenance
from lm_dynamics.store.tables import write_table
from lm_dynamics.text.corpus import Corpus, prepare_corpus
from lm_dynamics.training.batches import CandidateSampler, StreamData, Streams
from lm_dynamics.training.callbacks import LossLog, Probing, Saving, TrainingClock, Validation
from lm_dynamics.training.devices import check_disk, check_memory, make_trainer, training_device
from lm_dynamics.training.module import LanguageModelling
from lm_dynamics.training.perplexity import loss_measures, split_loss
from lm_dynamics.training.record import RunRecord
from lm_dynamics.training.resume import Progress, SavedRun, extend, saved_run
from lm_dynamics.training.settings import MOST_STEPS, ModelSettings, TrainSettings
from lm_dynamics.training.signals import StopRequest


class TrainingRun:
    """Making one checks all that can be checked and prepares the folder; `fit` then trains.

    With several devices every process makes its own, and only the first has a `record`.
    """

    def __init__(self, settings: TrainSettings, command: str | None = None) -> None:
        out = Path(settings.out).expanduser() if settings.out else None
        with collected_warnings() as self._device_warnings:
            device = training_device(settings.trainer)
        # Only a Trainer knows this process's place in a cluster, and its device.
        placed = make_trainer(settings.trainer, device)
        writes, self._device = placed.is_global_zero, placed.strategy.root_device
        self.stop = StopRequest()
        self.record: RunRecord | None = None
        self._claim: FolderLock | None = None
        if out and writes and not settings.resume:
            refuse_if_used(out, ", or add resume=true to continue that run")
        elif out and writes and out.is_dir():
            # Before last.ckpt is read: the job that this one replaces may still be saving.
            self._claim = FolderLock(out, reuse=True)
        try:
            summary = self._prepare(settings, out, command)
            if writes:
                folder = out or new_folder(f"{settings.model.level}-{settings.model.cell}")
                self._claim = self._claim or FolderLock(folder)
                self.record = self._open_record(folder, summary)
        except BaseException:
            if self._claim:
                self._claim.abandon()
            raise

    def _prepare(
        self, settings: TrainSettings, out: Path | None, command: str | None
    ) -> dict[str, Any]:
        """Read the corpus and make or restore the module. Gives the summary so far."""
        self._saved = saved = saved_run(out) if out and settings.resume else None
        summary = saved.summary if saved else provenance("training", command)
        warnings = summary.setdefault("warnings", [])
        forget_unreached(warnings)
        warnings += [each for each in self._device_warnings if each not in warnings]
        with collected_warnings(warnings):
            start = perf_counter()
            began = saved.model.origin.data_hash if saved else None
            self.corpus = prepare_corpus(settings.data, settings.model.level, data_hash=began)
            self._data_seconds = perf_counter() - start
            self.module = make_module(settings, self.corpus, saved, self._device)
        self.progress = self.module.progress
        if extend(self.progress, self.module.settings.trainer.max_steps or 0):
            # Each phase has its own schedule, so only all the commands in turn repeat the run.
            summary["command"] = " && ".join(filter(None, [summary["command"], command])) or None
        with collected_warnings(warnings):
            self.probe_steps = set(probe_steps(self.progress.max_steps, settings.probes))
        return summary

    def _open_record(self, folder: Path, summary: dict[str, Any]) -> RunRecord:
        module, step = self.module, self.progress.step if self._saved else -1
        settings = module.settings = module.settings.model_copy(update={"out": str(folder)})
        snapshots = sum(planned > step for planned in self.probe_steps)
        check_disk(folder, module.network.architecture, settings, snapshots)
        record = RunRecord(
            folder, summary | {"precision": self.progress.precision, "resumable": True}
        )
        record.watch.add("data", self._data_seconds)
        module.network.to(self._device)
        record.prepare(self.corpus, module.model, settings.probes)
        record.roll_back(step)
        write_table(folder / "config.yaml", settings.model_dump(mode="json"))
        return record

    def fit(self, watchers: Sequence[pl.Callback] = ()) -> None:
        """Train until the end or a signal; `stop.signal` tells which."""
        record, status = self.record, "failed"
        with self.stop:
            try:
                self._train(watchers)
                if record and self.finished:
                    self._score(record)
                status = "finished" if self.finished else "interrupted"
            finally:
                if record:
                    reached = {"steps": self.progress.step, "tokens": self.module.tokens}
                    record.summary |= {"status": status, **reached}
                    record.flush()

    @property
    def finished(self) -> bool:
        return self.progress.step == self.progress.max_steps

    def close(self) -> None:
        if self._claim:
            self._claim.release()

    def _train(self, watchers: Sequence[pl.Callback]) -> None:
        module, record = self.module, self.record
        self.loss_log, saving = LossLog(module, record), Saving(module, record, self.stop)
        validation = Validation(module, record, self.corpus.valid.ids)
        callbacks = [self.loss_log, validation, Probing(module, record, self.probe_steps), saving]
        if record and not self._saved:
            for callback in callbacks:
                callback.after_step()
        elif record:
            saving.save_best()  # the run may have been killed between last.ckpt and best.ckpt
        if self.finished:
            return
        watching = [TrainingClock(record), *watchers] if record else []
        trainer = make_trainer(
            module.settings.trainer, self._device, self.progress.precision, [*callbacks, *watching]
        )
        with suppress(SIGTERMException):
            trainer.fit(module, datamodule=self._data())

    def _data(self) -> StreamData:
        settings, sampler = self.module.settings, None
        if settings.optimizer.loss == "sampled":
            sampler = CandidateSampler(self.corpus.token_counts, settings.optimizer.candidates)
        steps = range(self.progress.step, self.progress.max_steps)
        return StreamData(self.module.streams, sampler, steps, settings.seed)

    def _score(self, record: RunRecord) -> None:
        """The last weights and the best. Until then, the latest validation is of other weights."""
        progress, level = self.progress, self.module.settings.model.level
        assert progress.valid_loss is not None and progress.best_loss is not None
        record.summary |= loss_measures("valid", progress.valid_loss, level)
        with record.watch("test"):
            test = split_loss(self.module.network.to(self._device), self.corpus.test.ids)
            record.summary |= loss_measures("test", test, level)
            if progress.best_step != progress.step:
                best = load(record.checkpoints / "best.ckpt").network.to(self._device)
                assert isinstance(best, RecurrentNetwork)
                test = split_loss(best, self.corpus.test.ids)
        record.summary["best"] = {
            "step": progress.best_step,
            **loss_measures("valid", progress.best_loss, level),
            **loss_measures("test", test, level),
        }


def make_module(
    settings: TrainSettings, corpus: Corpus, saved: SavedRun | None, device: torch.device
) -> LanguageModelling:
    """Its `settings` have the rate, the length and the validation interval filled in."""
    trainer = settings.trainer
    streams = Streams(
        corpus.train.ids, trainer.batch_size, trainer.sequence_length, trainer.world_size
    )
    settings = _resolved(settings, streams.steps_per_epoch)
    if saved:
        saved.check_continued_by(settings, corpus.fingerprint)
        return LanguageModelling(saved.model, settings, streams, saved.progress, saved.state)
    shape = _architecture(settings.model, len(corpus.vocabulary))
    check_memory(shape, settings, device)
    network = RecurrentNetwork.from_seed(shape, settings.seed)
    assert network.embedding is not None
    network.embedding.weight.data *= settings.model.embedding_gain
    if settings.optimizer.decoder_bias == "unigram":
        counts = np.asarray(corpus.token_counts) + 1.0
        readout_of(network).decoder.bias.data.copy_(torch.from_numpy(np.log(counts / counts.sum())))
    origin = Origin(format=native.FORMAT, data_hash=corpus.fingerprint, seed=settings.seed)
    model = LanguageModel(network, corpus.vocabulary, corpus.tokenizer, origin)
    progress = Progress(settings.trainer.max_steps or 0, _precision(trainer.precision, device))
    return LanguageModelling(model, settings, streams, progress)


def _resolved(settings: TrainSettings, epoch: int) -> TrainSettings:
    trainer = settings.trainer
    if trainer.max_steps is None and trainer.max_epochs * epoch > MOST_STEPS:
        raise SettingError(
            f"trainer.max_epochs={trainer.max_epochs:g} is more than {MOST_STEPS:,} steps, at "
            f"{epoch:,} an epoch.\nLower it: a run can be extended later, with resume=true."
        )
    steps = ceil(trainer.max_epochs * epoch) if trainer.max_steps is None else trainer.max_steps
    lengths = {"max_steps": steps, "validate_every": trainer.validate_every or epoch}
    rate = {"learning_rate": settings.learning_rate}
    return settings.model_copy(
        update={
            "trainer": trainer.model_copy(update=lengths),
            "optimizer": settings.optimizer.model_copy(update=rate),
        }
    )


def _architecture(settings: ModelSettings, vocabulary_size: int) -> Architecture:
    if settings.cell not in CELLS:
        raise SettingError(
            f"model.cell={settings.cell} is not a kind of cell.\nChoose from: {', '.join(CELLS)}."
        )
    top = settings.widths[-1]
    embedding = settings.embedding_size or top
    projection = embedding if settings.tied and embedding != top else None
    return Architecture(
        settings.cell, vocabulary_size, embedding, settings.widths, settings.tied, projection
    )


def _precision(asked: str, device: torch.device) -> str:
    if asked == "auto":
        return "bf16" if has_bfloat16(device) else "32"
    if asked == "bf16" and not has_bfloat16(device):
        warn(
            "This hardware has no bfloat16, and emulating it is many times slower than float32. "
            "trainer.precision=auto uses it only where it exists."
        )
    return asked
