"""The data of the unit explorer, packed small enough for a page that can be mailed."""

import base64
from typing import Any

import numpy as np
import pandas as pd

from lm_dynamics.report.layers import drawn_layers, is_recurrent, site_name, which_layers
from lm_dynamics.store.outputs import (
    ACTIVATION_TOKENS,
    ACTIVATIONS,
    CONNECTIONS,
    CURVES,
    EDGES,
    UNITS,
)
from lm_dynamics.store.results import Results
from lm_dynamics.store.tables import plain

_COLUMNS = [
    *("layer", "unit", "timescale", "half_time", "ci_low", "ci_high", "area", "retained"),
    *("excluded", "speed", "role", "strong_projections", "core_number", "gate_timescale"),
    "slower_than_window",
    *("r_squared", "fit_L", "fit_k", "fit_x0", "fit_d", "map_x", "map_y"),
]
_LEVELS = 255
_MOST_UNITS = 20_000  # about 10 MB; of a model with more, only some layers are included


def explorer_data(results: Results) -> dict[str, Any] | None:
    """What explorer.js reads, or None if there are no units to explore."""
    units = results.rows(UNITS)
    if units.empty or CURVES not in results:
        return None
    tokens, layers = results.get(ACTIVATION_TOKENS), results.distinct(UNITS, "layer")
    if is_cut := len(units) > _MOST_UNITS:
        layers = list(drawn_layers(results, layers))
    return plain(
        {
            "units": _columns(units[units["layer"].isin(layers)], _COLUMNS),
            "positions": results.positions,
            "layers": {n: _layer(results, n) for n in layers},
            "whichLayers": which_layers(results) * is_cut,
            "studiedLayer": results.studied_layer,
            "tokenName": results.token_name,
            "tokenGap": " " if results.fact("level") == "word" else "",
            "site": site_name(results),
            "isRecurrent": is_recurrent(results),
            "z": results.fact("z"),
            "tokens": tokens[-1] if tokens else [],  # a subword model's second line is readable
            "edges": _columns(
                results.rows(EDGES, layer=results.studied_layer), ["source", "target"]
            ),
        }
    )


def _layer(results: Results, layer: int) -> dict[str, Any]:
    states = results.array(ACTIVATIONS, f"state_{layer}")
    return {
        "difference": _packed(results.array(CURVES, f"difference_{layer}")),
        "error": _packed(results.array(CURVES, f"error_{layer}")),
        "states": None if states is None else _packed(states.T),
        "connections": _connections(results, layer),
    }


def _connections(results: Results, layer: int) -> dict[str, Any]:
    """Each unit's largest weights, with gates and directions as indices."""
    rows = results.rows(CONNECTIONS, layer=layer)
    if rows.empty:
        return {}
    gate, gates = pd.factorize(rows["gate"])
    rows = rows.assign(gate=gate, outgoing=(rows["direction"] == "out").astype(int))
    columns = _columns(rows.round({"z": 1}), ["unit", "other", "outgoing", "gate", "z"])
    return {"gates": gates.tolist(), "columns": columns}


def _columns(table: pd.DataFrame, names: list[str]) -> dict[str, list[Any]]:
    return {
        name: [float(f"{v:.5g}") if isinstance(v, float) else v for v in table[name].tolist()]
        for name in names
    }


def _packed(rows: np.ndarray | None) -> dict[str, Any] | None:
    """(units, n) as a byte a value, each row on its own scale: finer than a plot shows."""
    if rows is None or not rows.size:
        return None
    values = np.nan_to_num(rows.astype(float))
    low, step = values.min(1), np.ptp(values, axis=1) / _LEVELS
    levels = np.round((values - low[:, None]) / np.where(step > 0, step, 1)[:, None])
    return {
        "length": values.shape[1],
        **_columns(pd.DataFrame({"low": low, "step": step}), ["low", "step"]),
        "bytes": base64.b64encode(levels.astype(np.uint8).tobytes()).decode(),
    }
