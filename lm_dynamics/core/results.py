"""The tables of one training run or one analysis, in memory."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from lm_dynamics.core.outputs import CONFIG, METRICS, SUMMARY
from lm_dynamics.core.schema import Table
from lm_dynamics.core.summary import About, Record
from lm_dynamics.core.tables import Files

RecordT = TypeVar("RecordT", bound=Record)
MARKS = ("rate_cut", "phase")
_NAMES = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "RNN", "rnn_relu": "ReLU RNN"}
_NAMES |= {"llama": "Transformer", "mamba2": "Mamba", "mamba": "Mamba-1"}
CurveKey = tuple[str, int | None, str, str]
"""The metric, layer, group and control of one curve of metrics.csv."""


@cache
def _no_rows(table: Table) -> pd.DataFrame:
    return table.checked(pd.DataFrame())


def _name_of(file: str, files: Files) -> str:
    """Arrays that lie beside a CSV file of the same name keep their suffix."""
    path = PurePosixPath(file)
    return file if path.suffix == ".npz" and f"{path.stem}.csv" in files else path.stem


class Tables(Mapping[Any, Any]):
    """What an output folder holds, by file name without its suffix."""

    def __init__(self, tables: Files, folder: Path | None = None) -> None:
        self.tables = tables
        self._files = {_name_of(file, tables): file for file in tables}
        self._checked: dict[str, pd.DataFrame] = {}
        self.folder = folder

    def __getitem__(self, name: str | Table) -> Any:
        return self.tables[name.file if isinstance(name, Table) else self._files.get(name, name)]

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
        return f"{type(self).__name__}({', '.join(self)})"

    # The members below serve the report and the claims. For them, an absent table has no rows.

    @property
    def config(self) -> dict[str, Any]:
        return self.get(CONFIG) or {}

    @property
    def about(self) -> About:
        """The entries of summary.json that belong to no one analysis."""
        return About.of(self.get(SUMMARY, {}))

    def record(self, kind: type[RecordT]) -> RecordT | None:
        """That part of summary.json, if it is there."""
        return kind.within(self.get(SUMMARY, {}))

    def labels(self) -> "Tables":
        """All that a figure may use beside its own table: the summary, settings and step marks."""
        metrics = self.rows(METRICS)
        kept = {t.file: self[t] for t in (SUMMARY, CONFIG) if t in self}
        return Tables(kept | {METRICS.file: metrics[metrics["metric"].isin(MARKS)]})

    def rows(self, table: Table, /, *filled: str, **equal: Any) -> pd.DataFrame:
        """The rows that have a value in each `filled` column, and match `equal`."""
        if table.file not in self._checked:
            stored = self.tables.get(table.file)
            self._checked[table.file] = _no_rows(table) if stored is None else table.checked(stored)
        rows = self._checked[table.file]
        for name in (name for name in (*filled, *equal) if name not in rows):
            if not any(column.among([name]) for column in table.columns):
                raise table.lacks(name)
            rows = rows.assign(**{name: np.nan})  # an optional column
        kept = np.ones(len(rows), bool)
        for name in (*filled, *equal) if len(rows) else ():
            holds = rows[name] == equal[name] if name in equal else rows[name].notna()
            kept &= holds.to_numpy(bool, na_value=False)
        return rows.take(np.flatnonzero(kept))

    def last_rows(self, table: Table, /, *filled: str, **equal: Any) -> pd.DataFrame:
        """Those of `rows` that are at the table's last step."""
        return self.rows(table, *filled, step=self.rows(table)["step"].max(), **equal)

    def row(self, table: Table, /, *filled: str, **equal: Any) -> dict[Any, Any]:
        """The first such row, or {}."""
        rows = self.rows(table, *filled, **equal)
        return rows.head(1).to_dict("records")[0] if len(rows) else {}

    def distinct(self, table: Table, column: str, *filled: str) -> list[Any]:
        """A column's values, in order of appearance."""
        return self.rows(table, column, *filled)[column].drop_duplicates().tolist()

    def array(self, table: Table, key: str) -> np.ndarray | None:
        return self.get(table, {}).get(key)

    @property
    def kind(self) -> str:
        return self.about.kind

    @property
    def training_config(self) -> dict[str, Any]:
        """The settings of this run, or of the run that the analysed checkpoint came from."""
        return self.config if self.kind == "training" else self.about.trained_with or {}

    @property
    def training_finished(self) -> bool:
        """True unless the folder says otherwise."""
        status = self.about.status if self.kind == "training" else self.about.training_status
        return status in (None, "finished")

    @property
    def is_recurrent(self) -> bool:
        """False for a transformer or a state-space model."""
        return self.about.recurrent

    @property
    def token_name(self) -> str:
        """What positions and timescales are counted in."""
        return {"word": "words", "char": "characters"}.get(self.about.level or "", "tokens")

    @property
    def tokens_per_word(self) -> float | None:
        """As the map measured it. None if that was not run, and a token is not a word."""
        return self.get(SUMMARY, {}).get("tokens_per_word") or {"word": 1.0}.get(
            self.about.level or ""
        )

    @property
    def model_name(self) -> str:
        """Someone else's model goes by its own name, and one that we trained by its kind."""
        about, source = self.about, str(self.config.get("checkpoint") or "")
        if self.kind == "analysis" and source and not self.training_config.get("model"):
            parts = re.split(r"[\\/:]", source.rstrip("\\/"))
            return parts[-3] if parts[-2:-1] == ["checkpoints"] and parts[2:] else parts[-1]
        kind = about.cell or (self.training_config.get("model") or {}).get("cell") or "model"
        return "Character " * (about.level == "char") + _NAMES.get(kind, kind)

    def in_tokens(self, steps: Any) -> Any:
        """How many tokens the model had trained on by those steps, or None if that is unknown."""
        rows = self.rows(METRICS, "tokens").drop_duplicates("step").sort_values("step")
        if not (rows := rows[rows["tokens"] > 0]).size or np.max(steps) > rows["step"].iloc[-1]:
            return None
        return np.interp(steps, [0, *rows["step"]], [0, *rows["tokens"]])

    @property
    def studied_layer(self) -> int:
        return self.about.layer

    @cached_property
    def metric_curves(self) -> dict[CurveKey, pd.Series]:
        """Each curve of metrics.csv: its finite values, by step."""
        points: dict[CurveKey, dict[int, float]] = {}
        rows = self.rows(METRICS, "value")[["metric", "layer", "group", "control", "step", "value"]]
        for metric, layer, group, control, step, value in rows.to_numpy(object):
            if math.isfinite(value):
                key = (metric, None if pd.isna(layer) else int(layer), group, control)
                points.setdefault(key, {})[step] = value
        return {key: pd.Series(dict(sorted(by_step.items()))) for key, by_step in points.items()}

    def curve(
        self, metric: str, layer: int | None = None, group: str = "", control: str = ""
    ) -> pd.Series:
        curve = self.metric_curves.get((metric, layer, group, control))
        return pd.Series(dtype=float) if curve is None else curve

    def metric_layers(self, metric: str) -> list[int]:
        """The layers on which `metric` was measured, from the bottom up."""
        return sorted(
            {key[1] for key in self.metric_curves if key[0] == metric and key[1] is not None}
        )

    def top_layer(self, metric: str) -> int | None:
        return max(self.metric_layers(metric), default=None)

    def top_curve(self, metric: str, group: str = "", control: str = "") -> pd.Series:
        """The curve of the highest layer on which `metric` was measured."""
        return self.curve(metric, self.top_layer(metric), group, control)

    def metric_groups(self, metric: str) -> list[str]:
        """The groups of `metric`, the built-in taggers first."""
        groups = {key[2] for key in self.metric_curves if key[0] == metric}
        first = [tagger for tagger in ("pos", "next_pos", "topic") if tagger in groups]
        return first + sorted(groups.difference(first))
