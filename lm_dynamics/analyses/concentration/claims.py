"""When the correlation with frequency is clear, and Saphra & Lopez's claims S1 and S2."""

from functools import partial
from math import nan

import numpy as np
import pandas as pd

from lm_dynamics.analyses.concentration.tables import CORRELATION
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline.claims import Above, ClaimPart, Measured, Statistic, Within, less_control
from lm_dynamics.pipeline.curve_claims import (
    LATE,
    Number,
    at,
    late_rise,
    order_of,
    statistic_of,
    whole_curve,
)
from lm_dynamics.report.gains import Gain, peak_step, rise, to_peak

_ERRORS = 3  # the highest of twenty probes often passes two standard errors by chance
_EARLY = (0.05, 0.25)  # a stretch of a run
_ROWS = "the decoder rows"


def correlation_signs(run: Tables, group: str = "all") -> pd.DataFrame:
    """By step, the sign of the correlation of gradient concentration with frequency, or 0.

    In `correlated` it lies beyond zero, and beyond the first snapshot's if there are several. In
    `clear` it lies beyond that of the decoder's rows as well.
    """
    rho, rows = (run.top_curve(CORRELATION, group, name) for name in ("", "decoder_row"))
    types = run.top_curve(f"{CORRELATION}_types", group).reindex(rho.index)
    margin, sign = _ERRORS / np.sqrt((types - 3).clip(lower=1)), np.sign(rho)

    def is_beyond(other: pd.Series | float) -> pd.Series:
        return sign * (rho - other) > 2**0.5 * margin

    correlated = rho.abs() > margin
    if len(rho) > 1:
        correlated &= is_beyond(rho.iloc[0])
    clear = correlated & is_beyond(rows.reindex(rho.index))
    return pd.DataFrame({"correlated": sign * correlated, "clear": sign * clear})


def correlation_gain(run: Tables) -> Gain:
    curve = to_peak(run.top_curve(CORRELATION, "all"))
    return Gain(
        curve, len(curve) > 1 and bool(correlation_signs(run)["clear"][peak_step(curve)] > 0)
    )


def early_gain(curve: pd.Series) -> float:
    return _mean_through(curve, _EARLY) - at(curve, 0)


def early_to_late(curve: pd.Series) -> float:
    return _mean_through(curve, LATE) - _mean_through(curve, _EARLY)


def mean_over_training(curve: pd.Series) -> float:
    return _mean_through(curve, (0, 1))


def _mean_through(curve: pd.Series, stretch: tuple[float, float]) -> float:
    """Each step counts once, although the probes crowd at the start."""
    start, end = (share * curve.index[-1] for share in stretch)
    steps = [start, *(step for step in curve.index if start < step < end), end]
    return float(np.trapezoid([at(curve, step) for step in steps], steps) / (end - start))


def _of(number: Number, group: str) -> Statistic:
    return statistic_of(number, CORRELATION, group, "decoder_row")


def _relative_rise(curve: pd.Series) -> float:
    return float(curve.iloc[-1] / curve.iloc[0] - 1)


def _peak(run: Tables, group: str) -> Measured | None:
    if (curve := whole_curve(run, CORRELATION, group)) is None:
        return None
    rows = whole_curve(run, CORRELATION, group, "decoder_row")
    return Measured(curve.max(), nan if rows is None else at(rows, peak_step(curve)))


def _reached(run: Tables, group: str, control: str) -> float:
    return rise(to_peak(run.top_curve(CORRELATION, group, control))).reached()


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


PARTS = [
    ClaimPart(
        "S1a",
        "ρ of gradient concentration with frequency, mean over training",
        _of(mean_over_training, "all"),
        Above(0, 0.1),
        _ROWS,
        "positive",
    ),
    ClaimPart(
        "S1b",
        "relative rise of mean gradient concentration, first probe to last",
        statistic_of(_relative_rise, "gradient_concentration", "all", "decoder_row"),
        Above(0, 0.01),
        _ROWS,
        "rises",
    ),
    *_peak_checks("S1", "all", "all words"),
    ClaimPart(
        "S1-last",
        "last ρ with frequency, all words",
        _of(lambda curve: curve.iloc[-1], "all"),
        Above(0, 0.1),
        _ROWS,
    ),
    ClaimPart(
        "S2a",
        "early gain of ρ, closed classes",
        _of(early_gain, "closed"),
        Above(0, 0.1),
        _ROWS,
        "rises early",
    ),
    ClaimPart(
        "S2b",
        "late mean of ρ less its early mean, closed classes",
        _of(early_to_late, "closed"),
        Within(0.1),
        _ROWS,
        "levels off",
        rests_on=("S2a",),
    ),
    ClaimPart(
        "S2c",
        "late rise of ρ, open classes",
        _of(late_rise, "open"),
        Above(0, 0.05),
        _ROWS,
        "keeps rising",
    ),
    *_peak_checks("S2", "closed", "closed classes"),
    *_peak_checks("S2", "open", "open classes"),
    ClaimPart(
        "S2-order",
        "log2 of open classes' tokens over closed ones', to 90% of the gain in ρ",
        order_of(CORRELATION, ("closed", "open"), "decoder_row", _reached),
        Above(0, 0.5),
        _ROWS,
        rests_on=("S2-peak-closed", "S2-peak-open"),
    ),
]
