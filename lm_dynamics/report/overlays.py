"""The figures of a comparison: each pool's mean curve, with its range, over the other pools'."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Plot
from lm_dynamics.report import look
from lm_dynamics.report.drawing import control_keys, draw_curves, facets
from lm_dynamics.report.pools import Comparison, Pool
from lm_dynamics.report.wording import capitalised

CurveOf = Callable[[Tables], pd.Series]
MARKS = {
    "A line is the mean over seeds, at the points that they all have; a band is their range.": (
        "low.notna()"
    ),
    "Read each line against its own control.": "control != ''",
}
_STEPS, _TOKENS, _PANEL = "Training step", "Tokens trained on", ["panel", "measure", "against"]


@dataclass(frozen=True)
class Panel:
    """One quantity, to be drawn for every pool."""

    title: str
    label: str
    curve: CurveOf
    control: tuple[str, CurveOf] | None = None
    x_label: str = _STEPS


def top_panel(title: str, label: str, metric: str, group: str, control: str) -> Panel:
    curve = partial(Tables.top_curve, metric=metric, group=group)
    return Panel(capitalised(title), label, curve, (control, partial(curve, control=control)))


def _pooled(pool: Pool, curve: CurveOf) -> pd.DataFrame:
    """Only the points that all seeds have, since a mean would jump where one of them drops out."""
    if not (curves := [each for each in map(curve, pool.runs.values()) if len(each)]):
        return pd.DataFrame()
    seeds = pd.concat(curves, axis=1).dropna().sort_index().rename_axis("x")
    ends = {"low": seeds.min(axis=1), "high": seeds.max(axis=1)} if len(pool.runs) > 1 else {}
    return pd.DataFrame({"mean": seeds.mean(axis=1), **ends}).reset_index()


def on_one_clock(pools: Sequence[Pool], rows: pd.DataFrame, column: str) -> pd.DataFrame:
    """That column's steps as tokens if every `pool` has them, since a step's size may differ."""
    timed = rows.astype({column: float}).assign(against=_TOKENS)
    for n in rows["pool"].unique():
        chosen = (rows["pool"] == n) & rows[column].notna()
        if chosen.any():
            if (tokens := pools[n].first.in_tokens(timed.loc[chosen, column])) is None:
                return rows.assign(against=_STEPS)
            timed.loc[chosen, column] = tokens
    return timed


def overlay_rows(pools: Sequence[Pool], panels: Iterable[Panel]) -> pd.DataFrame | None:
    """The points of the panels that some pool has data for. `pool` decides a model's colour."""
    tables = []
    for panel in panels:
        names = dict(zip(_PANEL, (panel.title, panel.label, panel.x_label), strict=True))
        curves = [
            points.assign(**names, pool=n, model=pool.label, control=control)
            for n, pool in enumerate(pools)
            for control, curve in filter(None, [("", panel.curve), panel.control])
            if len(points := _pooled(pool, curve))
        ]
        if any((each["control"] == "").any() for each in curves):
            rows = pd.concat(curves, ignore_index=True)
            tables.append(on_one_clock(pools, rows, "x") if panel.x_label == _STEPS else rows)
    columns = [*_PANEL, "pool", "model", "control", "x", "mean", "low", "high"]
    return pd.concat(tables, ignore_index=True).reindex(columns=columns) if tables else None


def panel_size(panels: int) -> tuple[float, float]:
    return (1.9, 1.6) if panels > 2 else (3.0, 1.8)


def overlaid(rows: pd.DataFrame, _: object = None, linear_steps: bool = False) -> Figure:
    """Draw the table of `overlay_rows`. A control gets no band."""
    models, is_real = dict(zip(rows["pool"], rows["model"], strict=True)), rows["control"] == ""
    rows = rows.assign(ci_low=rows["low"].where(is_real), ci_high=rows["high"].where(is_real))
    figure, panels = facets(rows, _PANEL, size=panel_size(len(rows.drop_duplicates(_PANEL))))
    for ax, (title, measure, against), points in panels:
        draw_curves(ax, points, "pool", look.colour, models.__getitem__, "x", "mean")
        if against in (_STEPS, _TOKENS):
            look.time_axis(ax, linear=linear_steps)
        ax.set(title=title, xlabel=against, ylabel=measure)
        if "perplexity" in measure:
            look.log_scale(ax, "y")
        control_keys(ax, [name for name in points["control"].unique() if name])
    return look.with_legend(figure)


def overlay_plot(
    name: str,
    title: str,
    table: Callable[[Comparison], pd.DataFrame | None],
    reading: str = "Each model has a colour of its own.",
    linear_steps: bool = False,
) -> Plot[Comparison]:
    draw = partial(overlaid, linear_steps=linear_steps)
    return Plot(name, title, reading, table, draw, marks=MARKS)
