"""The softmax over a large vocabulary, which is most of what scoring a token costs."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lm_dynamics.models.arithmetic import chunks, linear
from lm_dynamics.models.cores import side_by_side

BITS = 1 / math.log(2)  # in a nat; exp2 is much faster than exp on some CPUs
_TILE = 512  # tokens, and entries of the vocabulary: so many logits stay in a CPU's cache

Candidates = tuple[Tensor, Tensor]
"""Some words' ids in rising order, and the log-probability that each had of being included."""


def log_probabilities(x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """Of the `targets`, under a linear decoder. (tokens, width), (tokens,) -> (tokens,)."""

    def of_part(part: tuple[Tensor, Tensor]) -> Tensor:
        rows, wanted = part
        peaks, sums, chosen = [], [], []
        size = _words_at_once(rows, len(weight))
        within = (wanted % size)[:, None]
        for logits in _tiles(rows, weight, bias, size):
            chosen.append(logits.gather(1, within.clamp(max=logits.shape[1] - 1)))
            peaks.append(logits.amax(1, keepdim=True).clamp_(min=torch.finfo(x.dtype).min))
            sums.append(logits.sub_(peaks[-1]).mul_(BITS).exp2_().sum(1, keepdim=True))
        own = torch.cat(chosen, 1).gather(1, wanted[:, None] // size)
        logs = torch.cat(sums, 1).clamp_(min=1).log_()  # only a tile of -inf sums to less
        return -(torch.cat(peaks, 1) - own + logs).logsumexp(1)

    parts = _parts(x, len(weight))
    pairs = zip(x.chunk(parts), targets.chunk(parts), strict=True)
    return torch.cat(side_by_side(of_part, pairs, x.device))


def probability_norms(x: Tensor, weight: Tensor, bias: Tensor | None, log_sums: Tensor) -> Tensor:
    """The norm of each word's probabilities. `log_sums` are those of the tokens' softmaxes."""

    def of_part(part: tuple[Tensor, Tensor]) -> Tensor:
        rows, shifts = part
        tiles = _tiles(rows, weight, bias, _words_at_once(rows, len(weight)))
        return torch.cat([logits.sub_(shifts).mul_(2 * BITS).exp2_().sum(0) for logits in tiles])

    parts = _parts(x, len(weight))
    pairs = zip(x.chunk(parts), log_sums[:, None].chunk(parts), strict=True)
    return torch.stack(side_by_side(of_part, pairs, x.device)).sum(0).sqrt()


def _parts(x: Tensor, words: int) -> int:
    return max(1, -(-len(x) // _TILE)) if x.is_cpu else chunks(len(x), words, x.device)


def _words_at_once(x: Tensor, words: int) -> int:
    return _TILE * max(1, _TILE // max(1, len(x))) if x.is_cpu else words


def _tiles(x: Tensor, weight: Tensor, bias: Tensor | None, size: int) -> Iterator[Tensor]:
    """The logits, `size` words at a time."""
    for tile in (slice(first, first + size) for first in range(0, len(weight), size)):
        yield linear(x, weight[tile], None if bias is None else bias[tile])
