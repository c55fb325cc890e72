"""Covariances from running sums in float64, and the principal axes and read-outs that they give."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

# A direction with less than this share of the largest variance is float32 rounding error.
_NEGLIGIBLE = 1e-12
_ROWS = 1024  # held in float64 at once
RIDGE = 0.01  # the penalty on standardised units' squared weights, beside the mean squared error


def float64_device(device: torch.device) -> torch.device:
    """A CUDA device itself, and the CPU for any other: Apple's MPS has no float64."""
    return device if device.type == "cuda" else torch.device("cpu")


class RunningCovariance:
    """Sums of x, y and xᵀy in float64, so that memory does not grow with the samples."""

    def __init__(self) -> None:
        self.samples = 0

    def update(self, x: Tensor, y: Tensor) -> None:
        """Add (samples, units) of each view; pass one view twice for its own covariance."""
        device = float64_device(x.device)
        x, y = x.to(device), y.to(device)
        if not self.samples:
            # Sums are taken about the first sample: a large mean then cancels no digits, and a
            # constant unit is exactly zero.
            self._x_origin, self._y_origin = x[0].double().clone(), y[0].double().clone()
            self._x, self._y = torch.zeros_like(self._x_origin), torch.zeros_like(self._y_origin)
            self._xy = torch.outer(self._x, self._y)
        self.samples += len(x)
        for x_rows, y_rows in zip(x.split(_ROWS), y.split(_ROWS), strict=True):
            a, b = x_rows - self._x_origin, y_rows - self._y_origin
            self._x += a.sum(dim=0)
            self._y += b.sum(dim=0)
            self._xy.addmm_(a.T, b)

    def compute(self) -> Tensor:
        """(x's units, y's units), on the CPU."""
        return ((self._xy - torch.outer(self._x, self._y) / self.samples) / self.samples).cpu()


def covariance(x: Tensor, y: Tensor) -> Tensor:
    """Of two whole (samples, units) views, without a float64 copy of either."""
    sums = RunningCovariance()
    sums.update(x, y)
    return sums.compute()


@dataclass(frozen=True)
class PrincipalAxes:
    """The principal directions in which a view varies at all, largest first."""

    variances: Tensor  # (rank,)
    axes: Tensor  # (units, rank)

    @classmethod
    def of(cls, covariance: Tensor) -> Self:
        variances, axes = torch.linalg.eigh(covariance)
        varying = variances > _NEGLIGIBLE * variances[-1].clamp(min=0)
        return cls(variances[varying].flip(0), axes[:, varying].flip(1))

    @property
    def rank(self) -> int:
        return len(self.variances)

    def holding(self, variance: float) -> int:
        """How many leading directions hold this share of the variance."""
        short = self.variances.cumsum(0) < variance * self.variances.sum()
        return min(int(short.sum()) + 1, self.rank)


@dataclass(frozen=True)
class Ridge:
    """Ridge regression onto one-hot labels. The label with the highest output is its guess."""

    mean: Tensor  # (units,)
    weights: Tensor  # (units, labels)
    shares: Tensor  # (labels,)

    @classmethod
    def fit(cls, mean: Tensor, covariance: Tensor, sums: Tensor, shares: Tensor) -> Self:
        """`sums` is each label's sum of states over the number of samples: (labels, units)."""
        variances = covariance.diagonal()
        scale = torch.where(variances > 0, variances.rsqrt(), 0.0)[:, None]
        penalised = scale * covariance * scale.T
        penalised.diagonal().add_(RIDGE)
        cross = scale * (sums.T - torch.outer(mean, shares))
        return cls(mean, scale * torch.linalg.solve(penalised, cross), shares)

    def __call__(self, x: Tensor) -> Tensor:
        """(samples, units) -> (samples, labels)."""
        return torch.addmm(self.shares, x - self.mean, self.weights)
