"""The directions in which a difference of context lasts, and random ones to compare them with.

A direction has a *vector*, whose product with the activations is its coordinate, and a *write*,
which raises that coordinate by 1 and changes no other direction's.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SHRINKAGE = 0.05
BAND = 1.5
"""Principal axes whose variances lie within this factor may stand in for each other."""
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


class Rotations:
    """Random directions whose coordinates have the same covariance as given ones'.

    Each draw is the given directions, turned at random within every band of like principal axes of
    the standardised activations. So holding it also moves the activations about as far. The turns
    form a group, so the given directions are one draw among the others, and their rank is exact.
    """

    def __init__(self, covariance: Tensor) -> None:
        deviation = covariance.diagonal().clamp(min=0).sqrt()
        self._live = deviation > 0
        size = deviation[self._live]
        correlation = covariance[self._live][:, self._live] / torch.outer(size, size)
        variances, axes = torch.linalg.eigh(correlation)
        variances = variances.clamp(min=_NEGLIGIBLE)
        bands = ((variances[-1:] / variances).log() / np.log(BAND)).floor()
        self._bands = bands.unique_consecutive(return_counts=True)[1].tolist()
        # In white coordinates, a product with a vector is the covariance of two coordinates.
        self._of_vectors = size[:, None] * axes * variances.sqrt()
        self._of_writes = axes / variances.sqrt() / size[:, None]

    def draw(
        self, vectors: Tensor, writes: Tensor, count: int, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Two of (directions, width) -> two of (count, directions, width)."""
        white = [vectors[:, self._live] @ self._of_vectors, writes[:, self._live] @ self._of_writes]
        turned = []
        for band in torch.cat(white).T.split(self._bands):
            frame, within = torch.linalg.qr(band)
            random, scale = torch.linalg.qr(
                torch.from_numpy(rng.normal(size=(count, *frame.shape)))
            )
            turned.append(random * scale.diagonal(0, 1, 2).sign()[:, None] @ within)
        drawn = [x.repeat(count, 1, 1) for x in (vectors, writes)]
        white_vectors, white_writes = torch.cat(turned, 1).mT.chunk(2, 1)
        drawn[0][..., self._live] = white_vectors @ self._of_writes.T
        drawn[1][..., self._live] = white_writes @ self._of_vectors.T
        return drawn[0], drawn[1]

    def overlap(self, vectors: Tensor) -> float:
        """The share of these coordinates' variance that a draw's explain, on average.

        Near 1 if they span principal axes that no other is like.
        """
        shares = torch.linalg.qr((vectors[:, self._live] @ self._of_vectors).T)[0].square().sum(1)
        kept = [band.sum() * band.mean() for band in shares.split(self._bands)]
        return float(sum(kept) / shares.sum())
