"""Made-up tables of an analysis of any size, with some units planted in every layer."""

import numpy as np
import pandas as pd

from lm_dynamics.analyses.connectivity.tables import (
    CONNECTIONS,
    EDGES,
    PROJECTIONS,
    PROJECTIONS_OVER_TRAINING,
)
from lm_dynamics.analyses.effects.tables import EFFECTS_OVER_TRAINING, UNIT_EFFECTS
from lm_dynamics.analyses.features.tables import (
    FEATURES_OVER_TRAINING,
    UNIT_FEATURES,
    UNIT_PASSAGES,
)
from lm_dynamics.analyses.over_training.tables import OVER_TRAINING
from lm_dynamics.analyses.timescales.tables import (
    ACTIVATION_TOKENS,
    ACTIVATIONS,
    CURVES,
    CURVES_OVER_TRAINING,
    UNITS,
)
from lm_dynamics.core.outputs import SUMMARY
from tests.study.conftest import analysis_tables

POSITIONS = np.arange(-10, 25)
UNFITTED, SLOW, EXCLUDED, CONTROLLERS, INTEGRATOR = (9, 4), 7, 3, (1, 2, 5), 6
"""The two that are too slow to fit have falling areas. SLOW is long from the third step on."""
TOKENS = ["<unk>", "</script>", "<!--", "<img src=x onerror=alert(1)>", "=1+1", "null", "時間"]
FEATURES = ["inside_quotes", "<b>label</b>", "=cmd"]
MAP = {
    "condition": "conjunction",
    "conditions": ["conjunction", "untrained"],
    "window": [-10, 24],
    "short_below": 3,
    "long_from": 7,
    "warmup_tokens": 100,
    "normalisation_tokens": 2000,
    "resamples": 10,
    "layers": [],
}


def table(declared, rows=None, **columns):
    """The declared columns that are left out are empty."""
    rows = pd.DataFrame(columns) if rows is None else rows.assign(**columns)
    blank = {c.name: {str: "", bool: False}.get(c.type, np.nan) for c in declared.columns}
    return rows.assign(**{name: blank[name] for name in declared.names if name not in rows})


def _units(layer, width, grown, is_recurrent):
    half_time = np.random.default_rng(layer).uniform(0.5, 5, width) * grown
    half_time[SLOW] = 12 * grown
    half_time[[*UNFITTED, EXCLUDED]] = np.nan
    area = np.nan_to_num(half_time / 25)
    area[list(UNFITTED)] = 0.9, 0.8
    slowness = np.where(area > 0.7, 100 + area, half_time)
    units = table(
        UNITS,
        layer=layer,
        unit=np.arange(width),
        half_time=half_time,
        timescale=np.floor(half_time),
        ci_low=0.9 * half_time,
        ci_high=1.1 * half_time,
        area=area,
        retained=area**2 + np.arange(width) % 7 / 100,
        excluded=np.where(np.isnan(half_time), "fit rises", ""),
        speed=np.select(
            [slowness < 3, slowness < 7, slowness > 0], ["short", "medium", "long"], ""
        ),
        slow_rank=pd.Series(slowness).rank(ascending=False),
        slower_than_window=area > 0.7,
        fit_L=1.0,
        fit_k=-2.0,
        fit_x0=half_time,
        fit_d=0.0,
        r_squared=0.9,
    )
    if is_recurrent:
        sources = _projections(layer, grown)["source"].value_counts()
        units["strong_projections"] = sources.reindex(units["unit"], fill_value=0).to_numpy()
        units["core_number"] = 2 * units["unit"].isin(CONTROLLERS)
    return units


def _projections(layer, grown):
    """The controllers tie, each with one to itself. At first only one pair is joined."""
    pairs = [(a, b) for a in CONTROLLERS for b in CONTROLLERS] if grown > 0.5 else [(1, 2)]
    rows = pd.DataFrame([*pairs, (SLOW, 1)], columns=["source", "target"])
    return table(PROJECTIONS, rows, layer=layer, gate="forget", weight=0.1, z=-5.5)


def _curves(units):
    return 1 / (1 + np.exp(2 * (POSITIONS - units[["half_time"]].fillna(40).to_numpy())))


def invented(layers=2, width=12, steps=(), state="cell", level="word", features=FEATURES):
    rng, top, is_recurrent = np.random.default_rng(0), layers - 1, state != "block"
    maps = [_units(n, width, 1, is_recurrent) for n in range(layers)]
    tokens = (TOKENS + ["the", "river"] * 100)[:200]
    tables = {
        CURVES: {"positions": POSITIONS},
        ACTIVATION_TOKENS: [tokens],
        ACTIVATIONS: {
            f"state_{n}": rng.normal(size=(len(tokens), width)).astype(np.half)
            for n in range(layers)
        },
        SUMMARY: {
            "kind": "analysis",
            "level": level,
            "state": state,
            "layer": top,
            "recurrent": is_recurrent,
            "snapshots": list(steps),
            **MAP,
            "widths": [width] * layers,
            "z": 5 if is_recurrent else None,
        },
    }
    for n, units in enumerate(maps):
        noise = rng.uniform(0, 0.02, (2, width, len(POSITIONS)))
        tables[CURVES] |= {
            f"difference_{n}": _curves(units) + noise[0],
            f"error_{n}": noise[1],
        }
    if is_recurrent:
        maps[top].loc[list(CONTROLLERS), "role"] = "controller"
        maps[top].loc[INTEGRATOR, "role"] = "integrator"
        maps[top][["map_x", "map_y"]] = rng.normal(size=(width, 2))
        wiring = analysis_tables(0)["summary.json"]["connectivity"]
        tables[SUMMARY]["connectivity"] = wiring | {"layer": top, "z": 5}
        strong = pd.concat([_projections(n, 1) for n in range(layers)])
        largest = {"unit": 1, "direction": "out", "other": [2, 8], "gate": "input", "z": [-5.5, 2]}
        tables |= {
            PROJECTIONS: strong,
            EDGES: strong.query("source != target").assign(in_core=True),
            CONNECTIONS: table(CONNECTIONS, layer=top, **largest),
        }
    tables[UNITS] = pd.concat(maps, ignore_index=True)
    if features:
        tables |= _function(tables[UNITS], features, top, steps, rng)
    if steps:
        tables |= _series(maps, steps, is_recurrent, tables)
    return {declared.file: content for declared, content in tables.items()}


def _series(maps, steps, is_recurrent, last):
    top, width = len(maps) - 1, len(maps[0])
    grown = dict(zip(steps, np.linspace(0.1, 1, len(steps)), strict=True))
    units = {
        step: [_units(n, width, share, is_recurrent) for n in range(len(maps))]
        for step, share in grown.items()
    } | {steps[-1]: maps}
    curves = np.stack([_curves(each[top]) for each in units.values()])
    states = last[ACTIVATIONS][f"state_{top}"]
    tables = {
        OVER_TRAINING: pd.concat(
            [pd.concat(each).assign(step=step, tokens=0) for step, each in units.items()],
            ignore_index=True,
        ),
        CURVES_OVER_TRAINING: {
            f"difference_{top}": curves,
            f"error_{top}": 0 * curves,
            f"state_{top}": np.stack([states * share for share in grown.values()]),
        },
    }
    if is_recurrent:
        each = [_projections(top, share).assign(step=step) for step, share in grown.items()]
        tables[PROJECTIONS_OVER_TRAINING] = pd.concat(each)
    return tables


def _function(units, features, top, steps, rng):
    """Unit SLOW of the top layer tracks the second feature, and the pairs need it."""
    every = units[["layer", "unit"]].merge(pd.DataFrame({"feature": features}), how="cross")
    planted = (every["layer"] == top) & (every["unit"] == SLOW) & (every["feature"] == features[1])
    score = np.where(planted, 0.9, rng.uniform(0, 0.1, len(every)))
    scores = {"score": score, "correlation": score, "strength": score, "within_word": score}
    scored = every.assign(**scores, control=0.2, selective=planted, beyond_word=planted)
    scored = scored.assign(measure="spearman", score_low=score, score_high=score)
    effects = every[every["feature"] == features[1]].assign(confirmed=planted)
    effects = effects.assign(change=-0.4 * effects["confirmed"], task="<i>nounpp", condition="SP")
    effects = effects.assign(accuracy=0.9 + effects["change"], above_chance=True, p=0.001, z=-3.0)
    effects = effects.assign(pairs=61)
    passage = {"end": "highest", "value": 3.0, "before": "=a ", "word": "</script>", "after": " b"}
    tables = {
        UNIT_FEATURES: scored,
        UNIT_EFFECTS: table(UNIT_EFFECTS, effects.drop(columns="feature")),
        UNIT_PASSAGES: pd.DataFrame([{"layer": top, "unit": SLOW, **passage}]),
    }
    if steps:
        share = pd.DataFrame({"step": steps, "share": np.linspace(0, 1, len(steps))})
        course = scored[planted].merge(share, how="cross").eval("score = score * share")
        needed = (
            effects.query("confirmed").merge(share, how="cross").eval("change = change * share")
        )
        tables |= {
            FEATURES_OVER_TRAINING: course.eval("selective = score > control"),
            EFFECTS_OVER_TRAINING: table(EFFECTS_OVER_TRAINING, needed.drop(columns="pairs")),
        }
    return tables
