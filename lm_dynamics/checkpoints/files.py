"""Opening a checkpoint file, whatever its name, or the shards that together hold one model."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import safe_open

from lm_dynamics.checkpoints import keras_files, native
from lm_dynamics.checkpoints.pickles import UnsupportedError, read_pickles, read_zip
from lm_dynamics.core.downloads import is_web_page
from lm_dynamics.core.errors import CheckpointError, LMDynamicsError, warn

_UNPACK = "is compressed.\nUnpack it and pass the file inside."
_OTHER_FILES = {
    b"version https://git-lfs": (
        "is a Git LFS pointer, not the file itself.\nRun `git lfs pull` in its repository."
    ),
    b"\x1f\x8b": _UNPACK,
    b"BZh9": _UNPACK,
    b"\xfd7zXZ": _UNPACK,
}
_TENSORFLOW = re.compile(r"saved_model\.pb|.+\.index|.+\.data-\d{5}-of-\d{5}")

_INDEX = re.compile(r"[^.].*\.(safetensors|bin|pt|pth)\.index(\.\w+)?\.json")
STANDARD_SHARD = re.compile(r"(?<!epoch)(?<!step)(?<!iter)[-_]\d{5}[-_]of[-_]\d{5}")
_N_OF_M = re.compile(r"(?<!epoch)(?<!step)(?<!iter)[-_](\d+)[-_]of[-_](\d+)", re.IGNORECASE)


def read_file(path: Path) -> Any:
    """What `torch.save`, `pickle.dump`, safetensors or Keras wrote, with `Inert` for objects."""
    try:
        refuse_placeholder(path)
        with path.open("rb") as file:
            reader = _reader(file.read(512))
        return reader(path)
    except LMDynamicsError:
        raise
    except UnsupportedError as error:
        raise CheckpointError(f"{path} {error}") from error
    except (PermissionError, FileNotFoundError) as error:
        raise CheckpointError(f"{path} cannot be opened: {error.strerror}.") from error
    except Exception as error:  # a damaged file can make a parser fail in any way
        raise CheckpointError(
            f"{path} is truncated, damaged or not a checkpoint ({error!s:.200}).\n"
            "Copy or download it again, and compare its size with the original's."
        ) from error


def refuse_placeholder(path: Path) -> None:
    """Refuse an empty file, an error page, a Git LFS pointer or a compressed file by name."""
    with path.open("rb") as file:
        start = file.read(32)
    if not start:
        raise CheckpointError(f"{path} is empty.\nCopy or download it again.")
    if is_web_page(path):
        raise CheckpointError(
            f"{path} is an HTML page, probably a server's error or sign-in page.\n"
            "Download the file again, from its direct link."
        )
    for signature, problem in _OTHER_FILES.items():
        # A safetensors file starts with a length, which may be any two bytes.
        if start.startswith(signature) and not _is_safetensors(start):
            raise CheckpointError(f"{path} {problem}")


def _reader(start: bytes) -> Callable[[Path], Any]:
    if start.startswith(b"PK\x03\x04"):
        return native.read if native.SIGNATURE.search(start) else _read_archive
    if start.startswith(keras_files.HDF5_SIGNATURE):
        return keras_files.read_hdf5
    if _is_safetensors(start):
        return _read_safetensors
    if start[257:262] == b"ustar":
        raise UnsupportedError(
            "is a tar archive.\nUnpack it and pass the checkpoint inside; "
            "if PyTorch 0.1 wrote it, save it again with a later one."
        )
    return read_pickles


def _read_archive(path: Path) -> Any:
    return keras_files.read_archive(path) if keras_files.is_archive(path) else read_zip(path)


def _is_safetensors(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safe_open(path, framework="pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        metadata = file.metadata() or {}
    # `save_model` stores one of two tied weights, and notes the other's name.
    return tensors | {name: tensors.get(value, value) for name, value in metadata.items()}


def is_index(path: Path) -> bool:
    return bool(_INDEX.fullmatch(path.name))


def one_file_per_model(paths: list[Path]) -> list[Path]:
    """`paths`, with the first shard in place of all the files of a sharded model."""
    indexed = _indexed({path.parent for path in paths})
    return sorted({_shards(path, indexed)[0] for path in paths})


def read_model(path: Path) -> tuple[Any, int]:
    """What the checkpoint holds, all its shards together, and the size of its files."""
    if _TENSORFLOW.fullmatch(path.name):
        raise CheckpointError(
            f"{path} is part of a TensorFlow checkpoint or SavedModel, which is not read.\n"
            'Load the model in Keras, and save it with model.save("model.keras").'
        )
    indexed = _indexed({path.parent})
    shards = _shards(path, indexed)
    if shards == [path] and path not in indexed:
        return read_file(path), path.stat().st_size
    if missing := [shard for shard in shards if not shard.is_file()]:
        raise CheckpointError(
            f"{missing[0]} is missing, and the model needs all {len(shards)} of its shards.\n"
            "Copy or download them all into that folder."
        )
    weights: dict[str, Any] = {}
    for shard in shards:
        part = read_file(shard)
        if not isinstance(part, dict) or any(_is_weight(weights.get(name)) for name in part):
            raise CheckpointError(
                f"{shard} is named as a shard, but is not a separate part of the same state dict "
                f"as {shards[0].name}.\nFetch them again, or rename it if it is a whole model."
            )
        weights |= part
    if index := indexed.get(shards[0]):
        files, notes = _read_index(index)
        if absent := [name for name in files if name not in weights]:
            raise CheckpointError(
                f"{index} lists {absent[0]}, which {files[absent[0]].name} does not hold.\n"
                "The files are from different saves: copy or download them all again."
            )
        weights = notes | weights
    # Only one of two tied weights is stored. The other is a note that names it.
    tied = {name: weights.get(v, v) for name, v in weights.items() if isinstance(v, str)}
    return weights | tied, sum(shard.stat().st_size for shard in shards)


def _is_weight(value: Any) -> bool:
    return not isinstance(value, str | None)


def _shards(path: Path, indexed: dict[Path, Path]) -> list[Path]:
    """The files that should hold this model: those in its index, or else those its name implies."""
    if index := path if is_index(path) else indexed.get(path):
        return sorted(set(_read_index(index)[0].values()))
    if not (match := _N_OF_M.search(path.name)) or not int(match[1]) <= int(match[2]) < 10_000:
        return [path]
    digits = len(match[1]) if match[1].startswith("0") else 1

    def shard(number: int) -> Path:
        before, after = path.name[: match.start(1)], path.name[match.end(1) :]
        return path.with_name(f"{before}{number:0{digits}}{after}")

    first = 0 if shard(0).is_file() else 1
    shards = [shard(number) for number in range(first, first + int(match[2]))] or [path]
    return shards if STANDARD_SHARD.search(path.name) or _are_shards(path, shards) else [path]


def _are_shards(path: Path, files: list[Path]) -> bool:
    """Whether `model-1-of-2.pt` is half of a model, or the whole model after one of two epochs.

    Shards have no weight in common. If the other files are absent, only the suffix can tell.
    """
    if other := next((file for file in files if file != path and file.is_file()), None):
        one, two = _weight_names(path), _weight_names(other)
        return bool(one and two) and one.isdisjoint(two)
    if len(files) > 1 and path.suffix not in (".safetensors", ".bin"):
        warn(f"{path} was read as a whole model. If it is a shard, put the others beside it.")
        return False
    return True


def _weight_names(path: Path) -> set[str]:
    content = read_file(path)
    return {k for k, v in content.items() if _is_weight(v)} if isinstance(content, dict) else set()


def _indexed(folders: set[Path]) -> dict[Path, Path]:
    """The index that lists each shard in these folders."""
    indexed: dict[Path, Path] = {}
    for index in [f for folder in folders for f in folder.glob("*.index*.json") if is_index(f)]:
        with suppress(CheckpointError):  # it is reported if it is asked for
            indexed |= dict.fromkeys(_read_index(index)[0].values(), index)
    return indexed


def _read_index(index: Path) -> tuple[dict[str, Path], dict[str, Any]]:
    """The file of each weight, and the index's notes."""
    try:
        content = json.loads(index.read_bytes())
        files = {key: index.with_name(name) for key, name in content["weight_map"].items()}
        if not files:
            raise ValueError("it lists no weights")
        return files, dict(content.get("metadata") or {})
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{index} cannot be read as an index of shards ({error!r:.200}).\n"
            "Copy or download it again, or pass one of the shards."
        ) from error
