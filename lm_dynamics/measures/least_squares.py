"""The best logistic curve through each of many curves at once.

Y(x) = L / (1 + exp(-k (x - x0))) + d. L and d are linear given k and x0, so only those two are
searched: on a grid, then by damped Gauss-Newton steps. Negating k gives the same curves, so the
search keeps to rate = -k > 0, and a fit falls if L is positive.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

# A step, a line and an exponential are all limits of the logistic, and often the best fit.
# These bounds stop the search where the curve can no longer be told from its limit.
_STEEPEST = 40.0
_FLATTEST = 0.01  # logits across the whole window
_FURTHEST = 12.0  # logits from the midpoint to the window
_CONVERGED = 1e-12  # gain in R squared
_ROWS = 1024  # fitted together; few enough to stay in the processor's cache


class Logistic(NamedTuple):
    """One value per curve."""

    L: Array
    k: Array
    x0: Array
    d: Array
    r_squared: Array


def sigmoid(rate: Array, midpoint: Array, x: Array) -> Array:
    """Falls from 1 to 0 around `midpoint`. (n,), (n,), (positions,) -> (n, positions)."""
    logits = (x - midpoint[:, None]) * rate[:, None]
    np.exp(np.minimum(logits, 200.0, out=logits), out=logits)
    logits += 1.0
    return np.reciprocal(logits, out=logits)


def fit_logistic(curves: Array, first: int, near: Logistic | None = None) -> Logistic:
    """Least squares for finite, non-constant `curves` (n, positions) that begin at x = `first`.

    `near` holds the fits of similar curves. The search then starts there and takes few steps,
    which is exact enough for a bootstrap percentile.
    """
    x = np.arange(first, first + curves.shape[1], dtype=np.float64)
    mean = curves.mean(1)
    centred = curves - mean[:, None]
    scale = np.linalg.norm(centred, axis=1)
    y = centred / scale[:, None]
    found = [
        _search(y[n], x) if near is None else _refine(y[n], x, np.stack([-near.k[n], near.x0[n]]))
        for n in np.split(np.arange(len(y)), range(_ROWS, len(y), _ROWS))
    ]
    rate, midpoint, r_squared = np.concatenate(found, axis=1)
    shape = sigmoid(rate, midpoint, x)
    level = shape.mean(1)
    shape -= level[:, None]
    amplitude = np.vecdot(shape, centred) / np.vecdot(shape, shape)
    return Logistic(amplitude, -rate, midpoint, mean - amplitude * level, r_squared)


@lru_cache(maxsize=4)
def _grid(first: float, last: float) -> tuple[Array, NDArray[np.float32]]:
    """Rates and midpoints (2, n) by rising rate, and their centred shapes of length 1."""
    x = np.arange(first, last + 1)
    points = [
        (rate, midpoint)
        for rate in np.geomspace(0.5 / len(x), 6.0, 24)
        for midpoint in np.arange(first - 4 / rate, last + 4 / rate, max(0.5, 0.4 / rate))
    ]
    rate, midpoint = grid = np.array(points).T
    shapes = sigmoid(rate, midpoint, x)
    shapes -= shapes.mean(1, keepdims=True)
    return grid, (shapes / np.linalg.norm(shapes, axis=1, keepdims=True)).astype(np.float32)


def _grid_starts(y: Array, x: Array, bands: int) -> list[Array]:
    """The best grid point (2, n) in each of `bands` ranges of steepness."""
    grid, shapes = _grid(x[0], x[-1])
    match = y.astype(np.float32) @ shapes.T
    np.abs(match, out=match)
    parts = zip(np.array_split(grid, bands, 1), np.array_split(match, bands, 1), strict=True)
    return [points[:, fit.argmax(1)] for points, fit in parts]


def _search(y: Array, x: Array) -> Array:
    """Rate, midpoint and R squared (3, n) for centred curves of length 1."""
    starts = _grid_starts(y, x, bands=8)
    found = _descend(np.tile(y, (len(starts), 1)), x, np.hstack(starts), steps=80)
    found = found.reshape(3, len(starts), len(y))
    return found[:, found[2].argmax(0), np.arange(len(y))]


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
    shape = sigmoid(rate, midpoint, x)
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
    return np.stack(
        [amplitude**2 * power, *gradient, *(amplitude**2 * np.vecdot(*p) for p in pairs)]
    )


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
