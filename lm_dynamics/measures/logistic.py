"""A unit's timescale: how long the difference that its context made takes to halve."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lm_dynamics.core.errors import DataError
from lm_dynamics.measures.least_squares import Array, Logistic, fit_logistic, sigmoid

NO_DIFFERENCE = "no difference before the onset"
RISES = "fit rises"
UNFITTABLE = "cannot be fitted"
_NEGLIGIBLE = 1e-6  # relative; float32 states carry no more digits than this
# Steps per token. A sudden drop is fitted by any steep enough logistic, and their half-times
# differ by a few hundredths: intervals are rounded outwards so as not to claim those digits.
_RESOLUTION = 20


def fit_timescales(curves: Any, onset: int) -> pd.DataFrame:
    """Fit a logistic to each unit's difference curve, and read its timescale off the fit.

    `curves` is an array or tensor (units, positions), and `onset` the index of the first shared
    token. Gives a row per unit, with the columns named as in units.csv.

    >>> positions = np.arange(-10, 25)
    >>> curves = [1 / (1 + np.exp(2 * (positions - middle))) for middle in (4.5, 12.5)]
    >>> lm_dynamics.fit_timescales(np.array(curves), onset=10).half_time.round(1).tolist()
    [4.5, 12.5]
    """
    curves = _checked(curves, onset)
    fit, half_time, excluded = _fit(curves, onset)
    area, retained = area_and_retained(curves, onset)
    return pd.DataFrame(
        {
            "unit": np.arange(len(curves)),
            "timescale": np.floor(half_time),
            "half_time": half_time,
            "area": area,
            "retained": retained,
            "excluded": excluded,
            "fit_L": fit.L,
            "fit_k": fit.k,
            "fit_x0": fit.x0,
            "fit_d": fit.d,
            "r_squared": fit.r_squared,
            "slower_than_window": retained > 0.5,
        }
    )


def area_and_retained(curves: Array, onset: int) -> tuple[Array, Array]:
    """The mean difference from the onset on, and the last, each over the mean before the onset."""
    before = np.where(_differs_before(curves, onset), curves[:, :onset].mean(1), np.nan)
    return curves[:, onset:].mean(1) / before, curves[:, -1] / before


def layer_means_by_trial(
    by_trial: NDArray[np.float32], onset: int, kept: NDArray[np.bool_] | bool = True
) -> tuple[Array, Array]:
    """Each trial's part in the `kept` units' mean area and mean retained, by the delta method.

    The mean over trials is the layer's own, and the standard error over trials is that of the
    layer's mean. (trials, units, positions) -> two of (trials,).
    """
    ratios = area_and_retained(by_trial.mean(0, dtype=np.float64), onset)
    if not (units := np.isfinite(ratios[0]) & kept).any():
        return np.full(len(by_trial), np.nan), np.full(len(by_trial), np.nan)
    before, *after = (
        part.mean(2, dtype=np.float64)[:, units]
        for part in (by_trial[..., :onset], by_trial[..., onset:], by_trial[..., -1:])
    )
    area, retained = (
        (ratio[units] + (x - ratio[units] * before) / before.mean(0)).mean(1)
        for ratio, x in zip(ratios, after, strict=True)
    )
    return area, retained


def half_time_intervals(
    by_trial: NDArray[np.float32], onset: int, resamples: int, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """The 95% interval of each half-time over resampled trials, and the share of failed refits.

    (trials, units, positions) -> three of (units,).
    """
    trials, units, positions = by_trial.shape
    weights = rng.multinomial(trials, np.full(trials, 1 / trials), resamples) / trials
    fits = np.array(_fit(by_trial.mean(0, dtype=np.float64), onset)[0])
    refits = np.empty((resamples, units))
    for chunk in np.split(np.arange(units), range(32, units, 32)):
        curves = np.tensordot(weights, by_trial[:, chunk], 1).reshape(-1, positions)
        half_times = _fit(curves, onset, near=np.tile(fits[:, chunk], resamples))[1]
        refits[:, chunk] = half_times.reshape(resamples, -1)
    failed = np.isnan(refits).mean(0)
    low, high = np.full((2, units), np.nan)
    if (some := failed < 1).any():
        # The (n + 1) rule; NumPy's default would cut 3% from each tail of 200 refits.
        ends = np.nanpercentile(refits[:, some], [2.5, 97.5], axis=0, method="weibull")
        low[some], high[some] = ends * _RESOLUTION
    return np.floor(low) / _RESOLUTION, np.ceil(high) / _RESOLUTION, failed


def _checked(curves: Any, onset: int) -> Array:
    if hasattr(curves, "detach"):
        curves = curves.detach().cpu().double()
    try:
        array: Array = np.asarray(curves).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"curves is not an array of numbers: {error}.\nPass (units, positions)."
        ) from error
    if array.ndim != 2 or array.shape[1] < 5:
        raise DataError(
            f"curves has shape {array.shape}, but must be (units, positions), with 5 positions "
            "or more.\nFor a single curve, pass curve[None]."
        )
    if onset is True or not isinstance(onset, Integral) or not 1 <= onset <= array.shape[1] - 2:
        raise DataError(
            f"onset={onset} leaves no positions on one side of it in {array.shape[1]}.\n"
            f"Pass the index of the first shared token, from 1 to {array.shape[1] - 2}."
        )
    return np.where(np.isfinite(array), array, np.nan)


def _differs_before(curves: Array, onset: int) -> NDArray[np.bool_]:
    return curves[:, :onset].mean(1) > _NEGLIGIBLE * np.abs(curves).max(1)


def _fit(
    curves: Array, onset: int, near: Array | None = None
) -> tuple[Logistic, Array, NDArray[np.str_]]:
    """The fits, the half-times, and the reason wherever there is none."""
    varies = np.ptp(curves, axis=1) > _NEGLIGIBLE * np.abs(curves).max(1)  # False with a NaN
    parameters = np.full((len(Logistic._fields), len(curves)), np.nan)
    hint = None if near is None else Logistic(*near[:, varies])
    parameters[:, varies] = fit_logistic(curves[varies], -onset, hint)
    fit = Logistic(*parameters)
    excluded = np.select(
        [np.isnan(curves).any(1), ~_differs_before(curves, onset), ~varies, fit.L <= 0],
        [UNFITTABLE, NO_DIFFERENCE, UNFITTABLE, RISES],
        "",
    )
    half_time = _half_time(fit, -onset, curves.shape[1] - onset - 1)
    return fit, np.where(excluded == "", half_time, np.nan), excluded


def _half_time(fit: Logistic, first: int, last: int) -> Array:
    """Where the fit crosses the mean of its values at position 0 and at the end."""
    start, onset, end = sigmoid(-fit.k, fit.x0, np.array([first, 0.0, last])).T
    halfway = (onset + end) / 2
    crossing = fit.x0 + np.log(halfway / (1 - halfway)) / fit.k
    fallen = onset - end <= _NEGLIGIBLE * (start - end)
    return np.where(fallen, 0.0, crossing)
