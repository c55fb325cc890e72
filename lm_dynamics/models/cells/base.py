"""What every kind of cell offers."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor, nn

from lm_dynamics.errors import SettingError
from lm_dynamics.models.matmul import linear

State = tuple[Tensor, ...]
"""One (batch, width) tensor for each of a cell's `state_names`; the first is its output."""
Gates = dict[str, Tensor]

CELLS: dict[str, type["Cell"]] = {}


class Cell(nn.Module, ABC):
    """One layer: fused for speed in `forward`, and opened up in `step`."""

    kind: ClassVar[str]
    blocks: ClassVar[tuple[str, ...]]  # the row blocks of the weights, in PyTorch's order
    connection_gates: ClassVar[tuple[str, ...]]  # the blocks that count as projections
    memory_gate: ClassVar[str | None] = None  # the share of the old state that is kept
    state_names: ClassVar[tuple[str, ...]] = ("hidden",)

    def __init_subclass__(cls) -> None:
        """A cell that names a `kind` of its own can be asked for by that name."""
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
        self.rnn = self.fused(input_size, width)

    @staticmethod
    @abstractmethod
    def fused(input_size: int, width: int) -> nn.RNNBase:
        """The one-layer PyTorch module that holds the weights."""

    @abstractmethod
    def step(self, projected: Tensor, state: State) -> tuple[State, Gates]:
        """Read one token, given as `project` of the input: (batch, blocks * width)."""

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """(time, batch, input) -> (time, batch, width), and the state after the last token."""
        layered = tuple(part[None].contiguous() for part in state)
        outputs, last = self.rnn(x, layered if len(layered) > 1 else layered[0])
        return outputs, tuple(part[0] for part in (last if len(layered) > 1 else (last,)))

    def project(self, x: Tensor) -> Tensor:
        """The input's share of every block. It needs no state, so all steps can be done at once."""
        return linear(x, self._weight("weight_ih"), self._weight("bias_ih"))

    def recur(self, hidden: Tensor) -> Tensor:
        """The previous output's share of every block."""
        return linear(hidden, self._weight("weight_hh"), self._weight("bias_hh"))

    def gate_weights(self) -> dict[str, Tensor]:
        """The hidden-to-gate weights of `connection_gates`, each (target, source)."""
        blocks = self._weight("weight_hh").detach().chunk(len(self.blocks))
        return {gate: blocks[self.blocks.index(gate)] for gate in self.connection_gates}

    def _weight(self, name: str) -> Tensor:
        weight: Tensor = getattr(self.rnn, f"{name}_l0")
        return weight
