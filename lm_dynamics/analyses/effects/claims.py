"""Q3: are the units that agreement depends on slower than the rest?"""

from collections.abc import Callable
from math import nan

import pandas as pd

from lm_dynamics.analyses.effects.tables import UNIT_EFFECTS
from lm_dynamics.analyses.pairs.claims import DISTRACTED, DISTRACTED_TASK, SIMPLE
from lm_dynamics.analyses.timescales.tables import UNITS
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline.claims import ClaimPart, Measured, Sign

_MOST_HARMFUL = 10


def unit_dependence(run: Tables, task: str | None = None) -> pd.DataFrame:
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


def most_harmful(units: pd.DataFrame) -> pd.DataFrame:
    return units.nsmallest(_MOST_HARMFUL, "margin_change")


def _confirmed(units: pd.DataFrame) -> pd.DataFrame:
    return units[units["confirmed"].astype(bool)]


def _part(
    name: str,
    which: str,
    choose: Callable[[pd.DataFrame], pd.DataFrame],
    task: str | None = None,
    undefined: str = "undefined",
) -> ClaimPart:
    def measure(run: Tables) -> Measured | None:
        if run.rows(UNIT_EFFECTS, task=DISTRACTED_TASK).empty or run.rows(UNITS).empty:
            return None  # the pairs are not the built-in ones on agreement
        units = unit_dependence(run, task)
        return Measured(choose(units)["percentile"].mean() - 0.5 if len(units) else nan)

    statistic = f"mean percentile in area, less a half, of the {which}"
    rule, gate = Sign(0.1, "slower", "faster", "no different"), DISTRACTED if task else SIMPLE
    return ClaimPart(name, statistic, measure, rule, gates=(gate.name,), undefined=undefined)


_HARMFUL = f"{_MOST_HARMFUL} units whose silencing most lowers the margin"
PARTS = [
    _part("Q3a", _HARMFUL, most_harmful),
    _part("Q3b", f"{_HARMFUL} across a noun", most_harmful, DISTRACTED_TASK),
    _part("Q3c", "confirmed units", _confirmed, undefined="no confirmed unit"),
]
