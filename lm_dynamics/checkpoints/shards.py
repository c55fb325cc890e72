"""One model saved in several files, as `model-00001-of-00002.safetensors` and so on."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from lm_dynamics.checkpoints.containers import read_file
from lm_dynamics.errors import CheckpointError

_INDEX = re.compile(r"[^.].*\.(safetensors|bin|pt|pth)\.index(\.\w+)?\.json")
# `epoch-3-of-10.bin` counts epochs, and `lm-3-of-10.pt` may.
_SHARD = re.compile(
    r"(?<!epoch)(?<!step)(?<!iter)[-_](?=\d{5}|.*\.(?:safetensors|bin)$)(\d+)[-_]of[-_](\d+)",
    re.IGNORECASE,
)


def is_index(path: Path) -> bool:
    return bool(_INDEX.fullmatch(path.name))


def without_shard_number(name: str) -> str:
    return _SHARD.sub("", name)


def one_file_per_model(paths: list[Path]) -> list[Path]:
    """`paths`, with the first shard in place of all the files of a sharded model."""
    indexed = _indexed({path.parent for path in paths})
    return sorted({_shards(path, indexed)[0] for path in paths})


def read_model(path: Path) -> tuple[Any, int]:
    """What the checkpoint holds, all its shards together, and the size of its files."""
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
    # Of two tied weights one is stored, and the other's name is noted, maybe in another file.
    tied = {name: weights.get(v, v) for name, v in weights.items() if isinstance(v, str)}
    return weights | tied, sum(shard.stat().st_size for shard in shards)


def _is_weight(value: Any) -> bool:
    return not isinstance(value, str | None)


def _shards(path: Path, indexed: dict[Path, Path]) -> list[Path]:
    """The files that should hold this model: those in its index, or else those its name implies."""
    if index := path if is_index(path) else indexed.get(path):
        return sorted(set(_read_index(index)[0].values()))
    if not (match := _SHARD.search(path.name)) or not int(match[1]) <= int(match[2]) < 10_000:
        return [path]
    digits = len(match[1]) if match[1].startswith("0") else 1

    def shard(number: int) -> Path:
        before, after = path.name[: match.start(1)], path.name[match.end(1) :]
        return path.with_name(f"{before}{number:0{digits}}{after}")

    first = 0 if shard(0).is_file() else 1
    return [shard(number) for number in range(first, first + int(match[2]))] or [path]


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
