"""A language model reads passages, each from a zero state."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.errors import CheckpointError
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.protocol import Network, gathered
from lm_dynamics.probes.passages import Passage
from lm_dynamics.text.codec import EncodedText
from lm_dynamics.text.documents import Document

Indices = NDArray[np.int64]
_BATCH_TOKENS = 16_384


def encode_passage(passage: Passage, model: LanguageModel) -> EncodedText:
    return model.codec.encode([Document(passage.sentences, passage.topic, passage.document)])


def outputs_at(
    network: Network, ids: Sequence[Indices], positions: Sequence[Indices]
) -> Iterator[dict[int, Tensor]]:
    """Each layer's output at the given positions of each passage, a batch of passages at a time.

    By layer, (positions in the batch, width), in the order given.
    """
    size = max(_BATCH_TOKENS // max(map(len, ids)), 1)
    for batch in (slice(first, first + size) for first in range(0, len(ids), size)):
        outputs = gathered(network.activations(ids[batch], network.outputs, positions[batch]))
        if not all(x.sum().isfinite() for x in outputs.values()):
            raise CheckpointError(
                "the model's activations are NaN or infinite, so it cannot be probed.\n"
                "Its training has diverged: use an earlier checkpoint, or a lower learning rate."
            )
        yield {site.layer: x for site, x in outputs.items()}
