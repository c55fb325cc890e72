"""The tables of one training run or one analysis, in memory."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from lm_dynamics.store.tables import Tables, read_tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CurveKey = tuple[str, int | None, str, str]
"""The metric, layer, group and control of one curve of metrics.csv."""


class Results(Mapping[str, Any]):
    """What an output folder holds, by file name without its suffix.

    Tables are DataFrames; `summary` and `config` are dicts, and `curves` is a dict of arrays.

    Example:
        results = lm_dynamics.Results.read("runs/first-analysis")
        slow = results.units.query("timescale >= 7")  # or results["units"]
        figures = results.figures()
    """

    def __init__(self, tables: Tables, folder: Path | None = None) -> None:
        self.tables = tables
        self._files = {PurePosixPath(name).stem: name for name in tables}
        self.folder = folder

    @classmethod
    def read(cls, folder: str | Path) -> Self:
        """Open the folder that a training run or an analysis wrote."""
        folder = Path(folder).expanduser()
        return cls(read_tables(folder), folder)

    def figures(self) -> dict[str, "Figure"]:
        """The report's figures by name, drawn afresh. Nothing is written."""
        from lm_dynamics.report.writing import draw_figures

        return draw_figures(self.tables)

    def findings(self) -> list[str]:
        """The sentences that the report opens with."""
        from lm_dynamics.report.writing import findings

        return findings(self.tables)

    def __getitem__(self, name: str) -> Any:
        return self.tables[self._files.get(name, name)]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle asks for such names before `_files` is set
            raise AttributeError(name)
        if name not in self._files:
            raise AttributeError(f"there is no table {name!r} among: {', '.join(self)}")
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __repr__(self) -> str:
        return f"Results({', '.join(self)})"

    # The members below serve the report and the claims. For them, an absent table has no rows.

    @property
    def config(self) -> dict[str, Any]:
        return self.tables.get("config.yaml") or {}

    def fact(self, *path: str) -> Any:
        """The entry of summary.json at `path`, or None."""
        entry = self.tables.get("summary.json")
        for key in path:
            entry = entry.get(key) if isinstance(entry, dict) else None
        return entry

    def rows(self, name: str, *filled: str, **equal: Any) -> pd.DataFrame:
        """A table's rows that have a value in each `filled` column, and match `equal`."""
        table = self.tables.get(name)
        if not isinstance(table, pd.DataFrame) or not {*filled, *equal} <= set(table.columns):
            return pd.DataFrame()
        for column, value in equal.items():
            table = table[table[column] == value]
        return table.dropna(subset=list(filled))

    def row(self, name: str, *filled: str, **equal: Any) -> dict[Any, Any]:
        """The first such row, or {}."""
        rows = self.rows(name, *filled, **equal)
        return {} if rows.empty else rows.iloc[:1].to_dict("records")[0]

    def distinct(self, name: str, column: str, *filled: str) -> list[Any]:
        """A column's values, in order of appearance."""
        rows = self.rows(name, column, *filled)
        return [] if rows.empty else rows[column].drop_duplicates().tolist()

    def array(self, name: str, key: str) -> np.ndarray | None:
        return self.tables.get(name, {}).get(key)

    @property
    def kind(self) -> str:
        return self.fact("kind") or ("analysis" if "units.csv" in self.tables else "training")

    @property
    def training_config(self) -> dict[str, Any]:
        """Of the run itself, or of the run that the analysed checkpoint sat in."""
        return self.config if self.kind == "training" else self.fact("trained_with") or {}

    @property
    def training_finished(self) -> bool:
        """True unless the folder says otherwise."""
        return (self.fact("status") or self.fact("training_status")) in (None, "finished")

    @property
    def token_name(self) -> str:
        """The unit of time."""
        return "characters" if self.fact("level") == "char" else "words"

    @property
    def studied_layer(self) -> int:
        return int(self.fact("layer") or 0)

    @property
    def positions(self) -> np.ndarray:
        """The window of an analysis; 0 is the first shared token."""
        return self.tables["curves.npz"]["positions"]

    @property
    def metric_curves(self) -> dict[CurveKey, pd.Series]:
        """Each curve of metrics.csv: its finite values, by step."""
        return self._metric_curves

    @cached_property
    def _metric_curves(self) -> dict[CurveKey, pd.Series]:
        points: dict[CurveKey, dict[int, float]] = {}
        for row in self.rows("metrics.csv", "value").to_dict("records"):
            if math.isfinite(row["value"]):
                layer = None if pd.isna(row["layer"]) else int(row["layer"])
                key = (row["metric"], layer, row["group"], row["control"])
                points.setdefault(key, {})[row["step"]] = row["value"]
        return {key: pd.Series(by_step).sort_index() for key, by_step in points.items()}

    def curve(
        self, metric: str, layer: int | None = None, group: str = "", control: str = ""
    ) -> pd.Series:
        return self.metric_curves.get((metric, layer, group, control), pd.Series(dtype=float))

    def metric_layers(self, metric: str) -> list[int]:
        """The layers on which `metric` was measured, from the bottom up."""
        return sorted(
            {key[1] for key in self.metric_curves if key[0] == metric and key[1] is not None}
        )

    def top_layer(self, metric: str) -> int | None:
        return max(self.metric_layers(metric), default=None)

    def metric_groups(self, metric: str) -> list[str]:
        """The groups of `metric`, the built-in taggers first."""
        found = {key[2] for key in self.metric_curves if key[0] == metric}
        first = [tagger for tagger in ("pos", "next_pos", "topic") if tagger in found]
        return first + sorted(found.difference(first))
