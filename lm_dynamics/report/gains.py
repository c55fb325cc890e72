"""Whether a model has learned something, and since when.

Each measure has one rule, in its analysis's folder, which its findings, the timeline and the study
all use. A gain is clear only if it beats both the first snapshot and the measure's own controls.
"""

from dataclasses import dataclass
from math import inf, nan

import numpy as np
import pandas as pd

from lm_dynamics.core.findings import Course

LEAST_GAIN = 0.02  # a smaller rise, or lead over a control, is not called one
_LEAST_IN_LOSS = 0.1  # nats


def peak_step(curve: pd.Series) -> int:
    return int(curve.index[int(curve.argmax())])


def last_value(curve: pd.Series) -> float:
    return float(curve.iloc[-1]) if len(curve) else nan


def to_peak(curve: pd.Series) -> pd.Series:
    return curve.iloc[: int(curve.argmax()) + 1] if len(curve) else curve


@dataclass(frozen=True)
class Gain:
    """A measure by step, from its first snapshot to the one at which it is judged."""

    curve: pd.Series
    clear: bool

    def reached(self, share: float = 0.9) -> float:
        """The step from which it keeps this share of its gain, or NaN without a clear gain.

        It is straight between snapshots. An early peak that passes does not count, since
        activations collapse for a while early in training.
        """
        if not self.clear or not inf > self.curve.iloc[-1] > self.curve.iloc[0]:
            return nan
        gains = self.curve.to_numpy(float) - self.curve.iloc[0]
        goal = share * gains[-1]
        before = int(np.flatnonzero(gains < goal)[-1])
        around = slice(before, before + 2)
        return float(np.interp(goal, gains[around], self.curve.index[around]))

    @property
    def step(self) -> int | None:
        """The first snapshot from which it keeps 90% of its gain, if that is clear."""
        later = self.curve.index[self.curve.index >= self.reached() - 1e-6]
        return int(later[0]) if len(later) else None


def rise(curve: pd.Series, least: float = LEAST_GAIN) -> Gain:
    """For a measure whose only control is its first snapshot."""
    return Gain(curve, len(curve) > 1 and bool(curve.iloc[-1] - curve.iloc[0] > least))


def loss_course(name: str, loss: pd.Series) -> Course:
    return Course(name, loss, rise(-loss, _LEAST_IN_LOSS).step, sign=-1)


def outgrows(curve: pd.Series, control: pd.Series) -> bool:
    """A control that was not measured is not beaten."""
    return rise(curve - control.reindex(curve.index)).clear
