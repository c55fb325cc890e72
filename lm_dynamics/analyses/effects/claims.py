"""Q3: are the units that agreement depends on slower than the rest? Its parts, and its figure."""

from collections.abc import Callable
from dataclasses import replace
from math import nan

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.effects.tables import UNIT_EFFECTS
from lm_dynamics.analyses.pairs.claims import DISTRACTED, DISTRACTED_TASK, SIMPLE
from lm_dynamics.analyses.timescales.tables import UNITS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import plot
from lm_dynamics.pipeline.claims import ClaimPart, Measured, Sign
from lm_dynamics.report import look
from lm_dynamics.report.drawing import facets
from lm_dynamics.report.overlays import panel_size
from lm_dynamics.report.pools import BEYOND, Compared, Comparison

_MOST_HARMFUL = 10
_Choose = Callable[[pd.DataFrame], pd.DataFrame]


def _dependence(run: Tables, task: str | None = None) -> pd.DataFrame:
    """For each swept unit: `margin_change`, `confirmed`, and the `percentile` of its area.

    Only conditions in which the intact model beats chance count. Area is used since every unit
    has one, and it is ranked among all units of the same layer.
    """
    rows = run.rows(UNIT_EFFECTS, above_chance=True, **({"task": task} if task else {}))
    how = {"margin_change": "mean", "confirmed": "any"}
    effects = rows.groupby(["layer", "unit"]).agg(how).reset_index()
    units = run.rows(UNITS, "area")[["layer", "unit", "area"]]
    areas = units.groupby("layer")["area"]
    return effects.merge(units.assign(percentile=(areas.rank() - 0.5) / areas.transform("size")))


def _most_harmful(units: pd.DataFrame) -> pd.DataFrame:
    return units.nsmallest(_MOST_HARMFUL, "margin_change")


def _confirmed(units: pd.DataFrame) -> pd.DataFrame:
    return units[units["confirmed"].astype(bool)]


def _part(name: str, which: str, choose: _Choose, task: str | None = None) -> ClaimPart:
    def measure(run: Tables) -> Measured | None:
        if run.rows(UNIT_EFFECTS, task=DISTRACTED_TASK).empty or run.rows(UNITS).empty:
            return None  # the pairs are not the built-in ones on agreement
        units = _dependence(run, task)
        return Measured(choose(units)["percentile"].mean() - 0.5 if len(units) else nan)

    statistic = f"mean percentile in area, less a half, of the {which}"
    rule, gate = Sign(0.1, "slower", "faster", "no different"), DISTRACTED if task else SIMPLE
    return ClaimPart(name, statistic, measure, rule, gates=(gate.name,))


_HARMFUL = f"{_MOST_HARMFUL} units whose silencing most lowers the margin"
PARTS = [
    _part("Q3a", _HARMFUL, _most_harmful),
    _part("Q3b", f"{_HARMFUL} across a noun", _most_harmful, DISTRACTED_TASK),
    replace(_part("Q3c", "confirmed units", _confirmed), undefined="no confirmed unit"),
]


def _rows(comparison: Comparison) -> pd.DataFrame | None:
    seeds = [
        units.assign(model=pool.label, folder=folder, most_harmful=units.index.isin(harmful.index))
        for pool in comparison.asked("Q3")
        for folder, run in pool.runs.items()
        if len(units := _dependence(run)) and len(harmful := _most_harmful(units))
    ]
    columns = ["model", "folder", "layer", "unit", "percentile", "margin_change", "most_harmful"]
    return pd.concat(seeds)[columns] if seeds else None


@plot(
    _rows,
    "What agreement depends on",
    "A dot is one unit of one seed. The lower it lies, the more silencing it lowers the margin of "
    "the good sentence, in the conditions where the model beats chance. Further right is slower.",
)
def compared_dependence(rows: pd.DataFrame, _: Comparison) -> Figure:
    figure, panels = facets(rows, "model", size=panel_size(rows["model"].nunique()))
    for ax, model, units in panels:
        for dots, name, shade, size in (
            (units, "all units", look.GREY, 2),
            (units[units["most_harmful"]], "each seed's most harmful to silence", look.RED, 3.2),
        ):
            x, y = 100 * dots["percentile"], dots["margin_change"]
            ax.plot(x, y, "o", color=shade, ms=size, mew=0, label=name)
        ax.set(
            title=model, xlabel="Percentile of area in its layer", ylabel="Change in margin (nats)"
        )
        look.zero_line(ax)
    return look.with_legend(figure)


SECTIONS = [Compared(BEYOND, [compared_dependence])]
