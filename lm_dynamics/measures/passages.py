"""Means over tokens that come in passages, whose tokens are not independent of each other."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from lm_dynamics.measures.statistics import Estimate


def passage_error(values: ArrayLike, passages: ArrayLike) -> float:
    """The cluster-robust standard error of the mean of `values`. NaN for a single passage."""
    x = np.asarray(values, np.float64)
    names, which = np.unique(passages, return_inverse=True)
    if len(names) < 2:
        return np.nan
    residuals = np.bincount(which, x - x.mean())
    return float(np.sqrt(residuals @ residuals * len(names) / (len(names) - 1)) / len(x))


def passage_estimate(values: ArrayLike, passages: ArrayLike) -> Estimate:
    """The mean of `values`, with Student's 95% interval over the passages that they come from."""
    mean = float(np.mean(np.asarray(values, np.float64)))
    margin = stats.t.ppf(0.975, len(np.unique(passages)) - 1) * passage_error(values, passages)
    return Estimate(mean, mean - float(margin), mean + float(margin))
