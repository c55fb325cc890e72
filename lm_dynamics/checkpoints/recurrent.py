"""Finding the recurrent layers among a model's weights, and putting them in order."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, permutations

import torch
from torch import Tensor

from lm_dynamics.checkpoints.home_made import find_home_made, with_biases
from lm_dynamics.checkpoints.inventory import Inventory, is_under, join, listed
from lm_dynamics.checkpoints.layer import Layer
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.errors import CheckpointError, SettingError

_TORCH_NAME = re.compile(r"(?:(.*)\.)?weight_hh(_l\d{1,4})?")
_TORCH_GATES = {4: "ifgo", 3: "rzn", 1: ""}
_GATE_ALIASES = {4: str.maketrans("cju", "ggg"), 3: str.maketrans("uhcg", "znnn"), 1: {}}


@dataclass(frozen=True)
class Stack:
    cell: str
    layers: list[Layer]
    assumptions: list[str]


def find_stack(found: Inventory, settings: LoadSettings) -> Stack:
    """The recurrent layers from bottom to top, with their gates in PyTorch's order."""
    layers = list(_torch_layers(found)) or find_home_made(found, bool(settings.state_first))
    if not layers:
        shapes = (f"{name} {tuple(tensor.shape)}" for name, tensor in found.tensors.items())
        raise CheckpointError(
            f"no recurrent layer was found among {listed(shapes, 8)}.\nA layer is an nn.LSTM, "
            "nn.GRU or nn.RNN, one of their cells, or a cell whose matrices stack all its gates."
        )
    if len({layer.blocks for layer in layers}) > 1:
        raise CheckpointError(
            f"it mixes kinds of recurrent layer ({_described(layers)}).\n"
            "Only a stack of one kind can be analysed; load.ignore=[NAME] leaves out a part "
            "that the language model does not use."
        )
    assumptions: list[str] = []
    layers = _in_order(_without_aliases(layers), settings, assumptions)
    layers = _with_torch_gates(layers, settings, assumptions)
    if settings.state_first is None and (guesses := [x.guess for x in layers if x.guess]):
        assumptions.append(
            f"{guesses[0]}. Confirm that with load.state_first=false, or swap them with true."
        )
    cell = {4: "lstm", 3: "gru"}.get(layers[0].blocks)
    cell = cell or f"rnn_{_nonlinearity(layers, found, settings, assumptions)}"
    return Stack(cell, layers, assumptions)


def _torch_layers(found: Inventory) -> Iterator[Layer]:
    for match in filter(None, map(_TORCH_NAME.fullmatch, found.tensors)):
        module, number = match[1] or "", match[2] or ""
        parts = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        names = {part: join(module, part + number) for part in parts}
        sources = {part: name for part, name in names.items() if name in found.tensors}
        weights = {part: found.tensors[name] for part, name in sources.items()}
        kind = found.modules.get(module, "torch.nn.")
        # A subclass of nn.LSTM has a `mode`. Anything else may only have borrowed the names.
        own = not kind.startswith("torch.nn.") and join(module, "mode") not in found.values
        layer = Layer(match[0], module, weights, tuple(sources.values()), home_made=own)
        if not layer.is_sound():
            continue
        # PyTorch's cells have two biases or none, so one with a single `bias` is home-made.
        if len(weights) == 2 and join(module, "bias") in found.tensors:
            layer = with_biases(replace(layer, home_made=True), found)
        yield layer


def _without_aliases(layers: list[Layer]) -> list[Layer]:
    """Drop a layer's second name. Under `cells.0` and `cells.1`, though, it is applied twice."""
    first: dict[tuple[int, int], Layer] = {}
    kept = []
    for layer in layers:
        place = layer.weights["weight_ih"].data_ptr(), layer.weights["weight_hh"].data_ptr()
        if _pattern(first.setdefault(place, layer).name) == _pattern(layer.name):
            kept.append(layer)
    return kept


def _in_order(layers: list[Layer], settings: LoadSettings, assumptions: list[str]) -> list[Layer]:
    # Numbers order layers that are named alike; the file's order is only a guess at the rest.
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
    fitting = [order for order in orders if order and _is_chain(order)]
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
    if settings.gate_order is None:
        if ours and (own := [layer for layer in layers if layer.home_made]):
            assumptions.append(
                f"{own[0].name} belongs to a home-made cell, which was taken to follow PyTorch's "
                f"{'LSTM' if blocks == 4 else 'GRU'} equations, with gates in the "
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

    def reorder(weight: Tensor) -> Tensor:
        rows = weight.chunk(blocks)
        return torch.cat([rows[theirs.index(gate)] for gate in ours])

    return [replace(x, weights={k: reorder(w) for k, w in x.weights.items()}) for x in layers]


def _nonlinearity(
    layers: list[Layer], found: Inventory, settings: LoadSettings, assumptions: list[str]
) -> str:
    if settings.nonlinearity:
        return settings.nonlinearity
    keys = [join(layer.module, key) for layer in layers for key in ("mode", "nonlinearity")]
    recorded = [found.values[key] for key in keys if key in found.values]
    # Beside a state dict, the script's arguments may have been saved.
    recorded = recorded or [
        v for k in ("nonlinearity", "rnn_type", "model") for v in found.named(k)
    ]
    kinds = {str(value).lower().removeprefix("rnn_") for value in recorded} & {"tanh", "relu"}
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


def _is_chain(layers: Sequence[Layer]) -> bool:
    return all(below.width == above.input_size for below, above in pairwise(layers))


def _pattern(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _described(layers: list[Layer]) -> str:
    return listed(f"{x.name}: {x.input_size} -> {x.blocks} x {x.width}" for x in layers)
