"""What some predictors add to a linear model of reading times, on words that it has not seen."""

import numpy as np
from numpy.typing import NDArray

from lm_dynamics.analyses.reading.tables import FOLDS, SPILLOVER
from lm_dynamics.measures.statistics import Estimate

Floats = NDArray[np.float64]
_RESAMPLES = 2000
_RANK = 1e-9  # a character model's number of tokens repeats the length


def lagged(*columns: Floats) -> Floats:
    """(words, 4 for each column): its value at the word, and at each of the three before."""
    return np.column_stack([np.roll(x, lag) for x in columns for lag in range(SPILLOVER + 1)])


class Regression:
    """Whole texts are held out and resampled or, if there are under ten, contiguous blocks."""

    def __init__(self, times: Floats, texts: NDArray[np.int64]) -> None:
        self._times, (names, self._parts) = times, np.unique(texts, return_inverse=True)
        if len(names) < FOLDS:
            self._parts = np.arange(len(times)) * FOLDS // len(times)

    def log_likelihoods(self, *predictors: Floats) -> Floats:
        """Each word's, under the Gaussian that was fitted without its fold."""
        design, scores = _design(predictors), np.empty(len(self._times))
        for fold in range(FOLDS):
            held = self._parts % FOLDS == fold
            weights = np.linalg.lstsq(design[~held], self._times[~held], _RANK)[0]
            squares = (self._times - design @ weights) ** 2
            variance = max(squares[~held].mean(), 1e-12 * self._times.var())
            scores[held] = -(np.log(2 * np.pi * variance) + squares[held] / variance) / 2
        return scores

    def slopes(self, *predictors: Floats) -> Floats:
        """Of the fit to all words."""
        return np.linalg.lstsq(_design(predictors), self._times, _RANK)[0][1:].astype(float)

    def estimate(self, values: Floats) -> Estimate:
        """The mean over words. Every call resamples alike."""
        sums, sizes = np.bincount(self._parts, values), np.bincount(self._parts)
        rng = np.random.default_rng(0)
        draws = (rng.integers(len(sums), size=(100, len(sums))) for _ in range(_RESAMPLES // 100))
        means = np.concatenate([sums[drawn].sum(1) / sizes[drawn].sum(1) for drawn in draws])
        return Estimate(float(values.mean()), *map(float, np.quantile(means, [0.025, 0.975])))


def _design(predictors: tuple[Floats, ...]) -> Floats:
    columns = np.column_stack(predictors)
    return np.column_stack([np.ones(len(columns)), columns - columns.mean(0)])
