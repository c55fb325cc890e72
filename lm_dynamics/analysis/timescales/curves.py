"""How far each unit is from where it would be with the true context, token by token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.analysis.passages import Passages
from lm_dynamics.analysis.timescales.trials import Tokens, Trial
from lm_dynamics.errors import DataError
from lm_dynamics.measures.covariance import float64_device
from lm_dynamics.models.protocol import EMBEDDING, Ids, Network, Site, gathered
from lm_dynamics.progress import with_progress

_ROUNDING = 1e-6  # a unit that varies by less than this share of its mean is constant
# Trials are read in groups that have at most this many intact states. A large group repays only a
# model without positions, whose trials share their random contexts.
_INTACT_VALUES, _FEW_INTACT_VALUES = 2**24, 2**21


@dataclass(frozen=True)
class Calibration:
    """The scale of each mapped unit on a text. Dicts are by site, and their tensors (width,)."""

    network: Network
    warmup: Ids
    mean: dict[Site, Tensor]
    deviation: dict[Site, Tensor]  # 0 for a constant unit
    gate_timescales: NDArray[np.float64]  # of all layers' units, in order

    def z_scores(self, site: Site, values: Tensor) -> Tensor:
        """A constant unit is always 0."""
        deviation = self.deviation[site]
        return (values - self.mean[site]).mul_(torch.where(deviation > 0, 1 / deviation, 0.0))


@dataclass(frozen=True)
class Curves:
    """One layer's curves for each trial, averaged over its random contexts."""

    difference: NDArray[np.float32]  # (trials, units, positions)
    correlation: NDArray[np.float32]  # (trials, positions)

    def mean(self) -> NDArray[np.float64]:
        return self.difference.mean(0, dtype=np.float64)

    def error(self) -> NDArray[np.float64]:
        return self.difference.std(0, ddof=1) / np.sqrt(len(self.difference))


def calibrate(network: Network, passages: Passages, warmup: Ids, state: str) -> Calibration:
    """Measure the site `state` of every layer, and the memory gate, over `passages`."""
    sites, gates = ([s for s in network.sites if s.name == n] for n in (state, network.memory_gate))
    device = float64_device(network.device)
    sums = {
        s: torch.zeros(2, network.sites[s], dtype=torch.float64, device=device)
        for s in sites + gates
    }
    for chunk in network.activations(passages, sites + gates, prefix=warmup):
        for site, values in chunk.values.items():
            values = values.to(device).double()
            sums[site] += torch.stack([values.sum(0), values.square().sum(0)])
    means, deviations = {}, {}
    for site in sites:
        mean, square = moments = sums[site] / passages.size
        if not moments.isfinite().all():
            raise DataError(
                "this model's states overflow on the text, so its units have no timescales.\n"
                "Analyse a checkpoint from before its training diverged."
            )
        deviation = (square - mean**2).clamp(min=0).sqrt()
        deviation = torch.where(deviation > _ROUNDING * mean.abs(), deviation, 0.0)
        means[site], deviations[site] = (x.float().to(network.device) for x in (mean, deviation))
    timescales = np.full(sum(network.sites[site] for site in sites), np.nan)
    if gates:  # Mahto et al.'s -1 / ln(mean gate)
        found = -1 / (torch.cat([sums[gate][0] for gate in gates]) / passages.size).log()
        timescales = torch.where(found.isfinite(), found, torch.nan).cpu().numpy()
    return Calibration(network, warmup, means, deviations, timescales)


def measure_curves(calibration: Calibration, trials: Sequence[Trial], onset: int) -> list[Curves]:
    """By layer. Every context must have `onset` tokens or more."""
    if calibration.network.has_positions:
        _check_positions(calibration, trials)
    positions = onset + len(trials[0].shared)
    curves = [
        Curves(
            np.empty((positions, len(trials), len(mean)), np.float32).transpose(1, 2, 0),
            np.empty((positions, len(trials)), np.float32).T,
        )
        for mean in calibration.mean.values()
    ]
    most = _FEW_INTACT_VALUES if calibration.network.has_positions else _INTACT_VALUES
    size = max(1, most // (positions * sum(map(len, calibration.mean.values()))))
    firsts = range(0, len(trials), size)
    for first in with_progress(firsts, len(firsts), "Reading the trials"):
        part = slice(first, first + size)
        for whole, found in zip(curves, _curves(calibration, trials[part], onset), strict=True):
            whole.difference[part], whole.correlation[part] = found.difference, found.correlation
    return curves


def _check_positions(calibration: Calibration, trials: Sequence[Trial]) -> None:
    """If the first layer's input differed in the shared segment, that would be read as memory."""
    for trial in trials:
        contexts = [trial.context, *trial.random_contexts]
        rows = contexts, [trial.shared] * len(contexts)
        read = calibration.network.continuations(*rows, [EMBEDDING], 0, calibration.warmup[:1])
        inputs = gathered(read)[EMBEDDING].view(len(contexts), -1)
        if (inputs - inputs[0]).abs().max() > _ROUNDING * inputs[0].abs().max():
            raise DataError(
                "what this model's first block reads in the shared segment depends on the context, "
                "so a difference in its units need not be memory.\n"
                "Use a model whose embedding depends on a token and its position alone."
            )


def _curves(calibration: Calibration, trials: Sequence[Trial], onset: int) -> list[Curves]:
    network, sites = calibration.network, list(calibration.mean)
    shape = (onset + len(trials[0].shared), len(trials))

    def read(contexts: Sequence[Sequence[Tokens]]) -> Iterator[tuple[Site, Tensor, Tensor]]:
        """Given each trial's contexts: z-scores, and their flat places in (positions, trials)."""
        numbers = [number for number, own in enumerate(contexts) for _ in own]
        rows = [context for own in contexts for context in own], [trials[n].shared for n in numbers]
        trial = torch.tensor(numbers, device=network.device)
        for chunk in network.continuations(*rows, sites, onset, calibration.warmup):
            places = (chunk.positions + onset) * len(trials) + trial[chunk.rows]
            yield from ((s, places, calibration.z_scores(s, x)) for s, x in chunk.values.items())

    intact = {
        s: mean.new_zeros(shape[0] * shape[1], len(mean)) for s, mean in calibration.mean.items()
    }
    for site, places, z in read([(trial.context,) for trial in trials]):
        intact[site][places] = z
    difference = {site: torch.zeros_like(z) for site, z in intact.items()}
    correlation = {site: z.new_zeros(len(z)) for site, z in intact.items()}
    for site, places, z in read([trial.random_contexts for trial in trials]):
        true = intact[site].index_select(0, places)
        correlation[site].index_add_(0, places, _pearson(true, z))
        difference[site].index_add_(0, places, true.sub_(z).abs_())
    counts = intact[sites[0]].new_tensor([len(trial.random_contexts) for trial in trials])
    return [
        Curves(
            difference[site].view(*shape, -1).div_(counts[:, None]).permute(1, 2, 0).cpu().numpy(),
            (correlation[site].view(shape) / counts).T.cpu().numpy(),
        )
        for site in sites
    ]


def _pearson(a: Tensor, b: Tensor) -> Tensor:
    a, b = a - a.mean(1, keepdim=True), b - b.mean(1, keepdim=True)
    lengths = torch.linalg.vector_norm(a, dim=1) * torch.linalg.vector_norm(b, dim=1)
    return (a.mul_(b).sum(1) / lengths).clamp_(-1, 1)
