"""What the figures of several sections draw: curves over training, and units."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_dynamics.core.outputs import METRICS
from lm_dynamics.core.results import Tables
from lm_dynamics.report import look
from lm_dynamics.report.wording import count

_MARKS = {"rate_cut": ("rate cut", "-"), "phase": ("run extended", "-.")}
_MOST_MARKERS = 40


def draw_curve(ax: Axes, curve: pd.Series, colour: str, control: str = "", **style: Any) -> None:
    """A real measure is solid, with a dot at each measurement; a control is thin and broken."""
    if curve.empty:
        return
    dotted = len(curve) == 1 or (not control and len(curve) <= _MOST_MARKERS)
    ax.plot(
        curve.index,
        curve.to_numpy(float),
        color=colour,
        linestyle=look.CONTROL_LINE.get(control, "--"),
        linewidth=rcParams["lines.linewidth"] * (0.7 if control else 1),
        marker=("x" if control else "o") if dotted else "",
        markersize=2.2,
        **style,
    )


def draw_curves(
    ax: Axes,
    rows: pd.DataFrame,
    by: str,
    colour: Callable[[Any], str],
    label: Callable[[Any], str] = str,
    x: str = "step",
    y: str = "value",
) -> None:
    """A curve for each value of `by`, with a band from `ci_low` to `ci_high` if the rows have them.

    Rows that name a `control` make a broken line of the same colour.
    """
    rows = rows.assign(control=rows.get("control", ""))
    for (key, control), points in rows.groupby([by, "control"], sort=False, dropna=False):
        if "ci_low" in points and points["ci_low"].notna().any():
            look.band(ax, points[x], points["ci_low"], points["ci_high"], colour(key))
        name = "" if control else label(key)
        draw_curve(ax, points.set_index(x)[y], colour(key), str(control), label=name)


def facets(
    rows: pd.DataFrame, by: str | list[str], **layout: Any
) -> tuple[Figure, list[tuple[Axes, Any, pd.DataFrame]]]:
    """A panel for each value of `by`, in order of appearance, with that value and its rows."""
    groups = list(rows.groupby(by, sort=False, dropna=False))
    figure, axes = look.panels(len(groups), **layout)
    return figure, [(ax, key, part) for ax, (key, part) in zip(axes, groups, strict=True)]


def metric_rows(results: Tables, *metrics: str, **equal: Any) -> pd.DataFrame:
    """The finite values of these metrics, in their order and then by step."""
    rows = results.rows(METRICS, "value", **equal).drop(columns="tokens")
    rows = rows[rows["metric"].isin(metrics) & np.isfinite(rows["value"])]
    rows = rows.sort_values("step", kind="stable")
    return rows.sort_values("metric", key=lambda names: names.map(metrics.index), kind="stable")


def has_steps(results: Tables) -> bool:
    """A lone checkpoint that names no step is recorded at step 0, though it is not untrained."""
    return results.kind != "analysis" or results.distinct(METRICS, "step") != [0]


def at_step(results: Tables, step: int) -> str:
    return f"at step {count(step)}" if has_steps(results) else "in this checkpoint"


def step_axis(ax: Axes, results: Tables, linear: bool = False) -> None:
    """Scale the x-axis to the curves drawn, and mark each cut of the rate and each extension."""
    look.time_axis(ax, linear=linear)
    for metric, (label, line) in _MARKS.items():
        for step in results.curve(metric).index:
            if step > 0:
                ax.axvline(step, color="#C8C8C8", lw=0.7, ls=line, zorder=0, label=label)


def control_keys(ax: Axes, controls: list[str]) -> None:
    for control in controls:
        line = look.CONTROL_LINE.get(control, "--")
        look.key(ax, f"control: {control.replace('_', ' ')}", linestyle=line, linewidth=0.9)
