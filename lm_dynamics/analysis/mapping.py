"""One network on the main condition: its timescales, connections and roles."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from lm_dynamics.analysis.calibration import Calibration, calibrate
from lm_dynamics.analysis.connectivity import THRESHOLDS, Wiring, unit_columns, wire
from lm_dynamics.analysis.curves import Curves, measure_curves
from lm_dynamics.analysis.material import Material
from lm_dynamics.analysis.plan import Plan
from lm_dynamics.analysis.roles import Roles, find_roles
from lm_dynamics.analysis.timescales import fit_units, layer_rows, with_intervals
from lm_dynamics.measures.statistics import Correlation, correlate
from lm_dynamics.models.network import Network

_COUNTS = [f"strong_projections_z{z}" for z in THRESHOLDS]
# fmt: off
UNIT_COLUMNS = [
    "layer", "unit", "timescale", "half_time", "ci_low", "ci_high", "area", "retained", "excluded",
    "strong_projections", "core_number", "role",
    "fit_L", "fit_k", "fit_x0", "fit_d", "r_squared", "map_x", "map_y",
    "slower_than_window", "speed", "slow_rank", "failed_refits", "gate_timescale",
    *_COUNTS, "outgoing_norm", "distance_from_centre",
]
# fmt: on


@dataclass(frozen=True)
class NetworkMap:
    calibration: Calibration
    curves: list[Curves]
    fits: pd.DataFrame  # the columns that every condition has
    units: pd.DataFrame  # units.csv, but for the MDS map
    layers: pd.DataFrame
    wirings: list[Wiring]
    roles: Roles | None


def map_network(network: Network, material: Material, plan: Plan, z: float | None) -> NetworkMap:
    """With no `z`, the connections are left out."""
    with plan.watch("normalisation"):
        calibration = calibrate(network, material.sample, plan.state)
    with plan.watch("map"):
        curves = measure_curves(calibration, material.main.trials, plan.onset)
        fits = fit_units(curves, plan)
    with plan.watch("intervals"):
        fits = with_intervals(fits, curves, plan)
        layers = layer_rows(fits, curves, plan)
    units = fits.assign(gate_timescale=calibration.gate_timescales(), role="")
    wirings, roles = [], None
    if z is not None:
        with plan.watch("connectivity"):
            wirings = wire(network, z, plan.settings.join_gates)
            units = units.join(pd.concat(map(unit_columns, wirings), ignore_index=True))
            roles = find_roles(wirings[plan.layer], studied_units(units, plan), plan)
            units["role"] = _role_column(units, roles, plan)
    units = units.reindex(columns=UNIT_COLUMNS)
    return NetworkMap(calibration, curves, fits, units, layers, wirings, roles)


def studied_units(units: pd.DataFrame, plan: Plan) -> pd.DataFrame:
    return units[units["layer"] == plan.layer].set_index("unit")


def unit_correlations(units: pd.DataFrame) -> pd.DataFrame:
    """correlations.csv. Area stands beside timescale, as the fit leaves out the slowest units."""
    names = ["gate_timescale", "strong_projections", *_COUNTS, "outgoing_norm"]
    rows = [
        (layer, x, y, *correlate(part[x], part[y]))
        for layer, part in units.groupby("layer")
        for x in names
        if part[x].notna().any()
        for y in ("timescale", "area")
    ]
    return pd.DataFrame(rows, columns=["layer", "x", "y", *Correlation._fields])


def _role_column(units: pd.DataFrame, roles: Roles, plan: Plan) -> list[str]:
    unit = units["unit"].where(units["layer"] == plan.layer)
    members = [unit.isin(roles.controllers), unit.isin(roles.integrators)]
    return np.select(members, ["controller", "integrator"], "").tolist()
