"""Exact log-probabilities, a few rows of the softmax at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lm_dynamics.errors import CheckpointError
from lm_dynamics.models.matmul import chunks, linear
from lm_dynamics.models.network import Network
from lm_dynamics.models.precision import measuring

_WINDOW = 512


def decoder_of(network: Network) -> nn.Linear:
    if network.decoder is None:
        raise CheckpointError(
            "this model has no decoder, so it gives no probabilities.\n"
            "Load a checkpoint that includes the output layer."
        )
    return network.decoder


@torch.no_grad()
def target_log_probabilities(network: Network, top: Tensor, targets: Tensor) -> Tensor:
    """The full softmax at `targets`, given the top layer's output. (..., width), (...) -> (...)."""
    decoder = decoder_of(network)
    features, wanted = network.features(top).flatten(0, -2), targets.reshape(-1, 1)
    parts = chunks(len(features), decoder.out_features, top.device)
    scores = []
    for x, target in zip(features.chunk(parts), wanted.chunk(parts), strict=True):
        logits = linear(x, decoder.weight, decoder.bias)
        scores.append(torch.log_softmax(logits, 1, out=logits).gather(1, target))
    return torch.cat(scores).view(targets.shape)


def stream_log_probabilities(
    network: Network, ids: Tensor, silenced: Mapping[int, Tensor] | None = None
) -> Tensor:
    """Of each token after the first, from a zero state. (time, ...) -> (time - 1, ...)."""
    streams = (ids[:, None] if ids.ndim == 1 else ids).to(network.device)
    scores, states = [torch.empty(0, streams.shape[1], device=network.device)], None
    with measuring(network):
        for start in range(0, len(streams) - 1, _WINDOW):
            window = streams[start : start + _WINDOW + 1]
            outputs, states = network.run(network.embed(window[:-1]), states, silenced=silenced)
            scores.append(target_log_probabilities(network, outputs[-1], window[1:]))
    joined = torch.cat(scores)
    return joined[:, 0] if ids.ndim == 1 else joined
