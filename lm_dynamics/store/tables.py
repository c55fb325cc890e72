"""Results on disk. A table's file name says how it is written and what it is read back as."""

import json
import math
from pathlib import Path
from typing import Any, Literal
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import yaml
from pandas.api.types import infer_dtype

from lm_dynamics.errors import DataError
from lm_dynamics.settings import plain_values
from lm_dynamics.store.folders import atomic_write
from lm_dynamics.store.summary import FORMAT_VERSION

Tables = dict[str, Any]
"""By file name. .csv: a DataFrame. .jsonl: a DataFrame, or a list if its rows are not objects.
.json and .yaml: a dict. .npz: a dict of arrays."""

WORDS = "probes/words.jsonl"
_SUFFIXES = {".csv", ".jsonl", ".json", ".yaml", ".npz"}
# These hold text even when every cell is empty, which a CSV file cannot say for itself.
_TEXT_COLUMNS = ("metric", "group", "control", "excluded", "role", "condition", "verdict")
_TEXT_COLUMNS_OF_CLAIMS = ("published", "model", "folder", "kind", "control_is", "reason")
# Before 3.1, pandas drops a float's last digits by default. From 3.1 the argument is deprecated.
_PANDAS = tuple(map(int, pd.__version__.split(".")[:2]))
_EXACT_FLOATS: Literal["round_trip"] | None = "round_trip" if _PANDAS < (3, 1) else None


def plain(value: Any) -> Any:
    """`value` in JSON's own types. NaN becomes None, since strict readers refuse it."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return str(value) if isinstance(value, Path) else value


def flattened(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under the dotted names that override them."""
    flat = {}
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            flat.update(flattened(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def json_lines(table: pd.DataFrame | list[Any]) -> str:
    rows = table.to_dict("records") if isinstance(table, pd.DataFrame) else table
    return "".join(json.dumps(plain(row)) + "\n" for row in rows)


def write_table(path: Path, table: Any) -> None:
    with atomic_write(path) as temporary:
        match path.suffix:
            case ".csv":
                table.to_csv(temporary, index=False, lineterminator="\n")
            case ".jsonl":
                temporary.write_text(json_lines(table), "utf-8")
            case ".json":
                temporary.write_text(json.dumps(plain(table), indent=2) + "\n", "utf-8")
            case ".yaml":
                text = yaml.safe_dump(plain_values(table), sort_keys=False, allow_unicode=True)
                temporary.write_text(text, "utf-8")
            case ".npz":
                np.savez_compressed(temporary, **table)
            case _:
                raise ValueError(f"no table is stored as {path.name}")


def read_table(path: Path) -> Any:
    try:
        match path.suffix:
            case ".csv":
                return _read_csv(path)
            case ".jsonl":
                rows = [json.loads(line) for line in path.read_bytes().splitlines()]
                return pd.DataFrame(rows) if all(isinstance(r, dict) for r in rows) else rows
            case ".json":
                return json.loads(path.read_bytes())
            case ".yaml":
                return yaml.safe_load(path.read_bytes())
            case _:
                with np.load(path) as arrays:
                    return dict(arrays)
    except (OSError, ValueError, BadZipFile, yaml.YAMLError) as error:
        raise DataError(
            f"{path} cannot be read: {error}.\nRestore it, or repeat the command that wrote it."
        ) from error


def _read_csv(path: Path) -> pd.DataFrame:
    # In the claims' tables `control` is the control's value; in all others it is its name.
    of_claims = path.stem in ("claims", "checks", "statistics")
    text = _TEXT_COLUMNS_OF_CLAIMS if of_claims else _TEXT_COLUMNS
    try:
        table = pd.read_csv(
            path,
            dtype=dict.fromkeys(text, str),
            keep_default_na=False,
            na_values=[""],
            float_precision=_EXACT_FLOATS,
        )
    except pd.errors.EmptyDataError:
        return pd.DataFrame()
    # Empty text must not stay NaN, or groupby drops its rows. In pandas 2, text has no dtype.
    return table.fillna(
        {name: "" for name in table if name in text or infer_dtype(table[name]) == "string"}
    )


def write_tables(folder: Path, tables: Tables) -> None:
    for name, table in tables.items():
        write_table(folder / name, table)


def read_tables(folder: Path) -> Tables:
    """Every table of a training or analysis folder."""
    if not (folder / "summary.json").is_file():
        raise DataError(
            f"{folder} is not a run: it has no summary.json.\n"
            "Name the folder that a training or an analysis wrote (its out=)."
        )
    version = read_table(folder / "summary.json").get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise DataError(
            f"{folder} is in format {version}, and this release reads up to {FORMAT_VERSION}.\n"
            "Upgrade lm-dynamics."
        )
    return {
        path.relative_to(folder).as_posix(): read_table(path)
        for path in [*sorted(folder.iterdir()), folder / WORDS]
        if path.is_file() and path.suffix in _SUFFIXES and not path.name.startswith(".")
    }
