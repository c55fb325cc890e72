"""Intervals, effect sizes and tests. Whatever the data leave undefined is NaN."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

SMALL_COST = float(np.log(1.01))  # nats a token: 1% in perplexity
ALPHA = 0.05


class Estimate(NamedTuple):
    """A mean and its 95% interval."""

    mean: float
    low: float
    high: float


class Correlation(NamedTuple):
    """Pearson's r over `n` pairs with its 95% interval and two-sided p, and Spearman's."""

    n: int
    r: float = np.nan
    ci_low: float = np.nan
    ci_high: float = np.nan
    p: float = np.nan
    spearman: float = np.nan


class Contrast(NamedTuple):
    """Student's unpaired t with its two-sided p, and Cohen's d with the pooled deviation."""

    t: float = np.nan
    p: float = np.nan
    cohens_d: float = np.nan


def estimate(values: ArrayLike) -> Estimate:
    """The mean of the finite values, with Student's interval."""
    x = _finite(values)
    if len(x) < 2:
        return Estimate(float(x[0]) if len(x) else np.nan, np.nan, np.nan)
    margin = stats.t.ppf(0.975, len(x) - 1) * x.std(ddof=1) / np.sqrt(len(x))
    return Estimate(float(x.mean()), float(x.mean() - margin), float(x.mean() + margin))


def share_lost(intact: NDArray[np.float64], left: NDArray[np.float64]) -> Estimate:
    """Of a positive mean gain, from paired values. The interval is the delta method's."""
    gain = intact.mean() if intact.mean() > 0 else np.nan
    share = float(1 - left.mean() / gain)
    margin = estimate((left - (1 - share) * intact) / gain).high  # their mean is 0
    return Estimate(share, share - margin, share + margin)


def passage_error(values: ArrayLike, passages: ArrayLike) -> float:
    """The standard error of a mean over tokens, clustered by their passages. NaN for only one."""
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


def estimate_difference(first: ArrayLike, second: ArrayLike) -> Estimate:
    """The first mean less the second, of independent samples, with Welch's interval."""
    a, b = _finite(first), _finite(second)
    difference = estimate(a).mean - estimate(b).mean
    if min(len(a), len(b)) < 2:
        return Estimate(difference, np.nan, np.nan)
    if np.ptp(a) == np.ptp(b) == 0:
        return Estimate(difference, difference, difference)
    return Estimate(difference, *map(float, _t_test(a, b, equal_var=False).confidence_interval()))


def correlate(first: ArrayLike, second: ArrayLike) -> Correlation:
    """Correlate the pairs in which both values are finite."""
    pairs = np.array([first, second], dtype=np.float64)
    x, y = pairs = pairs[:, np.isfinite(pairs).all(0)]
    if len(x) < 4 or (np.ptp(pairs, axis=1) <= 1e-9 * np.abs(pairs).max(1)).any():
        return Correlation(len(x))
    r, p = pearson = stats.pearsonr(x, y)
    rho = stats.spearmanr(x, y).statistic
    return Correlation(len(x), *map(float, (r, *pearson.confidence_interval(), p, rho)))


def contrast(first: ArrayLike, second: ArrayLike) -> Contrast:
    """t and d are positive if `first` has the larger mean."""
    a, b = _finite(first), _finite(second)
    if min(len(a), len(b)) < 2 or np.ptp(a) == np.ptp(b) == 0:
        return Contrast()
    t, p = _t_test(a, b, equal_var=True)
    return Contrast(float(t), float(p), float(t * np.sqrt(1 / len(a) + 1 / len(b))))


def rank_p(observed: float, null: ArrayLike) -> float:
    """How often chance gives `observed` or more, counting the observation as one of the draws."""
    draws = np.asarray(null)
    return float((1 + (draws >= observed).sum()) / (1 + len(draws)))


def _t_test(a: NDArray[np.float64], b: NDArray[np.float64], equal_var: bool) -> Any:
    # SciPy warns of lost precision if one sample is constant, although its result is right.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return stats.ttest_ind(a, b, equal_var=equal_var)


def holds_since(steps: ArrayLike, holds: ArrayLike) -> int | None:
    """The first of the rising `steps` from which `holds` is true to the end."""
    lasting = np.logical_and.accumulate(np.asarray(holds, bool)[::-1])[::-1]
    return int(np.asarray(steps)[lasting][0]) if lasting.any() else None


def _finite(values: ArrayLike) -> NDArray[np.float64]:
    x = np.asarray(values, dtype=np.float64)
    return x[np.isfinite(x)]


def priority_sample(
    weights: NDArray[np.float64], certain: NDArray[np.int64], size: int, rng: np.random.Generator
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """`size` indices in rising order, and the log-probability that each had of being drawn.

    Priority sampling (Duffield, Lund & Thorup 2007) draws a set of fixed size without replacement,
    and gives the inclusion probabilities that make a sum over that set unbiased.
    """
    if size >= len(weights):
        return np.arange(len(weights)), np.zeros(len(weights), np.float32)
    weights = weights.copy()
    weights[certain] = np.inf
    priority = weights / (1 - rng.random(len(weights)))
    order = np.argpartition(-priority, size)
    chosen, threshold = np.sort(order[:size]), priority[order[size]]
    return chosen, np.log(np.minimum(1, weights[chosen] / threshold), dtype=np.float32)
