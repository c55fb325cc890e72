"""Numbers that describe a curve over training steps. Between probes a curve is a straight line."""

from math import nan

import numpy as np
import pandas as pd

LEAST_GAIN = 0.02  # a smaller rise, or lead over a control, is not called one
_EARLY, _LATE = (0.05, 0.25), (0.5, 1)  # stretches of a run
_LATE_PROBES = 3


def at(curve: pd.Series, step: float) -> float:
    """NaN outside the steps that were probed."""
    return float(np.interp(step, curve.index, curve, left=nan, right=nan)) if len(curve) else nan


def last_step(curve: pd.Series) -> float:
    return float(curve.index[-1])


def peak_step(curve: pd.Series) -> int:
    return int(curve.index[int(curve.argmax())])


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


def steps_to_gain(curve: pd.Series, share: float = 0.9) -> float:
    """When it has made `share` of its rise to its peak. NaN if it hardly rises."""
    gains = curve.to_numpy(float) - curve.iloc[0]
    if gains.max() <= LEAST_GAIN:
        return nan
    goal = share * gains.max()
    after = int(np.argmax(gains >= goal))
    around = slice(after - 1, after + 1)
    return float(np.interp(goal, gains[around], curve.index[around]))
