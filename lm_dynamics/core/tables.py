"""Writing tables to disk, and reading them back as their declarations say."""

import csv
import json
import math
import re
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal, TextIO
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import yaml
from pandas.api.types import infer_dtype, is_numeric_dtype

from lm_dynamics.core.errors import DataError
from lm_dynamics.core.folders import atomic_write
from lm_dynamics.core.outputs import COMMON_TABLES, SUMMARY
from lm_dynamics.core.schema import Table
from lm_dynamics.core.settings import plain_values
from lm_dynamics.core.summary import FORMAT_VERSION, About
from lm_dynamics.core.upgrade import marks_text, upgrade

Files = dict[str, Any]
"""The contents of a folder's tables, by file name. `Table` says what each suffix holds."""

_STRICT_JSON = json.JSONEncoder(allow_nan=False)
_SUFFIXES = {".csv", ".jsonl", ".json", ".yaml", ".npz"}
# Before 3.1, pandas drops a float's last digits by default. From 3.1 the argument is deprecated.
_PANDAS = tuple(map(int, pd.__version__.split(".")[:2]))
_EXACT_FLOATS: Literal["round_trip"] | None = "round_trip" if _PANDAS < (3, 1) else None
# A spreadsheet runs a cell that begins with =, or with +, - or @ and has an operand but is no
# number. Apostrophes before such text count as part of it, so that the one we add can be told.
_FORMULA = re.compile(
    r"""'*\s*(=.|(?![+-](inf|(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?)\Z)[-+@].*[\w"])""", re.DOTALL
)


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


def json_lines(table: pd.DataFrame | list[Any]) -> str:
    rows = table.to_dict("records") if isinstance(table, pd.DataFrame) else table
    return "".join(_json_line(row) + "\n" for row in rows)


def _json_line(row: Any) -> str:
    try:
        return _STRICT_JSON.encode(row)
    except (TypeError, ValueError):  # it holds a NaN, or a type that JSON lacks
        return json.dumps(plain(row))


def _marked(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _unmarked(cell: Any) -> Any:
    return cell[1:] if isinstance(cell, str) and cell[:1] == "'" and _FORMULA.match(cell) else cell


def _with_text(table: pd.DataFrame, change: Callable[[Any], Any]) -> pd.DataFrame:
    """`table` with `change` applied to its headings and to the cells that may hold text."""
    table = table.set_axis([change(name) for name in table.columns], axis=1)
    for number, cells in _text_columns(table).items():
        if any(change(cell) is not cell for cell in {c for c in cells if isinstance(c, str)}):
            table.isetitem(number, pd.Series([change(cell) for cell in cells]).array)
    return table


def _text_columns(table: pd.DataFrame) -> dict[int, list[Any]]:
    """By their places, the cells of the columns that may hold text."""
    places = [place for place, dtype in enumerate(table.dtypes) if not is_numeric_dtype(dtype)]
    return {place: table.iloc[:, place].tolist() for place in places}


def write_csv(table: pd.DataFrame, target: Path | TextIO, header: bool = True) -> None:
    """Text that a spreadsheet would run gets an apostrophe, which `read_table` takes off again."""
    table = _with_text(table, _marked)
    # Before Python 3.13, a carriage return is left unquoted, and so would begin a new row.
    text = chain(table.columns, *_text_columns(table).values())
    has_return = any("\r" in cell for cell in text if isinstance(cell, str))
    quoting: Literal[0, 2] = csv.QUOTE_NONNUMERIC if has_return else csv.QUOTE_MINIMAL
    table.to_csv(target, index=False, header=header, lineterminator="\n", quoting=quoting)


def write_table(path: Path, table: Any) -> None:
    with atomic_write(path) as temporary:
        match path.suffix:
            case ".csv":
                write_csv(table, temporary)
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


def read_table(path: Path, declared: Sequence[Table] = COMMON_TABLES) -> Any:
    """A file in today's format, checked against its declaration if `declared` has one."""
    table = next((table for table in declared if path.match(table.file)), None)
    return _checked(_parsed(path, table, FORMAT_VERSION), table, path)


def _parsed(path: Path, table: Table | None, version: int) -> Any:
    try:
        match path.suffix:
            case ".csv":
                return _parsed_csv(path, table, marks_text(version))
            case ".jsonl":
                rows = [json.loads(line) for line in path.read_bytes().splitlines()]
                are_records = table.columns if table else all(isinstance(r, dict) for r in rows)
                return pd.DataFrame(rows) if are_records else rows
            case ".json":
                return json.loads(path.read_bytes())
            case ".yaml":
                return yaml.safe_load(path.read_bytes())
            case _:
                with np.load(path) as arrays:
                    return dict(arrays)
    except (OSError, ValueError, csv.Error, BadZipFile, yaml.YAMLError) as error:
        raise DataError(
            f"{path} cannot be read: {error}.\nRestore it, or repeat the command that wrote it."
        ) from error


def _parsed_csv(path: Path, table: Table | None, is_marked: bool) -> pd.DataFrame:
    restore = _unmarked if is_marked else lambda cell: cell
    with path.open(encoding="utf-8-sig", newline="") as file:
        filled = (row for row in csv.reader(file) if row[1:] or "".join(row).strip())
        header = [restore(name) for name in next(filled, ())]
    if not header:
        return pd.DataFrame()
    text = table.of_type(header, str) if table else []
    rows = pd.read_csv(
        path,
        dtype={number: str for number, name in enumerate(header) if name in text},
        keep_default_na=False,
        na_values=[""],
        float_precision=_EXACT_FLOATS,
    )
    rows = _with_text(rows, restore)
    # Empty text must not stay NaN, or groupby drops its rows. In pandas 2, text has no dtype.
    for name, dtype in rows.dtypes.items():
        if name in text or (not is_numeric_dtype(dtype) and infer_dtype(rows[name]) == "string"):
            rows[name] = rows[name].fillna("")
    return rows


def _checked(content: Any, table: Table | None, path: Path) -> Any:
    if not (table and table.columns):
        return content
    if path.suffix != ".csv":
        return table.checked(content, path)
    if missing := [name for name in table.names if name not in content]:
        raise table.lacks(missing[0], path)
    rows = table.checked(content, path)
    # pandas reads whole numbers as floats if some cells are empty, and we leave them so.
    for kind in (float,) if len(rows) else (float, int, bool):
        for name in table.of_type(rows.columns[rows.dtypes != np.dtype(kind)], kind):
            rows[name] = rows[name].astype(kind)
    return rows


def write_tables(folder: Path, tables: Files) -> None:
    for name, table in tables.items():
        write_table(folder / name, table)


def custom_tables(summary: dict[str, Any]) -> list[Table]:
    """The declarations of the tables that users' own stages give."""
    return [Table.from_description(each) for each in summary.get("custom_tables") or []]


def read_tables(folder: Path, built_in: Sequence[Table] = COMMON_TABLES) -> Files:
    """Every table of a training or analysis folder, and any other that a user has put there."""
    if not (folder / SUMMARY.file).is_file():
        resume = " To finish this analysis, use resume=true." * (folder / "unfinished").is_dir()
        raise DataError(
            f"{folder} is not a run: it has no {SUMMARY.file}.\n"
            f"Name the folder that a training or an analysis wrote (its out=).{resume}"
        )
    summary = read_stored(folder, SUMMARY)
    declared = {table.file: table for table in (*built_in, *custom_tables(summary))}
    files = [*sorted(path.name for path in folder.glob("[!.]*")), *declared]
    return _upgraded(folder, {file: declared.get(file) for file in files})


def read_stored(folder: Path, table: Table) -> Any:
    """One table of a folder, whichever release wrote it. None if it is not there."""
    if not (folder / table.file).is_file():
        return None
    return _upgraded(folder, {table.file: table})[table.file]


def read_about(folder: Path) -> About:
    """The common entries of a folder's summary. Without one of ours, all have their defaults."""
    summary = read_stored(folder, SUMMARY) or {}
    return About.of(summary if "format_version" in summary else {})


def _upgraded(folder: Path, declared: dict[str, Table | None]) -> Files:
    """The summary, and those of these files that are tables, in today's format."""
    summary = read_table(folder / SUMMARY.file) if (folder / SUMMARY.file).is_file() else {}
    if (version := summary.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
        raise DataError(
            f"{folder} is in format {version}, and this release reads up to {FORMAT_VERSION}.\n"
            "Upgrade lm-dynamics."
        )
    tables = {
        file: _parsed(folder / file, table, version)
        for file, table in declared.items()
        if (folder / file).is_file() and Path(file).suffix in _SUFFIXES
    }
    return {
        file: _checked(content, declared.get(file), folder / file)
        for file, content in upgrade(tables | {SUMMARY.file: summary}).items()
    }


def upgrade_folder(folder: Path) -> None:
    """Store a folder's own tables in this release's format, before rows are added to them."""
    if read_about(folder).format_version == FORMAT_VERSION:
        return
    tables = read_tables(folder)
    # The summary goes first: if we are killed after it, no text can be marked twice.
    write_table(folder / SUMMARY.file, tables[SUMMARY.file] | {"format_version": FORMAT_VERSION})
    for table in COMMON_TABLES:
        if table.file.endswith(".csv") and (rows := tables.get(table.file)) is not None:
            whole = dict.fromkeys(table.of_type(rows, int), "Int64")
            write_table(folder / table.file, rows.astype(whole))
