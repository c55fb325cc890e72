"""The rows of metrics.csv that a probe's figures show, by step or by depth."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from lm_dynamics.core.outputs import METRICS
from lm_dynamics.core.results import Tables
from lm_dynamics.report import look
from lm_dynamics.report.drawing import control_keys, draw_curves, metric_rows, step_axis
from lm_dynamics.report.layers import drawn_layers, is_deep
from lm_dynamics.report.wording import layer_name


def curve_rows(results: Tables, *metrics: str, groups: Iterable[str] = ()) -> pd.DataFrame:
    """Those of `groups`, or of all, in order of metric, group, layer and step."""
    groups = list(groups) or results.metric_groups(metrics[0])
    rows = metric_rows(results, *metrics)
    rows = rows[rows["group"].isin(groups) & rows["layer"].notna()].astype({"layer": int})
    places: dict[Any, Any] = {"metric": metrics.index, "group": groups.index, "layer": int}
    return rows.sort_values(list(places), key=lambda c: c.map(places[c.name]), ignore_index=True)


def by_step(results: Tables, *metrics: str, groups: Iterable[str] = ()) -> pd.DataFrame:
    """The layers that are drawn. One snapshot of a deep model is shown only by depth."""
    rows = curve_rows(results, *metrics, groups=groups)
    is_alone = results.kind == "analysis" and len(results.distinct(METRICS, "step")) == 1
    if is_alone and is_deep(results):
        return rows[:0]
    return rows[rows["layer"].isin(list(drawn_layers(results, rows["layer"].unique())))]


def by_depth(results: Tables, *metrics: str, groups: Iterable[str] = ()) -> pd.DataFrame:
    """Every layer of a deep model, at the last step at which the top one has a value."""
    rows = curve_rows(results, *metrics, groups=groups)
    last = rows["step"][rows["layer"] == rows["layer"].max()].max()
    return rows[rows["step"] == last] if is_deep(results) else rows[:0]


def draw_layers(ax: Axes, rows: pd.DataFrame, labels: Tables, ylabel: str) -> None:
    """A curve over training for each layer, on an axis from zero."""
    colours = drawn_layers(labels, rows["layer"].unique())
    draw_curves(ax, rows, "layer", colours.__getitem__, layer_name)
    ax.set_ylabel(ylabel)
    look.from_zero(ax)
    step_axis(ax, labels)


def name_controls(ax: Axes, rows: pd.DataFrame) -> None:
    control_keys(ax, list(filter(None, rows["control"].unique())))
