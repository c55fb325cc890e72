"""A folder's tables, read so that whatever is absent is simply empty."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lm_dynamics.store.tables import Tables

CurveKey = tuple[str, int | None, str, str]
"""The metric, layer, group and control of one curve of metrics.csv."""


@dataclass(frozen=True)
class Results:
    """What one training run or one analysis wrote."""

    tables: Tables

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

    @cached_property
    def curves(self) -> dict[CurveKey, pd.Series]:
        """Each curve of metrics.csv: its finite values, by step."""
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
        return self.curves.get((metric, layer, group, control), pd.Series(dtype=float))

    def layers(self, metric: str) -> list[int]:
        """The layers on which `metric` was measured, from the bottom up."""
        return sorted({key[1] for key in self.curves if key[0] == metric and key[1] is not None})

    def top_layer(self, metric: str) -> int | None:
        return max(self.layers(metric), default=None)

    def groups(self, metric: str) -> list[str]:
        """The groups of `metric`, the built-in taggers first."""
        found = {key[2] for key in self.curves if key[0] == metric}
        first = [tagger for tagger in ("pos", "next_pos", "topic") if tagger in found]
        return first + sorted(found.difference(first))
