"""Whether and when a model comes to recall its context, for Q6e."""

from lm_dynamics.analyses.recall.report import recall_gain
from lm_dynamics.analyses.recall.tables import CONTROL, GAIN
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline.claims import Followed, Gate, Measured
from lm_dynamics.report.gains import last_value


def _last_gain(run: Tables) -> Measured | None:
    curve, control = run.curve(GAIN), run.curve(GAIN, control=CONTROL)
    return (
        Measured(last_value(curve), last_value(control)) if 0 in curve and len(curve) > 1 else None
    )


RECALL = Gate(
    "gate-recall",
    "a clear gain in nats on reading random tokens again",
    _last_gain,
    lambda run, _: recall_gain(run).clear,
)
PARTS = [
    RECALL,
    Followed(
        "recall",
        lambda run: run.curve(GAIN),
        lambda run: recall_gain(run).reached(0.5),
        RECALL.name,
    ),
]
