"""LSTMs and GRUs as other people define them: with hard gates, a projection or an early reset."""

from functools import partial

import torch
from torch import Tensor, nn

from lm_dynamics.models.arithmetic import linear, strict_float32
from lm_dynamics.models.recurrent.cells import GRU, LSTM, Cell, Gates, State
from lm_dynamics.models.settings import GateActivation

_HARD_SLOPES = {"hard_sigmoid_keras2": 1 / 5, "hard_sigmoid_keras3": 1 / 6}


def _gate(x: Tensor, activation: GateActivation) -> Tensor:
    if activation == "sigmoid":
        return x.sigmoid()
    return (x * _HARD_SLOPES[activation] + 0.5).clamp(0, 1)


class VariantLSTM(LSTM):
    """With a `proj_size`, a linear map narrows its output, both for itself and for the next layer.

    Its units are still the memory cells. So `hidden` is their output before that map, which is
    where they are ablated, and the map is part of their connections.
    """

    def __init__(self, input_size: int, width: int, gates: GateActivation, proj_size: int) -> None:
        Cell.__init__(self, input_size, width)
        self.rnn = nn.LSTM(input_size, width, proj_size=proj_size)
        self._squash = partial(_gate, activation=gates)

    @property
    def narrowing(self) -> Tensor | None:
        return self._weight("weight_hr") if self.rnn.proj_size else None

    def recur(self, hidden: Tensor) -> Tensor:
        return super().recur(self.passed_on(hidden))

    def gate_weights(self) -> dict[str, Tensor]:
        weights, narrowing = super().gate_weights(), self.narrowing
        if narrowing is None:
            return weights
        with strict_float32(narrowing.device):
            return {gate: weight @ narrowing.detach() for gate, weight in weights.items()}

    def gate_factors(self) -> tuple[Tensor, Tensor] | None:
        if self.narrowing is None:
            return None
        return torch.stack([*super().gate_weights().values()]), self.narrowing.detach()


class VariantGRU(GRU):
    """Without `reset_after`, the reset gate scales the state before its matrix, as in Cho et al."""

    def __init__(self, input_size: int, width: int, gates: GateActivation, reset_after: bool):
        super().__init__(input_size, width)
        self.gate_activation, self.reset_after = gates, reset_after

    def step(self, x: Tensor, state: State) -> tuple[State, Gates]:
        (hidden,) = state
        sizes = [2 * self.width, self.width]
        input_gates, input_n = x.split(sizes, dim=-1)
        weights, biases = (self._weight(name).split(sizes) for name in ("weight_hh", "bias_hh"))
        summed = input_gates + linear(hidden, weights[0], biases[0])
        r, z = _gate(summed, self.gate_activation).chunk(2, dim=-1)
        if self.reset_after:
            n = torch.tanh(input_n + r * linear(hidden, weights[1], biases[1]))
        else:
            n = torch.tanh(input_n + linear(r * hidden, weights[1], biases[1]))
        return (z * hidden + (1 - z) * n,), {"reset": r, "update": z, "candidate": n}
