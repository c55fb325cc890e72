"""Recurrent cells written by hand, recognised by their shapes.

A cell is two matrices in one module, for the input and for the state, with all gates stacked; or
an LSTM's one matrix for both together.
"""

import re
from dataclasses import replace

from lm_dynamics.checkpoints.inventory import Inventory, join, leaf, parent
from lm_dynamics.checkpoints.layer import Layer

_END = re.compile(r"emb|lookup|^(en|de)coder$|^wte$|head$", re.IGNORECASE)
_INPUT = re.compile(r"input|^(in?|x)(2|_to_)|(^|^w|_)(ih?|xh?)(\d*$|_)", re.IGNORECASE)
_RECURRENT = re.compile(r"h2h|hh|rec|hid|state|^u\d*$|^u_|(^|^w|_)h(\d*$|_)", re.IGNORECASE)


def find_home_made(found: Inventory, state_first: bool) -> list[Layer]:
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, tensor in found.tensors.items():
        if tensor.ndim in (1, 2) and not _is_end(name, found):
            groups.setdefault(_cell_key(name), []).append(name)
    pairs = [layer for names in groups.values() if (layer := _paired(names, found, state_first))]
    # With 1, 3 or 4 times as many tokens as units, embedding and decoder are shaped like a cell.
    named = [layer for layer in pairs if _state_signs(layer.name) > 0]
    return named or pairs or _joined(found, state_first)


def _is_end(name: str, found: Inventory) -> bool:
    is_embedding = found.modules.get(parent(name), "").endswith("Embedding")
    return is_embedding or bool(_END.search(_role(name)))


def _state_signs(name: str) -> int:
    """1 if the matrix is named for the state, -1 if for the input (as `input_to_hidden` is)."""
    return -1 if _INPUT.search(_role(name)) else int(bool(_RECURRENT.search(_role(name))))


def _stem(name: str) -> str:
    """`cells.0.i2h.weight` -> `cells.i2h`."""
    return re.sub(r"\.\d+(?=\.|$)", "", re.sub(r"\.(weight|bias)$", "", name))


def _role(name: str) -> str:
    return leaf(_stem(name))


def _cell_key(name: str) -> tuple[str, ...]:
    """What a cell's tensors share, whether named `cells.0.i2h` or `i2h.0`."""
    numbers = re.findall(r"\d+", re.sub(r"(?<=[a-z])2(?=[a-z])", "", name))
    return (parent(_stem(name)), *numbers)


def _paired(names: list[str], found: Inventory, state_first: bool) -> Layer | None:
    """The layer that two of these matrices make, stored as in nn.Linear or for `x @ W`."""
    for transposed in (False, True):
        matrices = {
            name: found.tensors[name].T if transposed else found.tensors[name]
            for name in names
            if found.tensors[name].ndim == 2 and not (transposed and name.endswith(".weight"))
        }
        heights: dict[int, list[str]] = {}
        for name, matrix in matrices.items():
            heights.setdefault(len(matrix), []).append(name)
        for pair in [pair for pair in heights.values() if len(pair) == 2]:
            first, second = map(_state_signs, pair)
            if first > second or (first == second and state_first):
                pair.reverse()
            for ih, hh in (pair, pair[::-1]):
                weights = {"weight_ih": matrices[ih], "weight_hh": matrices[hh]}
                layer = Layer(hh, parent(hh.removesuffix(".weight")), weights, (ih, hh), True)
                if not layer.is_sound() or (layer.blocks == 1 and _is_square_transposed(layer)):
                    continue
                guessed = first == second and matrices[ih].shape == matrices[hh].shape
                guess = f"{ih} was taken to read the input, and {hh} the state" if guessed else ""
                return with_biases(replace(layer, guess=guess), found)
    return None


def _is_square_transposed(layer: Layer) -> bool:
    """A bare square matrix does not show whether it is applied as `W @ h` or `h @ W`."""
    return layer.input_size == layer.width and not layer.name.endswith(".weight")


def _joined(found: Inventory, state_first: bool) -> list[Layer]:
    """LSTM layers that apply one nn.Linear to the input and the state side by side."""
    matrices = {name: tensor for name, tensor in found.tensors.items() if tensor.ndim == 2}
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
        if inputs in below and width in above and not _is_end(name, found):
            columns = matrices[name].roll(-width, dims=1) if state_first else matrices[name]
            ih, hh = columns.split([inputs, width], dim=1)
            weights = {"weight_ih": ih, "weight_hh": hh}
            guess = f"{name} was taken to read the input, then the state"
            layer = Layer(name, parent(name.removesuffix(".weight")), weights, (name,), True, guess)
            layers.append(with_biases(layer, found))
    return layers


def with_biases(layer: Layer, found: Inventory) -> Layer:
    """Add each nn.Linear's own bias, or else the cell's loose vectors of the right length."""
    rows = (len(layer.weights["weight_hh"]),)
    own = [join(parent(name), "bias") if leaf(name) == "weight" else "" for name in layer.sources]
    biases = dict(zip(("bias_ih", "bias_hh"), own, strict=False))
    biases = {part: name for part, name in biases.items() if name in found.tensors}
    if not biases:
        loose = [
            name
            for name, tensor in found.tensors.items()
            if parent(name) == layer.module
            and tensor.shape == rows
            and leaf(name).lower().startswith("b")
        ]
        loose.sort(key=lambda name: bool(_RECURRENT.search(leaf(name))))
        biases = dict(zip(("bias_ih", "bias_hh"), loose, strict=False)) if len(loose) < 3 else {}
    biases = {part: name for part, name in biases.items() if found.tensors[name].shape == rows}
    weights = layer.weights | {part: found.tensors[name] for part, name in biases.items()}
    return replace(layer, weights=weights, sources=(*layer.sources, *biases.values()))
