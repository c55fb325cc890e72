"""The two tables that grow while a model trains: metrics.csv and the per-word table."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from lm_dynamics.store.files import atomic_write
from lm_dynamics.store.metrics import COLUMNS, with_step
from lm_dynamics.store.tables import WORDS, json_lines

_HEADER = ",".join(COLUMNS) + "\n"


class History:
    """Rows wait in memory until `flush`. On disk both tables are whole at every moment."""

    def __init__(self, folder: Path) -> None:
        self._metrics, self._words = folder / "metrics.csv", folder / WORDS
        self._waiting: list[pd.DataFrame] = []

    def add_metrics(self, table: pd.DataFrame) -> None:
        self._waiting.append(table)

    def add_words(self, step: int, table: pd.DataFrame) -> None:
        if len(table):
            _append(self._words, json_lines(with_step(table, step)))

    def flush(self) -> None:
        rows = "".join(
            t.to_csv(index=False, header=False, lineterminator="\n") for t in self._waiting
        )
        if not self._metrics.exists():
            _append(self._metrics, _HEADER + rows)
        elif rows:
            _append(self._metrics, rows)
        self._waiting.clear()

    def roll_back(self, step: int) -> None:
        """Forget what came after `step`. Earlier lines keep their very bytes."""
        _keep(self._metrics, lambda row: row == _HEADER or int(row.partition(",")[0]) <= step)
        _keep(self._words, lambda row: json.loads(row)["step"] <= step)


def _append(path: Path, text: str) -> None:
    with atomic_write(path) as temporary:
        if path.exists():
            shutil.copyfile(path, temporary)
        with temporary.open("ab") as file:
            file.write(text.encode())


def _keep(path: Path, wanted: Callable[[str], bool]) -> None:
    if path.exists():
        with path.open(encoding="utf-8") as lines:
            kept = "".join(filter(wanted, lines))
        with atomic_write(path) as temporary:
            temporary.write_bytes(kept.encode())
