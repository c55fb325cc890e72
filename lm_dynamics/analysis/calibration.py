"""A network on a text: the state that every run starts from, and the scale of each unit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.analysis.passages import Ids, Sample
from lm_dynamics.errors import DataError
from lm_dynamics.measures.devices import float64_device
from lm_dynamics.models.cells import State
from lm_dynamics.models.network import Network
from lm_dynamics.models.precision import measuring

_TRACED_TOKENS = 1000  # every gate of each is held at once
_ROUNDING = 1e-6  # a unit that varies by less than this share of its mean is constant


@dataclass(frozen=True)
class Calibration:
    """Lists are by layer, and their tensors (width,)."""

    network: Network
    state: str  # the name of the state that is mapped
    start: list[State]  # of a batch of one
    mean: list[Tensor]
    deviation: list[Tensor]  # 0 for a constant unit
    mean_gate: list[Tensor]  # NaN for a cell that has no memory gate

    def z_scores(self, layer: int, values: Tensor) -> Tensor:
        """(..., width) of the mapped state. A constant unit is always 0."""
        deviation = self.deviation[layer]
        return (values - self.mean[layer]).mul_(torch.where(deviation > 0, 1 / deviation, 0.0))

    def gate_timescales(self) -> NDArray[np.float64]:
        """Mahto et al.'s -1 / ln(mean gate) for the units of all layers, in order."""
        timescales = -1 / torch.cat(self.mean_gate).log()
        return torch.where(timescales.isfinite(), timescales, torch.nan).cpu().numpy()


def repeated(states: Sequence[State], batch: int) -> list[State]:
    return [tuple(part.expand(batch, -1) for part in state) for state in states]


def warmed_up(network: Network, warmup: Ids) -> list[State]:
    if len(warmup) == 0:
        return network.zero_state(1)
    with measuring(network):
        return network.forward(torch.as_tensor(warmup, device=network.device)[:, None])[1]


def calibrate(network: Network, sample: Sample, state: str) -> Calibration:
    start = warmed_up(network, sample.warmup)
    with measuring(network):
        moments = _moments(network, start, sample.passages, state)
    if not all(layer[:2].isfinite().all() for layer in moments):
        raise DataError(
            "this model's states overflow on the text, so its units have no timescales.\n"
            "Analyse a checkpoint from before its training diverged."
        )
    means, deviations = [], []
    for mean, square, _ in moments:
        deviation = (square - mean**2).clamp(min=0).sqrt()
        means.append(mean.float().to(network.device))
        deviation = torch.where(deviation > _ROUNDING * mean.abs(), deviation, 0.0)
        deviations.append(deviation.float().to(network.device))
    return Calibration(network, state, start, means, deviations, [m[2] for m in moments])


def painted_passage(calibration: Calibration, ids: Ids) -> dict[str, NDArray[np.float16]]:
    """Every unit's z-scored state after each of `ids`, as activations.npz holds it."""
    network = calibration.network
    with measuring(network):
        inputs = network.embed(torch.as_tensor(ids, device=network.device)[:, None])
        traces, _ = network.trace(inputs, calibration.start)
    scores = (calibration.z_scores(n, t[calibration.state][:, 0]) for n, t in enumerate(traces))
    largest = torch.finfo(torch.float16).max
    return {
        f"state_{layer}": z.clamp(-largest, largest).half().cpu().numpy()
        for layer, z in enumerate(scores)
    }


def _moments(network: Network, start: list[State], passages: Ids, state: str) -> list[Tensor]:
    """By layer, the mean state, its mean square and the mean memory gate: (3, width)."""
    ids = torch.as_tensor(passages.T, device=network.device)
    states = repeated(start, len(passages))
    device = float64_device(network.device)
    sums = [torch.zeros(3, c.width, dtype=torch.float64, device=device) for c in network.cells]
    for window in ids.split(max(1, _TRACED_TOKENS // len(passages))):
        traces, states = network.trace(network.embed(window), states)
        for total, cell, trace in zip(sums, network.cells, traces, strict=True):
            values = trace[state].to(device).double()
            total[0] += values.sum((0, 1))
            total[1] += values.square().sum((0, 1))
            if gate := cell.memory_gate:
                total[2] += trace[gate].to(device).sum((0, 1), dtype=torch.float64)
            else:
                total[2] = torch.nan
    return [total / passages.size for total in sums]
