"""The rows of metrics.csv."""

from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd

COLUMNS = ["step", "tokens", "metric", "layer", "group", "control", "value"]
EMBEDDING = -1
"""The `layer` of the embedding, which lies below layer 0."""


@dataclass(frozen=True)
class Row:
    """One measured number. `control` is empty for the real measure.

    Example:
        Row("mean_activation", 0.12, layer=1, group="nouns")
    """

    metric: str
    value: float
    layer: int | None = None
    group: str = ""
    control: str = ""


def rows_table(rows: Iterable[Row], step: int, tokens: int | None) -> pd.DataFrame:
    """`rows` as metrics.csv holds them. `tokens` is how many the model has trained on, if known."""
    records = [(step, tokens, r.metric, r.layer, r.group, r.control, float(r.value)) for r in rows]
    table = pd.DataFrame(records, columns=COLUMNS)
    return table.astype({"step": "int64", "tokens": "Int64", "layer": "Int64", "value": "float64"})


def with_step(table: pd.DataFrame, step: int) -> pd.DataFrame:
    return table.assign(step=step)[["step", *table.columns]]
