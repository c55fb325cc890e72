"""What a run starts from: fresh weights, a model to fine-tune, or its own last checkpoint."""

from dataclasses import replace

import numpy as np
import torch

from lm_dynamics.analysis.held_out import split_as_trained
from lm_dynamics.checkpoints import native
from lm_dynamics.checkpoints.loading import load
from lm_dynamics.errors import CheckpointError, SettingError, warn
from lm_dynamics.models.language_model import LanguageModel, Origin
from lm_dynamics.models.protocol import readout_of
from lm_dynamics.models.recurrent.cells import CELLS
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from lm_dynamics.text.codec import MOST_UNKNOWN
from lm_dynamics.text.corpus import Corpus, prepare_corpus
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.training.batches import Shuffled, Streams
from lm_dynamics.training.devices import check_memory, choose_precision
from lm_dynamics.training.module import LanguageModelling
from lm_dynamics.training.optimizers import make_optimizer, make_scheduler
from lm_dynamics.training.resume import Progress, SavedRun
from lm_dynamics.training.settings import ModelSettings, StandIns, TrainSettings, as_steps


def model_to_fine_tune(settings: TrainSettings) -> LanguageModel:
    assert settings.init is not None
    model = load(settings.init, settings.vocab, **settings.load.model_dump(exclude_defaults=True))
    if not isinstance(model.network, RecurrentNetwork):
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
    origin = Origin(format=native.FORMAT, data_hash=corpus.fingerprint, seed=settings.seed)
    if init:
        check_memory(_recurrent(init).architecture, settings, device)
        model = replace(init, origin=origin)
    else:
        network = _fresh_network(settings, corpus, device)
        model = LanguageModel(network, corpus.vocabulary, corpus.tokenizer, origin)
    precision = choose_precision(settings.trainer.precision, device)
    progress = Progress(settings.trainer.max_steps or 0, precision)
    return LanguageModelling(model, _with_own_rate(settings, model), corpus, streams, progress)


def _streams(settings: TrainSettings, corpus: Corpus) -> Streams:
    trainer, given = settings.trainer, StandIns.of(settings.trainer)
    accumulated = trainer.accumulate_grad_batches
    shape = trainer.batch_size, trainer.sequence_length, trainer.world_size * accumulated
    ids, offsets = corpus.train.ids, corpus.train.document_offsets
    streams = Streams(Shuffled.of(ids, offsets, settings.seed) if trainer.shuffle else ids, *shape)
    if limit := given.overfit_batches or given.limit_train_batches:
        return replace(streams, limit=as_steps(limit, streams.steps_per_epoch, accumulated))
    return streams


def _fresh_network(
    settings: TrainSettings, corpus: Corpus, device: torch.device
) -> RecurrentNetwork:
    asked = settings.model
    if asked.cell not in CELLS:
        raise SettingError(
            f"model.cell={asked.cell} is not a kind of cell.\nChoose from: {', '.join(CELLS)}."
        )
    top = asked.widths[-1]
    embedding = asked.embedding_size or top
    projection = embedding if asked.tied and embedding != top else None
    size = len(corpus.vocabulary)
    shape = Architecture(asked.cell, size, embedding, asked.widths, asked.tied, projection)
    check_memory(shape, settings, device)
    network = RecurrentNetwork.from_seed(shape, settings.seed)
    assert network.embedding is not None
    network.embedding.weight.data *= asked.embedding_gain
    if settings.optimizer.decoder_bias == "unigram":
        counts = np.asarray(corpus.token_counts) + 1.0
        readout_of(network).decoder.bias.data.copy_(torch.from_numpy(np.log(counts / counts.sum())))
    return network


def _with_shape_of(init: LanguageModel, settings: TrainSettings) -> TrainSettings:
    shape = _recurrent(init).architecture
    own = {
        "cell": shape.cell,
        "level": init.tokenizer.level,
        "hidden_size": shape.widths[0] if len(set(shape.widths)) == 1 else shape.widths,
        "num_layers": len(shape.widths),
        "embedding_size": shape.embedding_size,
        "tied": shape.tied,
    }
    asked, default = settings.model.model_dump(), ModelSettings().model_dump()
    if unused := [f"model.{k}" for k in own if asked[k] not in (own[k], default[k])]:
        warn(f"{settings.init} keeps its own shape, so {', '.join(unused)} had no effect.")
    return settings.changed(model=own)


def _with_own_rate(settings: TrainSettings, model: LanguageModel) -> TrainSettings:
    """Try the user's optimiser and scheduler before anything is written, and note the rate."""
    if not (settings.optimizer.arguments or settings.scheduler):
        return settings
    optimizer = make_optimizer(_recurrent(model), settings.optimizer)
    rate = float(optimizer.defaults["lr"])
    make_scheduler(optimizer, settings.scheduler)
    return settings.changed(optimizer={"learning_rate": rate})


def _recurrent(model: LanguageModel) -> RecurrentNetwork:
    assert isinstance(model.network, RecurrentNetwork)
    return model.network
