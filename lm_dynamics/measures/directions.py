"""The directions in which a difference of context lasts, and random ones to compare them with.

A direction has a *vector*, whose product with the activations is its coordinate, and a *write*,
which raises that coordinate by 1 and changes no other direction's.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SHRINKAGE = 0.05
_NEGLIGIBLE = 1e-8  # an axis with less of the scaled variance than this holds only rounding


def slow_directions(before: Tensor, after: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors and the writes, from the slowest to the fastest: two of (rank, width).

    `before` and `after` are the differences' second moments on either side of the onset. Only the
    `live` dimensions count, and only the axes along which something differs before the onset:
    any other would seem to forget at once, or never.
    """
    size = before.diagonal()[live].sqrt()
    before, after = (x[live][:, live] / torch.outer(size, size) for x in (before, after))
    variances, axes = torch.linalg.eigh(before)
    differs = variances > _NEGLIGIBLE
    axes, roots = axes[:, differs], ((1 - SHRINKAGE) * variances[differs] + SHRINKAGE).sqrt()
    whitening = axes / roots
    turn = torch.linalg.eigh(whitening.T @ after @ whitening)[1].flip(1)
    turn *= ((axes * roots @ turn) ** 3).sum(0).sign().add(0.5).sign()  # the solver's is arbitrary
    vectors, writes = before.new_zeros(2, len(turn), len(live))
    vectors[:, live], writes[:, live] = (whitening @ turn).T / size, (axes * roots @ turn).T * size
    return vectors, writes


def area_by_trial(curves: NDArray[np.float64], onset: int) -> NDArray[np.float64]:
    """Each trial's part in each unit's area, by the delta method. Their mean is the area.

    (trials, units, positions) -> (trials, units). NaN if nothing differs before the onset.
    """
    before, after = curves[..., :onset].mean(2), curves[..., onset:].mean(2)
    level = np.where(before.any(0), before.mean(0), np.nan)
    area = after.mean(0) / level
    return area + (after - area * before) / level


class Reflections:
    """Random directions that have the variance of given ones, along every principal axis.

    Each is the given one, reflected along a random half of the standardised activations' axes.
    Reflections form a group, so the given direction is one draw among them, and its rank is exact.
    """

    def __init__(self, covariance: Tensor) -> None:
        deviation = covariance.diagonal().clamp(min=0).sqrt()
        self._live = deviation > 0
        self._size = deviation[self._live]
        correlation = covariance[self._live][:, self._live] / torch.outer(self._size, self._size)
        self._variances, self._axes = torch.linalg.eigh(correlation)

    def signs(self, count: int, rng: np.random.Generator) -> Tensor:
        """(draws, axes)."""
        return torch.from_numpy(rng.choice([-1.0, 1.0], (count, len(self._axes))))

    def of(self, vectors: Tensor, writes: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
        """Two of (directions, width) -> two of (draws, directions, width)."""

        def reflected(x: Tensor, scale: Tensor) -> Tensor:
            along = x[:, self._live] * scale @ self._axes
            copies = x.repeat(len(signs), 1, 1)
            copies[..., self._live] = along * signs[:, None] @ self._axes.T / scale
            return copies

        return reflected(vectors, self._size), reflected(writes, 1 / self._size)

    def overlap(self, vectors: Tensor) -> float:
        """The share of these coordinates' variance that their reflections' explain, on average.

        Near 1 if they span principal axes, since no other direction then has their variance.
        """
        along = vectors[:, self._live] * self._size @ self._axes * self._variances.clamp(0).sqrt()
        shares = torch.linalg.qr(along.T)[0].square().sum(1)
        return float(shares.square().sum() / shares.sum())
