"""Whether a model has learned something, and since when.

Each measure has one rule here, which a run's findings, its timeline, the gates, the claims and the
questions all use. A gain is clear only if it beats both the first snapshot and the measure's own
controls.
"""

from dataclasses import dataclass
from math import hypot, inf, nan

import numpy as np
import pandas as pd

from lm_dynamics.core.findings import Course
from lm_dynamics.core.metrics import READOUT, READOUT_ERROR
from lm_dynamics.core.results import Tables

LEAST_GAIN = 0.02  # a smaller rise, or lead over a control, is not called one
_LEAST_IN_LOSS = 0.1  # nats
CORRELATION, FIXED_RANK = "gradient_frequency_correlation", "fixed_rank_cca"
_ERRORS = 3  # for a correlation: the highest of twenty probes often passes two by chance


def peak_step(curve: pd.Series) -> int:
    return int(curve.index[int(curve.argmax())])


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


def _outgrows(curve: pd.Series, control: pd.Series) -> bool:
    """A control that was not measured is not beaten."""
    return rise(curve - control.reindex(curve.index)).clear


def readout_gain(run: Tables, group: str) -> Gain:
    """It must lead step 0, the commonest label and permuted labels, and gain more than those."""
    curve, errors = run.top_curve(READOUT, group), run.top_curve(READOUT_ERROR, group)
    if len(curve) < 2 or 0 not in curve:
        return Gain(curve, False)
    majority, permuted = (run.top_curve(READOUT, group, name) for name in ("majority", "permuted"))
    baseline = max([curve[0], *majority, *permuted.tail(1)])
    error = hypot(*(errors.get(step, inf) for step in (0, curve.index[-1])))
    leads = bool(curve.iloc[-1] - baseline > max(2 * error, LEAST_GAIN))
    return Gain(curve, leads and _outgrows(curve, permuted))


def _leads(run: Tables, tagger: str, metric: str, control: str) -> bool:
    """Whether similarity, at its peak, lies above this control."""
    curve = run.top_curve(metric, tagger)
    level = run.top_curve(metric, tagger, control).get(peak_step(curve), nan)
    return bool(curve.max() - level > LEAST_GAIN)


def similarity_rise(run: Tables, tagger: str, metric: str = FIXED_RANK) -> Gain:
    """Whether the curve rises to a peak above chance, and by more than either control does.

    That is all that the paper claims of it. It takes `similarity_gain` to call it learning.
    """
    curve = to_peak(run.top_curve(metric, tagger))
    controls = (run.top_curve(metric, tagger, name) for name in ("untrained", "misaligned"))
    rises = rise(curve).clear and all(_outgrows(curve, control) for control in controls)
    return Gain(curve, rises and _leads(run, tagger, metric, "misaligned"))


def similarity_gain(run: Tables, tagger: str) -> Gain:
    """A rise after which the layer is more like the tagger than like an untrained one."""
    risen = similarity_rise(run, tagger)
    return Gain(risen.curve, risen.clear and _leads(run, tagger, FIXED_RANK, "untrained"))


def correlation_signs(run: Tables, group: str = "all") -> pd.DataFrame:
    """By step, the sign of the correlation of gradient concentration with frequency, or 0.

    In `correlated` it lies beyond zero, and beyond the first snapshot's if there are several. In
    `clear` it lies beyond that of the decoder's rows as well.
    """
    rho, rows = (run.top_curve(CORRELATION, group, name) for name in ("", "decoder_row"))
    types = run.top_curve(f"{CORRELATION}_types", group).reindex(rho.index)
    margin, sign = _ERRORS / np.sqrt((types - 3).clip(lower=1)), np.sign(rho)

    def is_beyond(other: pd.Series | float) -> pd.Series:
        return sign * (rho - other) > 2**0.5 * margin

    correlated = rho.abs() > margin
    if len(rho) > 1:
        correlated &= is_beyond(rho.iloc[0])
    clear = correlated & is_beyond(rows.reindex(rho.index))
    return pd.DataFrame({"correlated": sign * correlated, "clear": sign * clear})


def correlation_gain(run: Tables) -> Gain:
    curve = to_peak(run.top_curve(CORRELATION, "all"))
    return Gain(
        curve, len(curve) > 1 and bool(correlation_signs(run)["clear"][peak_step(curve)] > 0)
    )
