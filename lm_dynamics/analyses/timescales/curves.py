"""How far each unit is from where it would be with the true context, token by token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from math import ceil

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.core.errors import DataError
from lm_dynamics.models.arithmetic import add_rows
from lm_dynamics.models.cores import workers
from lm_dynamics.models.protocol import Ids, Network, gathered
from lm_dynamics.models.units import EMBEDDING, Site, UnitSpace
from lm_dynamics.pipeline.passages import ROUNDING, Text, spaces_named
from lm_dynamics.pipeline.trials import Tokens, Trial

# Trials are read in groups that have at most this many intact states. A large group repays only a
# model without positions, whose trials share their random contexts.
_INTACT_VALUES, _FEW_INTACT_VALUES = 2**24, 2**21


@dataclass(frozen=True)
class Calibration:
    """The scale of each mapped unit on a text. Each layer has one site."""

    network: Network
    warmup: Ids
    spaces: dict[Site, UnitSpace]
    mean: dict[Site, Tensor]  # (coordinates,)
    deviation: dict[Site, Tensor]  # (units,), and 0 for a dead unit
    gate_timescales: NDArray[np.float64]  # of all layers' units, in order

    def z_scores(self, site: Site, x: Tensor) -> Tensor:
        """The coordinates of the site's activations `x`. A dead unit's are always 0."""
        space, deviation = self.spaces[site], self.deviation[site]
        scale = space.by_coordinate(torch.where(deviation > 0, 1 / deviation, 0.0))
        return (space.coordinates(x) - self.mean[site]).mul_(scale)


@dataclass(frozen=True)
class Curves:
    """One layer's curves for each trial, averaged over its random contexts."""

    difference: NDArray[np.float32]  # (trials, units, positions)
    correlation: NDArray[np.float32]  # (trials, positions)
    dead: NDArray[np.bool_] | bool = False  # (units,)
    layer: int = 0

    def mean(self) -> NDArray[np.float64]:
        return self.difference.mean(0, dtype=np.float64)

    def error(self) -> NDArray[np.float64]:
        return self.difference.std(0, ddof=1) / np.sqrt(len(self.difference))


def calibrate(network: Network, text: Text, units: str | Sequence[UnitSpace]) -> Calibration:
    """Of some spaces on the text's sample, or of every layer's site of that name, with its gate."""
    spaces = spaces_named(network, units) if isinstance(units, str) else units
    timescales = text.gate_timescales(network, spaces)
    activity, means, deviations = text.activity(network, spaces), {}, {}
    by_site = {space.site: space for space in spaces}
    for site, space in by_site.items():
        mean, deviation, dead = activity[space]
        if not deviation.isfinite().all():
            raise DataError(
                "this model's states overflow on the text, so its units have no timescales.\n"
                "Analyse a checkpoint from before its training diverged."
            )
        deviation = deviation.masked_fill(torch.as_tensor(dead, device=deviation.device), 0)
        means[site], deviations[site] = (x.float().to(network.device) for x in (mean, deviation))
    return Calibration(network, text.warmup, by_site, means, deviations, timescales)


def measure_curves(calibration: Calibration, trials: Sequence[Trial], onset: int) -> list[Curves]:
    """By layer. Every context must have `onset` tokens or more."""
    positions = onset + len(trials[0].shared)
    curves = [
        Curves(
            np.empty((positions, len(trials), len(deviation)), np.float32).transpose(1, 2, 0),
            np.empty((positions, len(trials)), np.float32).T,
            dead=(deviation == 0).cpu().numpy(),
            layer=site.layer,
        )
        for site, deviation in calibration.deviation.items()
    ]
    most = _FEW_INTACT_VALUES if calibration.network.has_positions else _INTACT_VALUES
    network, values = calibration.network, positions * sum(map(len, calibration.mean.values()))
    at_once = workers(network.device)
    groups = at_once * ceil(len(trials) / max(at_once, most // values))
    size = ceil(len(trials) / groups)

    def read(first: int) -> None:
        part = slice(first, first + size)
        if network.has_positions:
            _check_positions(calibration, trials[part])
        for layer, arrays in zip(curves, _curves(calibration, trials[part], onset), strict=True):
            layer.difference[part], layer.correlation[part] = (x.cpu().numpy() for x in arrays)

    network.side_by_side(read, range(0, len(trials), size), "Reading the trials")
    return curves


def _check_positions(calibration: Calibration, trials: Sequence[Trial]) -> None:
    """If the first layer's input differed in the shared segment, that would be read as memory."""
    for trial in trials:
        contexts = [trial.context, *trial.random_contexts]
        rows = contexts, [trial.shared] * len(contexts)
        read = calibration.network.continuations(*rows, [EMBEDDING], 0, calibration.warmup[:1])
        inputs = gathered(read)[EMBEDDING].view(len(contexts), -1)
        if (inputs - inputs[0]).abs().max() > ROUNDING * inputs[0].abs().max():
            raise DataError(
                "what this model's first block reads in the shared segment depends on the context, "
                "so a difference in its units need not be memory.\n"
                "Use a model whose embedding depends on a token and its position alone."
            )


def _curves(
    calibration: Calibration, trials: Sequence[Trial], onset: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """By layer, the `difference` and `correlation` of `Curves`."""
    network, spaces = calibration.network, calibration.spaces
    shape = (onset + len(trials[0].shared), len(trials))

    def read(contexts: Sequence[Sequence[Tokens]]) -> Iterator[tuple[Site, Tensor, Tensor]]:
        """Given each trial's contexts: z-scores, and their flat places in (positions, trials)."""
        numbers = [number for number, some in enumerate(contexts) for _ in some]
        rows, shared = list(chain(*contexts)), [trials[n].shared for n in numbers]
        trial = torch.tensor(numbers, device=network.device)
        for chunk in network.continuations(rows, shared, list(spaces), onset, calibration.warmup):
            places = (chunk.positions + onset) * len(trials) + trial[chunk.rows]
            yield from ((s, places, calibration.z_scores(s, x)) for s, x in chunk.values.items())

    intact = {s: x.new_zeros(shape[0] * shape[1], len(x)) for s, x in calibration.mean.items()}
    for site, places, z in read([(trial.context,) for trial in trials]):
        intact[site][places] = z
    difference = {site: z.new_zeros(len(z), spaces[site].count) for site, z in intact.items()}
    correlation = {site: z.new_zeros(len(z)) for site, z in intact.items()}
    deviations = {s: spaces[s].by_coordinate(d) for s, d in calibration.deviation.items()}
    live = {s: slice(None) if d.all() else d > 0 for s, d in deviations.items()}
    for site, places, z in read([trial.random_contexts for trial in trials]):
        true = intact[site].index_select(0, places)
        add_rows(correlation[site], places, _pearson(true[:, live[site]], z[:, live[site]]))
        add_rows(difference[site], places, spaces[site].by_unit(true.sub_(z)).abs_())
    counts = torch.tensor([len(trial.random_contexts) for trial in trials], device=network.device)
    for site in spaces:
        mean = difference[site].view(*shape, -1).div_(counts[:, None])
        yield mean.permute(1, 2, 0), (correlation[site].view(shape) / counts).T


def _pearson(a: Tensor, b: Tensor) -> Tensor:
    a, b = a - a.mean(1, keepdim=True), b - b.mean(1, keepdim=True)
    lengths = torch.linalg.vector_norm(a, dim=1) * torch.linalg.vector_norm(b, dim=1)
    return (a.mul_(b).sum(1) / lengths).clamp_(-1, 1)
