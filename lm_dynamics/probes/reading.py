"""A language model reads passages, each from a zero state."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lm_dynamics.errors import CheckpointError
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.network import Network
from lm_dynamics.models.precision import measuring
from lm_dynamics.probes.passages import Passage
from lm_dynamics.store.metrics import EMBEDDING
from lm_dynamics.text.documents import Document
from lm_dynamics.text.encoded import EncodedText, encode

Indices = NDArray[np.int64]
_BATCH_TOKENS = 16_384


def encode_passage(passage: Passage, model: LanguageModel) -> EncodedText:
    document = Document(passage.sentences, passage.topic, passage.document)
    return encode([document], model.tokenizer, model.vocabulary)


def reads_alike(a: LanguageModel, b: LanguageModel) -> bool:
    """Whether the two turn any text into the same ids."""
    return a.tokenizer == b.tokenizer and a.vocabulary == b.vocabulary


def outputs_at(
    network: Network, ids: Sequence[Indices], positions: Sequence[Indices]
) -> Iterator[dict[int, Tensor]]:
    """Each layer's output at the given positions of each passage, a batch of passages at a time.

    By layer, (positions in the batch, width), in the order given. A one-hot input is no embedding.
    """
    size = max(_BATCH_TOKENS // max(map(len, ids)), 1)
    for first in range(0, len(ids), size):
        yield _read_batch(network, ids[first : first + size], positions[first : first + size])


def _read_batch(
    network: Network, ids: Sequence[Indices], positions: Sequence[Indices]
) -> dict[int, Tensor]:
    # Padding follows a passage's last token, so it reaches no state that is kept.
    padded = pad_sequence([torch.tensor(row, dtype=torch.long) for row in ids])  # (time, batch)
    flat = np.concatenate([times * len(ids) + column for column, times in enumerate(positions)])
    wanted = torch.as_tensor(flat, dtype=torch.long, device=network.device)
    with measuring(network):
        embedded = network.embed(padded.to(network.device))
        layers = {} if network.embedding is None else {EMBEDDING: embedded}
        layers |= dict(enumerate(network.run(embedded)[0]))
        outputs = {layer: x.flatten(0, 1).index_select(0, wanted) for layer, x in layers.items()}
    if not all(x.sum().isfinite() for x in outputs.values()):
        raise CheckpointError(
            "the model's activations are NaN or infinite, so it cannot be probed.\n"
            "Its training has diverged: use an earlier checkpoint, or a lower learning rate."
        )
    return outputs
