"""Numbers for claims about the top layer's curves in metrics.csv.

Between two probed steps, a curve is taken to be a straight line.
"""

from collections.abc import Callable
from math import log2, nan

import numpy as np
import pandas as pd

from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline.claims import Measured, Statistic

Number = Callable[[pd.Series], float]
LATE = (0.5, 1)  # a stretch of a run
_FEWEST_PROBES = 3  # in a curve, and in that stretch


def at(curve: pd.Series, step: float) -> float:
    """NaN outside the steps that were probed."""
    return float(np.interp(step, curve.index, curve, left=nan, right=nan)) if len(curve) else nan


def late_rise(curve: pd.Series) -> float:
    """How far a line fitted to the late probes rises through that stretch."""
    end = curve.index[-1]
    late = curve[curve.index >= LATE[0] * end]
    if len(late) < _FEWEST_PROBES:
        return nan
    return float(np.polyfit(late.index, late, 1)[0] * (1 - LATE[0]) * end)


def whole_curve(run: Tables, metric: str, group: str, control: str = "") -> pd.Series | None:
    """None unless it follows a finished run from its start."""
    curve = run.top_curve(metric, group, control)
    whole = run.training_finished and 0 in curve.index
    return curve if whole and len(curve) >= _FEWEST_PROBES else None


def statistic_of(number: Number, metric: str, group: str, control: str) -> Statistic:
    """`number` of a curve, and of its control."""

    def measure(run: Tables) -> Measured | None:
        if (curve := whole_curve(run, metric, group)) is None:
            return None
        other = whole_curve(run, metric, group, control)
        return Measured(number(curve), nan if other is None else number(other))

    return measure


def order_of(
    metric: str, groups: tuple[str, str], control: str, reached: Callable[[Tables, str, str], float]
) -> Statistic:
    """How many doublings of the steps the second group's curve lags behind the first's.

    `reached` dates the curve of a group and a control.
    """

    def doublings(run: Tables, control: str) -> float | None:
        if any(whole_curve(run, metric, group, control) is None for group in groups):
            return None
        first, second = (reached(run, group, control) for group in groups)
        return log2(second / first)

    def measure(run: Tables) -> Measured | None:
        real, controlled = doublings(run, ""), doublings(run, control)
        return None if real is None else Measured(real, nan if controlled is None else controlled)

    return measure
