"""Saphra & Lopez's claims, S1 to S4, from the top layer's curves in metrics.csv.

Between two probed steps, a curve is taken to be a straight line.
"""

from collections.abc import Callable
from functools import partial
from math import log2, nan

import numpy as np
import pandas as pd

from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline.claims import Above, ClaimPart, Measured, Statistic, Within, less_control
from lm_dynamics.report.gains import (
    CORRELATION,
    FIXED_RANK,
    LEAST_GAIN,
    Gain,
    peak_step,
    rise,
    similarity_rise,
    to_peak,
)
from lm_dynamics.study.gates import RATE_CUT, has_plateau_rule

_EARLY, _LATE = (0.05, 0.25), (0.5, 1)  # stretches of a run
_LATE_PROBES = 3


def at(curve: pd.Series, step: float) -> float:
    """NaN outside the steps that were probed."""
    return float(np.interp(step, curve.index, curve, left=nan, right=nan)) if len(curve) else nan


def last_step(curve: pd.Series) -> float:
    return float(curve.index[-1])


def gain(curve: pd.Series, step: float) -> float:
    return at(curve, step) - at(curve, 0)


def early_gain(curve: pd.Series) -> float:
    return _mean_through(curve, _EARLY) - at(curve, 0)


def early_to_late(curve: pd.Series) -> float:
    return _mean_through(curve, _LATE) - _mean_through(curve, _EARLY)


def mean_over_training(curve: pd.Series) -> float:
    return _mean_through(curve, (0, 1))


def _mean_through(curve: pd.Series, stretch: tuple[float, float]) -> float:
    """Each step counts once, although the probes crowd at the start."""
    start, end = (share * last_step(curve) for share in stretch)
    steps = [start, *(step for step in curve.index if start < step < end), end]
    return float(np.trapezoid([at(curve, step) for step in steps], steps) / (end - start))


def late_rise(curve: pd.Series) -> float:
    """How far a line fitted to the late probes rises through that stretch."""
    end = last_step(curve)
    late = curve[curve.index >= _LATE[0] * end]
    if len(late) < _LATE_PROBES:
        return nan
    return float(np.polyfit(late.index, late, 1)[0] * (1 - _LATE[0]) * end)


Number = Callable[[pd.Series], float]
_OTHER_MEASURES = {"svcca": "SVCCA", "pwcca": "PWCCA", "cka": "CKA"}
_ROWS, _UNTRAINED = "the decoder rows", "untrained taggers"
_BEST_CONTROL = "the larger of the untrained and misaligned controls"
_FEWEST_PROBES = 3


def _curve(run: Tables, metric: str, group: str, control: str = "") -> pd.Series | None:
    """None unless it follows a finished run from its start."""
    curve = run.top_curve(metric, group, control)
    whole = run.training_finished and 0 in curve.index
    return curve if whole and len(curve) >= _FEWEST_PROBES else None


def _of(number: Number, metric: str, group: str, control: str = "decoder_row") -> Statistic:
    """`number` of a curve, and of its control."""

    def measure(run: Tables) -> Measured | None:
        if (curve := _curve(run, metric, group)) is None:
            return None
        other = _curve(run, metric, group, control)
        return Measured(number(curve), nan if other is None else number(other))

    return measure


def _relative_rise(curve: pd.Series) -> float:
    return float(curve.iloc[-1] / curve.iloc[0] - 1)


def _peak(run: Tables, group: str) -> Measured | None:
    if (curve := _curve(run, CORRELATION, group)) is None:
        return None
    rows = _curve(run, CORRELATION, group, "decoder_row")
    return Measured(curve.max(), nan if rows is None else at(rows, peak_step(curve)))


def _order(run: Tables, metric: str, first: str, second: str, control: str) -> Measured | None:
    """A similarity curve is dated only if it rises more than its controls do."""

    def risen(group: str, control: str) -> Gain:
        if control or metric == CORRELATION:
            return rise(to_peak(run.top_curve(metric, group, control)))
        return similarity_rise(run, group, metric)

    def doublings(control: str) -> float | None:
        if any(_curve(run, metric, group, control) is None for group in (first, second)):
            return None
        return log2(risen(second, control).reached() / risen(first, control).reached())

    real, controlled = doublings(""), doublings(control)
    return None if real is None else Measured(real, nan if controlled is None else controlled)


def _beyond_controls(run: Tables, metric: str, tagger: str, number: Number) -> Measured | None:
    if (curve := _curve(run, metric, tagger)) is None:
        return None
    controls = (_curve(run, metric, tagger, name) for name in ("untrained", "misaligned"))
    larger = float(np.max([nan if control is None else number(control) for control in controls]))
    return Measured(number(curve) - larger, larger)


def _pos_beyond_controls(run: Tables, metric: str) -> Measured | None:
    if (curve := _curve(run, metric, "pos")) is None:
        return None
    return _beyond_controls(run, metric, "pos", partial(gain, step=peak_step(curve)))


def _peak_before_cut(run: Tables) -> Measured | None:
    curve, cuts = _curve(run, FIXED_RANK, "pos"), run.curve("rate_cut")
    if curve is None or (cuts.empty and not has_plateau_rule(run)):
        return None
    if cuts.empty:
        return Measured()
    first_slower_step = cuts.index[0] + 1
    return Measured((first_slower_step - peak_step(curve)) / last_step(curve))


def _pos_first(name: str, metric: str, label: str, published: str = "") -> list[ClaimPart]:
    check = f"S3-gain-{metric}"
    return [
        ClaimPart(
            name,
            f"log2 of topic's tokens over POS's, to 90% of the gain in {label}",
            partial(_order, metric=metric, first="pos", second="topic", control="untrained"),
            Above(0, 0.5),
            _UNTRAINED,
            published,
            rests_on=(check,),
            gates=(RATE_CUT.name, "gate-topic"),
        ),
        ClaimPart(
            check,
            f"POS gain in {label} up to its peak, less the control's",
            partial(_pos_beyond_controls, metric=metric),
            Above(0, LEAST_GAIN),
            _BEST_CONTROL,
        ),
    ]


def _topic_rises(name: str, metric: str, label: str, published: str = "") -> list[ClaimPart]:
    check = f"S4-rise-{metric}"
    return [
        ClaimPart(
            name,
            f"late rise of {label} with the topic tagger",
            _of(late_rise, metric, "topic", "untrained"),
            Above(0, 0.005),
            _UNTRAINED,
            published,
            rests_on=(check,),
            gates=("gate-topic",),
        ),
        ClaimPart(
            check,
            f"late rise of {label} with the topic tagger, less the control's",
            partial(_beyond_controls, metric=metric, tagger="topic", number=late_rise),
            Above(0, 0.0025),
            _BEST_CONTROL,
        ),
    ]


def _peak_checks(claim: str, group: str, words: str) -> list[ClaimPart]:
    return [
        ClaimPart(
            f"{claim}-peak-{group}",
            f"highest ρ with frequency, {words}",
            partial(_peak, group=group),
            Above(0, 0.3),  # the highest of twenty noisy values is above zero by chance
            f"{_ROWS}, at that step",
        ),
        ClaimPart(
            f"{claim}-rows-{group}",
            f"highest ρ with frequency, {words}, less the control",
            less_control(partial(_peak, group=group)),
            Above(0, 0.1),
            f"{_ROWS}, at that step",
            rests_on=(f"{claim}-peak-{group}",),
        ),
    ]


_CONCENTRATION = [
    ClaimPart(
        "S1a",
        "ρ of gradient concentration with frequency, mean over training",
        _of(mean_over_training, CORRELATION, "all"),
        Above(0, 0.1),
        _ROWS,
        "positive",
    ),
    ClaimPart(
        "S1b",
        "relative rise of mean gradient concentration, first probe to last",
        _of(_relative_rise, "gradient_concentration", "all"),
        Above(0, 0.01),
        _ROWS,
        "rises",
    ),
    *_peak_checks("S1", "all", "all words"),
    ClaimPart(
        "S1-last",
        "last ρ with frequency, all words",
        _of(lambda curve: curve.iloc[-1], CORRELATION, "all"),
        Above(0, 0.1),
        _ROWS,
    ),
    ClaimPart(
        "S2a",
        "early gain of ρ, closed classes",
        _of(early_gain, CORRELATION, "closed"),
        Above(0, 0.1),
        _ROWS,
        "rises early",
    ),
    ClaimPart(
        "S2b",
        "late mean of ρ less its early mean, closed classes",
        _of(early_to_late, CORRELATION, "closed"),
        Within(0.1),
        _ROWS,
        "levels off",
        rests_on=("S2a",),
    ),
    ClaimPart(
        "S2c",
        "late rise of ρ, open classes",
        _of(late_rise, CORRELATION, "open"),
        Above(0, 0.05),
        _ROWS,
        "keeps rising",
    ),
    *_peak_checks("S2", "closed", "closed classes"),
    *_peak_checks("S2", "open", "open classes"),
    ClaimPart(
        "S2-order",
        "log2 of open classes' tokens over closed ones', to 90% of the gain in ρ",
        partial(_order, metric=CORRELATION, first="closed", second="open", control="decoder_row"),
        Above(0, 0.5),
        _ROWS,
        rests_on=("S2-peak-closed", "S2-peak-open"),
    ),
]
_SIMILARITY = [
    *_pos_first("S3a", FIXED_RANK, "fixed-rank CCA", "POS first"),
    ClaimPart(
        "S3b",
        "share of the run by which the POS peak precedes the first cut of the rate",
        _peak_before_cut,
        Above(0, 0),
        published="peaks before the cut",
        rests_on=(f"S3-gain-{FIXED_RANK}",),
        gates=(RATE_CUT.name,),
    ),
    ClaimPart(
        "S3c",
        "fall of fixed-rank CCA with the POS tagger, peak to last",
        _of(lambda curve: curve.max() - curve.iloc[-1], FIXED_RANK, "pos", "untrained"),
        Above(0, LEAST_GAIN),
        _UNTRAINED,
        "slips",
        rests_on=(f"S3-gain-{FIXED_RANK}",),
        gates=(RATE_CUT.name,),
    ),
    *(part for m, label in _OTHER_MEASURES.items() for part in _pos_first(f"S3-{m}", m, label)),
    *_topic_rises("S4a", FIXED_RANK, "fixed-rank CCA", "keeps rising"),
    *(part for m, label in _OTHER_MEASURES.items() for part in _topic_rises(f"S4-{m}", m, label)),
]
PARTS = [*_CONCENTRATION, *_SIMILARITY]
