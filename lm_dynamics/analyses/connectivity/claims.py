"""Chien, Zhang & Honey's claims on connections, and the numbers by which folders are compared."""

from collections.abc import Callable
from functools import partial
from math import nan
from typing import Any

import numpy as np
import pandas as pd

from lm_dynamics.analyses.connectivity.tables import PROJECTIONS, ConnectivitySummary, DistanceTest
from lm_dynamics.analyses.timescales.maps import correlation_row, studied_units
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline import claims
from lm_dynamics.pipeline.claims import CHAR_LSTM, GRUS, LSTMS, WORD_LSTM, Above, Below, Measured
from lm_dynamics.report.pools import ANALYSED, Compared, Headlines, Reading
from lm_dynamics.report.wording import figures, signed


def _of_summary(read: Callable[[ConnectivitySummary], Any]) -> Reading:
    return lambda run: read(about) if (about := run.record(ConnectivitySummary)) else None


threshold = _of_summary(lambda about: about.z)


def _projection_r(run: Tables, y: str = "timescale") -> Measured | None:
    rows = [correlation_row(run, x, y) for x in ("strong_projections", "outgoing_norm")]
    return Measured(*(row.get("r", nan) for row in rows)) if rows[0] else None


def most_projecting(run: Tables) -> tuple[list[int], pd.DataFrame]:
    """All units that tie for the most strong projections, and their targets' rows of units.csv."""
    strong, units = run.rows(PROJECTIONS, layer=run.studied_layer), studied_units(run)
    counts = strong["source"].value_counts()
    tied = sorted(counts.index[counts == counts.max()].tolist())
    return tied, units[units["unit"].isin(strong.loc[strong["source"].isin(tied), "target"])]


def _slower_than_layer(about: ConnectivitySummary, share_short: float) -> Measured:
    usual = about.layer_timescales.share_short
    return Measured(usual - share_short, 1 - usual)


def _slower_targets(run: Tables) -> Measured | None:
    """The summary describes one unit's targets, so a tie is settled from the tables."""
    if not (about := run.record(ConnectivitySummary)):
        return None
    tied, targets = most_projecting(run)
    short = about.most_projecting.target_timescales.share_short if about.most_projecting else nan
    if len(tied) > 1:
        short = (targets.loc[targets["slow_rank"].notna(), "speed"] == "short").mean()
    return _slower_than_layer(about, short)


@_of_summary
def _slower_core(about: ConnectivitySummary) -> Measured:
    core = about.controller_timescales
    return _slower_than_layer(about, core.share_short if core else nan)


@_of_summary
def _mixed_core(about: ConnectivitySummary) -> Measured:
    groups = about.controller_timescales, about.layer_timescales
    return Measured(*(np.minimum(g.share_short, g.share_long) if g else nan for g in groups))


def _distance(test: DistanceTest | None) -> Measured:
    return Measured(test.mean_distance / (test.chance_distance or nan) if test else nan, 1)


NO_CORE, OUTRANKS = "no controllers", Above(0.5, 0.95)
_R = "r of strong projections with timescale"
_NORM = "the norm of the outgoing weights in place of the count"
_PUBLISHED_K = {WORD_LSTM: "k = 5", CHAR_LSTM: "k = 4"}
_MORE = Above(0, 0.1)
_area_r = partial(_projection_r, y="area")
_core_k = _of_summary(lambda about: Measured(about.core.k, float(np.mean(about.core.null_k))))
part_at_z = partial(claims.ClaimPart, z=threshold, kinds=LSTMS)
_on_slow_units = partial(part_at_z, gates=("gate-long",))
_against_layer = partial(_on_slow_units, rule=_MORE, control="the whole layer")
_centrality = partial(
    _on_slow_units,
    statistic="the slowest units' distance from the centre, over that of random ones",
    measure=_of_summary(lambda about: _distance(about.integrator_test)),
    control="random groups",
)
PARTS = [
    _on_slow_units("C6a", _R, _projection_r, _MORE, _NORM, {WORD_LSTM: "0.31", CHAR_LSTM: "0.24"}),
    _against_layer(
        "C6b",
        "share of medium and long units among the most projecting unit's targets, less the control",
        _slower_targets,
        published={WORD_LSTM: "medium and long"},
    ),
    part_at_z("C6-area", "r of strong projections with area", _area_r, _MORE, _NORM, kinds=()),
    part_at_z(
        "C7a",
        "share of shuffles of the weights whose main core has a lower k",
        _of_summary(lambda about: Measured(np.less(about.core.null_k, about.core.k).mean())),
        OUTRANKS,
        published=_PUBLISHED_K,
    ),
    part_at_z(
        "C7-k",
        "k of the main core, less the control",
        claims.less_control(_core_k),
        Above(0, 0.5),
        "the mean k of shuffled weights",
        _PUBLISHED_K,
    ),
    _against_layer(
        "C7b",
        "share of medium and long units among the controllers, less the control",
        _slower_core,
        published="medium and long",
        undefined=NO_CORE,
    ),
    part_at_z(
        "C7c",
        "the controllers' distance from the centre, over that of random units",
        _of_summary(lambda about: _distance(about.periphery_test)),
        Above(1, 1.05),
        "random groups",
        "at the edge",
        kinds=(*LSTMS, *GRUS),
        undefined=NO_CORE,
    ),
    _centrality("C7d", rule=Below(1, 0.95), published="central", kinds=(WORD_LSTM,)),
    _centrality("C7e", rule=Above(0.95, 0.95), published="not central", kinds=(CHAR_LSTM, *GRUS)),
    _on_slow_units("C9e", _R, _projection_r, Below(0.1, 0.1), _NORM, "none", kinds=GRUS),
    _against_layer(
        "C9f",
        "the smaller of the shares of short and of long units among the controllers",
        _mixed_core,
        published="a mix",
        kinds=GRUS,
        undefined=NO_CORE,
    ),
]
_HEADLINES: Headlines = {
    "z": (threshold, figures),
    "strong projections": (_of_summary(lambda about: about.strong_projections), figures),
    "their r with timescale": (lambda run: (r := _projection_r(run)) and r.value, signed),
    "controllers": (_of_summary(lambda about: len(about.controllers)), figures),
    "integrators": (_of_summary(lambda about: len(about.integrators)), figures),
}
_OTHER_Z = "use different z (set analysis.z): their projections and controllers"
COMPARED = [Compared(ANALYSED, headlines=_HEADLINES, must_agree={_OTHER_Z: threshold})]
