"""Reading a Keras model as an embedding, recurrent layers and a decoder, or saying why not."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lm_dynamics.checkpoints.foreign_rnn.layers import Layer
from lm_dynamics.checkpoints.foreign_rnn.structure import Structure
from lm_dynamics.checkpoints.keras_files import KerasFile
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.core.errors import CheckpointError, SettingError
from lm_dynamics.text.files import listed

_BLOCKS = {"LSTM": 4, "GRU": 3, "SimpleRNN": 1}
_IDLE = re.compile(  # what does nothing outside training, by its class or its default name
    r"(input_?(layer)?|(spatial_?|gaussian_?|alpha_?)?dropout(1d)?|gaussian_?noise|identity"
    r"|activity_?regularization|top_level_model_weights)(_\d+)*|\w+_input",
    re.IGNORECASE,
)
_ACTIVATION = re.compile(r"(activation|softmax)(_\d+)*")
_MASK = "NotEqual"  # the operation that Keras 3 lists for an embedding's `mask_zero`
_WITHOUT_HEAD = "load.decoder=none maps the recurrent layers without what follows them."
_DESCRIBE = "load.keras_config=FILE, a file that holds model.to_json()"


@dataclass(frozen=True, eq=False)
class _Layer:
    name: str
    kind: str  # its class, as far as that is known
    weights: list[Tensor]
    config: dict[str, Any] = field(default_factory=dict)  # empty in a file of weights alone
    sources: list[tuple[str, int]] | None = None  # the layers that it reads, and which output

    def __str__(self) -> str:
        return f"{self.name} ({self.kind})" if self.kind else self.name

    @property
    def is_cudnn(self) -> bool:
        """The CuDNN layers keep their two biases end to end."""
        return [w.shape for w in self.weights[2:]] == [(2 * self.weights[0].shape[1],)]


def keras_structure(file: KerasFile, settings: LoadSettings) -> Structure:
    if file.version.split(".")[0] in ("0", "1"):
        raise CheckpointError(
            "Keras 1 saved it, in a layout that is not read.\nLoad and save it with Keras 2."
        )
    if settings.keras_config is not None:
        file = _with_config(file, Path(settings.keras_config).expanduser())
    try:
        layers = _described(file) if _is_described(file.config) else _undescribed(file, settings)
        return _structure(_plain_stack(layers, settings), file.version, settings)
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"its description of the model is damaged or does not fit its weights ({error!r:.100})."
            "\nSave it again with Keras."
        ) from error


# The layers, from the model's description or else from their weights.


def _with_config(file: KerasFile, path: Path) -> KerasFile:
    try:
        config = json.loads(path.read_bytes())
        if not _is_described(config):
            raise ValueError("it describes no Sequential or functional model")
    except (OSError, ValueError) as error:
        raise SettingError(
            f"load.keras_config={path} cannot be read ({error}).\n"
            "Pass a file that holds what model.to_json() returns."
        ) from error
    return replace(file, config=config, version=file.version or config.get("keras_version", "3"))


def _is_described(config: Any) -> bool:
    """The description of a subclass of `Model` does not say what its `call` does."""
    kind = config.get("class_name") if isinstance(config, dict) else None
    return kind in ("Sequential", "Functional", "Model")


def _described(file: KerasFile) -> list[_Layer]:
    entries = file.config["config"]
    entries = entries if isinstance(entries, list) else entries["layers"]
    masks = {entry["name"] for entry in entries if entry["class_name"] == _MASK}
    unused = {_filed(name) if file.by_class else name: name for name in file.layers}
    layers, seen = [], Counter[str]()
    for entry in (entry for entry in entries if entry["class_name"] != _MASK):
        name, class_name = entry["config"].get("name", entry.get("name")), entry["class_name"]
        key = _filed(f"{class_name}_{seen[class_name]}") if file.by_class else name
        seen[class_name] += 1
        weights = file.layers[unused.pop(key)] if key in unused else {}
        kind, config = _unwrapped(entry)
        nodes = entry.get("inbound_nodes")
        sources = None if nodes is None else [s for s in _sources(nodes) if s[0] not in masks]
        layers.append(_Layer(name, kind, list(weights.values()), config, sources))
    extra = [name for name in unused.values() if file.layers[name]]
    return layers + [_Layer(name, "", [*file.layers[name].values()]) for name in extra]


def _filed(name: str) -> str:
    """A layer's name in a form that is the same for `SimpleRNN_0` and for `simple_rnn`."""
    return name.removesuffix("_0").replace("_", "").lower()


def _unwrapped(entry: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    kind, config = entry["class_name"], entry["config"]
    if not re.match(r"(tf_|tensorflow\..*)?keras\b", entry.get("module", "keras") or ""):
        return f"custom {kind}", config
    if kind == "TimeDistributed" and (inner := _unwrapped(config["layer"]))[0] not in _BLOCKS:
        return inner
    if kind == "RNN":
        cell, options = _unwrapped(config["cell"])
        return cell.removesuffix("Cell"), config | options
    if kind.startswith("CuDNN"):
        fixed = {"activation": "tanh", "recurrent_activation": "sigmoid", "reset_after": True}
        return kind.removeprefix("CuDNN"), config | fixed
    if kind == "Softmax" and config["axis"] in (-1, [-1]):
        return "Activation", {"activation": "softmax"}
    return kind, config


def _sources(value: Any) -> Iterator[tuple[str, int]]:
    """Every tensor that a layer is called on, which Keras writes as [layer, call, output]."""
    if isinstance(value, list) and [type(item) for item in value[:3]] == [str, int, int]:
        yield value[0], value[2]
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _sources(item)


def _undescribed(file: KerasFile, settings: LoadSettings) -> list[_Layer]:
    layers = [_Layer(n, _kind(n, w), list(w.values())) for n, w in file.layers.items()]
    places = {"Embedding": 0, "": 1, **dict.fromkeys(_BLOCKS, 2), "Dense": 3, "Activation": 4}
    if file.by_class:
        layers.sort(key=lambda x: (places[x.kind], [*map(int, re.findall(r"\d{1,9}", x.name))]))
    if not settings.layers:
        return layers
    recurrent = {layer.name: layer for layer in layers if layer.kind in _BLOCKS}
    if sorted(settings.layers) != sorted(recurrent):
        raise SettingError(f"load.layers must name each of {listed(recurrent, 8)}.\nCorrect it.")
    order = map(recurrent.__getitem__, settings.layers)
    return [next(order) if layer.kind in _BLOCKS else layer for layer in layers]


def _kind(layer: str, weights: dict[str, Tensor]) -> str:
    """A layer's class, by the names and shapes of its weights. Empty if they do not tell."""
    first, shapes = " ".join(list(weights)[:2]), [weight.shape for weight in weights.values()]
    axes = [len(shape) for shape in shapes]
    if not weights:
        return "Activation" if _ACTIVATION.fullmatch(layer) else ""
    if re.search("/cell/1$|recurrent_kernel", first) and axes[:2] == [2, 2] and len(axes) < 4:
        return next((k for k, n in _BLOCKS.items() if shapes[1][1] == n * shapes[1][0]), "")
    if axes == [2] and "embed" in f"{layer} {first}".lower():
        return "Embedding"
    return "Dense" if axes in ([2], [2, 1]) else ""


# What they must amount to.


def _plain_stack(layers: list[_Layer], settings: LoadSettings) -> list[_Layer]:
    """The layers that do something, once it is clear that each reads only the one before it."""
    recurrent = [n for n, layer in enumerate(layers) if layer.kind in _BLOCKS]
    top = max(recurrent, default=len(layers))
    if settings.decoder == "none":
        layers = layers[: top + 1]
    kept = []
    for n, layer in enumerate(layers):
        is_ignored = any(fnmatchcase(layer.name, pattern) for pattern in settings.ignore)
        is_idle = not layer.weights and _IDLE.fullmatch(layer.kind or layer.name)
        is_known = layer.kind in ("Embedding", *_BLOCKS, "Dense", "Activation")
        if not (is_ignored or is_idle or is_known):
            raise CheckpointError(
                f"it has the layer {layer}, which we do not compute.\n"
                + (_WITHOUT_HEAD if n > top else "Only a plain recurrent stack can be analysed.")
                + f" If that layer changes no prediction, say so: load.ignore=[{layer.name}]"
            )
        if n and layer.sources not in (None, [(layers[n - 1].name, 0)]):
            raise CheckpointError(
                f"{layer} does not read just the output of {layers[n - 1].name}, once.\n"
                "Only a plain stack can be analysed, with no branch or given initial state."
            )
        is_linear = layer.kind == "Activation" and layer.config.get("activation") == "linear"
        if not (is_ignored or is_idle or is_linear):
            kept.append(layer)
    letters = "".join("R" if layer.kind in _BLOCKS else layer.kind[0] for layer in kept)
    if not re.fullmatch("E?R+(D?DA?)?", letters):
        raise CheckpointError(
            f"its layers are {listed(map(str, kept), 12)}.\nOnly an embedding, recurrent layers, "
            "one or two Dense layers and a softmax, in that order, can be analysed."
            + (f" {_WITHOUT_HEAD}" if re.fullmatch("E?R+[DA]+", letters) else "")
        )
    return kept


def _structure(layers: list[_Layer], version: str, settings: LoadSettings) -> Structure:
    embedding = layers[0] if layers[0].kind == "Embedding" else None
    recurrent = [layer for layer in layers if layer.kind in _BLOCKS]
    dense = [layer for layer in layers if layer.kind == "Dense"]
    _check_shapes([layer for layer in layers if layer.kind != "Activation"])
    form, *others = (_form(layer, version, settings) for layer in recurrent)
    if any(other != form for other in others):
        raise CheckpointError(
            f"it mixes kinds of recurrent layer or of gate ({listed(map(str, recurrent))}).\n"
            "Only a stack of one kind can be analysed."
        )
    _check_head(layers, dense, settings)
    ends = {"embedding.weight": embedding.weights[0]} if embedding else {}
    for part, layer in zip(("decoder", "projection"), reversed(dense), strict=False):
        ends[f"{part}.weight"] = layer.weights[0].T
        ends |= {f"{part}.bias": bias for bias in layer.weights[1:]}
    sources = {f"{x.name}/{n}": weight for x in layers for n, weight in enumerate(x.weights)}

    assumptions = []
    key = "nonlinearity" if recurrent[0].kind == "SimpleRNN" else "gate_activation"
    if not recurrent[0].config and getattr(settings, key) is None:
        assumptions.append(
            f"the file does not say how its layers are joined or what their activations are. They "
            f"were taken as the plain stack {', '.join(x.name for x in layers)}, with Keras's "
            f"defaults and a final softmax. Settle that with {_DESCRIBE}, or confirm it with "
            f"load.{key}={form.get(key, 'tanh')}."
        )
    top = recurrent[-1].config
    if not (top.get("return_sequences", True) or top.get("stateful")):
        assumptions.append(
            "this model was trained to predict only after the last token of a window. It is read "
            "without a break here, so at distances beyond that window its behaviour is untrained."
        )
    masks = bool(embedding and embedding.config.get("mask_zero"))
    cells = list(map(_as_in_torch, recurrent))
    return Structure(cells, form, ends, sources, assumptions, masks_zero=masks)


def _check_shapes(layers: list[_Layer]) -> None:
    below = None
    for layer in layers:
        shapes = [tuple(weight.shape) for weight in layer.weights]
        inputs, columns = shapes[0] if shapes and len(shapes[0]) == 2 else (0, 0)
        width = columns // _BLOCKS.get(layer.kind, 1)
        matrices = [(inputs if below is None else below, columns)]
        biases: list[list[tuple[int, ...]]] = [[]] + [[(columns,)]] * (layer.kind != "Embedding")
        if layer.kind in _BLOCKS:
            matrices.append((width, _BLOCKS[layer.kind] * width))
            biases += [[(2 * columns,)]] * (layer.kind != "SimpleRNN")
            biases += [[(2, columns)]] * (layer.kind == "GRU")
        fits = shapes in [matrices + bias for bias in biases]
        if not (fits and width and width == layer.config.get("units", width)):
            raise CheckpointError(
                f"{layer} does not have the floating-point weights that its place calls for: "
                f"their shapes are {shapes}.\nIf it is quantised, pass the model as it was before "
                "that. Check any load.keras_config, or order the layers with load.layers=[A,B]."
            )
        below = width


def _form(layer: _Layer, version: str, settings: LoadSettings) -> dict[str, Any]:
    """The fields of an `Architecture` that say what kind of cell this is."""
    if layer.config.get("go_backwards"):
        raise CheckpointError(f"{layer} reads backwards (go_backwards).\nUse a forward model.")
    is_plain = layer.kind == "SimpleRNN"
    activation, gates = (layer.config.get(k) for k in ("activation", "recurrent_activation"))
    activations = ("tanh", "relu") if is_plain else ("tanh",)
    for named, known in ((activation, activations), (gates, ("sigmoid", "hard_sigmoid"))):
        if named is not None and named not in known:
            raise CheckpointError(
                f"{layer} has the activation {named!s:.80}, which we do not compute.\n"
                "Only tanh with sigmoid or hard sigmoid gates can be analysed."
            )
    if is_plain:
        return {"cell": f"rnn_{_settled(layer, 'nonlinearity', activation, settings) or 'tanh'}"}
    if gates == "hard_sigmoid":
        gates = f"hard_sigmoid_keras{2 if version.startswith('2.') else 3}"
    gates = _settled(layer, "gate_activation", "sigmoid" if layer.is_cudnn else gates, settings)
    form = {"cell": layer.kind.lower(), "gate_activation": gates or _default_gates(version)}
    if layer.kind == "GRU":
        # Only a GRU that resets after its matrix has a second bias. Before 2.1.5, none did.
        after = layer.config.get("reset_after", False) if layer.config else None
        if layer.weights[2:]:
            after = layer.weights[2].numel() > layer.weights[0].shape[1]
        if (after := _settled(layer, "reset_after", after, settings)) is None:
            raise CheckpointError(
                f"{layer} has no bias, so its weights do not show where its reset gate acts.\n"
                f"Set load.reset_after=true or false as in its code, or pass {_DESCRIBE}."
            )
        form["reset_after"] = after
    return form


def _settled(layer: _Layer, key: str, recorded: Any, settings: LoadSettings) -> Any:
    chosen = getattr(settings, key)
    if None not in (chosen, recorded) and chosen != recorded:
        raise SettingError(
            f"load.{key}={chosen} does not fit {layer}, for which the file gives {recorded}.\n"
            "Leave it out."
        )
    return recorded if chosen is None else chosen


def _default_gates(version: str) -> str:
    if version == "2.2.4-tf":
        raise CheckpointError(
            "it does not record its gates' activation, and TensorFlow changed the default while "
            "its Keras kept the version 2.2.4-tf.\nPass load.gate_activation=sigmoid for "
            f"TensorFlow 2, hard_sigmoid_keras2 for TensorFlow 1, or {_DESCRIBE}."
        )
    return "hard_sigmoid_keras2" if re.match(r"2\.[012]\.", version) else "sigmoid"


def _check_head(layers: list[_Layer], dense: list[_Layer], settings: LoadSettings) -> None:
    if settings.decoder not in (None, "none", *(layer.name for layer in dense[-1:])):
        raise SettingError(f"load.decoder={settings.decoder} is not its last layer.\nLeave it out.")
    if not dense:
        return
    size = len(layers[0].weights[0])  # of the embedding, or of one-hot input
    if (outputs := dense[-1].weights[0].shape[1]) != size:
        if size == 1:
            raise CheckpointError(
                "it reads each token as one number.\n"
                "Only a model with an embedding or one-hot input can be analysed."
            )
        raise CheckpointError(
            f"it reads {size:,} tokens, but {dense[-1]} gives {outputs:,} values, so it does not "
            f"predict the next token.\n{_WITHOUT_HEAD}"
        )
    for layer in layers[layers.index(dense[0]) :]:
        allowed = ("linear", "softmax", "log_softmax") if layer is layers[-1] else ("linear",)
        if (activation := layer.config.get("activation", "linear")) not in allowed:
            raise CheckpointError(
                f"{layer} has the activation {activation!s:.80}, which we do not compute there.\n"
                f"{_WITHOUT_HEAD}"
            )
    if len(dense) == 2 and not dense[0].config and settings.decoder is None:
        raise CheckpointError(
            f"the file does not say whether {dense[0].name} has an activation.\nPass {_DESCRIBE}. "
            f"Or, if it has none and feeds the decoder, load.decoder={dense[1].name}. "
            f"{_WITHOUT_HEAD}"
        )


def _as_in_torch(layer: _Layer) -> Layer:
    """Keras multiplies from the other side, and puts a GRU's update gate before its reset gate."""
    kernel, recurrent, *biases = layer.weights
    weights = {"weight_ih": kernel.T, "weight_hh": recurrent.T}
    if layer.is_cudnn:  # each gate's block holds CuDNN's (units, inputs) matrix, row by row
        ih, hh = (weight.chunk(_BLOCKS[layer.kind], dim=1) for weight in (kernel, recurrent))
        ih = tuple(block.reshape(block.shape[::-1]) for block in ih)
        weights = {"weight_ih": torch.cat(ih), "weight_hh": torch.cat(hh)}
    for bias in biases:
        weights |= zip(("bias_ih", "bias_hh"), bias.reshape(-1, kernel.shape[1]), strict=False)
    ours = Layer(layer.name, weights, ())
    return ours.with_blocks(lambda zrn: [zrn[1], zrn[0], zrn[2]]) if layer.kind == "GRU" else ours
