"""The data of the unit explorer. Each layer is compressed apart, and unpacked when it is shown."""

import base64
import gzip
import json
from typing import Any

import numpy as np
import pandas as pd

from lm_dynamics.analyses.connectivity.tables import (
    CONNECTIONS,
    EDGES,
    PROJECTIONS,
    PROJECTIONS_OVER_TRAINING,
)
from lm_dynamics.analyses.effects.tables import EFFECTS_OVER_TRAINING, UNIT_EFFECTS
from lm_dynamics.analyses.features.report import CLOSE
from lm_dynamics.analyses.features.tables import (
    FEATURES_OVER_TRAINING,
    UNIT_FEATURES,
    UNIT_PASSAGES,
)
from lm_dynamics.analyses.over_training.tables import OVER_TRAINING
from lm_dynamics.analyses.timescales.maps import window_of
from lm_dynamics.analyses.timescales.tables import (
    ACTIVATION_TOKENS,
    ACTIVATIONS,
    CURVES,
    CURVES_OVER_TRAINING,
    UNITS,
)
from lm_dynamics.core.results import Tables
from lm_dynamics.core.tables import plain
from lm_dynamics.report.layers import drawn_layers, site_name
from lm_dynamics.report.wording import listed

_COLUMNS = [
    *("unit", "timescale", "half_time", "ci_low", "ci_high", "area", "retained", "excluded"),
    *("speed", "slow_rank", "slower_than_window", "gate_timescale", "role", "strong_projections"),
    *("core_number", "r_squared", "fit_L", "fit_k", "fit_x0", "fit_d"),
]
_FEATURE = ["unit", "feature", "score", "control", "selective", "correlation"]
_EFFECT = ["unit", "task", "condition", "accuracy", "change", "above_chance"]
_PROJECTION = ["source", "target", "gate", "z"]
_LEVELS = 255
_MOST_UNITS = 60_000  # of a model with more, only the layers that figures draw are included
_MOST_DETAILED = 6_000  # of one with more, only those are followed over training
_FEW_ROWS = 3  # and a unit keeps this many of its features and effects
_MOST_CURVES = 4_000  # units times snapshots whose measured curves and states are included

Parts = dict[str, pd.DataFrame | np.ndarray | None]


def explorer_data(results: Tables) -> dict[str, Any] | None:
    """What the explorer's scripts read, or None if there are no units to explore."""
    units = results.rows(UNITS)
    if units.empty or CURVES not in results:
        return None
    layers = results.distinct(UNITS, "layer")
    steps = sorted(results.distinct(OVER_TRAINING, "step"))
    is_large, few = len(units) > _MOST_DETAILED, list(drawn_layers(results, layers))
    held = few if len(units) > _MOST_UNITS else layers
    followed = few if is_large else held
    limits = []
    if held != layers:
        limits.append(f"The model is large, so only layers {listed(held)} are shown.")
    if steps and followed != held:
        limits.append(f"Only layers {listed(followed)} are followed over training.")
    if is_large and (UNIT_FEATURES in results or UNIT_EFFECTS in results):
        limits.append(f"Only a unit's {_FEW_ROWS} strongest features and effects are shown.")
    packed = {}
    for layer in held:
        parts = _at_the_end(results, layer, _FEW_ROWS if is_large else None)
        if steps and layer in followed:
            parts |= _by_step(results, layer, steps[-1]) | _curves_by_step(results, layer)
        packed[layer] = _compressed(parts)
    tokens = results.get(ACTIVATION_TOKENS)
    return plain(
        {
            "layers": packed,
            "limits": " ".join(limits),
            "studiedLayer": results.studied_layer,
            "steps": steps,
            "positions": window_of(results),
            "tokenName": results.token_name,
            "tokenGap": " " if results.fact("level") == "word" else "",
            "tokens": tokens[-1] if tokens else [],  # a subword model's second line is readable
            "site": site_name(results),
            "z": results.fact("z"),
            "hasFeatures": UNIT_FEATURES in results,
            "hasEffects": UNIT_EFFECTS in results,
        }
    )


def _at_the_end(results: Tables, layer: int, most_rows: int | None) -> Parts:
    units = results.rows(UNITS, layer=layer).sort_values("unit")
    features = results.rows(UNIT_FEATURES, layer=layer)
    features = features.sort_values(["selective", "strength"], ascending=False, kind="stable")
    effects = results.rows(UNIT_EFFECTS, layer=layer)
    effects = effects.sort_values(["unit", "confirmed", "change"], ascending=[True, False, True])
    if most_rows:
        features, effects = (rows.groupby("unit").head(most_rows) for rows in (features, effects))
    units = units[[*_COLUMNS, "map_x", "map_y"]].assign(
        tracks=units["unit"].map(_tracked(features)),
        confirmed=units["unit"].isin(effects.query("confirmed")["unit"]) if len(effects) else None,
    )
    weights = results.rows(CONNECTIONS, layer=layer)
    weaker = weights[weights["z"].abs() <= (results.fact("z") or 0)]
    states = results.array(ACTIVATIONS, f"state_{layer}")
    is_mapped = units["map_x"].notna().any()
    return {
        "units": units.dropna(axis=1, how="all"),
        "difference": results.array(CURVES, f"difference_{layer}"),
        "error": results.array(CURVES, f"error_{layer}"),
        "states": None if states is None else states.T,
        "features": features[[*_FEATURE, "within_word", "beyond_word"]].round(3),
        "passages": results.rows(UNIT_PASSAGES, layer=layer).drop(columns="layer"),
        "effects": effects[[*_EFFECT, "z", "confirmed"]].round(3),
        "projections": results.rows(PROJECTIONS, layer=layer)[_PROJECTION].round(2),
        "connections": weaker[["unit", "direction", "other", "gate", "z"]].round(2),
        "edges": results.rows(EDGES, layer=layer)[_PROJECTION[:2]] if is_mapped else None,
    }


def _by_step(results: Tables, layer: int, last: int) -> Parts:
    units = results.rows(OVER_TRAINING, layer=layer).sort_values(["step", "unit"])
    features = results.rows(FEATURES_OVER_TRAINING, layer=layer)
    effects = results.rows(EFFECTS_OVER_TRAINING, layer=layer)
    projections = results.rows(PROJECTIONS_OVER_TRAINING, layer=layer)
    return {
        "history": units.loc[units["step"] < last, ["step", *_COLUMNS]].dropna(axis=1, how="all"),
        "medians": units.groupby("step", as_index=False)[["area"]].median(),
        "features_by_step": features[["step", *_FEATURE]].round(3),
        "effects_by_step": effects[["step", *_EFFECT, "p"]],
        "projections_by_step": projections[["step", *_PROJECTION]].round(2),
    }


def _curves_by_step(results: Tables, layer: int) -> Parts:
    """Rows run by snapshot, and within it over `followed`: units with a role, then the slowest."""
    difference, error, states = (
        results.array(CURVES_OVER_TRAINING, f"{name}_{layer}")
        for name in ("difference", "error", "state")
    )
    if difference is None or error is None or states is None or len(difference) < 2:
        return {}
    units = results.rows(UNITS, layer=layer)
    units = units.assign(is_plain=units["role"] == "").sort_values(["is_plain", "slow_rank"])
    followed = units[["unit"]].head(_MOST_CURVES // len(difference))
    arrays = {"difference": difference, "error": error, "states": states.swapaxes(1, 2)}
    return {"followed": followed} | {
        f"{name}_by_step": np.concatenate(array[:-1, followed["unit"]])
        for name, array in arrays.items()
    }


def _tracked(features: pd.DataFrame) -> pd.Series:
    """By unit, its strongest feature, if the findings would say that it tracks it."""
    best = features.drop_duplicates("unit").set_index("unit")
    return best.loc[best["selective"].astype(bool) & (best["strength"] >= CLOSE), "feature"]


def _compressed(parts: Parts) -> str:
    """One JSON object, gzipped and in base64. Empty parts are left out."""
    members = [
        f'"{name}":{_columns(part) if isinstance(part, pd.DataFrame) else _packed(part)}'
        for name, part in parts.items()
        if part is not None and part.size
    ]
    return base64.b64encode(gzip.compress(f"{{{','.join(members)}}}".encode(), 3, mtime=0)).decode()


def _columns(table: pd.DataFrame) -> str:
    lists = (f'"{c}":{table[c].to_json(orient="records", double_precision=5)}' for c in table)
    return f"{{{','.join(lists)}}}"


def _packed(rows: np.ndarray) -> str:
    """(units, n) as a byte a value, each row on its own scale: finer than a plot shows."""
    values = np.nan_to_num(rows.astype(float))
    low, step = values.min(1), np.ptp(values, axis=1) / _LEVELS
    levels = np.round((values - low[:, None]) / np.where(step > 0, step, 1)[:, None])
    return json.dumps(
        {
            "length": values.shape[1],
            "low": low.round(4).tolist(),
            "step": step.round(7).tolist(),
            "bytes": base64.b64encode(levels.astype(np.uint8).tobytes()).decode(),
        }
    )
