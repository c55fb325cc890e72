"""The groups of units that an ablated group is compared with, and the verdicts on its rank.

A rank is an exact test only if the group itself could have been one of the draws. So the groups
that it is ranked among are drawn from all of the layer's live units, its own included. Drawn from
the other units alone, they scatter too little, and a group with no special effect looks extreme.
"""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_dynamics.measures.statistics import ALPHA, rank_p

Group = tuple[int, ...]
Norms = NDArray[np.float64]

VERDICT_GROUPS = 99  # among so many, a verdict is that of a rank from 1 to 5
ROUND = 20  # matched groups that are read at once; fewer cannot show any rank to be unusual
INCONCLUSIVE, NO_HARM = "inconclusive", "no clear harm"
_BAND = 10  # units of neighbouring norm that may stand in for each other
_CLOSE_GAP = 0.25  # standard deviations of the layer's norms
_MOST_OVERLAP = 0.5


def other_groups(group: Group, width: int, count: int, rng: np.random.Generator) -> list[Group]:
    """Groups of the same size from the layer's other units; none if those are too few."""
    others = np.setdiff1d(np.arange(width), group)
    if len(others) < len(group):
        return []
    return [_group(rng.choice(others, len(group), replace=False)) for _ in range(count)]


def random_groups(size: int, width: int, count: int, rng: np.random.Generator) -> list[Group]:
    """Groups from all of a layer's units."""
    return [_group(rng.choice(width, size, replace=False)) for _ in range(count)]


def matched_groups(group: Group, norms: Norms, count: int, rng: np.random.Generator) -> list[Group]:
    """Groups that have as many units as `group` in each band of neighbouring norms."""
    # A group of one or two needs wide bands, or too many of the draws would be the group itself.
    size = max(_BAND, ceil(VERDICT_GROUPS ** (1 / len(group))))
    order = np.lexsort([rng.random(len(norms)), norms])
    bands = np.array_split(order, max(1, len(norms) // size))
    taken = [(band, n) for band in bands if (n := np.isin(band, group).sum())]
    return [
        _group(np.concatenate([rng.choice(band, n, replace=False) for band, n in taken]))
        for _ in range(count)
    ]


class Match(NamedTuple):
    """How well some groups match one group's outgoing norms."""

    ratio: float  # their mean norm over the group's
    gap: float  # their mean absolute difference, in standard deviations of the layer's norms
    overlap: float  # the mean share of their units that are the group's own
    is_close: bool


def match_of(group: Group, matched: Sequence[Group], norms: Norms) -> Match:
    drawn = np.array(matched)
    norm, theirs = norms[list(group)].mean(), norms[drawn].mean(1)
    gap = float(np.abs(theirs - norm).mean() / norms.std()) if np.ptp(norms) > 0 else 0.0
    overlap = float(np.isin(drawn, group).mean())
    outweighs = gap > 0 and rank_p(norm, theirs) <= ALPHA
    is_close = gap <= _CLOSE_GAP and overlap <= _MOST_OVERLAP and not outweighs
    return Match(float(theirs.mean() / norm) if norm > 0 else np.nan, gap, overlap, is_close)


def verdict(rank: float, groups: int, kind: str, harms: bool = True) -> str:
    """On a group of which `rank - 1` among `groups` of some `kind` did at least as much harm.

    Fewer than 99 groups settle it only if the rest, whatever they did, could not make it pass.
    Some group always ranks first, so a low rank counts only if the group `harms` the model.
    """
    if rank > ALPHA * (max(groups, VERDICT_GROUPS) + 1):
        return f"no more than {kind} groups"
    if groups < VERDICT_GROUPS:
        return INCONCLUSIVE
    return f"hurts more than {kind} groups" if harms else NO_HARM


def _group(units: NDArray[np.int64]) -> Group:
    return tuple(sorted(units.tolist()))
