"""The similarity of two views of the same samples: SVCCA, fixed-rank CCA, PWCCA and linear CKA."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lm_dynamics.core.errors import DataError, SettingError
from lm_dynamics.measures.covariance import PrincipalAxes, covariance


class ViewPair:
    """Two views, known by their directions and cross-covariance.

    Every score lies between 0 and 1, and is NaN if a view does not vary at all.
    """

    def __init__(self, x: PrincipalAxes, y: PrincipalAxes, cross: Tensor, samples: int) -> None:
        # Centred samples span n - 1 dimensions; subspaces with more between them intersect.
        if x.rank + y.rank >= samples:
            raise DataError(
                f"{samples:,} samples are too few to compare views of rank {x.rank} and {y.rank}: "
                "even noise would correlate perfectly.\nPass (samples, units) arrays with many "
                "more samples than units; 100 for each unit is a good number."
            )
        self._x, self._y = x, y
        self._cross = x.axes.T @ cross @ y.axes  # (x's rank, y's rank)
        self._whitened = self._cross / torch.outer(x.variances, y.variances).sqrt()

    def svcca(self, variance: float) -> float:
        """Mean canonical correlation of the directions that hold this share of each variance."""
        return self._mean_correlation(self._x.holding(variance), self._y.holding(variance))

    def fixed_rank_cca(self, rank: int) -> float:
        """Mean canonical correlation of each view's `rank` leading directions, or all it has."""
        return self._mean_correlation(rank, rank)

    def pwcca(self) -> float:
        """Canonical correlations, each weighted by how much of x's units its variate carries."""
        if not self._whitened.numel():
            return math.nan
        variates, correlations, _ = torch.linalg.svd(self._whitened, full_matrices=False)
        loadings = (self._x.axes * self._x.variances.sqrt()) @ variates  # (x's units, variates)
        weights = loadings.abs().sum(dim=0)
        return float(weights @ correlations.clamp(max=1) / weights.sum())

    def cka(self) -> float:
        """Linear centred kernel alignment."""
        scale = self._x.variances.norm() * self._y.variances.norm()
        return float((self._cross.square().sum() / scale).clamp(max=1))

    def _mean_correlation(self, x_directions: int, y_directions: int) -> float:
        correlations = torch.linalg.svdvals(self._whitened[:x_directions, :y_directions])
        return float(correlations.clamp(max=1).mean())


def svcca(x: Tensor | ArrayLike, y: Tensor | ArrayLike, variance: float = 0.99) -> float:
    """The mean canonical correlation of two (samples, units) views, from 0 to 1.

    Each view is centred and cut to the leading principal directions that hold `variance` of its
    variance; 1 keeps all, which is plain CCA. NaN if a view does not vary at all.

    >>> x = np.random.default_rng(0).normal(size=(500, 4))
    >>> round(svcca(x, 2 * x[:, ::-1] + 1), 6)
    1.0
    """
    if isinstance(variance, bool) or not 0 < variance <= 1:
        raise SettingError(f"variance is a share, above 0 and at most 1, but got {variance}.")
    first, second = _as_view(x, "x"), _as_view(y, "y")
    if len(first) != len(second):
        raise DataError(
            f"x has {len(first):,} samples and y has {len(second):,}.\n"
            "Pass (samples, units) arrays whose rows are the same samples."
        )
    x_axes, y_axes = (PrincipalAxes.of(covariance(view, view)) for view in (first, second))
    return ViewPair(x_axes, y_axes, covariance(first, second), len(first)).svcca(variance)


def _as_view(values: Tensor | ArrayLike, name: str) -> Tensor:
    if not isinstance(values, Tensor):
        values = torch.from_numpy(np.array(values, dtype=np.float64))
    if values.ndim != 2 or len(values) < 2 or not values.numel():
        raise DataError(
            f"{name} has shape {tuple(values.shape)}, but a view is (samples, units), "
            "with many more samples than units."
        )
    if not values.isfinite().all():
        raise DataError(f"{name} holds NaN or infinite values. Leave those samples out.")
    return values.detach()
