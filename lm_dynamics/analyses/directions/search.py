"""Finding a network's directions on some trials, and measuring them on others."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.core.progress import with_progress
from lm_dynamics.measures.covariance import float64_device
from lm_dynamics.measures.directions import slow_directions
from lm_dynamics.models.protocol import Ids, Network, gathered
from lm_dynamics.models.units import Directions, Site, UnitSpace
from lm_dynamics.pipeline.passages import Text
from lm_dynamics.pipeline.trials import Trial

_INTACT_VALUES, _MOMENT_VALUES = 2**23, 2**26  # held at once; with more, there are several readings
_FAINTEST = 1e-4  # of a dimension's deviation: a smaller difference is rounding


class Search(NamedTuple):
    """What was found at one site. The units of `space` are the slow, the fast, then dimensions."""

    space: Directions
    kinds: NDArray[np.str_]  # of each unit: `slow`, `fast` or `dimension`

    def part(self, *kinds: str) -> Directions:
        chosen = np.flatnonzero(np.isin(self.kinds, kinds)).tolist()
        return Directions(self.space.site, self.space.vectors[chosen], self.space.writes[chosen])


def differences(
    network: Network, trials: Sequence[Trial], sites: Sequence[Site], onset: int, warmup: Ids
) -> Iterator[tuple[Site, Tensor, Tensor, Tensor]]:
    """Intact less random, in chunks: the site, the rows' trials and positions, and the rows."""
    length = onset + len(trials[0].shared)
    size = max(1, _INTACT_VALUES // (length * sum(network.sites[site] for site in sites)))
    firsts = range(0, len(trials), size)
    for first in with_progress(firsts, len(firsts), "Reading the trials for directions"):
        some = trials[first : first + size]
        true = [t.context for t in some], [t.shared for t in some]
        intact = gathered(network.continuations(*true, sites, onset, warmup))
        numbers = [n for n, trial in enumerate(some) for _ in trial.random_contexts]
        rows = list(chain(*(t.random_contexts for t in some))), [some[n].shared for n in numbers]
        owners = torch.tensor(numbers, device=network.device)
        for chunk in network.continuations(*rows, sites, onset, warmup):
            trial, position = owners[chunk.rows], chunk.positions + onset
            for site, x in chunk.values.items():
                yield site, first + trial, position, intact[site][trial * length + position] - x


def search(
    network: Network, text: Text, trials: Sequence[Trial], sites: Sequence[Site], count: int
) -> dict[Site, Search]:
    """Up to `count` of each kind at each site. One in which nothing differs is left out."""
    found, device, onset = {}, float64_device(network.device), text.plan.onset
    spaces = {site: UnitSpace(site, network.sites[site]) for site in sites}
    activity = text.activity(network, list(spaces.values()))
    size = max(1, _MOMENT_VALUES // max(2 * space.count**2 for space in spaces.values()))
    for some in (sites[n : n + size] for n in range(0, len(sites), size)):
        # (before or after the onset, width), and the moments' (before or after, width, width)
        sizes = {
            s: torch.zeros(2, spaces[s].count, dtype=torch.double, device=device) for s in some
        }
        moments = {site: torch.diag_embed(zeros) for site, zeros in sizes.items()}
        for site, _, position, rows in differences(network, trials, some, onset, text.warmup):
            for side, chosen in enumerate((position < onset, position >= onset)):
                part = rows[chosen].to(device).double()
                moments[site][side].addmm_(part.T, part)
                sizes[site][side] += part.abs().sum(0)
        pairs = sum(len(trial.random_contexts) for trial in trials)
        for site in some:
            before, after = moments.pop(site).cpu() / pairs
            before, (_, deviation, dead) = before / onset, activity[spaces[site]]
            live = (before.diagonal().sqrt() > _FAINTEST * deviation.cpu()) & ~torch.tensor(dead)
            if live.any():
                areas = torch.where(live, (sizes[site][1] / sizes[site][0]).cpu(), -1)
                dimensions = areas.argsort(descending=True, stable=True)[: live.sum()]
                directions = slow_directions(before, after, live)
                found[site] = _ends(site, *directions, dimensions[:count], count, network.device)
    return found


def _ends(
    site: Site,
    vectors: Tensor,
    writes: Tensor,
    dimensions: Tensor,
    count: int,
    device: torch.device,
) -> Search:
    rank, width = vectors.shape
    slow, fast = range(min(count, (rank + 1) // 2)), range(rank - min(count, rank // 2), rank)
    single = torch.nn.functional.one_hot(dimensions, width)
    parts = (torch.cat([x[[*slow, *fast]], single]).float().to(device) for x in (vectors, writes))
    kinds = np.repeat(["slow", "fast", "dimension"], [len(slow), len(fast), len(single)])
    return Search(Directions(site, *parts), kinds)


def curves_of(
    network: Network, text: Text, trials: Sequence[Trial], found: Mapping[Site, Search]
) -> dict[Site, NDArray[np.float64]]:
    """Each unit's mean |intact - random| in each trial: (trials, units, positions)."""
    onset = text.plan.onset
    shape = len(trials), onset + len(trials[0].shared)
    sums = {s: torch.zeros(shape[0] * shape[1], each.space.count) for s, each in found.items()}
    read = differences(network, trials, list(found), onset, text.warmup) if found else ()
    for site, trial, position, rows in read:
        sizes = found[site].space.coordinates(rows).abs()
        sums[site].index_add_(0, (trial * shape[1] + position).cpu(), sizes.cpu())
    counts = np.array([len(trial.random_contexts) for trial in trials], float)[:, None, None]
    return {site: total.view(*shape, -1).mT.numpy() / counts for site, total in sums.items()}
