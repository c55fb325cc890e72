"""Curves and numbers over the seeds of a pool: their mean, and their range."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_dynamics.report import look
from lm_dynamics.report.comparison import Pool
from lm_dynamics.report.steps import control_keys, draw_curve, drawn_times
from lm_dynamics.report.wording import MISSING, known
from lm_dynamics.store.results import Results

CurveOf = Callable[[Results], pd.Series]
STEPS = "Training step"


@dataclass(frozen=True)
class Panel:
    """One quantity, to be drawn for every pool."""

    title: str
    label: str
    curve: CurveOf
    control: tuple[str, CurveOf] | None = None
    x_label: str = STEPS
    linear_steps: bool = False


def pooled(curves: Sequence[pd.Series]) -> pd.DataFrame:
    """`mean`, `low` and `high` at the points that all the curves have.

    A mean over whichever seeds have a point would jump where one of them drops out.
    """
    if not (measured := [curve for curve in curves if not curve.empty]):
        return pd.DataFrame(columns=["mean", "low", "high"])
    seeds = pd.concat(measured, axis=1).dropna().sort_index()
    return pd.DataFrame(
        {"mean": seeds.mean(axis=1), "low": seeds.min(axis=1), "high": seeds.max(axis=1)}
    )


def overlaid(pools: Sequence[Pool], wanted: Sequence[Panel]) -> Figure | None:
    """The panels that some pool has data for, with a colour for each pool."""
    found = [(panel, [_over_seeds(pool, panel.curve) for pool in pools]) for panel in wanted]
    found = [(panel, curves) for panel, curves in found if any(len(curve) for curve in curves)]
    if not found:
        return None
    size = (1.9, 1.6) if len(found) > 2 else (3.0, 1.8)
    figure, axes = look.panels(len(found), columns=2 if len(found) == 4 else 3, size=size)
    for ax, (panel, curves) in zip(axes, found, strict=True):
        for i, (pool, curve) in enumerate(zip(pools, curves, strict=True)):
            draw_curve(ax, curve["mean"], look.colour(i), label=pool.label)
            if len(pool.runs) > 1 and len(curve):
                look.band(ax, curve.index, curve["low"], curve["high"], look.colour(i))
            if panel.control:
                control = _over_seeds(pool, panel.control[1])["mean"]
                draw_curve(ax, control, look.colour(i), panel.control[0])
        _label(ax, panel)
    return look.with_legend(figure)


def _over_seeds(pool: Pool, curve: CurveOf) -> pd.DataFrame:
    return pooled([curve(run) for run in pool.runs.values()])


def _label(ax: Axes, panel: Panel) -> None:
    ax.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.label)
    if panel.x_label == STEPS:
        look.time_axis(ax, drawn_times(ax), panel.linear_steps)
    if "perplexity" in panel.label:
        look.log_scale(ax, "y")
    if panel.control:
        control_keys(ax, [panel.control[0]])


def spread(pool: Pool, value: Callable[[Results], Any], form: Callable[[Any], str]) -> str:
    """The mean over a pool's seeds, with their range."""
    values = [found for run in pool.runs.values() if known(found := value(run))]
    if not values:
        return MISSING
    remarks = [f"{form(min(values))} to {form(max(values))}"] if len(set(values)) > 1 else []
    if len(values) < len(pool.runs):
        remarks.append(f"{len(values)} of {len(pool.runs)} runs")
    return form(sum(values) / len(values)) + (f" ({'; '.join(remarks)})" if remarks else "")
