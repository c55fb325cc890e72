"""Each unit's mean and deviation on running text, and which units are dead."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.measures.covariance import float64_device
from lm_dynamics.models.protocol import Ids, Network
from lm_dynamics.models.units import UnitSpace

ROUNDING = 1e-6  # what float32 leaves uncertain, as a share of a value
_FAINTEST = 1e-4  # the least deviation of a live unit, in a layer whose values reach 1


class Activity(NamedTuple):
    """Of the units of one space. The tensors are float64."""

    mean: Tensor  # (coordinates,)
    deviation: Tensor  # (units,): the root mean square of the distance from the mean
    dead: NDArray[np.bool_]  # (units,)


def measure_activity(
    network: Network, passages: NDArray[np.int64], warmup: Ids, spaces: Sequence[UnitSpace]
) -> dict[UnitSpace, Activity]:
    """A unit is dead if it hardly varies in the second half of the passages.

    In the first half, even a unit that reads nothing may still be settling from its first state.
    """
    device, (count, length) = float64_device(network.device), passages.shape
    sums = {  # (power, whole or second half, coordinates)
        space: torch.zeros(2, 2, space.count * space.size, dtype=torch.float64, device=device)
        for space in spaces
    }
    for chunk in network.activations(passages, [space.site for space in spaces], prefix=warmup):
        parts = torch.stack([chunk.positions >= 0, chunk.positions >= length // 2])
        parts = parts.to(device).double()
        for space in sums:
            values = space.coordinates(chunk.values[space.site].to(device).double())
            sums[space] += torch.stack([parts @ values, parts @ values.square()])
    tokens = count * torch.tensor([[length], [length - length // 2]], device=device)
    return {space: _activity(space, *(total / tokens)) for space, total in sums.items()}


def _activity(space: UnitSpace, means: Tensor, squares: Tensor) -> Activity:
    whole, settled = space.by_unit((squares - means**2).clamp(min=0).sqrt())
    largest, level = space.by_unit(squares[1].sqrt()).max(), space.by_unit(means[1]).abs()
    floor = _FAINTEST * largest.clamp(max=1) + ROUNDING * level
    return Activity(means[0], whole, (settled <= floor).cpu().numpy())
