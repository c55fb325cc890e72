"""Whether a model has learned something, and since when.

Each measure has one rule, in its analysis's folder, which its findings, the timeline and the study
all use. A gain is clear only if it beats both the first snapshot and the measure's own controls.
Between two probed steps, a curve is taken to be a straight line.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf, log2, nan

import numpy as np
import pandas as pd

from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Course, Finding, Lead
from lm_dynamics.pipeline.claims import Measured, Statistic

LEAST_GAIN = 0.02  # a smaller rise, or lead over a control, is not called one
_LEAST_IN_LOSS = 0.1  # nats a token
UNLEARNED = " The model makes no use of the order of tokens, though, so this may be chance."
LATE = (0.5, 1)  # a stretch of a run
_FEWEST_PROBES = 3  # in a curve, and in that stretch
Number = Callable[[pd.Series], float]
_Rule = Callable[[Tables, str, str], "Gain"]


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


def over_control(
    curve: pd.Series,
    control: pd.Series | float,
    margin: pd.Series | float = 0.0,
    least: float = LEAST_GAIN,
) -> Gain:
    """Clear if the curve ends above both step 0 and its control, by `margin` and by `least`.

    `margin` is what chance could give, such as two standard errors. It and `control` are numbers
    or curves, and one that was not measured is not beaten. To date a peak, pass `to_peak(curve)`.
    """
    if len(curve) < 2 or curve.index[0] != 0:
        return Gain(curve, False)
    last = curve.index[-1]
    level, error = (x.get(last, nan) if isinstance(x, pd.Series) else x for x in (control, margin))
    lead = curve.iloc[-1] - np.maximum(curve.iloc[0], level)
    return Gain(curve, bool(lead > np.maximum(error, least)))


def prominence(results: Tables, clear: bool) -> Lead | None:
    """A probe's main finding opens a report that asked for probes, and else only if it is clear."""
    if results.config.get("analysis", {}).get("probe"):
        return Lead.USUAL
    return Lead.SPARE if clear else None


def loss_course(name: str, loss: pd.Series) -> Course:
    return Course(name, loss, rise(-loss, _LEAST_IN_LOSS).step, sign=-1)


def has_learned(results: Tables) -> bool:
    """False if an analysed model makes no use of the order of tokens, or a run's loss never fell.

    Two untrained models can differ by more than any fixed margin, and one in twenty passes a test.
    """
    if (gain := results.about.order_gain) is not None:
        return gain >= _LEAST_IN_LOSS
    loss = results.curve("train_loss")
    return len(loss) < 2 or bool(loss.iloc[0] - loss.min() > _LEAST_IN_LOSS)


def outgrows(curve: pd.Series, control: pd.Series) -> bool:
    """A control that was not measured is not beaten."""
    return rise(curve - control.reindex(curve.index)).clear


def at(curve: pd.Series, step: float) -> float:
    """NaN outside the steps that were probed."""
    return float(np.interp(step, curve.index, curve, left=nan, right=nan)) if len(curve) else nan


def late_rise(curve: pd.Series) -> float:
    """How far a line fitted to the late probes rises through that stretch."""
    end = curve.index[-1]
    late = curve[curve.index >= LATE[0] * end]
    if len(late) < _FEWEST_PROBES:
        return nan
    return float(np.polyfit(late.index, late, 1)[0] * (1 - LATE[0]) * end)


def whole_curve(run: Tables, metric: str, group: str, control: str = "") -> pd.Series | None:
    """None unless it follows a finished run from its start."""
    curve = run.top_curve(metric, group, control)
    whole = run.training_finished and 0 in curve.index
    return curve if whole and len(curve) >= _FEWEST_PROBES else None


def statistic_of(number: Number, metric: str, group: str, *controls: str) -> Statistic:
    """`number` of a curve, and the largest of its controls'."""

    def measure(run: Tables) -> Measured | None:
        curve, *others = (whole_curve(run, metric, group, name) for name in ("", *controls))
        if curve is None:
            return None
        largest = np.max([nan if other is None else number(other) for other in others])
        return Measured(number(curve), float(largest))

    return measure


def at_peak(
    number: Callable[[pd.Series, int], float], metric: str, group: str, *controls: str
) -> Statistic:
    """As `statistic_of`, but `number` also gets the step at which the real curve peaks."""

    def measure(run: Tables) -> Measured | None:
        real = run.top_curve(metric, group)
        return statistic_of(lambda c: number(c, peak_step(real)), metric, group, *controls)(run)

    return measure


def order_of(
    metric: str, groups: tuple[str, str], control: str, rule: _Rule | None = None
) -> Statistic:
    """How many doublings of the steps the second group's curve lags behind the first's.

    Each is dated by its rise to its peak, and a real one by `rule(run, group, metric)` if given.
    """

    def doublings(run: Tables, control: str) -> float | None:
        steps = []
        for group in groups:
            if (curve := whole_curve(run, metric, group, control)) is None:
                return None
            gain = rule(run, group, metric) if rule and not control else rise(to_peak(curve))
            steps.append(gain.reached())
        return log2(steps[1] / steps[0])

    def measure(run: Tables) -> Measured | None:
        real, controlled = doublings(run, ""), doublings(run, control)
        return None if real is None else Measured(real, nan if controlled is None else controlled)

    return measure


def doubt_if_unlearned(finding: Finding, results: Tables) -> Finding:
    """A model that has not learned has no clear finding, and the sentence says why."""
    if finding.clear and not has_learned(results):
        return replace(finding, sentence=finding.sentence + UNLEARNED, clear=False)
    return finding
