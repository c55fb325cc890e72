"""What the explorer and W&B get of the map: the list of units, their curves and their states."""

from typing import Any

import numpy as np
import pandas as pd

from lm_dynamics.analyses.timescales import tables
from lm_dynamics.analyses.timescales.maps import layer_row, slowest_of_all
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline.analysis import Logged
from lm_dynamics.report.explorer import LayerData, UnitView
from lm_dynamics.report.layers import site_name

LISTED = [
    *("unit", "timescale", "half_time", "ci_low", "ci_high", "area", "retained", "excluded"),
    *("speed", "slow_rank", "slower_than_window", "gate_timescale", "role", "strong_projections"),
    *("core_number", "r_squared", "fit_L", "fit_k", "fit_x0", "fit_d"),
]
_MOST_CURVES = 4_000  # units times snapshots whose measured curves and states are included


def _listed(units: pd.DataFrame, _: Tables) -> pd.DataFrame:
    return units.sort_values("unit")[[*LISTED, "map_x", "map_y"]].dropna(axis=1, how="all")


def _values(results: Tables) -> dict[str, Any]:
    return {
        "positions": results.array(tables.CURVES, "positions"),
        "tokenName": results.token_name,
        "tokenGap": " " if results.about.level == "word" else "",
        # A subword model's second line is the readable one.
        "tokens": (results.get(tables.ACTIVATION_TOKENS) or [[]])[-1],
        "slowest": slowest_of_all(results, 1)[["layer", "unit"]].to_numpy().ravel().tolist(),
        "site": site_name(results),
    }


def _arrays(results: Tables, layer: int, is_followed: bool, _kind: str) -> LayerData:
    """Rows run by snapshot, and within it over `followed`: units with a role, then the slowest."""
    sources = {"difference": tables.CURVES, "error": tables.CURVES, "state": tables.ACTIVATIONS}
    units = results.rows(tables.UNITS, layer=layer)
    units = units.assign(is_plain=units["role"] == "").sort_values(["is_plain", "slow_rank"])
    data: LayerData = {}
    for name, source in sources.items():
        axes = (-1, -2) if name == "state" else (0, 0)  # states are stored by token
        if (last := results.array(source, f"{name}_{layer}")) is not None:
            data[name] = last.swapaxes(*axes)
        series = results.array(tables.CURVES_OVER_TRAINING, f"{name}_{layer}")
        if is_followed and series is not None and len(series) > 1:
            data["followed"] = followed = units[["unit"]].head(_MOST_CURVES // len(series))
            data[f"{name}_by_step"] = np.concatenate(series.swapaxes(*axes)[:-1, followed["unit"]])
    return data


VIEW = UnitView(__file__, {tables.UNITS: _listed}, _values, _arrays)


UNIT_MEASURES = ("half_time", "area", "strong_projections")
LOGGED = Logged(
    [tables.UNITS, tables.LAYERS, tables.CORRELATIONS, tables.CONDITION_COMPARISON],
    histograms=[(tables.UNITS, "histograms", UNIT_MEASURES)],
    numbers=lambda results: {"studied_layer": layer_row(results)},
    panels=["figures/timescale_distribution", "tables/units"],
)
