"""Opening a checkpoint file, whatever its name, or the shards that together hold one model."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import safe_open

from lm_dynamics.checkpoints import keras_files, native
from lm_dynamics.checkpoints.pickles import read_pickles, read_zip
from lm_dynamics.core.downloads import is_web_page
from lm_dynamics.core.errors import CheckpointError, LMDynamicsError, warn

_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ")
_TENSORFLOW = re.compile(r"saved_model\.pb|.+\.index|.+\.data-\d{5}-of-\d{5}")

_INDEX = re.compile(r"[^.].*\.(safetensors|bin|pt|pth)\.index(\.\w+)?\.json")
STANDARD_SHARD = re.compile(r"(?<!epoch)(?<!step)(?<!iter)[-_]\d{5}[-_]of[-_]\d{5}")
_N_OF_M = re.compile(r"(?<!epoch)(?<!step)(?<!iter)[-_](\d+)[-_]of[-_](\d+)", re.IGNORECASE)


def read_file(path: Path) -> Any:
    """What `torch.save`, `pickle.dump`, safetensors or Keras wrote, with `Inert` for objects."""
    try:
        refuse_placeholder(path)
        with naming(path):
            return _read(path)
    except LMDynamicsError:
        raise
    except (PermissionError, FileNotFoundError) as error:
        raise CheckpointError(f"{path} cannot be opened: {error.strerror}.") from error
    except Exception as error:  # a damaged file can make a parser fail in any way
        raise CheckpointError(
            f"{path} is truncated, damaged or not a checkpoint ({error!s:.200}).\n"
            "Copy or download it again, and compare its size with the original's."
        ) from error


@contextmanager
def naming(name: str | Path) -> Iterator[None]:
    """Put the name of a file or a module before an error that speaks of "it"."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"{name} cannot be loaded: {error}") from error


def json_object(path: Path) -> dict[str, Any]:
    """Empty if the file is absent or holds something else."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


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
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer.\nRun `git lfs pull` to get the file.")
    # A safetensors file starts with a length, which may be any two bytes.
    if start.startswith(_COMPRESSED) and not _is_safetensors(start):
        raise CheckpointError(f"{path} is compressed.\nUnpack it and pass the file inside.")


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith(b"PK\x03\x04"):
        if native.SIGNATURE.search(start):
            return native.read(path)
        return keras_files.read_archive(path) or read_zip(path)
    if start.startswith(keras_files.HDF5_SIGNATURE):
        return keras_files.read_hdf5(path)
    if _is_safetensors(start):
        with safe_open(path, framework="pt") as saved:
            tensors = {name: saved.get_tensor(name) for name in saved.offset_keys()}
            return _with_tied(tensors | (saved.metadata() or {}))
    if start[257:262] == b"ustar":
        raise CheckpointError(
            "it is a tar archive.\nUnpack it and pass the checkpoint inside; "
            "if PyTorch 0.1 wrote it, save it again with a later one."
        )
    return read_pickles(path)


def _is_safetensors(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"


def _with_tied(weights: dict[str, Any]) -> dict[str, Any]:
    """Of two tied weights only one is stored, and the other is a note that names it."""
    return {name: weights.get(v, v) if isinstance(v, str) else v for name, v in weights.items()}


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
        if not isinstance(part, dict) or _weight_names(weights) & part.keys():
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
    return _with_tied(weights), sum(shard.stat().st_size for shard in shards)


def _shards(path: Path, indexed: dict[Path, Path]) -> list[Path]:
    """The files that should hold this model: those in its index, or else those its name implies."""
    if index := path if is_index(path) else indexed.get(path):
        return sorted(set(_read_index(index)[0].values()))
    if not (match := _N_OF_M.search(path.name)) or not int(match[1]) <= int(match[2]) < 10_000:
        return [path]
    digits = len(match[1]) if match[1].startswith("0") else 1
    before, after = path.name[: match.start(1)], path.name[match.end(1) :]
    named = [path.with_name(f"{before}{n:0{digits}}{after}") for n in range(int(match[2]) + 1)]
    shards = (named[:-1] if named[0].is_file() else named[1:]) or [path]
    return shards if STANDARD_SHARD.search(path.name) or _are_shards(path, shards) else [path]


def _are_shards(path: Path, files: list[Path]) -> bool:
    """Whether `model-1-of-2.pt` is half of a model, or the whole model after one of two epochs.

    Shards have no weight in common. If the other files are absent, only the suffix can tell.
    """
    if other := next((file for file in files if file != path and file.is_file()), None):
        one, two = _weight_names(read_file(path)), _weight_names(read_file(other))
        return bool(one and two) and one.isdisjoint(two)
    if len(files) > 1 and path.suffix not in (".safetensors", ".bin"):
        warn(f"{path} was read as a whole model. If it is a shard, put the others beside it.")
        return False
    return True


def _weight_names(content: Any) -> set[str]:
    entries = content.items() if isinstance(content, dict) else ()
    return {name for name, value in entries if not isinstance(value, str | None)}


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
