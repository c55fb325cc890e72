"""A linear read-out of labels, fitted in closed form from running sums."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

RIDGE = 0.01
"""The penalty on the squared weights of standardised units, beside the mean squared error."""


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
