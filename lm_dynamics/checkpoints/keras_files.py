"""The weights and the description in a file that Keras saved. Keras itself is not needed."""

import io
import json
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lm_dynamics.checkpoints.pickles import refuse_expansion
from lm_dynamics.core.errors import CheckpointError, missing_extra

HDF5_SIGNATURE = b"\x89HDF"
_WEIGHTS, _CONFIG, _METADATA = "model.weights.h5", "config.json", "metadata.json"

# Such as `layers/lstm_1/cell/vars/0`.
_VARIABLE = re.compile(
    r"(?:layers/|_layer_checkpoint_dependencies/)?(?P<layer>.+?)(?P<part>/cell|/layer)?"
    r"/vars(?:/(?P<number>\d+))?"
)
_BOOKKEEPING = re.compile(r"_?(optimizer|metrics|compiled?_|loss)|.*seed_generator")


@dataclass(frozen=True)
class KerasFile:
    layers: dict[str, dict[str, Tensor]]
    """Each layer's weights, in Keras's order."""
    by_class: bool
    """Whether layers are filed in no order under their class and a count, as in `.keras` and
    `.weights.h5`. Older files list them in order, under their own names."""
    version: str = ""
    config: Any = None


def read_archive(path: Path) -> KerasFile | None:
    """A `.keras` file. None for any other zip archive."""
    with zipfile.ZipFile(path) as archive:
        if _WEIGHTS not in archive.namelist():
            return None
        refuse_expansion(sum(member.file_size for member in archive.filelist), path.stat().st_size)
        weights, config, metadata = map(archive.read, (_WEIGHTS, _CONFIG, _METADATA))
    return _described(_read(io.BytesIO(weights), path), config, metadata)


def read_hdf5(path: Path) -> KerasFile:
    """A whole model, or weights alone, or those of a `.keras` file that has been unpacked."""
    keras_file, beside = _read(path, path), [path.with_name(_CONFIG), path.with_name(_METADATA)]
    if path.name == _WEIGHTS and all(file.is_file() for file in beside):
        return _described(keras_file, *(file.read_bytes() for file in beside))
    return keras_file


def _described(keras_file: KerasFile, config: bytes, metadata: bytes) -> KerasFile:
    version = json.loads(metadata)["keras_version"]
    return KerasFile(keras_file.layers, keras_file.by_class, version, json.loads(config))


def _read(source: Path | io.BytesIO, path: Path) -> KerasFile:
    with missing_extra("keras", "A Keras model"):
        import h5py
    with h5py.File(source, "r", locking=False) as file:
        items: dict[str, Any] = {}
        file.visititems(items.__setitem__)  # which follows no link to another file
        datasets = [item for item in items.values() if isinstance(item, h5py.Dataset)]
        if any(dataset.external or dataset.is_virtual for dataset in datasets):
            raise CheckpointError("it keeps its data in other files.\nSave it again with Keras.")
        refuse_expansion(sum(dataset.nbytes for dataset in datasets), path.stat().st_size)
        prefix = "model_weights/" * ("model_weights" in items)
        if names := _listed(items.get("model_weights", file), "layer_names"):
            names += ["top_level_model_weights"] * (f"{prefix}top_level_model_weights" in items)
            held = {name: _listed(items[prefix + name], "weight_names") for name in names}
            layers = {n: {w: _tensor(items[f"{prefix}{n}/{w}"]) for w in held[n]} for n in names}
            config = file.attrs.get("model_config")
            version = _text(file.attrs.get("keras_version", "1"))
            return KerasFile(layers, False, version, config and json.loads(config))
        if layers := _by_class(items):
            return KerasFile(layers, True)
    raise CheckpointError(
        "it is an HDF5 file, but not one that Keras saved.\n"
        "Convert its weights to a PyTorch state dict."
    )


def _by_class(items: dict[str, Any]) -> dict[str, dict[str, Tensor]]:
    layers: dict[str, dict[str, Tensor]] = {}
    for path, item in items.items():
        path = path.replace("\\", "/")  # as Keras 2 writes it on Windows
        if path.startswith("vars/"):
            path = f"top_level_model_weights/{path}"
        if (match := _VARIABLE.fullmatch(path)) and not _BOOKKEEPING.match(path):
            weights = layers.setdefault(match["layer"], {})
            if match["number"]:
                weights[f"{match['part'] or ''}/{match['number']}"] = _tensor(item)
    return layers


def _tensor(dataset: Any) -> Tensor:
    """Empty if it holds no floats, as with a quantised matrix or a list of words."""
    if dataset.attrs.get("dtype") == "bfloat16":
        return torch.from_numpy(np.array(dataset).view(np.int16)).view(torch.bfloat16)
    if dataset.dtype.kind != "f":
        return torch.empty(0)
    return torch.from_numpy(np.array(dataset, np.float32))


def _listed(group: Any, key: str) -> list[str]:
    return [_text(name) for name in group.attrs.get(key, ())]


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value
