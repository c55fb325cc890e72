"""The random groups that an ablated group is set against."""

from math import ceil

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

_STAND_INS = 5  # for each unit: more match less closely, fewer make the groups too alike


def random_groups(
    group: list[int], width: int, count: int, rng: np.random.Generator
) -> list[list[int]]:
    """`count` groups of the same size from the layer's other units; none if those are too few."""
    others = np.setdiff1d(np.arange(width), group)
    if len(others) < len(group):
        return []
    return [sorted(rng.choice(others, len(group), replace=False).tolist()) for _ in range(count)]


def matched_groups(
    group: list[int], norms: NDArray[np.float64], count: int, rng: np.random.Generator
) -> list[list[int]]:
    """Up to `count` different groups, in which each unit of `group` has a stand-in of like norm."""
    others = np.setdiff1d(np.arange(len(norms)), group)
    # A small group needs more stand-ins for each unit, or there are not `count` ways to choose.
    each = min(max(_STAND_INS, ceil(count ** (1 / len(group)))), len(others) // len(group))
    if each == 0:
        return []
    cost = (np.repeat(norms[group], each)[:, None] - norms[others]) ** 2
    stand_ins = others[linear_sum_assignment(cost)[1]].reshape(len(group), each)
    found: dict[tuple[int, ...], None] = {}
    while len(found) < min(count, each ** len(group)):
        drawn = stand_ins[np.arange(len(group)), rng.integers(each, size=len(group))]
        found[tuple(sorted(drawn.tolist()))] = None
    return [list(units) for units in found]


def match_achieved(
    group: list[int], matched: list[list[int]], norms: NDArray[np.float64]
) -> tuple[float, float]:
    """Their mean norm over the group's, and how far off they are in the layer's deviations."""
    own, theirs = norms[group].mean(), norms[np.array(matched)].mean(1)
    gap = np.abs(theirs - own).mean() / norms.std() if np.ptp(norms) > 0 else 0.0
    return float(theirs.mean() / own) if own > 0 else np.nan, float(gap)
