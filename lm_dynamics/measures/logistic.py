"""A unit's timescale: how long the difference that its context made takes to halve.

It is read off the curve Y(x) = L / (1 + exp(-k (x - x0))) + d. L and d are linear given k and x0,
so only those two are searched: on a grid, then by damped Gauss-Newton steps. Negating k gives the
same curves, so the search keeps to rate = -k > 0, and a fit falls if L is positive.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lm_dynamics.core.errors import DataError

Array = NDArray[np.float64]

NO_DIFFERENCE = "no difference before the onset"
RISES = "fit rises"
UNFITTABLE = "cannot be fitted"
_NEGLIGIBLE = 1e-6  # relative; float32 states carry no more digits than this
# Steps per token. A sudden drop is fitted by any steep enough logistic, and their half-times
# differ by a few hundredths: intervals are rounded outwards so as not to claim those digits.
_RESOLUTION = 20
# A step, a line and an exponential are all limits of the logistic, and often the best fit.
# These bounds stop the search where the curve can no longer be told from its limit.
_STEEPEST = 40.0
_FLATTEST = 0.01  # logits across the whole window
_FURTHEST = 12.0  # logits from the midpoint to the window
_CONVERGED = 1e-12  # gain in R squared
_ROWS = 1024  # fitted together; few enough to stay in the processor's cache


class _Logistic(NamedTuple):
    """One value per curve."""

    L: Array
    k: Array
    x0: Array
    d: Array
    r_squared: Array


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
            **{f"fit_{name}": getattr(fit, name) for name in ("L", "k", "x0", "d")},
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
    by_trial: NDArray[np.float32],
    onset: int,
    resamples: int,
    rng: np.random.Generator,
    each: Callable[..., Iterable[Array]] = map,
) -> tuple[Array, Array, Array]:
    """The 95% interval of each half-time over resampled trials, and the share of failed refits.

    (trials, units, positions) -> three of (units,). `each` may do the work of `map` in parallel.
    """
    trials, units, positions = by_trial.shape
    weights = rng.multinomial(trials, np.full(trials, 1 / trials), resamples) / trials
    fits = np.array(_fit(by_trial.mean(0, dtype=np.float64), onset)[0])

    def refit(chunk: NDArray[np.int64]) -> Array:
        curves = np.tensordot(weights, by_trial[:, chunk], 1).reshape(-1, positions)
        half_times = _fit(curves, onset, near=np.tile(fits[:, chunk], resamples))[1]
        return half_times.reshape(resamples, -1)

    refits = np.hstack([*each(refit, np.split(np.arange(units), range(32, units, 32)))])
    failed = np.isnan(refits).mean(0)
    low, high = np.full((2, units), np.nan)
    if (some := failed < 1).any():
        # The (n + 1) rule; NumPy's default would cut 3% from each tail of 200 refits.
        ends = np.nanpercentile(refits[:, some], [2.5, 97.5], axis=0, method="weibull")
        low[some], high[some] = ends * _RESOLUTION
    return np.floor(low) / _RESOLUTION, np.ceil(high) / _RESOLUTION, failed


def falls_through(curves: Array, x: Array, levels: Array) -> tuple[Array, Array]:
    """Where the logistic that is fitted to each curve falls through its level, and its R squared.

    The rising `x` may be uneven, and no curve may be constant. It is NaN if the fit rises, or does
    not cross within them. (n, positions), (positions,), (n,) -> (n,), (n,).
    """
    spacing = np.ptp(x) / (len(x) - 1)
    fit = _least_squares(curves, x / spacing)
    with np.errstate(divide="ignore", invalid="ignore"):
        share = (levels - fit.d) / fit.L
        crossing = (fit.x0 + np.log(share / (1 - share)) / fit.k) * spacing
    crosses = (fit.L > 0) & (crossing >= x[0]) & (crossing <= x[-1])
    return np.where(crosses, crossing, np.nan), fit.r_squared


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
) -> tuple[_Logistic, Array, NDArray[np.str_]]:
    """The fits, the half-times, and the reason wherever there is none."""
    varies = np.ptp(curves, axis=1) > _NEGLIGIBLE * np.abs(curves).max(1)  # False with a NaN
    parameters = np.full((len(_Logistic._fields), len(curves)), np.nan)
    hint = None if near is None else _Logistic(*near[:, varies])
    positions = np.arange(curves.shape[1], dtype=np.float64) - onset
    parameters[:, varies] = _least_squares(curves[varies], positions, hint)
    fit = _Logistic(*parameters)
    excluded = np.select(
        [np.isnan(curves).any(1), ~_differs_before(curves, onset), ~varies, fit.L <= 0],
        [UNFITTABLE, NO_DIFFERENCE, UNFITTABLE, RISES],
        "",
    )
    half_time = _half_time(fit, -onset, curves.shape[1] - onset - 1)
    return fit, np.where(excluded == "", half_time, np.nan), excluded


def _half_time(fit: _Logistic, first: int, last: int) -> Array:
    """Where the fit crosses the mean of its values at position 0 and at the end."""
    start, onset, end = _sigmoid(-fit.k, fit.x0, np.array([first, 0.0, last])).T
    halfway = (onset + end) / 2
    crossing = fit.x0 + np.log(halfway / (1 - halfway)) / fit.k
    fallen = onset - end <= _NEGLIGIBLE * (start - end)
    return np.where(fallen, 0.0, crossing)


def _sigmoid(rate: Array, midpoint: Array, x: Array) -> Array:
    """Falls from 1 to 0 around `midpoint`. (n,), (n,), (positions,) -> (n, positions)."""
    logits = (x - midpoint[:, None]) * rate[:, None]
    np.exp(np.minimum(logits, 200.0, out=logits), out=logits)
    logits += 1.0
    return np.reciprocal(logits, out=logits)


def _least_squares(curves: Array, x: Array, near: _Logistic | None = None) -> _Logistic:
    """Least squares for finite, non-constant `curves` (n, positions) at `x`, about 1 apart.

    `near` holds the fits of similar curves. The search then starts there and takes few steps,
    which is exact enough for a bootstrap percentile.
    """
    mean = curves.mean(1)
    centred = curves - mean[:, None]
    scale = np.linalg.norm(centred, axis=1)
    y = centred / scale[:, None]
    optima = [
        _search(y[n], x) if near is None else _refine(y[n], x, np.stack([-near.k[n], near.x0[n]]))
        for n in np.split(np.arange(len(y)), range(_ROWS, len(y), _ROWS))
    ]
    rate, midpoint, r_squared = np.concatenate(optima, axis=1)
    shape = _sigmoid(rate, midpoint, x)
    level = shape.mean(1)
    shape -= level[:, None]
    amplitude = np.vecdot(shape, centred) / np.vecdot(shape, shape)
    return _Logistic(amplitude, -rate, midpoint, mean - amplitude * level, r_squared)


@lru_cache(maxsize=4)
def _grid(positions: tuple[float, ...]) -> tuple[Array, NDArray[np.float32]]:
    """Rates and midpoints (2, n) by rising rate, and their centred shapes of length 1."""
    x, first, last = np.array(positions), positions[0], positions[-1]
    points = [
        (rate, midpoint)
        for rate in np.geomspace(0.5 / len(x), 6.0, 24)
        for midpoint in np.arange(first - 4 / rate, last + 4 / rate, max(0.5, 0.4 / rate))
    ]
    rate, midpoint = grid = np.array(points).T
    shapes = _sigmoid(rate, midpoint, x)
    shapes -= shapes.mean(1, keepdims=True)
    return grid, (shapes / np.linalg.norm(shapes, axis=1, keepdims=True)).astype(np.float32)


def _grid_starts(y: Array, x: Array, bands: int) -> list[Array]:
    """The best grid point (2, n) in each of `bands` ranges of steepness."""
    grid, shapes = _grid(tuple(x))
    match = y.astype(np.float32) @ shapes.T
    np.abs(match, out=match)
    parts = zip(np.array_split(grid, bands, 1), np.array_split(match, bands, 1), strict=True)
    return [points[:, fit.argmax(1)] for points, fit in parts]


def _search(y: Array, x: Array) -> Array:
    """Rate, midpoint and R squared (3, n) for centred curves of length 1."""
    starts = _grid_starts(y, x, bands=8)
    optima = _descend(np.tile(y, (len(starts), 1)), x, np.hstack(starts), steps=80)
    optima = optima.reshape(3, len(starts), len(y))
    return optima[:, optima[2].argmax(0), np.arange(len(y))]


def _refine(y: Array, x: Array, near: Array) -> Array:
    """As `_search`, from the better of `near` and the best grid point."""
    (start,) = _grid_starts(y, x, bands=1)
    better = _slopes(y, x, near)[0] > _slopes(y, x, start)[0]
    return _descend(y, x, np.where(better, near, start), steps=6)


def _descend(y: Array, x: Array, start: Array, steps: int) -> Array:
    point, slopes = start, _slopes(y, x, start)
    damping, active = np.full(len(y), 1e-4), np.arange(len(y))
    for _ in range(steps):
        step, gain = _newton_step(slopes[:, active], damping[active])
        active, step = active[gain > _CONVERGED], step[:, gain > _CONVERGED]
        if len(active) == 0:
            break
        trial = _moved(point[:, active], step, x)
        there = _slopes(y[active], x, trial)
        better = there[0] > slopes[0, active]
        point[:, active[better]], slopes[:, active[better]] = trial[:, better], there[:, better]
        damping[active] = np.maximum(damping[active] * np.where(better, 0.1, 20.0), 1e-13)
    return np.vstack([point, slopes[0]])


def _slopes(y: Array, x: Array, point: Array) -> Array:
    """R squared, its gradient (2) and its Gauss-Newton curvature (3) at `point`: (6, n).

    The two directions shift the logits and stretch them around the midpoint, or around the
    window's nearer end. The valleys that lead to a step or an exponential are straight in these.
    """
    rate, midpoint = point
    shape = _sigmoid(rate, midpoint, x)
    shift = shape * (1.0 - shape)
    stretch = shift * ((np.clip(midpoint, x[0], x[-1])[:, None] - x) * rate[:, None])
    mean = np.full((len(x), 1), 1 / len(x))
    shape, shift, stretch = (column - column @ mean for column in (shape, shift, stretch))
    power = np.vecdot(shape, shape)
    amplitude = np.vecdot(shape, y) / power
    # L is refitted at every point, so each direction is made orthogonal to a change of L.
    shift -= (np.vecdot(shift, shape) / power)[:, None] * shape
    stretch -= (np.vecdot(stretch, shape) / power)[:, None] * shape
    gradient = [amplitude * np.vecdot(column, y) for column in (shift, stretch)]
    pairs = [(shift, shift), (shift, stretch), (stretch, stretch)]
    curvature = [amplitude**2 * np.vecdot(*pair) for pair in pairs]
    return np.stack([amplitude**2 * power, *gradient, *curvature])


def _newton_step(slopes: Array, damping: Array) -> tuple[Array, Array]:
    """The step (2, n), shortened to a trust region, and its predicted gain in R squared."""
    _, g_shift, g_stretch, a, b, c = slopes
    a, c = a + damping, c + damping
    step = np.stack([c * g_shift - b * g_stretch, a * g_stretch - b * g_shift]) / (a * c - b * b)
    step /= np.maximum(1.0, np.maximum(np.abs(step[0]) / 3.0, np.abs(step[1]) / 0.6))
    return step, step[0] * g_shift + step[1] * g_stretch


def _moved(point: Array, step: Array, x: Array) -> Array:
    rate, midpoint = point
    pivot = np.clip(midpoint, x[0], x[-1])
    new_rate = np.clip(rate * (1.0 + step[1]), _FLATTEST / len(x), _STEEPEST)
    new_midpoint = pivot + (rate * (midpoint - pivot) + step[0]) / new_rate
    reach = _FURTHEST / new_rate
    return np.stack([new_rate, np.clip(new_midpoint, x[0] - reach, x[-1] + reach)])
