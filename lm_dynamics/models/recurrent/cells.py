"""One layer of a recurrent network: what a cell must provide, and PyTorch's four."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from lm_dynamics.core.errors import SettingError
from lm_dynamics.models.arithmetic import linear

State = tuple[Tensor, ...]
"""One (batch, width) tensor for each of a cell's `state_names`. The first is its output."""
Gates = dict[str, Tensor]

CELLS: dict[str, type["Cell"]] = {}


class Cell(nn.Module, ABC):
    """A subclass needs a `kind`, its weights and `step`. `model.cell=KIND` then trains it.

    >>> class Leaky(lm_dynamics.Cell):
    ...     kind, memory_gate = "leaky", "keep"
    ...
    ...     def __init__(self, input_size, width):
    ...         super().__init__(input_size, width)
    ...         self.mix = nn.Linear(input_size + width, 2 * width)
    ...
    ...     def step(self, x, state):
    ...         keep, new = self.mix(torch.cat([x, state[0]], -1)).chunk(2, -1)
    ...         keep = keep.sigmoid()
    ...         return (keep * state[0] + (1 - keep) * new.tanh(),), {"keep": keep}
    >>> state, gates = Leaky(4, 8).step(torch.ones(1, 4), (torch.zeros(1, 8),))
    >>> gates["keep"].shape
    torch.Size([1, 8])
    """

    kind: ClassVar[str]
    state_names: ClassVar[tuple[str, ...]] = ("hidden",)
    """The parts of its state. The first is its output, and the last is mapped by default."""
    memory_gate: ClassVar[str | None] = None
    """The gate that gives the share of the old state that is kept, if there is one."""

    def __init_subclass__(cls) -> None:
        if "kind" not in vars(cls):
            return
        taken = CELLS.get(cls.kind, cls)
        # The same class is defined again when a notebook's cell or a user's file is run twice.
        if (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
            raise SettingError(
                f"{cls.__name__} takes the kind {cls.kind!r}, which belongs to {taken.__name__}.\n"
                "Give it a kind of its own."
            )
        CELLS[cls.kind] = cls

    def __init__(self, input_size: int, width: int) -> None:
        super().__init__()
        self.width = width

    @abstractmethod
    def step(self, x: Tensor, state: State) -> tuple[State, Gates]:
        """Read one token, and give the new state and any gates, each (batch, width).

        `x` is `project` of the layer's input. Neither argument may be changed in place.
        """

    def project(self, x: Tensor) -> Tensor:
        """Optional: the work on the input that needs no state. It is done for all steps at once."""
        return x

    @property
    def narrowing(self) -> Tensor | None:
        """The matrix that its output goes through, in an LSTM with a `proj_size`."""
        return None

    def passed_on(self, output: Tensor) -> Tensor:
        """What the next layer reads."""
        return output if self.narrowing is None else linear(output, self.narrowing)

    def gate_weights(self) -> dict[str, Tensor]:
        """Optional, for connectivity: by gate, the (target, source) hidden-to-gate weights."""
        return {}

    @classmethod
    def count_parameters(cls, input_size: int, width: int) -> int:
        """It allocates nothing, so that a model that is too large can be refused."""
        with torch.device("meta"):
            return sum(weight.numel() for weight in cls(input_size, width).parameters())


class FusedCell(Cell):
    """A cell whose weights are in one of PyTorch's modules, which reads a whole sequence faster."""

    blocks: ClassVar[tuple[str, ...]]  # the row blocks of the weights, in PyTorch's order
    connection_gates: ClassVar[tuple[str, ...]]  # the blocks that count as projections

    def __init__(self, input_size: int, width: int) -> None:
        super().__init__(input_size, width)
        self.rnn = self.fused(input_size, width)

    @staticmethod
    @abstractmethod
    def fused(input_size: int, width: int) -> nn.RNNBase:
        """The one-layer module."""

    @property
    def is_fused(self) -> bool:
        """False for a subclass that changes `step` or `project`, as the module then differs."""
        kind = type(self)
        built_in = next(base for base in kind.__mro__ if "fused" in vars(base))
        return all(getattr(kind, n) is getattr(built_in, n) for n in ("step", "project", "recur"))

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """(time, batch, input) -> (time, batch, width), and the state after the last token."""
        layered = tuple(part[None].contiguous() for part in state)
        outputs, last = self.rnn(x, layered if len(layered) > 1 else layered[0])
        return outputs, tuple(part[0] for part in (last if len(layered) > 1 else (last,)))

    def project(self, x: Tensor) -> Tensor:
        return linear(x, self._weight("weight_ih"), self._weight("bias_ih"))

    def recur(self, hidden: Tensor) -> Tensor:
        """The previous output's share of every block."""
        return linear(hidden, self._weight("weight_hh"), self._weight("bias_hh"))

    def gate_weights(self) -> dict[str, Tensor]:
        blocks = self._weight("weight_hh").detach().chunk(len(self.blocks))
        return {gate: blocks[self.blocks.index(gate)] for gate in self.connection_gates}

    @classmethod
    def count_parameters(cls, input_size: int, width: int) -> int:
        if cls.__init__ is not FusedCell.__init__:  # it may add weights
            return super().count_parameters(input_size, width)
        return len(cls.blocks) * width * (input_size + width + 2)

    def _weight(self, name: str) -> Tensor:
        weight: Tensor = getattr(self.rnn, f"{name}_l0")
        return weight


class LSTM(FusedCell):
    kind = "lstm"
    blocks = ("input", "forget", "candidate", "output")
    connection_gates = ("input", "forget")
    memory_gate = "forget"
    state_names = ("hidden", "cell")
    fused = staticmethod(nn.LSTM)
    _squash: Callable[[Tensor], Tensor] = staticmethod(torch.sigmoid)

    def step(self, x: Tensor, state: State) -> tuple[State, Gates]:
        hidden, cell = state
        i, f, g, o = self.recur(hidden).add_(x).chunk(4, dim=-1)
        i, f, g, o = self._squash(i), self._squash(f), g.tanh(), self._squash(o)
        cell = (f * cell).addcmul_(i, g)
        return (o * cell.tanh(), cell), {"input": i, "forget": f, "candidate": g, "output": o}


class GRU(FusedCell):
    """As PyTorch defines it: the update gate keeps the old state."""

    kind = "gru"
    blocks = ("reset", "update", "candidate")
    connection_gates = ("update",)
    memory_gate = "update"
    fused = staticmethod(nn.GRU)

    def step(self, x: Tensor, state: State) -> tuple[State, Gates]:
        (hidden,) = state
        input_r, input_z, input_n = x.chunk(3, dim=-1)
        hidden_r, hidden_z, hidden_n = self.recur(hidden).chunk(3, dim=-1)
        r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
        n = (input_n + r * hidden_n).tanh()
        return (z * hidden + (1 - z) * n,), {"reset": r, "update": z, "candidate": n}


class TanhRNN(FusedCell):
    """A plain RNN has no gates, so connectivity reads its one recurrent matrix."""

    kind = "rnn_tanh"
    blocks = connection_gates = ("candidate",)
    fused = staticmethod(nn.RNN)

    def step(self, x: Tensor, state: State) -> tuple[State, Gates]:
        return ((x + self.recur(state[0])).tanh(),), {}


class ReluRNN(FusedCell):
    kind = "rnn_relu"
    blocks = connection_gates = ("candidate",)

    @staticmethod
    def fused(input_size: int, width: int) -> nn.RNNBase:
        return nn.RNN(input_size, width, nonlinearity="relu")

    def step(self, x: Tensor, state: State) -> tuple[State, Gates]:
        return ((x + self.recur(state[0])).relu(),), {}
