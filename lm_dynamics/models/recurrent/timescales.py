"""Setting units' timescales through their gates' biases (Tallec & Ollivier 2018).

With no input, a unit whose memory gate has the bias b keeps sigmoid(b) of its state at each step.
The state falls by a factor of e in T steps if b = -ln(exp(1/T) - 1).
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.core.errors import SettingError
from lm_dynamics.models.recurrent.cells import CELLS, Cell, FusedCell
from lm_dynamics.models.settings import Timescales

_SHAPE = 0.56  # of Mahto et al.'s (2021) inverse gamma, with which a layer decays as a power law


def unit_timescales(entry: Timescales, width: int) -> NDArray[np.float64]:
    """A distribution gives its evenly spaced quantiles, so that every seed has the same ones."""
    if isinstance(entry, tuple):
        return np.resize(np.array(entry, np.float64), width)
    from scipy.special import gammainccinv

    return np.asarray(1 / gammainccinv(_SHAPE, (np.arange(width) + 0.5) / width))


def check_cell(kind: str) -> None:
    cell = CELLS[kind]
    if not issubclass(cell, FusedCell) or cell.memory_gate not in cell.blocks:
        raise SettingError(
            f"model.timescales sets the bias of a memory gate, which {kind} cells lack.\n"
            "Choose model.cell=lstm or gru, or leave it out."
        )


def gate_biases(cell: Cell) -> list[tuple[Tensor, slice, int]]:
    """The parts of its two bias vectors that set timescales, and the multiple of b in each."""
    assert isinstance(cell, FusedCell)
    signs = {cell.memory_gate: 1, "input": -1}
    return [
        (bias, slice(n * cell.width, (n + 1) * cell.width), signs[block] * share)
        for n, block in enumerate(cell.blocks)
        if block in signs
        for bias, share in zip(cell.rnn.all_weights[0][2:4], (1, 0), strict=True)
    ]


def set_timescales(cell: Cell, entry: Timescales) -> None:
    rates = 1 / unit_timescales(entry, cell.width)
    biases = torch.from_numpy(-rates - np.log(-np.expm1(-rates)))  # which cannot overflow
    for bias, part, multiple in gate_biases(cell):
        bias.data[part] = multiple * biases
