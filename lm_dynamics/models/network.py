"""An embedding, a stack of one-layer cells and an optional readout. Time is the first axis."""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_dynamics.errors import CheckpointError
from lm_dynamics.models.architecture import Architecture
from lm_dynamics.models.cells import CELLS, Cell, State

Trace = dict[str, Tensor]
"""One layer's states and gates by name, each (time, batch, width)."""


class Network(nn.Module):
    cells: Sequence[Cell]

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = shape = architecture
        size, embedded, top = shape.vocabulary_size, shape.embedding_size, shape.widths[-1]
        self.embedding = nn.Embedding(size, embedded) if embedded else None
        self.cells = nn.ModuleList(map(CELLS[shape.cell], shape.input_sizes, shape.widths))  # type: ignore[assignment]
        self.projection = nn.Linear(top, shape.projection_size) if shape.projection_size else None
        self.decoder = nn.Linear(shape.feature_size, size) if shape.decoder else None
        # The classic recipe's start; the cells keep PyTorch's.
        if self.embedding is not None:
            nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        if self.decoder is not None:
            nn.init.uniform_(self.decoder.weight, -0.1, 0.1)
            nn.init.zeros_(self.decoder.bias)
            if shape.tied and self.embedding is not None:
                self.decoder.weight = self.embedding.weight

    @classmethod
    def untrained(cls, architecture: Architecture, seed: int) -> Self:
        """Fresh weights that depend on `seed` alone. The global generator is left as it was."""
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
            torch.default_generator.manual_seed(seed)
            return cls(architecture).float().eval()

    @classmethod
    def from_weights(cls, architecture: Architecture, weights: Mapping[str, Tensor]) -> Self:
        """A network that holds float32 copies of `weights`. A missing bias is zero."""
        network = cls.untrained(architecture, seed=0)
        zeros = {k: torch.zeros_like(v) for k, v in network.state_dict().items() if "bias" in k}
        try:
            network.load_state_dict({**zeros, **weights})
        except RuntimeError as error:
            raise CheckpointError(
                f"the weights do not fit a {architecture.describe()}: {error}\n"
                "The file is damaged: fetch or save it again."
            ) from error
        return network

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def zero_state(self, batch: int) -> list[State]:
        weight = next(self.parameters())
        return [tuple(weight.new_zeros(batch, c.width) for _ in c.state_names) for c in self.cells]

    def embed(self, ids: Tensor, sparse: bool = False) -> Tensor:
        """`sparse` asks for a gradient that holds only the rows of `ids`."""
        if self.embedding is None:
            return F.one_hot(ids, self.architecture.vocabulary_size).float()
        return F.embedding(ids, self.embedding.weight, sparse=sparse)

    def features(self, top: Tensor) -> Tensor:
        """What the decoder reads, given the top layer's output."""
        return top if self.projection is None else self.projection(top)

    def forward(
        self, ids: Tensor, states: Sequence[State] | None = None
    ) -> tuple[Tensor, list[State]]:
        """(time, batch) -> the top layer's output (time, batch, width), and every layer's state."""
        outputs, states = self.run(self.embed(ids), states)
        return outputs[-1], states

    def run(
        self,
        inputs: Tensor,
        states: Sequence[State] | None = None,
        start: int = 0,
        silenced: Mapping[int, Tensor] | None = None,
    ) -> tuple[list[Tensor], list[State]]:
        """The outputs and last states of the layers from `start` up.

        `inputs` is what layer `start` reads, and `states` are those of the layers that run.
        `silenced` gives, by layer, a mask (width,) or (batch, width) of units whose output is held
        at 0 at every step, in the starting state too.
        """
        if states is None:
            states = self.zero_state(inputs.shape[1])[start:]
        outputs, last = [], []
        for layer, state in zip(range(start, len(self.cells)), states, strict=True):
            cell = self.cells[layer]
            if silenced and layer in silenced:
                inputs, state = _run_silenced(cell, inputs, state, silenced[layer])
            else:
                inputs, state = cell(inputs, state)
            outputs.append(inputs)
            last.append(state)
        return outputs, last

    def trace(
        self, inputs: Tensor, states: Sequence[State] | None = None
    ) -> tuple[list[Trace], list[State]]:
        """Every layer's states and gates after each token of the embedded `inputs`."""
        if states is None:
            states = self.zero_state(inputs.shape[1])
        traces, last = [], []
        for cell, state in zip(self.cells, states, strict=True):
            steps = []
            for projected in cell.project(inputs):
                state, gates = cell.step(projected, state)
                steps.append(dict(zip(cell.state_names, state, strict=True)) | gates)
            traces.append({name: torch.stack([step[name] for step in steps]) for name in steps[0]})
            last.append(state)
            inputs = traces[-1]["hidden"]
        return traces, last


def _run_silenced(cell: Cell, inputs: Tensor, state: State, mask: Tensor) -> tuple[Tensor, State]:
    mask = mask.to(inputs.device)

    def silence(state: State) -> State:
        return (state[0].masked_fill(mask, 0.0), *state[1:])

    state, outputs = silence(state), []
    for projected in cell.project(inputs):
        state = silence(cell.step(projected, state)[0])
        outputs.append(state[0])
    return torch.stack(outputs), state
