"""What a run starts from: fresh weights, a model to fine-tune, or its own last checkpoint."""

from dataclasses import replace

import numpy as np
import torch

from lm_dynamics.checkpoints import native
from lm_dynamics.checkpoints.loading import load
from lm_dynamics.core.errors import CheckpointError, warn
from lm_dynamics.models.families import family_of
from lm_dynamics.models.language_model import LanguageModel, Origin
from lm_dynamics.models.protocol import readout_of
from lm_dynamics.models.settings import ModelSettings
from lm_dynamics.models.trainable import Trainable
from lm_dynamics.pipeline.held_out import split_as_trained
from lm_dynamics.text.codec import MOST_UNKNOWN
from lm_dynamics.text.corpus import Corpus, prepare_corpus
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.training.batches import Shuffled, Streams
from lm_dynamics.training.devices import check_memory, choose_precision
from lm_dynamics.training.module import LanguageModelling
from lm_dynamics.training.optimizers import make_optimizer, make_scheduler
from lm_dynamics.training.resume import Progress, SavedRun
from lm_dynamics.training.settings import StandIns, TrainSettings, as_steps


def model_to_fine_tune(settings: TrainSettings) -> LanguageModel:
    assert settings.init is not None
    model = load(settings.init, settings.vocab, **settings.load.model_dump(exclude_defaults=True))
    if not isinstance(model.network, Trainable):
        raise CheckpointError(
            f"{settings.init} is a {model.network.describe()}, and only recurrent models are "
            "trained here.\nFine-tune it with its own library, and analyse its checkpoints."
        )
    readout_of(model.network)
    return model


def corpus_for(model: LanguageModel, data: DataSettings, data_hash: str | None = None) -> Corpus:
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


def make_module(
    settings: TrainSettings,
    corpus: Corpus,
    device: torch.device,
    saved: SavedRun | None = None,
    init: LanguageModel | None = None,
) -> LanguageModelling:
    """Its `settings` have all that was left open filled in."""
    streams = _streams(settings, corpus)
    if init:
        settings = _with_shape_of(init, settings).changed(data=corpus.settings.model_dump())
    settings = settings.resolved(streams.steps_per_epoch)
    if saved:
        settings = _with_own_rate(settings, saved.model)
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
    return LanguageModelling(model, _with_own_rate(settings, model), corpus, streams, progress)


def _streams(settings: TrainSettings, corpus: Corpus) -> Streams:
    trainer, stand_ins = settings.trainer, StandIns.of(settings.trainer)
    accumulated = trainer.accumulate_grad_batches
    shape = trainer.batch_size, trainer.sequence_length, trainer.world_size * accumulated
    ids, offsets = corpus.train.ids, corpus.train.document_offsets
    streams = Streams(Shuffled.of(ids, offsets, settings.seed) if trainer.shuffle else ids, *shape)
    if limit := stand_ins.overfit_batches or stand_ins.limit_train_batches:
        return replace(streams, limit=as_steps(limit, streams.steps_per_epoch, accumulated))
    return streams


def _fresh_network(settings: TrainSettings, corpus: Corpus, device: torch.device) -> Trainable:
    asked = settings.model
    family = family_of(asked.cell)
    shape = family.config_class.of(asked, len(corpus.vocabulary))
    check_memory(shape, settings, device)
    network = family.from_seed(shape, settings.seed)
    assert network.embedding is not None
    network.embedding.weight.data *= asked.embedding_gain
    if settings.optimizer.decoder_bias == "unigram":
        counts = np.asarray(corpus.token_counts) + 1.0
        readout_of(network).decoder.bias.data.copy_(torch.from_numpy(np.log(counts / counts.sum())))
    return network


def _with_shape_of(init: LanguageModel, settings: TrainSettings) -> TrainSettings:
    shape = _trainable(init).architecture.settings() | {"level": init.tokenizer.level}
    asked, default = settings.model.model_dump(), ModelSettings().model_dump()
    if unused := [f"model.{k}" for k in shape if asked[k] not in (shape[k], default[k])]:
        warn(f"{settings.init} keeps its own shape, so {', '.join(unused)} had no effect.")
    return settings.changed(model=shape)


def _with_own_rate(settings: TrainSettings, model: LanguageModel) -> TrainSettings:
    """Try the user's optimiser and scheduler before anything is written, and note the rate."""
    if not (settings.optimizer.arguments or settings.scheduler):
        return settings
    optimizer = make_optimizer(_trainable(model), settings.optimizer)
    rate = float(optimizer.defaults["lr"])
    make_scheduler(optimizer, settings.scheduler)
    return settings.changed(optimizer={"learning_rate": rate})


def _trainable(model: LanguageModel) -> Trainable:
    assert isinstance(model.network, Trainable)
    return model.network
