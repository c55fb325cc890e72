"""Which family a metric belongs to, and its name in W&B, which makes a section of each prefix."""

from typing import Any

import pandas as pd

from lm_dynamics.store.metrics import EMBEDDING, FAMILIES

STEP = "step"
CUSTOM = "custom"


def section_of(metric: str) -> str:
    """The section that a metric of metrics.csv belongs to; CUSTOM for a user's own."""
    return next((name for name, metrics in FAMILIES.items() if metric in metrics), CUSTOM)


def metric_key(metric: str, layer: float | None = None, group: str = "", control: str = "") -> str:
    """For example `similarity/svcca/pos/layer_1`, or `.../layer_1/control_untrained`."""
    parts = [section_of(metric), metric, group]
    if layer is not None and not pd.isna(layer):
        parts.append("embedding" if layer == EMBEDDING else f"layer_{int(layer)}")
    if control:
        parts.append(f"control_{control}")
    return "/".join(part for part in parts if part)


def history_rows(metrics: pd.DataFrame) -> list[dict[str, Any]]:
    """Rows shaped as metrics.csv, as one entry of W&B's history for each step."""
    entries: dict[int, dict[str, Any]] = {}
    for row in metrics.to_dict("records"):
        entry = entries.setdefault(row[STEP], {STEP: row[STEP]})
        if pd.notna(row["tokens"]):
            entry["tokens"] = int(row["tokens"])
        if pd.notna(row["value"]):
            key = metric_key(row["metric"], row["layer"], row["group"], row["control"])
            entry[key] = row["value"]
    return [entries[step] for step in sorted(entries)]
