"""From one condition's curves to its map: a row for each unit, and one for each layer."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lm_dynamics.analysis.plan import SHORT_BELOW, Plan
from lm_dynamics.analysis.timescales.curves import Curves
from lm_dynamics.measures.logistic import fit_timescales, half_time_intervals
from lm_dynamics.measures.statistics import correlate, estimate

MEASURES = ("half_time", "area")
"""Two maps are compared in the fitted half-time, and in the area, which needs no fit."""


def fit_units(curves: Sequence[Curves], plan: Plan) -> pd.DataFrame:
    """One fit for every unit of every layer. The intervals are left empty."""
    layers = [_ranked(fit_timescales(layer.mean(), plan.onset), plan) for layer in curves]
    units = pd.concat([u.assign(layer=n) for n, u in enumerate(layers)], ignore_index=True)
    return units.assign(ci_low=np.nan, ci_high=np.nan, failed_refits=np.nan)


def with_intervals(units: pd.DataFrame, curves: Sequence[Curves], plan: Plan) -> pd.DataFrame:
    if not (resamples := plan.settings.resamples):
        return units
    rng = plan.rng("resamples")
    found = [half_time_intervals(c.difference, plan.onset, resamples, rng) for c in curves]
    low, high, failed = np.concatenate(found, axis=1)
    low, high = np.where(units["half_time"].notna(), [low, high], np.nan)
    return units.assign(ci_low=low, ci_high=high, failed_refits=failed)


def layer_rows(units: pd.DataFrame, curves: Sequence[Curves], plan: Plan) -> pd.DataFrame:
    """The rows of layers.csv, without `condition`."""
    return pd.DataFrame(
        {"layer": number, **_layer_row(units[units["layer"] == number], layer, plan)}
        for number, layer in enumerate(curves)
    )


def describe_units(units: pd.DataFrame) -> dict[str, Any]:
    """How slow some units are, taken together."""
    speeds = units.loc[units["speed"] != "", "speed"]
    return {
        "units": len(units),
        "mean_half_time": float(units["half_time"].mean()),
        "mean_area": float(units["area"].mean()),
        "share_short": float((speeds == "short").mean()),
        "share_long": float((speeds == "long").mean()),
    }


def compare_maps(units: pd.DataFrame, reference: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """For each layer and measure, how alike two maps of one architecture are."""
    for layer, part in units.groupby("layer"):
        for measure in MEASURES:
            both = pd.DataFrame({"own": part[measure], "other": reference[measure]}).dropna()
            yield {
                "layer": layer,
                "measure": measure,
                **correlate(both["own"], both["other"])._asdict(),
                "mean": both["own"].mean(),
                "reference_mean": both["other"].mean(),
            }


def _ranked(units: pd.DataFrame, plan: Plan) -> pd.DataFrame:
    """Adds `speed` and `slow_rank`."""
    # The fit fails on the very slowest units, and leaving them out would bias every share.
    beyond = (units["excluded"] != "") & units["slower_than_window"]
    slowness = units["half_time"].mask(beyond & plan.settings.count_slower_than_window, np.inf)
    speed = np.select(
        [slowness < SHORT_BELOW, slowness < plan.long_from, slowness.notna()],
        ["short", "medium", "long"],
        "",
    )
    counted = units.assign(slowness=slowness).dropna(subset="slowness")
    order = counted.sort_values(["slowness", "area"], ascending=False).index
    return units.assign(speed=speed, slow_rank=pd.Series(np.arange(1.0, len(order) + 1), order))


def _layer_row(units: pd.DataFrame, curves: Curves, plan: Plan) -> dict[str, Any]:
    counted, fitted = units[units["speed"] != ""], units[units["excluded"] == ""]
    together, onset = describe_units(units), estimate(curves.correlation[:, plan.onset])
    return {
        "trials": len(curves.difference),
        "units": len(units),
        "fitted": len(fitted),
        "slower_than_window": int(units["slower_than_window"].sum()),
        "counted": len(counted),
        "share_short": together["share_short"],
        "share_long": together["share_long"],
        "share_zero": (counted["timescale"] == 0).mean(),
        "median_half_time": fitted["half_time"].median(),
        "mean_area": together["mean_area"],
        "median_r_squared": fitted["r_squared"].median(),
        "onset_r": onset.mean,
        "onset_r_low": onset.low,
        "onset_r_high": onset.high,
        **_reliability(curves, plan),
    }


def _reliability(curves: Curves, plan: Plan) -> dict[str, float]:
    if not plan.settings.resamples:
        return {f"reliability_{measure}": np.nan for measure in MEASURES}
    # Alternate trials, because they are in order of how many unknown words they hold.
    even, odd = (fit_timescales(curves.difference[n::2].mean(0), plan.onset) for n in (0, 1))
    return {f"reliability_{m}": correlate(even[m], odd[m]).r for m in MEASURES}
