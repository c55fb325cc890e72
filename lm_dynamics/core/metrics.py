"""The rows of metrics.csv, and the writer that adds to it while a model trains."""

import io
import json
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf
from pathlib import Path

import numpy as np
import pandas as pd

from lm_dynamics.core.folders import atomic_write
from lm_dynamics.core.outputs import METRICS, TRAINING_FAMILIES, WORDS
from lm_dynamics.core.schema import Table
from lm_dynamics.core.tables import json_lines, write_csv

EMBEDDING = -1
"""The `layer` of the embedding, which lies below layer 0."""
TRAINING_METRICS = tuple(metric for metrics in TRAINING_FAMILIES.values() for metric in metrics)


@dataclass(frozen=True)
class Row:
    """One measured number. `control` is empty for the real measure.

    >>> lm_dynamics.Row("mean_activation", 0.12, layer=1, group="nouns")
    Row(metric='mean_activation', value=0.12, layer=1, group='nouns', control='')
    """

    metric: str
    value: float
    layer: int | None = None
    group: str = ""
    control: str = ""


def rows_table(rows: Iterable[Row], step: int, tokens: int | None) -> pd.DataFrame:
    """`rows` as metrics.csv holds them. `tokens` is how many the model has trained on, if known."""
    rows = list(rows)
    columns = {
        "step": np.full(len(rows), step, np.int64),
        "tokens": pd.array([tokens] * len(rows), "Int64"),
        "metric": np.array([row.metric for row in rows], object),
        "layer": pd.array([row.layer for row in rows], "Int64"),
        "group": np.array([row.group for row in rows], object),
        "control": np.array([row.control for row in rows], object),
        "value": np.array([float(row.value) for row in rows]),
    }
    return pd.DataFrame(columns)


_HEADER = ",".join(METRICS.names) + "\n"
# A quoted cell of a CSV may hold a line break.
_ROW = {".csv": re.compile(r'(?:"[^"]*"|[^\n])+\n?'), ".jsonl": re.compile(r".+\n?")}


class History:
    """Adds to metrics.csv and the probes' tables. Metrics wait in memory until `flush`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._metrics = folder, folder / METRICS.file
        self._waiting: list[pd.DataFrame] = []

    def add_metrics(self, table: pd.DataFrame) -> None:
        self._waiting.append(table)

    def add_rows(self, table: Table, step: int, rows: pd.DataFrame) -> None:
        if rows.empty:
            return
        path, rows = self._folder / table.file, table.conform(rows.assign(step=step))
        if path.suffix == ".jsonl":
            _append(path, json_lines(rows))
        else:
            write_csv(rows, text := io.StringIO(), header=not path.exists())
            _append(path, text.getvalue())

    def flush(self) -> None:
        text = io.StringIO()
        text.write("" if self._metrics.exists() else _HEADER)
        if self._waiting:
            write_csv(pd.concat(self._waiting), text, header=False)
        if rows := text.getvalue():
            _append(self._metrics, rows)
        self._waiting.clear()

    def roll_back(self, step: int, tables: Iterable[Table] = ()) -> None:
        """Delete the rows after `step`, and leave the earlier lines unchanged."""
        for table in {METRICS, WORDS, *tables}:
            _keep(self._folder / table.file, lambda row: _step_of(row) <= step)


def _step_of(row: str) -> float:
    """Of a line of JSON or of a CSV. The headings come before every step."""
    first = json.loads(row)["step"] if row.startswith("{") else row.partition(",")[0].strip('"')
    return -inf if first == "step" else int(first)


def _append(path: Path, text: str) -> None:
    with atomic_write(path) as temporary:
        if path.exists():
            shutil.copyfile(path, temporary)
        with temporary.open("ab") as file:
            file.write(text.encode())


def _keep(path: Path, wanted: Callable[[str], bool]) -> None:
    if path.exists():
        rows = _ROW[path.suffix].findall(path.read_bytes().decode())
        kept = "".join(filter(wanted, rows))
        with atomic_write(path) as temporary:
            temporary.write_bytes(kept.encode())
