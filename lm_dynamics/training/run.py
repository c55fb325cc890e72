"""One training run, from fresh weights, a model to fine-tune or its last.ckpt to its folder."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities.exceptions import SIGTERMException

from lm_dynamics.checkpoints import native
from lm_dynamics.checkpoints.huggingface import published_tokenizer
from lm_dynamics.checkpoints.loading import load
from lm_dynamics.core.errors import CheckpointError, SettingError, collected_warnings, warn
from lm_dynamics.core.folders import FolderLock, new_folder, refuse_if_used
from lm_dynamics.core.outputs import CONFIG
from lm_dynamics.core.summary import BestScores, Scores, Stopwatch
from lm_dynamics.core.tables import write_table
from lm_dynamics.models.families import REGISTRIES, family_of, to_fine_tune
from lm_dynamics.models.language_model import LanguageModel, Origin
from lm_dynamics.models.protocol import readout_of
from lm_dynamics.models.settings import ModelSettings
from lm_dynamics.models.trainable import Trainable
from lm_dynamics.pipeline.held_out import split_as_trained
from lm_dynamics.pipeline.probes.settings import probe_steps
from lm_dynamics.text.codec import MOST_UNKNOWN
from lm_dynamics.text.corpus import Corpus, prepare_corpus
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.training.batches import Shuffled, ShuffledWindows, Streams
from lm_dynamics.training.callbacks import BetweenSteps, FolderLogger, StartingWeights, WholeUpdates
from lm_dynamics.training.devices import (
    check_disk,
    check_memory,
    choose_devices,
    choose_precision,
    other_processes,
)
from lm_dynamics.training.lightning_internals import skip_to
from lm_dynamics.training.module import LanguageModelling
from lm_dynamics.training.optimizers import make_optimizer, make_scheduler
from lm_dynamics.training.perplexity import loss_measures, ngram_baseline, split_loss
from lm_dynamics.training.record import RunRecord, RunSummary
from lm_dynamics.training.resume import Progress, SavedRun, extend, saved_run
from lm_dynamics.training.settings import StandIns, TrainSettings, as_steps
from lm_dynamics.training.signals import StopRequest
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
        with collected_warnings() as warnings:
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
            self._saved = saved = saved_run(out) if out and settings.resume else None
            self.about = RunSummary.opened(saved.summary if saved else None, command, warnings)
            with collected_warnings(self.about.warnings):
                self._prepare(settings, command)
            if self.is_first and not trial:
                shape = self.module.settings.model
                self.folder = out or new_folder(f"{shape.level}-{shape.family or shape.cell}")
                self._claim = self._claim or FolderLock(self.folder)
            place_checkpoints(self.callbacks, self.folder)
            if self._claim and self.folder:
                self.record = self.module.record = self._open_record(self.folder)
        except BaseException:
            if self._claim:
                self._claim.abandon()
            raise

    def _prepare(self, settings: TrainSettings, command: str | None) -> None:
        """Read the corpus, and make or restore the module."""
        saved, init, self._init_ids = self._saved, None, None
        with Stopwatch(self.about.seconds)("data"):
            if settings.init:
                began = saved.model.origin.data_hash if saved else None
                init = saved.model if saved else _model_to_fine_tune(settings)
                settings = _with_shape_of(init, settings).for_family()
                self.corpus = _corpus_for(init, settings.data, began)
            else:
                settings = settings.for_family()
                # What is wrong with the model is said before the corpus is read.
                family_of(settings.model).config_class.of(settings.model, vocabulary_size=8)
                self.corpus = _own_corpus(settings, saved)
            if init and settings.init_corpus:
                earlier = DataSettings(path=settings.init_corpus, seed=settings.data.seed)
                self._init_ids = _corpus_for(init, earlier).valid.ids
        self.module = _make_module(settings, self.corpus, self._device, saved, init)
        self.progress = self.module.progress
        if extend(self.progress, self.module.settings.trainer.max_steps or 0):
            # Each phase has its own schedule, so only all the commands in turn repeat the run.
            self.about.command = " && ".join(filter(None, [self.about.command, command])) or None
        self.probe_steps = set(probe_steps(self.progress.max_steps, settings.probes))

    def _open_record(self, folder: Path) -> RunRecord:
        module, step = self.module, self.progress.step if self._saved else -1
        settings = module.settings = module.settings.model_copy(update={"out": str(folder)})
        snapshots = sum(planned > step for planned in self.probe_steps)
        check_disk(folder, module.network.architecture, settings, snapshots)
        self.about.precision, self.about.resumable = self.progress.precision, True
        self.about.working_folder = str(Path.cwd())
        record = RunRecord(folder, self.about)
        module.network.to(self._device)
        with self._threads():
            record.prepare(self.corpus, module.model, settings.probes)
        record.roll_back(step)
        write_table(folder / CONFIG.file, settings.model_dump(mode="json"))
        return record

    def fit(self, watchers: Sequence[pl.Callback] = (), loggers: Sequence[Logger] = ()) -> None:
        """Train until the end or a signal; `stop.signal` tells which.

        `watchers` are callbacks of the first process alone.
        """
        record, status = self.record, "failed"
        with self.stop, collected_warnings(self.about.warnings), self._threads():
            try:
                self._train(watchers if self.is_first else (), loggers)
                if record and self.finished:
                    self._score(record)
                status = "finished" if self.finished else "interrupted"
            finally:
                self.about.status = status
                self.about.steps, self.about.tokens = self.progress.step, self.module.tokens
                if record:
                    record.flush()

    @property
    def finished(self) -> bool:
        return self.progress.finished

    def close(self) -> None:
        if self._claim:
            self._claim.close()

    def _threads(self) -> AbstractContextManager[None]:
        trainer = self.module.settings.trainer
        tokens = trainer.batch_size * trainer.sequence_length
        return (
            self.module.network.threads_for(tokens) if self._device.type == "cpu" else nullcontext()
        )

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
        on_valid = partial(loss_measures, "valid", level=level, split=self.corpus.valid)
        on_test = partial(loss_measures, "test", level=level, split=self.corpus.test)
        self.about.add(Scores(**on_valid(progress.valid_loss)))
        with record.watch("test"):
            # A callback may have changed the live weights after last.ckpt was written.
            last = load(record.checkpoints / "last.ckpt") if self.callbacks else self.module.model
            test = self._test_loss(last)
            self.about.add(Scores(**on_test(test)))
            self.about.ngram = ngram_baseline(self.corpus)
            if progress.best_step != progress.step:
                test = self._test_loss(load(record.checkpoints / "best.ckpt"))
        best = {"step": progress.best_step, **on_valid(progress.best_loss)}
        self.about.best = BestScores.of(best | on_test(test))

    def _test_loss(self, model: LanguageModel) -> float:
        return split_loss(_trainable(model).to(self._device), self.corpus.test.ids)


def _run_of_another_process(
    settings: TrainSettings, callbacks: Sequence[pl.Callback], classes: Sequence[dict[str, Any]]
) -> TrainingRun:
    for registry, entries in zip(REGISTRIES, classes, strict=True):
        registry.update(entries)
    return TrainingRun(settings, callbacks=callbacks)


def _model_to_fine_tune(settings: TrainSettings) -> LanguageModel:
    assert settings.init is not None
    model = load(settings.init, settings.vocab, **settings.load.model_dump(exclude_defaults=True))
    readout_of(model.network)
    network = to_fine_tune(model.network, settings.context)
    if not isinstance(network, Trainable):
        raise CheckpointError(
            f"{settings.init} is a {network.describe()}, which cannot be trained here.\n"
            "Fine-tune it with its own library, and analyse its checkpoints."
        )
    return replace(model, network=network)


def _own_corpus(settings: TrainSettings, saved: SavedRun | None) -> Corpus:
    """The corpus of a model that began here. Resuming neither learns nor fetches a tokeniser."""
    data, level = settings.data, settings.model.level
    if saved is None:
        published = published_tokenizer(data.tokenizer) if data.tokenizer else None
        return prepare_corpus(data, level, tokenizer=published)
    model, began = saved.model, saved.model.origin.data_hash
    if model.codec.by_subword:
        return prepare_corpus(data, "subword", model.vocabulary, model.tokenizer, began)
    return prepare_corpus(data, model.tokenizer.level, data_hash=began)


def _corpus_for(model: LanguageModel, data: DataSettings, data_hash: str | None = None) -> Corpus:
    """The corpus in the model's own tokens, and with its run's split if it was trained on it."""
    tokenizer, vocabulary = model.tokenizer, model.vocabulary
    corpus = prepare_corpus(data, tokenizer.level, vocabulary, tokenizer, data_hash)
    if corpus.fingerprint != data_hash:
        corpus = split_as_trained(corpus, model)
    if vocabulary.unknown_id is not None:
        share = corpus.token_counts[vocabulary.unknown_id] / corpus.token_counts.sum()
        if share > MOST_UNKNOWN:
            warn(
                f"The model's vocabulary lacks {share:.0%} of the tokens of "
                f"{data.path or 'the sample corpus'}. Each is read and scored as "
                f"{vocabulary.unknown}, which makes the perplexity too low."
            )
    return corpus


def _make_module(
    settings: TrainSettings,
    corpus: Corpus,
    device: torch.device,
    saved: SavedRun | None,
    init: LanguageModel | None,
) -> LanguageModelling:
    """Its `settings` have all that was left open filled in."""
    streams = _streams(settings, corpus)
    if init:
        settings = settings.changed(data=corpus.settings.model_dump())
    settings = settings.resolved(streams.steps_per_epoch)
    if saved:
        settings = _fitted_to(saved.model, settings)
        saved.check_continued_by(settings, corpus.fingerprint)
        return LanguageModelling(saved.model, settings, corpus, streams, saved.progress)
    origin = Origin(
        format=native.FORMAT, data_hash=corpus.fingerprint, seed=settings.seed, data=corpus.recipe
    )
    if init:
        check_memory(_trainable(init).architecture, settings, device)
        model = replace(init, origin=origin)
    else:
        network = _fresh_network(settings, corpus, device)
        model = LanguageModel(network, corpus.vocabulary, corpus.tokenizer, origin)
    precision = choose_precision(settings.trainer.precision, device)
    progress = Progress(settings.trainer.max_steps or 0, precision)
    return LanguageModelling(model, _fitted_to(model, settings), corpus, streams, progress)


def _streams(settings: TrainSettings, corpus: Corpus) -> Streams:
    trainer, stand_ins = settings.trainer, StandIns.of(settings.trainer)
    accumulated = trainer.accumulate_grad_batches
    shape = trainer.batch_size, trainer.sequence_length, trainer.world_size * accumulated
    ids, offsets = corpus.train.ids, corpus.train.document_offsets
    if settings.model.family:
        streams: Streams = ShuffledWindows(ids, *shape, seed=settings.seed)
    else:
        text = Shuffled.of(ids, offsets, settings.seed) if trainer.shuffle else ids
        streams = Streams(text, *shape)
    if limit := stand_ins.overfit_batches or stand_ins.limit_train_batches:
        return replace(streams, limit=as_steps(limit, streams.steps_per_epoch, accumulated))
    return streams


def _fresh_network(settings: TrainSettings, corpus: Corpus, device: torch.device) -> Trainable:
    asked = settings.model
    family = family_of(asked)
    shape = family.config_class.of(asked, len(corpus.vocabulary))
    check_memory(shape, settings, device)
    network = family.from_seed(shape, settings.seed)
    assert network.embedding is not None
    network.embedding.weight.data *= asked.embedding_gain
    bias = readout_of(network).decoder.bias
    if settings.optimizer.decoder_bias == "unigram" and bias is not None:
        counts = np.asarray(corpus.token_counts) + 1.0
        bias.data.copy_(torch.from_numpy(np.log(counts / counts.sum())))
    return network


def _with_shape_of(init: LanguageModel, settings: TrainSettings) -> TrainSettings:
    shape: dict[str, Any] = dict.fromkeys(["family", "heads", "context", "timescales"])
    shape["config"] = {}
    shape |= _trainable(init).architecture.settings() | {"level": init.tokenizer.level}
    asked, default = settings.model.model_dump(), ModelSettings().model_dump()
    if unused := [f"model.{k}" for k in shape if asked[k] not in (shape[k], default[k])]:
        warn(f"{settings.init} keeps its own shape, so {', '.join(unused)} had no effect.")
    return settings.changed(model=shape)


def _fitted_to(model: LanguageModel, settings: TrainSettings) -> TrainSettings:
    """Note what the model decides, and try the user's optimiser before anything is written."""
    network = _trainable(model)
    if settings.optimizer.loss == "sampled" and not network.has_plain_loss:
        raise SettingError(
            f"this {network.kind} scales or caps its logits, or adds a term to its loss, so that "
            "loss cannot be sampled.\nAdd optimizer.loss=exact."
        )
    heads = settings.model.heads or network.architecture.settings().get("heads")
    zero = {"decoder_bias": "zero"} if readout_of(network).decoder.bias is None else {}
    settings = settings.changed(model={"heads": heads}, optimizer=zero)
    if not (settings.optimizer.arguments or settings.scheduler):
        return settings
    optimizer = make_optimizer(network, settings.optimizer)
    rate = float(optimizer.defaults["lr"])
    make_scheduler(optimizer, settings.scheduler)
    return settings.changed(optimizer={"learning_rate": rate})


def _trainable(model: LanguageModel) -> Trainable:
    assert isinstance(model.network, Trainable)
    return model.network
