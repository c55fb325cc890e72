"""Passages in which one token is swapped, and the windows that they give any units of a network."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import iadd
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.measures.windows import TAIL_FROM, Windows
from lm_dynamics.models.cores import workers
from lm_dynamics.models.protocol import Ids, Network, gathered
from lm_dynamics.models.units import UnitSpace
from lm_dynamics.pipeline.passages import ROUNDING, Passages, Text

_GROUPS = 16
_FEWEST_PASSAGES = 16
_SHORTEST = TAIL_FROM + 2  # of the longest distance: the time constant needs three
_CPU_VALUES, _GPU_VALUES = 10**7, 2**27  # activations in memory at once
_FEWEST_AT_ONCE = 4  # pairs of passages, however wide the model is
_LEAST_SPREAD = 1e-4  # of a live unit, in a layer whose values reach 1


@dataclass(frozen=True)
class Swaps:
    """Passages 2n and 2n + 1 lie far apart in the text, and are each other's unrelated passage."""

    prefix: Ids
    contexts: Passages  # (passages, tokens before the swap)
    endings: Passages  # (passages, intact and swapped, distances)

    def __len__(self) -> int:
        return len(self.contexts)

    @property
    def before(self) -> int:
        return self.contexts.shape[1]

    @property
    def after(self) -> int:
        return self.endings.shape[2] - 1

    @property
    def groups(self) -> int:
        return min(_GROUPS, len(self) // 2)

    def first(self, count: int) -> Self:
        """A sample of about that many. They are in random order."""
        count = max(count // 2 * 2, _FEWEST_PASSAGES)
        return replace(self, contexts=self.contexts[:count], endings=self.endings[:count])


def draw_swaps(text: Text, max_context: int | None) -> Swaps | None:
    """As many and as long as the settings ask and the text and the model allow. None if too few.

    They are spread evenly over the text. They may share context, but nothing from the swap on.
    """
    settings, ids, rng = text.plan.settings, text.encoded.ids, text.plan.rng("swaps")
    room = min(len(ids) // 3, max_context - len(text.start) if max_context else len(ids))
    after = min(settings.window_after, max(room // 2, room - 1 - settings.window_before))
    before = min(settings.window_before, room - 1 - after)
    pairs = min(settings.window_passages, (len(ids) - before) // (after + 1)) // 2
    if after < _SHORTEST or 2 * pairs < _FEWEST_PASSAGES or (ids == ids[0]).all():
        return None
    stride = (len(ids) - before) // (2 * pairs)
    numbers = np.arange(2 * pairs).reshape(2, pairs).T[rng.permutation(pairs)].ravel()
    swaps = before + stride * numbers + rng.integers(stride - after, size=2 * pairs)
    endings = ids[swaps[:, None, None] + np.arange(after + 1)].repeat(2, 1)
    # Another token, as often as the text has it: a draw that steps over the swapped token's share.
    counts, replaced = np.bincount(ids), ids[swaps]
    ends, draws = counts.cumsum(), rng.integers(len(ids) - counts[replaced])
    draws += counts[replaced] * (draws >= (ends - counts)[replaced])
    endings[:, 1, 0] = ends.searchsorted(draws, "right")
    return Swaps(text.start, ids[swaps[:, None] + np.arange(-before, 0)], endings)


class _Sums:
    """Of the units of one space, by group of passages."""

    def __init__(self, space: UnitSpace, swaps: Swaps, device: torch.device) -> None:
        self._space, self._pairs, groups = space, len(swaps) // 2, swaps.groups
        self._changes = torch.zeros(groups, swaps.after + 1, space.count, device=device)
        self._spreads = torch.zeros(groups, space.count, device=device)
        self._levels = torch.zeros(space.count, device=device)

    def add(self, x: Tensor, first: int) -> None:
        """x: (pairs from the `first` on, its passages, intact and swapped, distances, width)."""
        # A pair at a time, which a CPU's cache holds. A GPU then also adds in a fixed order.
        for number, pair in enumerate(self._space.coordinates(x), first):
            (intact, swapped), group = pair.unbind(1), number % len(self._spreads)
            self._changes[group] += self._sizes(swapped - intact).mean(0)
            self._spreads[group] += self._sizes(intact[0] - intact[1]).mean(0)
            self._levels += self._sizes(intact[0, -1])

    def __iadd__(self, other: Self) -> Self:
        self._changes += other._changes
        self._spreads += other._spreads
        self._levels += other._levels
        return self

    def _sizes(self, coordinates: Tensor) -> Tensor:
        return self._space.by_unit(coordinates).abs()

    def windows(self) -> Windows:
        levels = self._levels.cpu().numpy()
        floor = _LEAST_SPREAD * min(levels.max(), self._pairs) + ROUNDING * levels
        return Windows.of(self._changes.mT.cpu().numpy(), self._spreads.cpu().numpy(), floor)


def measure_windows(
    network: Network, swaps: Swaps, spaces: Sequence[UnitSpace]
) -> dict[UnitSpace, Windows]:
    """One reading serves all the spaces. What comes before a swap is read once."""
    sites, length = list(dict.fromkeys(space.site for space in spaces)), swaps.after + 1
    budget = _CPU_VALUES if network.device.type == "cpu" else _GPU_VALUES
    size = 2 * max(budget // (4 * length * sum(network.sites[s] for s in sites)), _FEWEST_AT_ONCE)

    def summed(pairs: NDArray[np.int64]) -> dict[UnitSpace, _Sums]:
        sums = {space: _Sums(space, swaps, network.device) for space in spaces}
        for first in range(2 * pairs[0], end := 2 * pairs[-1] + 2, size):
            some = slice(first, min(first + size, end))
            rows = swaps.contexts[some].repeat(2, 0), swaps.endings[some].reshape(-1, length)
            values = gathered(network.continuations(*rows, sites, 0, swaps.prefix))
            for space in sums:
                sums[space].add(values[space.site].unflatten(0, (-1, 2, 2, length)), first // 2)
            del values  # before the next ones are made
        return sums

    shares = np.array_split(np.arange(len(swaps) // 2), workers(network.device))
    parts = network.side_by_side(summed, shares)
    return {s: reduce(iadd, [part.pop(s) for part in parts]).windows() for s in list(parts[0])}
