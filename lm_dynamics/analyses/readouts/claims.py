"""When a read-out has gained, and the gate that asks this of topic."""

from math import hypot, inf

import pandas as pd

from lm_dynamics.analyses.readouts.tables import READOUT, READOUT_ERROR
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline.claims import Followed, Gate, Measured
from lm_dynamics.report.gains import LEAST_GAIN, Gain, outgrows


def readout_gain(run: Tables, group: str) -> Gain:
    """It must lead step 0, the commonest label and permuted labels, and gain more than those."""
    curve, errors = run.top_curve(READOUT, group), run.top_curve(READOUT_ERROR, group)
    if len(curve) < 2 or 0 not in curve:
        return Gain(curve, False)
    majority, permuted = (run.top_curve(READOUT, group, name) for name in ("majority", "permuted"))
    baseline = max([curve[0], *majority, *permuted.tail(1)])
    error = hypot(*(errors.get(step, inf) for step in (0, curve.index[-1])))
    leads = bool(curve.iloc[-1] - baseline > max(2 * error, LEAST_GAIN))
    return Gain(curve, leads and outgrows(curve, permuted))


def _topic_readout(run: Tables) -> pd.Series:
    return run.top_curve(READOUT, "topic")


def _topic_gain(run: Tables) -> Measured | None:
    curve = _topic_readout(run)
    return Measured(curve.iloc[-1], curve[0]) if len(curve) > 1 and 0 in curve.index else None


TOPIC = Gate(
    "gate-topic",
    "a topic read-out clearly above step 0's",
    _topic_gain,
    lambda run, _: readout_gain(run, "topic").clear,
)
PARTS = [
    TOPIC,
    Followed("topic read-out", _topic_readout, lambda run: readout_gain(run, "topic").reached(0.5)),
]
