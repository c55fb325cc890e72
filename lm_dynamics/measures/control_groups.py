"""The random groups of units that an ablated group is compared with."""

from math import ceil

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

# How many stand-ins of like norm each unit gets. With few, the groups share units and vary too
# little, so the ablated group looks more extreme than it is. With many, they match less closely.
_STAND_INS = (20, 10, 5)
_LIKE_NORM = 0.1  # the mean difference allowed, in standard deviations of the layer's norms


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
    if 2 * len(group) > len(norms):
        return []
    # A small group needs more stand-ins for each unit, or there are not `count` ways to choose.
    stand_ins = _stand_ins(group, norms, fewest=ceil(count ** (1 / len(group))))
    each = stand_ins.shape[1]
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


def _stand_ins(group: list[int], norms: NDArray[np.float64], fewest: int) -> NDArray[np.int64]:
    """(group, stand-ins): as many other units for each as still match it, none used twice."""
    others = np.setdiff1d(np.arange(len(norms)), group)
    for wanted in _STAND_INS:
        each = min(max(wanted, fewest), len(others) // len(group))
        gaps = np.abs(np.repeat(norms[group], each)[:, None] - norms[others])
        rows, chosen = linear_sum_assignment(gaps**2)
        if gaps[rows, chosen].mean() <= _LIKE_NORM * norms.std():
            break
    return others[chosen].reshape(len(group), each)
