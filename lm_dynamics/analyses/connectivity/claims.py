"""Chien, Zhang & Honey's claims on connections and ablation: C6 to C8, and the rest of C9."""

from functools import partial
from math import nan
from typing import Any

import numpy as np
import pandas as pd

from lm_dynamics.analyses.ablation.tables import ABLATION
from lm_dynamics.analyses.connectivity.tables import PROJECTIONS
from lm_dynamics.analyses.timescales.maps import correlation_row
from lm_dynamics.analyses.timescales.tables import UNITS
from lm_dynamics.core.results import Tables
from lm_dynamics.measures.control_groups import INCONCLUSIVE, ROUND
from lm_dynamics.pipeline.claims import (
    CHAR_GRU,
    CHAR_LSTM,
    GRUS,
    LSTMS,
    WORD_GRU,
    WORD_LSTM,
    Above,
    Below,
    ClaimPart,
    Measured,
)

_LAYER, _RANDOM, _CHANCE = "the whole layer", "random groups", "chance"
_NO_CORE = "no controllers"
_part = partial(ClaimPart, z=lambda run: run.fact("z"))
_on_slow_units = partial(_part, gates=("gate-long",))


def _entry(run: Tables, *path: str) -> float:
    found = run.fact("connectivity", *path)
    return nan if found is None else found


def _projection_r(run: Tables, y: str) -> Measured | None:
    rows = [correlation_row(run, x, y) for x in ("strong_projections", "outgoing_norm")]
    return Measured(*(row.get("r", nan) for row in rows)) if rows[0] else None


def _slower_than_layer(run: Tables, group: tuple[str, ...]) -> Measured | None:
    if not run.fact("connectivity"):
        return None
    short = _entry(run, "layer_timescales", "share_short")
    return Measured(short - _entry(run, *group, "share_short"), 1 - short)


def most_projecting(run: Tables) -> tuple[list[int], pd.DataFrame]:
    """All units that tie for the most strong projections, and their targets' rows of units.csv."""
    strong = run.rows(PROJECTIONS, layer=run.studied_layer)
    counts = strong["source"].value_counts()
    tied = sorted(counts.index[counts == counts.max()].tolist())
    units = run.rows(UNITS, layer=run.studied_layer)
    return tied, units[units["unit"].isin(strong.loc[strong["source"].isin(tied), "target"])]


def _slower_targets(run: Tables) -> Measured | None:
    """The summary describes one unit's targets, so a tie is settled from the tables."""
    tied, targets = most_projecting(run)
    if len(tied) < 2:
        return _slower_than_layer(run, ("most_projecting", "target_timescales"))
    short = _entry(run, "layer_timescales", "share_short")
    speeds = targets.loc[targets["slow_rank"].notna(), "speed"]
    return Measured(short - (speeds == "short").mean(), 1 - short)


def _core_rank(run: Tables) -> Measured | None:
    if not (core := run.fact("connectivity", "core")):
        return None
    return Measured(float(np.mean(np.array(core["null_k"]) < core["k"])))


def _core_k(run: Tables) -> Measured | None:
    if not (core := run.fact("connectivity", "core")):
        return None
    chance = float(np.mean(core["null_k"]))
    return Measured(core["k"] - chance, chance)


def _mixed_core(run: Tables) -> Measured | None:
    if not run.fact("connectivity"):
        return None
    rarer = (
        float(np.min([_entry(run, group, share) for share in ("share_short", "share_long")]))
        for group in ("controller_timescales", "layer_timescales")
    )
    return Measured(*rarer)


def _distance(run: Tables, test: str) -> Measured | None:
    if not run.fact("connectivity"):
        return None
    chance = _entry(run, test, "chance_distance")
    return Measured(_entry(run, test, "mean_distance") / (chance or nan), 1)


def _ablated(run: Tables, groups: tuple[str, ...], tokens: str) -> dict[str, Any] | None:
    """The first of `groups` that was ablated; {} if the model has none of them."""
    if not (run.fact("connectivity") and run.fact("ablation")):
        return None
    rows = (run.row(ABLATION, group=group, tokens=tokens) for group in groups)
    return next(filter(None, rows), {})


def _outranks_random(run: Tables, groups: tuple[str, ...], tokens: str) -> Measured | None:
    if (row := _ablated(run, groups, tokens)) is None:
        return None
    if not row.get("fixed_groups", 0) >= ROUND:
        return Measured()
    return Measured(1 - (row["fixed_rank"] - 1) / row["fixed_groups"], 0.5)


def _outranks_matched(run: Tables, groups: tuple[str, ...], tokens: str) -> Measured | None:
    if (row := _ablated(run, groups, tokens)) is None:
        return None
    # Less than a round of groups can only fail a group, so the runs with a value would be biased.
    if row.get("matched_verdict", INCONCLUSIVE) == INCONCLUSIVE or row["matched_groups"] < ROUND:
        return Measured()
    return Measured(1 - (row["rank"] - 1) / row["matched_groups"], 0.5)


def _cohens_d(run: Tables, groups: tuple[str, ...], tokens: str) -> Measured | None:
    row = _ablated(run, groups, tokens)
    return None if row is None else Measured(row.get("cohens_d", nan))


_R = "r of strong projections with timescale"
_NORM = "the norm of the outgoing weights in place of the count"
_CENTRAL = "the slowest units' distance from the centre, over that of random ones"
_OUTRANKS = Above(0.5, 0.95)
_CONTROLLERS, _SLOW = ("controller",), ("integrator", "slowest")
_PUBLISHED_D = {
    ("controllers", _CONTROLLERS, "all"): -4.85,
    ("controllers", _CONTROLLERS, "final"): 0.67,
    ("slow", _SLOW, "all"): 2.5,
    ("slow", _SLOW, "final"): -0.34,
}
PARTS = [
    _on_slow_units(
        "C6a",
        _R,
        partial(_projection_r, y="timescale"),
        Above(0, 0.1),
        _NORM,
        {WORD_LSTM: "0.31", CHAR_LSTM: "0.24"},
        LSTMS,
    ),
    _on_slow_units(
        "C6b",
        "share of medium and long units among the most projecting unit's targets, less the control",
        _slower_targets,
        Above(0, 0.1),
        _LAYER,
        {WORD_LSTM: "medium and long"},
        LSTMS,
    ),
    _part(
        "C6-area",
        "r of strong projections with area",
        partial(_projection_r, y="area"),
        Above(0, 0.1),
        _NORM,
    ),
    _part(
        "C7a",
        "share of shuffles of the weights whose main core has a lower k",
        _core_rank,
        _OUTRANKS,
        published={WORD_LSTM: "k = 5", CHAR_LSTM: "k = 4"},
        kinds=LSTMS,
    ),
    _part(
        "C7-k",
        "k of the main core, less the control",
        _core_k,
        Above(0, 0.5),
        "the mean k of shuffled weights",
        {WORD_LSTM: "k = 5", CHAR_LSTM: "k = 4"},
        LSTMS,
    ),
    _on_slow_units(
        "C7b",
        "share of medium and long units among the controllers, less the control",
        partial(_slower_than_layer, group=("controller_timescales",)),
        Above(0, 0.1),
        _LAYER,
        "medium and long",
        LSTMS,
        undefined=_NO_CORE,
    ),
    _part(
        "C7c",
        "the controllers' distance from the centre, over that of random units",
        partial(_distance, test="periphery_test"),
        Above(1, 1.05),
        _RANDOM,
        "at the edge",
        (*LSTMS, *GRUS),
        undefined=_NO_CORE,
    ),
    _on_slow_units(
        "C7d",
        _CENTRAL,
        partial(_distance, test="integrator_test"),
        Below(1, 0.95),
        _RANDOM,
        "central",
        (WORD_LSTM,),
    ),
    _on_slow_units(
        "C7e",
        _CENTRAL,
        partial(_distance, test="integrator_test"),
        Above(0.95, 0.95),
        _RANDOM,
        "not central",
        (CHAR_LSTM, WORD_GRU, CHAR_GRU),
    ),
    _part(
        "C8a",
        "share of random groups that hurt all tokens less than the controllers do",
        partial(_outranks_random, groups=_CONTROLLERS, tokens="all"),
        _OUTRANKS,
        _CHANCE,
        {WORD_LSTM: "d = −4.85"},
        LSTMS,
        undefined=f"{_NO_CORE}, or too few random groups,",
    ),
    _on_slow_units(
        "C8b",
        "share of random groups that hurt final tokens less than the integrators or slowest do",
        partial(_outranks_random, groups=_SLOW, tokens="final"),
        _OUTRANKS,
        _CHANCE,
        {WORD_LSTM: "d = −0.34"},
        LSTMS,
    ),
    _part(
        "C8-controllers",
        "share of matched groups that hurt all tokens less than the controllers do",
        partial(_outranks_matched, groups=_CONTROLLERS, tokens="all"),
        _OUTRANKS,
        _CHANCE,
        kinds=LSTMS,
    ),
    _part(
        "C8-slow",
        "share of matched groups that hurt final tokens less than the integrators or slowest do",
        partial(_outranks_matched, groups=_SLOW, tokens="final"),
        _OUTRANKS,
        _CHANCE,
        kinds=LSTMS,
    ),
    *(
        _part(
            f"C8-d-{name}-{tokens}",
            f"Cohen's d against fresh random groups: {' or '.join(groups)} units, {tokens} tokens",
            partial(_cohens_d, groups=groups, tokens=tokens),
            Above(0, 0.2) if published > 0 else Below(0, -0.2),
            published={WORD_LSTM: f"{published:+.2f}".replace("-", "−")},
            kinds=LSTMS,
        )
        for (name, groups, tokens), published in _PUBLISHED_D.items()
    ),
    _on_slow_units(
        "C9e", _R, partial(_projection_r, y="timescale"), Below(0.1, 0.1), _NORM, "none", GRUS
    ),
    _on_slow_units(
        "C9f",
        "the smaller of the shares of short and of long units among the controllers",
        _mixed_core,
        Above(0, 0.1),
        _LAYER,
        "a mix",
        GRUS,
        undefined=_NO_CORE,
    ),
]
