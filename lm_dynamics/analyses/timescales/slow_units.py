"""Which units are the slowest, and the step at which each became long."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.over_training.tables import OVER_TRAINING
from lm_dynamics.analyses.timescales.drawing import position_axis
from lm_dynamics.analyses.timescales.maps import has_learned, layer_row, studied_units, window_of
from lm_dynamics.analyses.timescales.tables import CONDITIONS, CURVES
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Listing, Section, plot
from lm_dynamics.measures.statistics import holds_since
from lm_dynamics.report import look
from lm_dynamics.report.drawing import draw_curve, step_axis
from lm_dynamics.report.wording import (
    MISSING,
    capitalised,
    count,
    known,
    layer_name,
    listed,
    number,
    percent,
)

_NAMED, _LISTED = 3, 10
_LEAST_LEAD = 0.1  # in area; the slowest units of two untrained models differ by up to this

Unit = dict[Any, Any]
"""A row of units.csv."""


def slowest(results: Tables, n: int = _NAMED) -> list[Unit]:
    return studied_units(results, "slow_rank").nsmallest(n, "slow_rank").to_dict("records")


def _course(results: Tables, unit: Unit) -> pd.DataFrame:
    rows = results.rows(OVER_TRAINING, layer=unit["layer"], unit=unit["unit"])
    return rows.set_index("step").sort_index()


def long_since(results: Tables, unit: Unit) -> int | None:
    """The snapshot from which the unit is long at every one, to the last."""
    is_long = _course(results, unit)["speed"] == "long"
    return holds_since(is_long.index, is_long)


def is_slowness_learned(results: Tables) -> bool | None:
    """Whether the slowest units outlast all of an untrained model's. None if none was mapped."""
    null = results.rows(CONDITIONS, "area", condition="untrained", layer=results.studied_layer)
    if not has_learned(results):
        return False
    if null.empty:
        return None
    areas = (unit["area"] for unit in slowest(results))
    return any(area >= null["area"].max() + _LEAST_LEAD for area in areas)


def findings(results: Tables) -> list[str]:
    if not (units := slowest(results)):
        return []
    return [
        sentence for sentence in (_named(results, units), _appeared(results, units)) if sentence
    ]


def _speed(results: Tables, unit: Unit) -> str:
    left = f"{percent(unit['retained'])} of the context's effect outlasts the window"
    if not known(unit["half_time"]):
        return f"too slow to fit: {left}"
    half_time = f"half-time {number(unit['half_time'], '.1f')} {results.token_name}"
    return half_time + f", though {left}" * bool(unit["slower_than_window"])


def glossary(results: Tables) -> str:
    return (
        f"The window is the {window_of(results)[-1] + 1} {results.token_name} after a change of "
        "context. By its half-time a unit has forgotten half of what it forgets in the window. Its "
        "timescale is that, rounded down."
    )


def _named(results: Tables, units: list[Unit]) -> str:
    names = listed(f"{unit['unit']} ({_speed(results, unit)})" for unit in units)
    layer = layer_name(results.studied_layer)
    opening = f"units of {layer} are" if len(units) > 1 else f"unit of {layer} is"
    controls = []
    if known(median := layer_row(results).get("median_half_time")):
        controls.append(f"the layer's median half-time is {number(median, '.1f')}")
    null = results.row(CONDITIONS, condition="untrained", layer=results.studied_layer, slow_rank=1)
    if null:
        reach = null["half_time"]
        controls.append(
            "an untrained model's slowest unit "
            + (
                f"has a half-time of {number(reach, '.1f')}"
                if known(reach)
                else "is too slow to fit"
            )
        )
    beside = f" For comparison, {', and '.join(controls)}." if controls else ""
    if is_slowness_learned(results) is False:
        beside += " That is no clear sign of learning."
    return f"The slowest {opening} {names}.{_tie(results)}{beside}"


def _tie(results: Tables) -> str:
    units = studied_units(results, "slow_rank").sort_values("slow_rank")
    if (unfitted := units["half_time"].isna().sum()) > 1:
        return f" The {count(unfitted)} units that are too slow to fit are ranked by area."
    first = units.iloc[0]
    if known(first["half_time"]) and (rivals := (units["ci_high"][1:] >= first["ci_low"]).sum()):
        others = "another's" if rivals == 1 else f"those of {count(rivals)} others"
        return f" Which is slowest is not clear: the first one's 95% interval overlaps {others}."
    return ""


def _appeared(results: Tables, units: list[Unit]) -> str:
    steps = sorted(results.distinct(OVER_TRAINING, "step"))
    if len(steps) < 2:
        return ""
    long = f"long (a timescale of {results.fact('long_from')} or more)"
    by_step: dict[int, list[int]] = {}
    for unit in units:
        if (step := long_since(results, unit)) is not None:
            by_step.setdefault(step, []).append(unit["unit"])
    if not by_step:
        return f"None of them is {long} at the last snapshot, step {count(steps[-1])}."
    parts: list[str] = []
    for step, some in sorted(by_step.items()):
        when = {steps[0]: " (the first snapshot)", steps[-1]: " (only the last snapshot)"}
        stay = f"stay{'s' * (len(some) == 1)} {long} " * (not parts)
        parts.append(f"{_units(some)} {stay}from step {count(step)}{when.get(step, '')}")
    if rest := [unit["unit"] for unit in units if long_since(results, unit) is None]:
        parts.append(f"{_units(rest)} {'is' if len(rest) == 1 else 'are'} not long")
    return capitalised("; ".join(parts)) + "."


def _units(numbers: list[int]) -> str:
    return f"unit{'s' * (len(numbers) > 1)} {listed(numbers)}"


@plot(
    "The slowest units",
    "The difference that a change of context leaves in each unit, over its mean before the onset. "
    "From position 0 on, the two runs read the same text.",
)
def slowest_units(results: Tables) -> Figure | None:
    difference = results.array(CURVES, f"difference_{results.studied_layer}")
    if difference is None or not (units := slowest(results)):
        return None
    x = window_of(results)
    before = difference[:, x < 0].mean(1, keepdims=True)
    curves = difference / np.where(before > 0, before, np.nan)
    figure, (ax,) = look.panels(size=(3.3, 1.7))
    for i, unit in enumerate(units):
        ax.plot(x, curves[unit["unit"]], color=look.colour(i), label=f"unit {unit['unit']}")
    ax.plot(
        x,
        np.median(curves[studied_units(results, "area")["unit"]], 0),
        "--",
        color=look.INK,
        lw=0.9,
        label="layer's median",
    )
    ax.set_ylabel("Relative difference")
    look.from_zero(ax)
    position_axis(ax, results)
    return look.with_legend(figure)


@plot(
    "The slowest units over training",
    "A unit's area is the share of a changed context's effect that remains, on average, through "
    "the shared text. A ring marks the snapshot from which the unit stays long.",
)
def slowest_over_training(results: Tables) -> Figure | None:
    layer = results.rows(OVER_TRAINING, "area", layer=results.studied_layer)
    if layer["step"].nunique() < 2 or not (units := slowest(results)):
        return None
    figure, (ax,) = look.panels(size=(3.3, 1.7))
    for i, unit in enumerate(units):
        area = _course(results, unit)["area"]
        draw_curve(ax, area, look.colour(i), label=f"unit {unit['unit']}")
        if (step := long_since(results, unit)) is not None:
            ax.plot(step, area[step], "o", color=look.colour(i), mfc="none", ms=7)
    median = layer.groupby("step")["area"].median()
    draw_curve(ax, median, look.INK, "median", label="layer's median")
    ax.set_ylabel("Area")
    look.from_zero(ax)
    step_axis(ax, results)
    return look.with_legend(figure)


def slow_table(results: Tables) -> Listing:
    rows = [
        {
            "unit": str(unit["unit"]),
            "half-time": number(unit["half_time"]).replace(MISSING, "too slow to fit"),
            "95% interval": f"{number(unit['ci_low'])} to {number(unit['ci_high'])}"
            if known(unit["half_time"], unit["ci_low"])
            else MISSING,
            "area": number(unit["area"]),
            "retained": number(unit["retained"]),
        }
        | ({"long from step": count(long_since(results, unit))} if OVER_TRAINING in results else {})
        for unit in slowest(results, _LISTED)
    ]
    return Listing(f"The slowest units of {layer_name(results.studied_layer)}", pd.DataFrame(rows))


SECTION = Section("Slow units", [slowest_units, slowest_over_training], findings, [slow_table])
