"""The gradient of one token's loss at the top layer's output, through the decoder only."""

import torch
from torch import Tensor

from lm_dynamics.models.matmul import chunks, linear
from lm_dynamics.models.network import Network
from lm_dynamics.models.precision import measuring


def output_gradients(network: Network, top: Tensor, targets: Tensor) -> Tensor:
    """Wᵀ(p - onehot(target)) under the full softmax. (steps, width), (steps,) -> (steps, width)."""
    decoder = network.decoder
    assert decoder is not None
    if not len(top):
        return top
    parts = chunks(len(top), decoder.out_features, top.device)
    gradients = []
    with measuring(network):
        transposed = decoder.weight.T.contiguous()
        for outputs, wanted in zip(top.chunk(parts), targets[:, None].chunk(parts), strict=True):
            errors = linear(network.features(outputs), decoder.weight, decoder.bias)
            torch.softmax(errors, dim=1, out=errors)  # (steps, vocabulary)
            # p - 1 as minus the sum of the rest, which keeps its digits when p is nearly 1.
            errors.scatter_(1, wanted, 0.0)
            errors.scatter_(1, wanted, -errors.sum(dim=1, keepdim=True))
            gradients.append(_before_projection(network, linear(errors, transposed)))
    return torch.cat(gradients)


def decoder_rows(network: Network, ids: Tensor) -> Tensor:
    """Each token's row of the decoder, as the top layer sees it. (tokens,) -> (tokens, width)."""
    assert network.decoder is not None
    with measuring(network):
        return _before_projection(network, network.decoder.weight[ids])


def _before_projection(network: Network, vectors: Tensor) -> Tensor:
    return vectors if network.projection is None else vectors @ network.projection.weight
