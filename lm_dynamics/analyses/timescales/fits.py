"""From one condition's curves to its map: a row for each unit, and one for each layer."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lm_dynamics.analyses.timescales.curves import Curves
from lm_dynamics.analyses.timescales.settings import TimescaleSettings
from lm_dynamics.measures.logistic import fit_timescales, half_time_intervals
from lm_dynamics.measures.statistics import correlate, estimate
from lm_dynamics.models.cores import side_by_side
from lm_dynamics.pipeline.plan import Plan

SHORT_BELOW = 3
DEAD, COUNTER = "dead", "counter"
MEASURES = ("half_time", "area")
"""Two maps are compared in the fitted half-time, and in the area, which needs no fit."""


def long_from(plan: Plan) -> int:
    """The lowest timescale of a long unit."""
    return plan.settings_of(TimescaleSettings).long_from or (11 if plan.by_character else 7)


def fit_units(curves: Sequence[Curves], plan: Plan) -> pd.DataFrame:
    """One fit for every unit of every layer. The intervals are left empty."""
    layers = side_by_side(lambda each: _classified(each, plan).assign(layer=each.layer), curves)
    units = pd.concat(layers, ignore_index=True)
    return units.assign(ci_low=np.nan, ci_high=np.nan, failed_refits=np.nan)


def with_counters(units: pd.DataFrame, counting: NDArray[np.bool_] | bool) -> pd.DataFrame:
    """The long ones among the `counting` units become counters, which have no measures."""
    units, is_counter = units.copy(), (units["speed"] == "long") & counting
    units.loc[is_counter, ["speed", "excluded"]] = COUNTER
    units.loc[is_counter, ["timescale", "half_time", "area", "retained", "slow_rank"]] = np.nan
    units["slower_than_window"] &= ~is_counter
    return units.assign(slow_rank=units.groupby("layer")["slow_rank"].rank())


def with_intervals(units: pd.DataFrame, curves: Sequence[Curves], plan: Plan) -> pd.DataFrame:
    if not (resamples := plan.settings_of(TimescaleSettings).resamples):
        return units
    rng = plan.rng("resamples")
    ends = [
        half_time_intervals(c.difference, plan.onset, resamples, rng, side_by_side) for c in curves
    ]
    low, high, failed = np.concatenate(ends, axis=1)
    low, high = np.where(units["half_time"].notna(), [low, high], np.nan)
    return units.assign(ci_low=low, ci_high=high, failed_refits=failed)


def compare_maps(units: pd.DataFrame, reference: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """For each layer and measure, how alike two maps of one architecture are."""
    for layer, part in units.groupby("layer"):
        for measure in MEASURES:
            both = pd.DataFrame({"these": part[measure], "other": reference[measure]}).dropna()
            means = {"mean": both["these"].mean(), "reference_mean": both["other"].mean()}
            agreement = correlate(both["these"], both["other"])._asdict()
            yield {"layer": layer, "measure": measure, **agreement, **means}


def correlations(units: pd.DataFrame) -> list[dict[str, Any]]:
    """The rows of correlations.csv. Area is beside timescale, since the slowest have no fit."""
    counts = [name for name in units.columns if name.startswith("strong_projections")]
    # A unit whose output is dead has no connections to count, whatever its cell does.
    units = units.assign(**{c: units[c].where(units["outgoing_norm"].notna()) for c in counts})
    return [
        {"layer": layer, "x": x, "y": y, **correlate(part[x], part[y])._asdict()}
        for layer, part in units.groupby("layer")
        for x in ("gate_timescale", *counts, "outgoing_norm")
        if part[x].notna().any()
        for y in ("timescale", "area")
    ]


def _classified(curves: Curves, plan: Plan) -> pd.DataFrame:
    """One layer's fits, with `speed` and `slow_rank`."""
    units = fit_timescales(curves.mean(), plan.onset)
    # The fit fails on the very slowest units, and leaving them out would bias every share.
    beyond = (units["excluded"] != "") & units["slower_than_window"]
    beyond &= plan.settings_of(TimescaleSettings).count_slower_than_window
    slowness = units["half_time"].mask(beyond, np.inf)
    classes = [slowness < SHORT_BELOW, slowness < long_from(plan), slowness.notna()]
    units["speed"] = np.select(classes, ["short", "medium", "long"], "")
    units["excluded"] = np.where(curves.dead, DEAD, units["excluded"])
    counted = units.assign(slowness=slowness).dropna(subset="slowness")
    order = counted.sort_values(["slowness", "area"], ascending=False).index
    return units.assign(slow_rank=pd.Series(np.arange(1.0, len(order) + 1), order))


def layer_rows(units: pd.DataFrame, curves: Sequence[Curves], plan: Plan) -> pd.DataFrame:
    """The rows of layers.csv, without `condition`."""
    return pd.DataFrame(side_by_side(lambda each: _layer_row(units, each, plan), curves))


def _layer_row(units: pd.DataFrame, curves: Curves, plan: Plan) -> dict[str, Any]:
    units = units[units["layer"] == curves.layer]
    counted, fitted = units[units["speed"] != ""], units[units["excluded"] == ""]
    onset = estimate(curves.correlation[:, plan.onset])
    return {
        "layer": curves.layer,
        "trials": len(curves.difference),
        "units": len(units),
        "dead": int((units["excluded"] == DEAD).sum()),
        "counters": int((units["excluded"] == COUNTER).sum()),
        "fitted": len(fitted),
        "slower_than_window": int(units["slower_than_window"].sum()),
        "counted": len(counted),
        "share_short": (counted["speed"] == "short").mean(),
        "share_long": (counted["speed"] == "long").mean(),
        "share_zero": (counted["timescale"] == 0).mean(),
        "median_half_time": fitted["half_time"].median(),
        "mean_area": units["area"].mean(),
        "median_r_squared": fitted["r_squared"].median(),
        "onset_r": onset.mean,
        "onset_r_low": onset.low,
        "onset_r_high": onset.high,
        **_reliability(curves, units["area"].notna().to_numpy(), plan),
    }


def _reliability(curves: Curves, kept: NDArray[np.bool_], plan: Plan) -> dict[str, float]:
    if not plan.settings_of(TimescaleSettings).resamples:
        return {f"reliability_{measure}": np.nan for measure in MEASURES}
    # Alternate trials, because they are in order of how many unknown words they hold.
    even, odd = (fit_timescales(curves.difference[n::2].mean(0), plan.onset) for n in (0, 1))
    return {f"reliability_{m}": correlate(even[m][kept], odd[m][kept]).r for m in MEASURES}
