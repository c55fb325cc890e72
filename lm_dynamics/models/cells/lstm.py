"""The long short-term memory cell."""

from torch import Tensor, nn

from lm_dynamics.models.cells.base import Cell, Gates, State


class LSTM(Cell):
    kind = "lstm"
    blocks = ("input", "forget", "candidate", "output")
    connection_gates = ("input", "forget")
    memory_gate = "forget"
    state_names = ("hidden", "cell")

    @staticmethod
    def fused(input_size: int, width: int) -> nn.RNNBase:
        return nn.LSTM(input_size, width)

    def step(self, projected: Tensor, state: State) -> tuple[State, Gates]:
        hidden, cell = state
        i, f, g, o = self.recur(hidden).add_(projected).chunk(4, dim=-1)
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        cell = (f * cell).addcmul_(i, g)
        return (o * cell.tanh(), cell), {"input": i, "forget": f, "candidate": g, "output": o}
