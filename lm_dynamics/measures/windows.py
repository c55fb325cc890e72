"""Word-swap windows: how much a unit changes at each distance after one token is replaced.

Passages are summed in a fixed number of groups, so memory does not depend on how many there are.
Intervals come from leaving out one group at a time (the jackknife).
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import stats

Floats = NDArray[np.floating]

FAINTEST = 1e-5  # a smaller window is float32's rounding, and is left out of the fits
TAIL_FROM = 4  # the time constant's first distance: a Mamba's convolution reaches to 3
_FEWEST_POINTS = 3


class _Line(NamedTuple):
    slope: Floats
    misfit: Floats


@dataclass(frozen=True)
class Windows:
    """The last two axes are the units, and the distances from 0. A constant unit's are NaN."""

    curves: Floats
    resampled: Floats
    """(groups, units, distances): the curves without each group of passages."""
    halves: Floats
    """(2, units, distances): those of the even groups, and of the odd ones."""

    @classmethod
    def of(cls, changes: Floats, spreads: Floats, floor: ArrayLike = 0.0) -> Self:
        """From each group's summed changes (groups, units, distances) and spreads (groups, units).

        A unit is constant unless its spread passes `floor` whichever group is left out.
        """
        change, spread = changes.sum(0), spreads.sum(0)
        spread = np.where((spread - spreads > floor).all(0), spread, np.nan)
        halves = [(changes[n::2].sum(0), spread - spreads[1 - n :: 2].sum(0)) for n in (0, 1)]
        return cls(
            change / spread[:, None],
            (change - changes).clip(0) / (spread - spreads)[..., None],
            np.stack([c / np.where(s > floor, s, np.nan)[:, None] for c, s in halves]),
        )

    def pooled(self, units: ArrayLike | slice = slice(None)) -> Self:
        """The mean window of those units that are not constant, as that of one unit."""
        numbers = np.arange(len(self.curves))[units]  # type: ignore[index]
        live = numbers[np.isfinite(self.curves[numbers, 0])]
        parts = (x[..., live, :] for x in (self.curves, self.resampled, self.halves))
        return type(self)(*(x.sum(-2, keepdims=True) / (len(live) or np.nan) for x in parts))

    def band(self) -> tuple[Floats, Floats]:
        """The ends of the curves' 95% intervals."""
        margin = _margin(self.resampled)
        return (self.curves - margin).clip(0), self.curves + margin

    def table(self) -> pd.DataFrame:
        """A row for each unit: `near`, `far`, `exponent` and `time_constant`, each with `_low` and
        `_high` for its 95% interval, and `peak` and `better_fit`."""
        is_fitted = self.curves > FAINTEST
        values, resampled = (_measures(x, is_fitted) for x in (self.curves, self.resampled))
        columns: dict[str, ArrayLike] = {}
        for name, value in values.items():
            margin = _margin(resampled[name])
            low, high = value - margin, value + margin
            if name == "rate":  # one that does not fall has no time constant, and no upper end
                rates = np.where(value > 0, [value, high, low], np.nan)
                name, (value, low, high) = "time_constant", 1 / np.where(rates > 0, rates, np.nan)
            elif name != "exponent":
                low = low.clip(0)
            columns |= {name: value, f"{name}_low": low, f"{name}_high": high}
        power_law, exponential = misfits(self.curves)
        peak = np.where(is_fitted.any(1), self.curves.argmax(1), np.nan)
        better = np.select(
            [power_law <= exponential, power_law > exponential], ["power_law", "exponential"], ""
        )
        return pd.DataFrame(columns | {"peak": peak, "better_fit": better})


def misfits(curves: Floats) -> tuple[Floats, Floats]:
    """The mean squared error in log of a power law, and of an exponential. Each is (units,)."""
    power_law, exponential = (_line(curves, curves > FAINTEST, power) for power in (True, False))
    return power_law.misfit, exponential.misfit


def far_from(longest: int) -> int:
    return (longest + 1) // 2


def far(curves: Floats) -> Floats:
    """The mean over the second half of the distances."""
    return curves[..., far_from(curves.shape[-1] - 1) :].mean(-1, np.float64)


def _measures(curves: Floats, is_fitted: NDArray[np.bool_]) -> dict[str, Floats]:
    distances = np.arange(curves.shape[-1])
    return {
        "near": curves[..., 1:3].mean(-1, np.float64),
        "far": far(curves),
        "exponent": -_line(curves, is_fitted, is_power=True).slope,
        "rate": -_fit(distances, curves, is_fitted * (distances >= TAIL_FROM)).slope,
    }


def _line(curves: Floats, is_fitted: NDArray[np.bool_], is_power: bool) -> _Line:
    """From distance 1 on, weighted so that each doubling of the distance counts alike."""
    distances = np.arange(1.0, curves.shape[-1])
    x = np.log(distances) if is_power else distances
    return _fit(x, curves[..., 1:], is_fitted[:, 1:] / distances)


def _fit(x: NDArray[np.number], curves: Floats, weights: NDArray[np.generic]) -> _Line:
    """Weighted least squares of each curve's logarithm on `x`. NaN with too few points."""
    shares = weights.astype(np.float64)
    enough = np.count_nonzero(shares, axis=1) >= _FEWEST_POINTS
    shares /= np.where(enough, shares.sum(1), np.nan)[:, None]
    centred = x - (shares @ x)[:, None]
    y = np.log(curves.clip(FAINTEST / 2), dtype=np.float64)
    y -= np.einsum("...ud,ud->...u", y, shares)[..., None]
    variance = (shares * centred**2).sum(1)
    slope = np.einsum("...ud,ud->...u", y, shares * centred) / variance
    return _Line(slope, np.einsum("...ud,...ud,ud->...u", y, y, shares) - slope**2 * variance)


def _margin(resampled: Floats) -> Floats:
    freedom = len(resampled) - 1
    return stats.t.ppf(0.975, freedom) * np.sqrt(freedom * resampled.var(0, np.float64))
