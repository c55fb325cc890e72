"""Each unit's mean and deviation on running text, and which units are dead."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.measures.covariance import float64_device
from lm_dynamics.models.protocol import Ids, Network, Site

ROUNDING = 1e-6  # what float32 leaves uncertain, as a share of a value
_FAINTEST = 1e-4  # the least deviation of a live unit, in a layer whose values reach 1


class Activity(NamedTuple):
    """One site's units. Each field is (width,), and the tensors are float64."""

    mean: Tensor
    deviation: Tensor
    dead: NDArray[np.bool_]


def measure_activity(
    network: Network, passages: NDArray[np.int64], warmup: Ids, sites: Sequence[Site]
) -> dict[Site, Activity]:
    """A unit is dead if it hardly varies in the second half of the passages.

    In the first half, even a unit that reads nothing may still be settling from its first state.
    """
    device, (count, length) = float64_device(network.device), passages.shape
    sums = {  # (power, whole or second half, width)
        site: torch.zeros(2, 2, network.sites[site], dtype=torch.float64, device=device)
        for site in sites
    }
    for chunk in network.activations(passages, sites, prefix=warmup):
        parts = torch.stack([chunk.positions >= 0, chunk.positions >= length // 2])
        parts = parts.to(device).double()
        for site, values in chunk.values.items():
            values = values.to(device).double()
            sums[site] += torch.stack([parts @ values, parts @ values.square()])
    tokens = count * torch.tensor([[length], [length - length // 2]], device=device)
    return {site: _activity(*(total / tokens)) for site, total in sums.items()}


def _activity(means: Tensor, squares: Tensor) -> Activity:
    whole, settled = (squares - means**2).clamp(min=0).sqrt()
    floor = _FAINTEST * squares[1].max().sqrt().clamp(max=1) + ROUNDING * means[1].abs()
    return Activity(means[0], whole, (settled <= floor).cpu().numpy())
