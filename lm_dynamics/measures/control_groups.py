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
Units = NDArray[np.int64]
Norms = NDArray[np.float64]  # of each unit's outgoing weights; NaN for a dead unit

VERDICT_GROUPS = 99  # among so many, a verdict is that of a rank from 1 to 5
ROUND = 20  # groups that are read at once; fewer cannot show any rank to be unusual
INCONCLUSIVE, NO_HARM = "inconclusive", "no clear harm"
MOST_OVERLAP = 0.5  # a control that shares more with its group is mostly that group
_BAND = 10  # units of neighbouring norm that may stand in for each other
_CLOSE_GAP = 0.25  # standard deviations of the layer's norms


def random_groups(size: int, among: Units, count: int, rng: np.random.Generator) -> list[Group]:
    """None if there are too few units to draw from."""
    is_possible = 0 < size <= len(among)
    return [_group(rng.choice(among, size, replace=False)) for _ in range(count) if is_possible]


def matched_groups(group: Group, norms: Norms, count: int, rng: np.random.Generator) -> list[Group]:
    """Groups that have as many units as `group` in each band of neighbouring norms."""
    # A group of one or two needs wide bands, or too many of the draws would be the group itself.
    size = max(_BAND, ceil(VERDICT_GROUPS ** (1 / len(group))))
    live = np.flatnonzero(~np.isnan(norms))
    order = live[np.lexsort([rng.random(len(live)), norms[live]])]
    bands = np.array_split(order, max(1, len(live) // size))
    taken = [(band, n) for band in bands if (n := np.isin(band, group).sum())]
    return [
        _group(np.concatenate([rng.choice(band, n, replace=False) for band, n in taken]))
        for _ in range(count)
    ]


class Match(NamedTuple):
    """How well some groups match one group's outgoing norms."""

    norm_ratio: float = np.nan  # their mean norm over the group's
    norm_gap: float = np.nan  # their mean absolute difference, in the layer's standard deviations
    overlap: float = np.nan  # the mean share of their units that are the group's own
    is_matched: bool = False


def match_of(group: Group, matched: Sequence[Group], norms: Norms) -> Match:
    drawn, live = np.array(matched), norms[~np.isnan(norms)]
    norm, theirs = norms[list(group)].mean(), norms[drawn].mean(1)
    gap = float(np.abs(theirs - norm).mean() / live.std()) if np.ptp(live) > 0 else 0.0
    overlap = float(np.isin(drawn, group).mean())
    outweighs = gap > 0 and rank_p(norm, theirs) <= ALPHA
    is_close = gap <= _CLOSE_GAP and overlap <= MOST_OVERLAP and not outweighs
    return Match(float(theirs.mean() / norm) if norm > 0 else np.nan, gap, overlap, is_close)


def fails(rank: float, groups: int) -> bool:
    """Whether that rank is too low to pass, however many more groups are read, up to 99."""
    return rank > ALPHA * (max(groups, VERDICT_GROUPS) + 1)


def verdict(rank: float, groups: int, kind: str, harms: bool = True) -> str:
    """On a group of which `rank - 1` among `groups` of some `kind` did at least as much harm.

    Fewer than 99 groups settle it only if the rest, whatever they did, could not make it pass.
    Some group always ranks first, so a low rank counts only if the group `harms` the model.
    """
    if fails(rank, groups):
        return f"no more than {kind} groups"
    if groups < VERDICT_GROUPS:
        return INCONCLUSIVE
    return f"hurts more than {kind} groups" if harms else NO_HARM


def _group(units: Units) -> Group:
    return tuple(sorted(units.tolist()))
