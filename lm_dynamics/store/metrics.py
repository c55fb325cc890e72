"""The rows of metrics.csv."""

from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd

COLUMNS = ["step", "tokens", "metric", "layer", "group", "control", "value"]
EMBEDDING = -1
"""The `layer` of the embedding, which lies below layer 0."""

_VECTORS = ("gradient", "input_gradient", "activation")
FAMILIES = {
    "training": ("train_loss", "learning_rate", "rate_cut", "phase"),
    "validation": ("valid_perplexity", "valid_bits_per_character"),
    "similarity": ("svcca", "fixed_rank_cca", "pwcca", "cka", "svcca_directions"),
    "concentration": tuple(f"{vector}_concentration" for vector in _VECTORS),
    "frequency": tuple(
        f"{vector}_frequency_correlation{part}"
        for vector in _VECTORS
        for part in ("", "_pearson", "_types")
    ),
}
"""The built-in metrics. Any other comes from a user's probe."""
TRAINING_METRICS = (*FAMILIES["training"], *FAMILIES["validation"])
PROBE_METRICS = (*FAMILIES["similarity"], *FAMILIES["concentration"], *FAMILIES["frequency"])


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
