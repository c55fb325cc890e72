"""Which units are the slowest."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.timescales import drawing
from lm_dynamics.analyses.timescales.maps import (
    condition_units,
    has_learned,
    layer_row,
    studied_units,
    window_of,
)
from lm_dynamics.analyses.timescales.tables import CURVES
from lm_dynamics.core.findings import Finding, Lead
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Listing, Section, plot
from lm_dynamics.report import look
from lm_dynamics.report.wording import MISSING, count, known, layer_name, listed, number, percent

WHICH = "Which units are slow?"
MEDIAN = "layer's median"
NAMED, LISTED = 3, 10
_LEAST_LEAD = 0.1  # in area; the slowest units of two untrained models differ by up to this

Unit = dict[Any, Any]
"""A row of units.csv."""


def slowest(results: Tables, n: int = NAMED) -> list[Unit]:
    return studied_units(results, "slow_rank").nsmallest(n, "slow_rank").to_dict("records")


def question(results: Tables) -> str:
    return "Which units are slow, and since when?" if len(results.about.snapshots) > 1 else WHICH


def _speed(results: Tables, unit: Unit) -> str:
    left = f"{percent(unit['retained'])} of the context's effect outlasts the window"
    if not known(unit["half_time"]):
        return f"too slow to fit: {left}"
    half_time = f"half-time {number(unit['half_time'], '.1f')} {results.token_name}"
    return half_time + f", though {left}" * bool(unit["slower_than_window"])


def findings(results: Tables) -> Iterator[Finding]:
    """It is clear if the area of one of the slowest units passes all of an untrained model's."""
    if not (units := slowest(results)):
        return
    names = listed(f"{unit['unit']} ({_speed(results, unit)})" for unit in units)
    layer = layer_name(results.studied_layer)
    opening = f"units of {layer} are" if len(units) > 1 else f"unit of {layer} is"
    sentence = f"The slowest {opening} {names}.{_tie(results)}{_controls(results)}"
    area = max(unit["area"] for unit in units)
    control = condition_units(results, "untrained")["area"].max()
    clear = has_learned(results) and bool(area >= control + _LEAST_LEAD)
    if not clear and (known(control) or not has_learned(results)):
        sentence += " That is no clear sign of learning."
    yield Finding(
        sentence,
        "area_of_slowest",
        area,
        control=control,
        clear=clear,
        units=[(unit["layer"], unit["unit"]) for unit in units],
        question=question(results),
        lead=Lead.NEEDED,
        terms=_terms(results) if CURVES in results else "",
    )


def _terms(results: Tables) -> str:
    return (
        f"The window is the {window_of(results)[-1] + 1} {results.token_name} after a change of "
        "context. By its half-time a unit has forgotten half of what it forgets in the window. Its "
        "timescale is that, rounded down."
    )


def _controls(results: Tables) -> str:
    controls = []
    if known(median := layer_row(results).get("median_half_time")):
        controls.append(f"the layer's median half-time is {number(median, '.1f')}")
    for reach in condition_units(results, "untrained").query("slow_rank == 1")["half_time"]:
        speed = (
            f"has a half-time of {number(reach, '.1f')}" if known(reach) else "is too slow to fit"
        )
        controls.append(f"an untrained model's slowest unit {speed}")
    return f" For comparison, {', and '.join(controls)}." if controls else ""


def _tie(results: Tables) -> str:
    units = studied_units(results, "slow_rank").sort_values("slow_rank")
    if (unfitted := units["half_time"].isna().sum()) > 1:
        return f" The {count(unfitted)} units that are too slow to fit are ranked by area."
    first = units.iloc[0]
    if known(first["half_time"]) and (rivals := (units["ci_high"][1:] >= first["ci_low"]).sum()):
        others = "another's" if rivals == 1 else f"those of {count(rivals)} others"
        return f" Which is slowest is not clear: the first one's 95% interval overlaps {others}."
    return ""


def _curves(results: Tables) -> pd.DataFrame | None:
    every = drawing.relative_curves(results, studied_units(results, "area"))
    if every is None or not (units := [unit["unit"] for unit in slowest(results)]):
        return None
    curves = every.pivot(index="position", columns="unit", values="relative_difference")
    chosen = curves[units].add_prefix("unit ").assign(**{MEDIAN: curves.median(axis=1)})
    return chosen.melt(
        var_name="curve", value_name="relative_difference", ignore_index=False
    ).reset_index()


@plot(
    _curves,
    "The slowest units",
    "The difference that a change of context leaves in each unit, over its mean before the onset. "
    "From position 0 on, the two runs read the same text.",
)
def slowest_units(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, (ax,) = look.panels(size=(3.3, 1.7))
    for n, (name, curve) in enumerate(rows.groupby("curve", sort=False)):
        style = {"c": look.INK, "ls": "--", "lw": 0.9} if name == MEDIAN else {"c": look.colour(n)}
        ax.plot(curve["position"], curve["relative_difference"], label=name, **style)
    ax.set_ylabel("Relative difference")
    look.from_zero(ax)
    drawing.position_axis(ax, rows["position"], labels)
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
        for unit in slowest(results, LISTED)
    ]
    return Listing(f"The slowest units of {layer_name(results.studied_layer)}", pd.DataFrame(rows))


SECTION = Section("Slow units", [slowest_units], findings, [slow_table], question=WHICH)
