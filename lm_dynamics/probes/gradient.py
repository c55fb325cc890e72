"""The gradient of one token's loss at the top layer's output, through the decoder only."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lm_dynamics.models.arithmetic import linear, measuring
from lm_dynamics.models.protocol import Network, Readout, readout_of

# Steps by words. On a CPU, a tile of logits stays in the cache from one product to the next.
_CPU_TILE, _GPU_TILE = (512, 4096), (4096, 32_768)
_BITS = 1 / math.log(2)  # logits are in bits, because exp2 is much faster than exp on some CPUs


class _Block(NamedTuple):
    """Consecutive words of the decoder."""

    first: int
    rows: Tensor
    transposed: Tensor
    bias: Tensor


def output_gradients(network: Network, top: Tensor, targets: Tensor) -> Tensor:
    """Wᵀ(p - onehot(target)) under the full softmax. (steps, width), (steps,) -> (steps, width)."""
    readout = readout_of(network)
    decoder = readout.decoder
    if not len(top):
        return top
    steps, words = _CPU_TILE if top.is_cpu else _GPU_TILE
    with measuring(network):
        bias, gradients = decoder.bias * _BITS, []
        blocks = [
            _Block(n * words, rows, rows.T.contiguous(), bias[n * words : (n + 1) * words])
            for n, rows in enumerate(decoder.weight.split(words))
        ]
        features = readout.features(top) * _BITS
        for x, wanted in zip(features.split(steps), targets.split(steps), strict=True):
            rows = decoder.weight[wanted]
            logits = torch.linalg.vecdot(x, rows) + bias[wanted]
            pull, share = _other_words(blocks, x, wanted[:, None], logits[:, None])
            # Unlike p - 1, the other words' share keeps its digits when p is nearly 1.
            gradients.append(pull - share * rows)
        return _before_projection(readout, torch.cat(gradients))


def decoder_rows(network: Network, ids: Tensor) -> Tensor:
    """Each token's row of the decoder, as the top layer sees it. (tokens,) -> (tokens, width)."""
    readout = readout_of(network)
    with measuring(network):
        return _before_projection(readout, readout.decoder.weight[ids])


def _other_words(
    blocks: list[_Block], x: Tensor, targets: Tensor, target_logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Over every word but the target, the sum of p times its row, and the sum of p."""
    # Both sums are in units of 2 ** peak, the largest logit so far.
    peak, weighted, total = target_logits, torch.zeros_like(x), torch.zeros_like(target_logits)
    for first, rows, transposed, bias in blocks:
        logits = linear(x, rows, bias)  # (steps, words)
        column = (targets - first).clamp(0, len(rows) - 1)
        logits.scatter_add_(1, column, torch.where(column == targets - first, -torch.inf, 0.0))
        higher = torch.maximum(peak, logits.amax(dim=1, keepdim=True))
        odds, rescale, peak = logits.sub_(higher).exp2_(), (peak - higher).exp2(), higher
        total = odds.sum(dim=1, keepdim=True).addcmul_(total, rescale)
        weighted = linear(odds, transposed).addcmul_(weighted, rescale)
    whole = total + (target_logits - peak).exp2()
    return weighted / whole, total / whole


def _before_projection(readout: Readout, vectors: Tensor) -> Tensor:
    return vectors if readout.projection is None else vectors @ readout.projection.weight
