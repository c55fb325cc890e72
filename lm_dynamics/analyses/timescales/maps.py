"""Looking things up in a finished map."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from lm_dynamics.analyses.timescales import tables
from lm_dynamics.core.results import Tables

Row = dict[Any, Any]


def main_condition(results: Tables) -> str:
    """Empty if there is no map."""
    return about.condition if (about := results.record(tables.MapSummary)) else ""


def layer_row(results: Tables, condition: str | None = None, layer: int | None = None) -> Row:
    """A row of layers.csv: by default, the studied layer's in the main condition."""
    layer = results.studied_layer if layer is None else layer
    return results.row(tables.LAYERS, condition=condition or main_condition(results), layer=layer)


def correlation_row(results: Tables, x: str, y: str, *filled: str) -> Row:
    """The studied layer's row of correlations.csv for `x` and `y`."""
    return results.row(tables.CORRELATIONS, *filled, layer=results.studied_layer, x=x, y=y)


def window_of(results: Tables) -> np.ndarray:
    """The positions of the curves; 0 is the first shared token."""
    return results[tables.CURVES]["positions"]


def studied_units(results: Tables, *filled: str) -> pd.DataFrame:
    return results.rows(tables.UNITS, *filled, layer=results.studied_layer)


def condition_units(results: Tables, name: str, *filled: str) -> pd.DataFrame:
    """The studied layer's rows of conditions.csv."""
    return results.rows(tables.CONDITIONS, *filled, condition=name, layer=results.studied_layer)


def array_of(results: Tables, name: str, condition: str = "") -> np.ndarray | None:
    """An array of curves.npz, or the same for a further condition."""
    if tables.CURVES not in results or condition in ("", main_condition(results)):
        return results.array(tables.CURVES, name)
    return results.array(tables.CONDITION_CURVES, f"{condition}_{name}")


def relative_curves(results: Tables, units: pd.DataFrame, condition: str = "") -> pd.DataFrame:
    """(positions, units): curves of one layer's units, each over its mean before the onset."""
    layer = array_of(results, f"difference_{units['layer'].iloc[0]}", condition)
    curves = pd.DataFrame(layer, columns=window_of(results)).loc[units["unit"]].T
    return (curves / curves.loc[:-1].mean()).rename_axis(index="position", columns="unit")


def logistic(units: pd.DataFrame, positions: np.ndarray) -> np.ndarray:
    """Each unit's fit: (units, positions)."""
    height, k, x0, d = (units[[f"fit_{name}"]].to_numpy(float) for name in ("L", "k", "x0", "d"))
    return height * expit(k * (positions - x0)) + d


def slowness(units: pd.DataFrame) -> pd.Series:
    """The half-time, and infinity for a unit that is too slow to be fitted."""
    return units["half_time"].mask(too_slow(units), np.inf)


def slowest_of_all(results: Tables, n: int) -> pd.DataFrame:
    """The rows of the `n` slowest units of any layer, in the order that `slow_rank` has in one."""
    units = results.rows(tables.UNITS, "slow_rank")
    units = units.assign(slowness=slowness(units))
    return units.sort_values(["slowness", "area", "layer"], ascending=False).head(n)


def too_slow(units: pd.DataFrame) -> pd.Series:
    """Units that have no fit, and count as long because they outlast the window."""
    return units["half_time"].isna() & (units["speed"] == "long")
