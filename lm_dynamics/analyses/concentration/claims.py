"""When the correlation with frequency is clear, and Saphra & Lopez's claims S1 and S2."""

from functools import partial

import numpy as np
import pandas as pd

from lm_dynamics.analyses.concentration.tables import CORRELATION
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline.claims import Above, ClaimPart, Statistic, Within, less_control
from lm_dynamics.report import gains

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


def early_gain(curve: pd.Series) -> float:
    return _mean_through(curve, _EARLY) - gains.at(curve, 0)


def early_to_late(curve: pd.Series) -> float:
    return _mean_through(curve, gains.LATE) - _mean_through(curve, _EARLY)


def _mean_through(curve: pd.Series, stretch: tuple[float, float] = (0, 1)) -> float:
    """Each step counts once, although the probes crowd at the start."""
    start, end = (share * curve.index[-1] for share in stretch)
    steps = [start, *(step for step in curve.index if start < step < end), end]
    return float(np.trapezoid([gains.at(curve, step) for step in steps], steps) / (end - start))


def _of(number: gains.Number, group: str) -> Statistic:
    return gains.statistic_of(number, CORRELATION, group, "decoder_row")


def _relative_rise(curve: pd.Series) -> float:
    return float(curve.iloc[-1] / curve.iloc[0] - 1)


def _peak_checks(claim: str, group: str, words: str) -> list[ClaimPart]:
    name, statistic = f"{claim}-peak-{group}", f"highest ρ with frequency, {words}"
    peak, control = (
        gains.at_peak(gains.at, CORRELATION, group, "decoder_row"),
        f"{_ROWS}, at that step",
    )
    return [
        # The highest of twenty noisy values is above zero by chance, so 0.3 is asked of it.
        ClaimPart(name, statistic, peak, Above(0, 0.3), control),
        ClaimPart(
            f"{claim}-rows-{group}",
            f"{statistic}, less the control",
            less_control(peak),
            Above(0, 0.1),
            control,
            rests_on=(name,),
        ),
    ]


_part = partial(ClaimPart, control=_ROWS)
PARTS = [
    _part(
        "S1a",
        "ρ of gradient concentration with frequency, mean over training",
        _of(_mean_through, "all"),
        Above(0, 0.1),
        published="positive",
    ),
    _part(
        "S1b",
        "relative rise of mean gradient concentration, first probe to last",
        gains.statistic_of(_relative_rise, "gradient_concentration", "all", "decoder_row"),
        Above(0, 0.01),
        published="rises",
    ),
    *_peak_checks("S1", "all", "all words"),
    _part(
        "S1-last", "last ρ with frequency, all words", _of(gains.last_value, "all"), Above(0, 0.1)
    ),
    _part(
        "S2a",
        "early gain of ρ, closed classes",
        _of(early_gain, "closed"),
        Above(0, 0.1),
        published="rises early",
    ),
    _part(
        "S2b",
        "late mean of ρ less its early mean, closed classes",
        _of(early_to_late, "closed"),
        Within(0.1),
        published="levels off",
        rests_on=("S2a",),
    ),
    _part(
        "S2c",
        "late rise of ρ, open classes",
        _of(gains.late_rise, "open"),
        Above(0, 0.05),
        published="keeps rising",
    ),
    *_peak_checks("S2", "closed", "closed classes"),
    *_peak_checks("S2", "open", "open classes"),
    _part(
        "S2-order",
        "log2 of open classes' tokens over closed ones', to 90% of the gain in ρ",
        gains.order_of(CORRELATION, ("closed", "open"), "decoder_row"),
        Above(0, 0.5),
        rests_on=("S2-peak-closed", "S2-peak-open"),
    ),
]
