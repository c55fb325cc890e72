"""From settings and a corpus to a module that is ready for its next step."""

from math import ceil

import numpy as np
import torch

from lm_dynamics.checkpoints import native
from lm_dynamics.errors import SettingError, warn
from lm_dynamics.models.hardware import has_bfloat16
from lm_dynamics.models.language_model import LanguageModel, Origin
from lm_dynamics.models.protocol import readout_of
from lm_dynamics.models.recurrent.cells import CELLS
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from lm_dynamics.text.corpus import Corpus
from lm_dynamics.training.batches import Streams
from lm_dynamics.training.capacity import check_memory
from lm_dynamics.training.module import LanguageModelling
from lm_dynamics.training.progress import Progress
from lm_dynamics.training.resume import SavedRun
from lm_dynamics.training.settings import MOST_STEPS, ModelSettings, TrainSettings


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
    origin = Origin(format=native.FORMAT, data_hash=corpus.fingerprint)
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
