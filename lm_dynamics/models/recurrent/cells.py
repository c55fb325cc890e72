"""One layer of a recurrent network: what a cell must provide, PyTorch's four, and others'."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from lm_dynamics.core.errors import SettingError
from lm_dynamics.models.arithmetic import linear, strict_float32
from lm_dynamics.models.settings import GateActivation
from lm_dynamics.models.units import Intervention, Interventions

State = tuple[Tensor, ...]
"""One (batch, width) tensor for each of a cell's `state_names`. The first is its output."""
Gates = dict[str, Tensor]

CELLS: dict[str, type["Cell"]] = {}
PROJECTED = "projected"  # the site after an LSTM's `proj_size` map
_HARD_SLOPES = {"hard_sigmoid_keras2": 1 / 5, "hard_sigmoid_keras3": 1 / 6}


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
        return getattr(self.rnn, f"{name}_l0")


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
    fused = staticmethod(partial(nn.RNN, nonlinearity="relu"))

    def step(self, x: Tensor, state: State) -> tuple[State, Gates]:
        return ((x + self.recur(state[0])).relu(),), {}


def _gate(x: Tensor, activation: GateActivation) -> Tensor:
    if activation == "sigmoid":
        return x.sigmoid()
    return (x * _HARD_SLOPES[activation] + 0.5).clamp(0, 1)


class VariantLSTM(LSTM):
    """It has hard gates, or a `proj_size` map that narrows its output wherever that is read.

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


def unroll(
    cell: Cell, inputs: Tensor, state: State, names: set[str], held: Interventions, first: int
) -> tuple[dict[str, Tensor], State]:
    """Step through projected `inputs`, keeping the states and gates that `names` lists."""
    steps, positions = [], torch.arange(first, first + len(inputs), device=inputs.device)
    for x, position in zip(inputs, positions[:, None], strict=True):
        state, gates = cell.step(x, state)
        for each in held:
            state = held_state(cell, state, each, position)
        values = dict(zip(cell.state_names, state, strict=True)) | gates
        if PROJECTED in names:
            values.setdefault(PROJECTED, cell.passed_on(state[0]))
        steps.append([values[name] for name in names])
    by_name = zip(names, zip(*steps, strict=True), strict=True)
    return {name: torch.stack(xs) if len(xs) > 1 else xs[0][None] for name, xs in by_name}, state


def held_state(cell: Cell, state: State, intervention: Intervention, position: Tensor) -> State:
    """Only the named part changes: holding an LSTM's output leaves its cell as it is."""
    n = cell.state_names.index(intervention.space.site.name)
    return *state[:n], intervention.applied(state[n].unsqueeze(1), position)[:, 0], *state[n + 1 :]
