"""Finding the recurrent layers among a model's weights, and putting them in order."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, permutations, starmap
from typing import Any, Self

import torch
from torch import Tensor

from lm_dynamics.checkpoints.foreign_rnn.inventory import Inventory, is_under, join, leaf, parent
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.core.errors import CheckpointError, SettingError
from lm_dynamics.text.files import listed

GATE_COUNTS = (4, 3, 1)  # row blocks of an LSTM, a GRU and a plain RNN

_TORCH_NAME = re.compile(r"(?:(.*)\.)?weight_hh(_l\d{1,4})?")
_TORCH_GATES = {4: "ifgo", 3: "rzn", 1: ""}
_GATE_ALIASES = {4: str.maketrans("cju", "ggg"), 3: str.maketrans("uhcg", "znnn"), 1: {}}

_END = re.compile(r"emb|lookup|^(en|de)coder$|^wte$|head$", re.IGNORECASE)
_INPUT = re.compile(r"input|^(in?|x)(2|_to_)|(^|^w|_)(ih?|xh?)(\d*$|_)", re.IGNORECASE)
_RECURRENT = re.compile(r"h2h|hh|rec|hid|state|^u\d*$|^u_|(^|^w|_)h(\d*$|_)", re.IGNORECASE)


@dataclass(frozen=True)
class Layer:
    name: str  # of its recurrent matrix
    weights: dict[str, Tensor]  # weight_ih, weight_hh and any of PyTorch's other three
    sources: tuple[str, ...]  # the names of the tensors that these came from
    home_made: bool = False
    guess: str = ""  # what was assumed about which weights read the input and which the state
    by_gate: bool = False  # whether each gate has a matrix of its own, which is named for it
    transposed: bool = False  # whether those are stored for `x @ W`
    resets_first: bool = False  # whether they show that a GRU resets its state before reading it

    @property
    def module(self) -> str:
        return parent(self.name.removesuffix(".weight"))

    @property
    def input_size(self) -> int:
        return self.weights["weight_ih"].shape[1]

    @property
    def width(self) -> int:
        return self.weights.get("weight_hr", self.weights["weight_hh"]).shape[1]

    @property
    def output_size(self) -> int:
        """Less than its width in an LSTM with a `proj_size`."""
        return self.weights["weight_hh"].shape[1]

    @property
    def blocks(self) -> int:
        return len(self.weights["weight_hh"]) // self.width

    def with_blocks(self, change: Callable[[Sequence[Tensor]], list[Tensor]]) -> Self:
        """With that change made to the gates' row blocks in each weight and bias."""
        gated = {k: w.chunk(self.blocks) for k, w in self.weights.items() if k != "weight_hr"}
        changed = {part: torch.cat(change(rows)) for part, rows in gated.items()}
        return replace(self, weights=self.weights | changed)

    def feeds(self, above: "Layer") -> bool:
        return self.output_size == above.input_size

    def is_sound(self) -> bool:
        """Whether the shapes are those of a recurrent layer."""
        axes_fit = all(w.ndim == (1 if "bias" in part else 2) for part, w in self.weights.items())
        if "weight_ih" not in self.weights or not axes_fit:
            return False
        if "weight_hr" in self.weights:
            narrows = len(self.weights["weight_hr"]) == self.output_size < self.width
            if not narrows or self.blocks != 4:
                return False
        rows = {len(weight) for part, weight in self.weights.items() if part != "weight_hr"}
        return self.blocks in GATE_COUNTS and rows == {self.blocks * self.width}


def find_stacked(inventory: Inventory, settings: LoadSettings) -> list[Layer]:
    """The layers whose matrices stack all their gates: PyTorch's, or else hand-written ones."""
    if layers := list(_torch_layers(inventory)):
        return layers
    state_first = bool(settings.state_first)
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, tensor in inventory.tensors.items():
        if tensor.ndim == 2 and not _is_end(name, inventory):
            groups.setdefault(cell_key(name), []).append(name)
    pairs = list(filter(None, (_paired(g, inventory, state_first) for g in groups.values())))
    # With 1, 3 or 4 times as many tokens as units, embedding and decoder are shaped like a cell.
    named = [layer for layer in pairs if _state_signs(layer.name) > 0]
    return named or pairs or _joined(inventory, state_first)


def make_stack(
    layers: list[Layer], inventory: Inventory, settings: LoadSettings, assumptions: list[str]
) -> tuple[list[Layer], dict[str, Any]]:
    """The layers from bottom to top, with their gates in PyTorch's order, and their kind."""
    if not layers:
        shapes = (f"{name} {tuple(tensor.shape)}" for name, tensor in inventory.tensors.items())
        raise CheckpointError(
            f"no recurrent layer was found among {listed(shapes, 8)}.\nA layer is an nn.LSTM, "
            "nn.GRU or nn.RNN, one of their cells, or a cell whose matrices stack all its gates "
            "or are named for them, as W_xi, W_xf, W_xc and W_xo are."
        )
    if len({layer.blocks for layer in layers}) > 1:
        raise CheckpointError(
            f"it mixes kinds of recurrent layer ({_described(layers)}).\n"
            "Only a stack of one kind can be analysed; load.ignore=[NAME] leaves out a part "
            "that the language model does not use."
        )
    layers = _in_order(_without_aliases(layers, inventory), settings, assumptions)
    layers = _with_torch_gates(layers, settings, assumptions)
    if settings.state_first is None and (guesses := [x.guess for x in layers if x.guess]):
        assumptions.append(
            f"{guesses[0]}. Confirm that with load.state_first=false, or swap them with true."
        )
    cell = {4: "lstm", 3: "gru"}.get(layers[0].blocks)
    cell = cell or f"rnn_{_nonlinearity(layers, inventory, settings, assumptions)}"
    if cell == "gru" and settings.update_keeps is False:  # sigmoid(-x) is 1 - sigmoid(x)
        layers = [layer.with_blocks(lambda rzn: [rzn[0], -rzn[1], rzn[2]]) for layer in layers]
    gates = settings.gate_activation or "sigmoid"
    if gates != "sigmoid" and layers[0].blocks == 1:
        raise SettingError("a plain RNN has no gates.\nLeave out load.gate_activation.")
    resets_first = any(layer.resets_first for layer in layers)
    if resets_first and settings.reset_after:
        raise SettingError(
            "load.reset_after=true does not fit a GRU with one matrix over its input and its "
            "state.\nLeave it out."
        )
    reset_after = cell != "gru" or not (resets_first or settings.reset_after is False)
    return layers, {"cell": cell, "gate_activation": gates, "reset_after": reset_after}


def _torch_layers(inventory: Inventory) -> Iterator[Layer]:
    for match in filter(None, map(_TORCH_NAME.fullmatch, inventory.tensors)):
        module, number = match[1] or "", match[2] or ""
        parts = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
        names = {part: join(module, part + number) for part in parts}
        sources = {part: name for part, name in names.items() if name in inventory.tensors}
        weights = {part: inventory.tensors[name] for part, name in sources.items()}
        is_torch = inventory.modules.get(module, "torch.nn.").startswith("torch.nn.")
        # A subclass of nn.LSTM has a `mode`. Anything else may only have borrowed the names.
        is_home_made = not is_torch and join(module, "mode") not in inventory.values
        layer = Layer(match[0], weights, tuple(sources.values()), is_home_made)
        if not layer.is_sound():
            continue
        # PyTorch's cells have two biases or none, so one with a single `bias` is home-made.
        if len(weights) == 2 and join(module, "bias") in inventory.tensors:
            layer = _with_biases(replace(layer, home_made=True), inventory)
        yield layer


def _without_aliases(layers: list[Layer], inventory: Inventory) -> list[Layer]:
    """Drop a layer's second name, unless it is numbered like `cells.1`: then it runs twice."""
    first: dict[tuple[int, ...], Layer] = {}
    kept = []
    for layer in layers:
        place = tuple(inventory.tensors[name].data_ptr() for name in layer.sources[:2])
        if _pattern(first.setdefault(place, layer).name) == _pattern(layer.name):
            kept.append(layer)
    return kept


def _in_order(layers: list[Layer], settings: LoadSettings, assumptions: list[str]) -> list[Layer]:
    # Layers that are named alike are ordered by their numbers. The rest must fit by their widths.
    runs: dict[str, list[Layer]] = {}
    for layer in layers:
        runs.setdefault(_pattern(layer.name), []).append(layer)
    for run in runs.values():
        run.sort(key=lambda layer: [int(n) for n in re.findall(r"\d{1,9}", layer.name)])
    if settings.layers:
        ordered = [layer for run in runs.values() for layer in run]
        orders = [[x for name in settings.layers for x in ordered if is_under(x.name, name)]]
    else:
        arrangements = permutations(runs.values()) if len(runs) <= 6 else [runs.values()]
        orders = [[layer for run in arrangement for layer in run] for arrangement in arrangements]
    fitting = [order for order in orders if order and all(starmap(Layer.feeds, pairwise(order)))]
    if not fitting:
        raise CheckpointError(
            f"its recurrent layers do not form one stack ({_described(layers)}).\nName them from "
            "bottom to top with load.layers=[A,B], or pick one model with load.weights=KEY."
        )
    if len(fitting) > 1:
        order = ",".join(dict.fromkeys(layer.module for layer in fitting[0]))
        assumptions.append(
            f"the recurrent layers fit in more than one order, and were stacked as saved. "
            f"Confirm or change that with load.layers=[{order}]."
        )
    return fitting[0]


def _with_torch_gates(
    layers: list[Layer], settings: LoadSettings, assumptions: list[str]
) -> list[Layer]:
    blocks = layers[0].blocks
    ours = _TORCH_GATES[blocks]
    if named := [layer.name for layer in layers if layer.by_gate]:
        if settings.gate_order is not None:
            raise SettingError(
                f"load.gate_order does not apply, as {named[0]} and the like are named for their "
                "gates.\nLeave it out."
            )
        if settings.gate_activation is None:
            assumptions.append(
                f"{named[0]} belongs to a home-made cell, which was taken to follow the usual "
                f"{'LSTM' if blocks == 4 else 'GRU'} equations, with tanh and sigmoid gates. "
                "Confirm that with load.gate_activation=sigmoid."
            )
        return layers
    if settings.gate_order is None:
        if ours and (home_made := [layer for layer in layers if layer.home_made]):
            assumptions.append(
                f"{home_made[0].name} belongs to a home-made cell, which was taken to follow "
                f"PyTorch's {'LSTM' if blocks == 4 else 'GRU'} equations, with gates in the "
                f"order {ours}. Confirm or change that with load.gate_order={ours}."
            )
        return layers
    theirs = settings.gate_order.lower().translate(_GATE_ALIASES[blocks])
    if sorted(theirs) != sorted(ours):
        raise SettingError(
            f"load.gate_order={settings.gate_order} does not fit a cell of {blocks} row blocks.\n"
            "For an LSTM, order i, f, g, o (input, forget, candidate, output); "
            "for a GRU, r, z, n (reset, update, candidate). A plain RNN has no gates."
        )
    order = [theirs.index(gate) for gate in ours]
    return [layer.with_blocks(lambda rows: [rows[n] for n in order]) for layer in layers]


def _nonlinearity(
    layers: list[Layer], inventory: Inventory, settings: LoadSettings, assumptions: list[str]
) -> str:
    if settings.nonlinearity:
        return settings.nonlinearity
    keys = [join(layer.module, key) for layer in layers for key in ("mode", "nonlinearity")]
    recorded = [inventory.values[key] for key in keys if key in inventory.values]
    # Beside a state dict, the script's arguments may have been saved.
    arguments = [v for k in ("nonlinearity", "rnn_type", "model") for v in inventory.named(k)]
    kinds = {str(v).lower().removeprefix("rnn_") for v in recorded or arguments} & {"tanh", "relu"}
    if len(kinds) > 1:
        raise CheckpointError(
            "it records both tanh and ReLU for its recurrent layers.\n"
            "Only a stack of one kind can be analysed: load.nonlinearity=tanh or relu names it."
        )
    if not kinds:
        assumptions.append(
            "a plain RNN's weights do not tell its activation, which was taken to be tanh. "
            "Confirm or change that with load.nonlinearity=tanh or relu."
        )
    return kinds.pop() if kinds else "tanh"


def _pattern(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _described(layers: list[Layer]) -> str:
    return listed(f"{x.name}: {x.input_size} -> {x.blocks} x {x.width}" for x in layers)


def _is_end(name: str, inventory: Inventory) -> bool:
    return inventory.owner(name).endswith("Embedding") or bool(_END.search(role(name)))


def _state_signs(name: str) -> int:
    """1 if the matrix is named for the state, -1 if for the input (as `input_to_hidden` is)."""
    return -1 if _INPUT.search(role(name)) else int(bool(_RECURRENT.search(role(name))))


def _stem(name: str) -> str:
    """`cells.0.i2h.weight` -> `cells.i2h`."""
    return re.sub(r"\.\d+(?=\.|$)", "", re.sub(r"\.(weight|bias)$", "", name))


def role(name: str) -> str:
    return leaf(_stem(name))


def bias_beside(matrix: str) -> str:
    """The name of an nn.Linear's bias, given its weight's. Empty for a bare matrix."""
    return join(parent(matrix), "bias") if leaf(matrix) == "weight" else ""


def cell_key(name: str) -> tuple[str, ...]:
    """What a cell's tensors share, whether named `cells.0.i2h` or `i2h.0`."""
    numbers = re.findall(r"\d+", re.sub(r"(?<=[a-z])2(?=[a-z])", "", name))
    return (parent(_stem(name)), *numbers)


def _paired(names: list[str], inventory: Inventory, state_first: bool) -> Layer | None:
    """The layer that two of these matrices make, stored as in nn.Linear or for `x @ W`."""
    tensors = inventory.tensors
    for transposed in (False, True):
        stored = [n for n in names if not (transposed and n.endswith(".weight"))]
        matrices = {n: tensors[n].T if transposed else tensors[n] for n in stored}
        heights: dict[int, list[str]] = {}
        for name, matrix in matrices.items():
            heights.setdefault(len(matrix), []).append(name)
        for pair in [pair for pair in heights.values() if len(pair) == 2]:
            first, second = map(_state_signs, pair)
            if first > second or (first == second and state_first):
                pair.reverse()
            for ih, hh in (pair, pair[::-1]):
                weights = {"weight_ih": matrices[ih], "weight_hh": matrices[hh]}
                layer = Layer(hh, weights, (ih, hh), True)
                # A bare square matrix does not show whether it is applied as `W @ h` or `h @ W`.
                is_unclear = len({*matrices[ih].shape, *matrices[hh].shape}) == 1
                if not layer.is_sound() or (is_unclear and not hh.endswith(".weight")):
                    continue
                guessed = first == second and matrices[ih].shape == matrices[hh].shape
                guess = f"{ih} was taken to read the input, and {hh} the state" if guessed else ""
                return _with_biases(replace(layer, guess=guess), inventory)
    return None


def _joined(inventory: Inventory, state_first: bool) -> list[Layer]:
    """LSTM layers that apply one nn.Linear to the input and the state side by side."""
    matrices = {name: tensor for name, tensor in inventory.tensors.items() if tensor.ndim == 2}
    splits = {
        name: (matrix.shape[1] - len(matrix) // 4, len(matrix) // 4)  # input size, width
        for name, matrix in matrices.items()
        if len(matrix) % 4 == 0 and matrix.shape[1] > len(matrix) // 4
    }
    # An embedding or a decoder can have such a shape too, but then nothing connects to it.
    ends = {size for matrix in matrices.values() for size in matrix.shape}
    below = ends | {width for _, width in splits.values()}
    above = ends | {inputs for inputs, _ in splits.values()}
    layers = []
    for name, (inputs, width) in splits.items():
        if inputs in below and width in above and not _is_end(name, inventory):
            columns = matrices[name].roll(-width, dims=1) if state_first else matrices[name]
            ih, hh = columns.split([inputs, width], dim=1)
            weights = {"weight_ih": ih, "weight_hh": hh}
            guess = f"{name} was taken to read the input, then the state"
            layers.append(_with_biases(Layer(name, weights, (name,), True, guess), inventory))
    return layers


def _with_biases(layer: Layer, inventory: Inventory) -> Layer:
    """Add each nn.Linear's own bias, or else the cell's loose vectors of the right length."""
    rows = (len(layer.weights["weight_hh"]),)
    beside = zip(("bias_ih", "bias_hh"), map(bias_beside, layer.sources), strict=False)
    biases = {part: name for part, name in beside if name in inventory.tensors}
    if not biases:
        vectors = [name for name, tensor in inventory.tensors.items() if tensor.shape == rows]
        loose = [n for n in vectors if parent(n) == layer.module and leaf(n).startswith(("b", "B"))]
        loose.sort(key=lambda name: bool(_RECURRENT.search(leaf(name))))
        biases = dict(zip(("bias_ih", "bias_hh"), loose, strict=False)) if len(loose) < 3 else {}
    biases = {part: name for part, name in biases.items() if inventory.tensors[name].shape == rows}
    weights = layer.weights | {part: inventory.tensors[name] for part, name in biases.items()}
    return replace(layer, weights=weights, sources=(*layer.sources, *biases.values()))
