"""The frame of the unit explorer. Each layer is compressed apart, and unpacked when it is shown."""

import base64
import gzip
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lm_dynamics.core.columns import DIRECTION, HEAD
from lm_dynamics.core.outputs import SUMMARY
from lm_dynamics.core.results import Tables
from lm_dynamics.core.schema import Table
from lm_dynamics.core.tables import custom_tables, plain
from lm_dynamics.pipeline.analysis import Analysis, imported, tables_of
from lm_dynamics.report.layers import drawn_layers, unit_name
from lm_dynamics.report.wording import LONGEST_CELL, MISSING, listed, shortened

_LEVELS = 255
_MOST_UNITS = 60_000  # of a model with more, only the layers that figures draw are included
_MOST_DETAILED = 6_000  # of one with more, only those are followed over training
_FEW_ROWS = 3  # and a unit keeps this many rows of a ranked table
_MOST_TEXT = 2_000_000  # characters, shared by the tables that no part shows
_MOST_ROWS = 1000  # of such a table, on one unit's page

LayerData = dict[str, pd.DataFrame | np.ndarray | None]


@dataclass(frozen=True)
class UnitView:
    """An analysis's part of the explorer. templates/unit.js says what its script can add."""

    module: str
    """Its `__file__`. The script lies beside it, as explorer.js."""
    tables: Mapping[Table, Callable[[pd.DataFrame, Tables], pd.DataFrame]]
    """What the script needs of one layer's rows of each table. It gets that as `layer.NAME`."""
    values: Callable[[Tables], dict[str, Any]] = lambda _: {}
    """What it gets as `data.NAME`. The frame's step control runs over `steps`."""
    arrays: Callable[[Tables, int, bool, str], LayerData] = lambda *_: {}
    """More of one layer's data, given whether it is followed over training, and the units' kind."""
    ranked: Mapping[Table, str] = field(default_factory=dict)
    """The tables that give a unit's strongest rows first, and what to call those rows."""


def explorer_data(results: Tables, analyses: Sequence[Analysis]) -> dict[str, Any] | None:
    """The explorer's scripts and what they read, or None if there are no units to explore.

    Each kind of unit (`unit`, `head` or `direction`) has its own list, pages and tables.
    """
    views: list[UnitView] = [imported(each.explorer) for each in analyses if each.explorer]
    viewed = [table for view in views for table in view.tables]
    users = custom_tables(results.get(SUMMARY, {}))
    declared = [*tables_of(analyses), *users]
    others = [t for t in declared if "layer" in t.names and _numbered_by(t) and t not in viewed]
    kinds = {t: _kind_of(t, results) for t in (*viewed, *others) if len(results.rows(t))}
    values = {name: value for view in views for name, value in view.values(results).items()}
    values["steps"] = values.get("steps") or results.about.snapshots
    layers, sizes, limits = {}, {}, list[str]()
    for kind in dict.fromkeys([unit_name(results), "head", "direction"]):
        tables = [table for table in kinds if kinds[table] == kind]
        # A user's table may hold any numbers, so only ours say which units there are.
        if widths := _widths(results, [t for t in tables if _numbered_by(t) and t not in users]):
            layers[kind] = _packed_layers(results, views, kind, tables, widths, limits)
            sizes[kind] = widths
    if not layers:
        return None
    scripts = [
        Path(view.module).with_suffix(".js").read_text("utf-8")
        + f"showPartsFor({json.dumps([kinds[t] for t in view.tables if t in kinds])});"
        for view in views
    ]
    frame = {
        "layers": layers,
        "widths": sizes,
        "limits": " ".join(dict.fromkeys(limits)),
        "studiedLayer": results.studied_layer,
        "studiedKind": unit_name(results),
        "tables": [table.name for table in viewed if table in results],
        "otherTables": {t.file: [kinds[t], t.about] for t in others if t in kinds},
        "scripts": scripts,
    }
    return plain(values | frame)


def _numbered_by(table: Table) -> str:
    """The column that says which unit of its layer a row is about, if there is one."""
    is_of_directions = DIRECTION.name in table.of_type(table.names, int)
    return "unit" if "unit" in table.names else DIRECTION.name * is_of_directions


def _kind_of(table: Table, results: Tables) -> str:
    if _numbered_by(table) == "direction":
        return "direction"
    return "head" if HEAD in table.columns else unit_name(results)


def _rows(results: Tables, table: Table, **equal: Any) -> pd.DataFrame:
    """Those about a unit, whose number is then in the column `unit`."""
    if not (column := _numbered_by(table)):
        return results.rows(table, **equal)
    return results.rows(table, "layer", column, **equal).rename(columns={column: "unit"})


def _widths(results: Tables, tables: list[Table]) -> dict[int, int]:
    """By layer, from the bottom up, how many units it takes to hold all that the tables name."""
    lasts = [_rows(results, table).groupby("layer")["unit"].max().reset_index() for table in tables]
    return dict(sorted((int(n), int(unit) + 1) for each in lasts for n, unit in each.to_numpy()))


def _packed_layers(
    results: Tables,
    views: Sequence[UnitView],
    kind: str,
    tables: list[Table],
    widths: dict[int, int],
    limits: list[str],
) -> dict[int, str]:
    """The data of each layer that has units of one kind. What is left out is added to `limits`."""
    views = [view for view in views if set(view.tables) & set(tables)]
    others = [table for table in tables if not any(table in view.tables for view in views)]
    layers, total = list(widths), sum(widths.values())
    is_large, few = total > _MOST_DETAILED, list(drawn_layers(results, layers))
    held = few if total > _MOST_UNITS else layers
    followed = few if is_large else held
    if held != layers:
        limits.append(f"The model is large, so only layers {listed(held)} are shown.")
    if results.about.snapshots and followed != held:
        limits.append(f"Only layers {listed(followed)} are followed over training.")
    ranked = [noun for view in views for table, noun in view.ranked.items() if table in tables]
    if is_large and ranked:
        limits.append(f"Only a {kind}'s {_FEW_ROWS} strongest {listed(ranked)} are shown.")
    texts = {}
    for table in others:
        rows = _rows(results, table).query("layer in @held").reset_index(drop=True)
        texts[table.file] = text = _as_text(table, rows, _MOST_TEXT // len(others))
        if len(text) < len(rows):
            limits.append(f"{table.file} is large, so only {len(text):,} of its rows are shown.")
    packed = {}
    for layer in held:
        data: LayerData = {"units": pd.DataFrame({"unit": range(widths[layer])})}  # if unmapped
        data |= {file: rows[rows["layer"] == layer] for file, rows in texts.items()}
        for view in views:
            data |= view.arrays(results, layer, layer in followed, kind)
            for table in (table for table in view.tables if table in tables):
                rows = _rows(results, table, layer=layer)
                if layer not in followed and "step" in rows:
                    rows = rows[rows["step"] == rows["step"].max()]
                rows, is_cut = view.tables[table](rows, results), is_large and table in view.ranked
                data[table.name] = rows.groupby("unit").head(_FEW_ROWS) if is_cut else rows
        packed[layer] = _compressed(data)
    return packed


def _as_text(table: Table, rows: pd.DataFrame, room: int) -> pd.DataFrame:
    """Each unit's first rows, as many as fit in `room` characters, with their cells as text."""
    forms = dict.fromkeys(table.of_type(rows, float), "{:.4g}".format)
    forms |= dict.fromkeys(table.of_type(rows, int), "{:.0f}".format)
    cells = rows.drop(columns=["layer", "unit"])
    sizes = pd.Series(8 * rows.shape[1], rows.index)  # a number takes about eight characters
    for name in cells.columns.difference(list(forms)):
        sizes += cells[name].map(str).map(len).clip(upper=LONGEST_CELL).astype(int)
    place = rows.groupby(["layer", "unit"]).cumcount()
    needed = sizes.groupby(place).sum().head(_MOST_ROWS).cumsum()
    rows = rows[place < (needed <= room).sum()].copy()
    for name in cells.columns:
        text = rows[name].dropna().astype(object).map(forms.get(name, str)).map(shortened)
        rows[name] = text.astype(object).reindex(rows.index, fill_value=MISSING)
    return rows


def _compressed(data: LayerData) -> str:
    """One JSON object, gzipped and in base64. Whatever is empty is left out."""
    members = [
        f'"{name}":{_columns(part) if isinstance(part, pd.DataFrame) else _packed(part)}'
        for name, part in data.items()
        if part is not None and part.size
    ]
    return base64.b64encode(gzip.compress(f"{{{','.join(members)}}}".encode(), 3, mtime=0)).decode()


def _columns(table: pd.DataFrame) -> str:
    cells = {name: table[name].to_json(orient="records", double_precision=5) for name in table}
    return "{" + ",".join(f"{json.dumps(name)}:{cells[name]}" for name in cells) + "}"


def _packed(rows: np.ndarray) -> str:
    """(units, n) as a byte a value, each row on its own scale: finer than a plot shows."""
    values = np.nan_to_num(rows.astype(float))
    low, step = values.min(1), np.ptp(values, axis=1) / _LEVELS
    levels = np.round((values - low[:, None]) / np.where(step > 0, step, 1)[:, None])
    scales = {"length": values.shape[1], "low": low.round(4), "step": step.round(7)}
    encoded = base64.b64encode(levels.astype(np.uint8).tobytes()).decode()
    return json.dumps(plain(scales) | {"bytes": encoded})
