"""The gated recurrent unit, as PyTorch defines it: the update gate keeps the old state."""

from torch import Tensor, nn

from lm_dynamics.models.cells.base import Cell, Gates, State


class GRU(Cell):
    kind = "gru"
    blocks = ("reset", "update", "candidate")
    connection_gates = ("update",)
    memory_gate = "update"

    @staticmethod
    def fused(input_size: int, width: int) -> nn.RNNBase:
        return nn.GRU(input_size, width)

    def step(self, projected: Tensor, state: State) -> tuple[State, Gates]:
        (hidden,) = state
        input_r, input_z, input_n = projected.chunk(3, dim=-1)
        hidden_r, hidden_z, hidden_n = self.recur(hidden).chunk(3, dim=-1)
        r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
        n = (input_n + r * hidden_n).tanh()
        return (z * hidden + (1 - z) * n,), {"reset": r, "update": z, "candidate": n}
