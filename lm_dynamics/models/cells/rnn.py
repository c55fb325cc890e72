"""Plain recurrent cells. They have no gates, so their one block stands in for them."""

from torch import Tensor, nn

from lm_dynamics.models.cells.base import Cell, Gates, State


class TanhRNN(Cell):
    kind = "rnn_tanh"
    blocks = connection_gates = ("candidate",)

    @staticmethod
    def fused(input_size: int, width: int) -> nn.RNNBase:
        return nn.RNN(input_size, width)

    def step(self, projected: Tensor, state: State) -> tuple[State, Gates]:
        return ((projected + self.recur(state[0])).tanh(),), {}


class ReluRNN(Cell):
    kind = "rnn_relu"
    blocks = connection_gates = ("candidate",)

    @staticmethod
    def fused(input_size: int, width: int) -> nn.RNNBase:
        return nn.RNN(input_size, width, nonlinearity="relu")

    def step(self, projected: Tensor, state: State) -> tuple[State, Gates]:
        return ((projected + self.recur(state[0])).relu(),), {}
