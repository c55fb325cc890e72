"""One recurrent layer of someone else's model."""

from dataclasses import dataclass

from torch import Tensor

GATE_COUNTS = (4, 3, 1)  # row blocks of an LSTM, a GRU and a plain RNN


@dataclass(frozen=True)
class Layer:
    name: str  # of its recurrent matrix
    module: str
    weights: dict[str, Tensor]  # weight_ih, weight_hh and any of bias_ih, bias_hh, as in PyTorch
    sources: tuple[str, ...]  # the names of the tensors that these came from
    home_made: bool = False
    guess: str = ""  # which weights read the input and which the state, if nothing tells

    @property
    def input_size(self) -> int:
        return self.weights["weight_ih"].shape[1]

    @property
    def width(self) -> int:
        return self.weights["weight_hh"].shape[1]

    @property
    def blocks(self) -> int:
        return len(self.weights["weight_hh"]) // self.width

    def is_sound(self) -> bool:
        """Whether the shapes are those of a recurrent layer."""
        if "weight_ih" not in self.weights:
            return False
        if any(w.ndim != (1 if "bias" in part else 2) for part, w in self.weights.items()):
            return False
        rows = {len(weight) for weight in self.weights.values()}
        return self.blocks in GATE_COUNTS and rows == {self.blocks * self.width}
