"""The agreement that a model must reach before the study asks when or how it was learned."""

import pandas as pd

from lm_dynamics.analyses.pairs.control import against_control
from lm_dynamics.analyses.pairs.tables import PAIRS
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline.claims import Followed, Gate, Measured
from lm_dynamics.report.gains import rise

_LEARNED = 0.6  # accuracy, where chance is a half
DISTRACTED_TASK = "attractor"


def _agreement(name: str, where: str, task: str, *conditions: str) -> tuple[Gate, Followed]:
    """On a task of the built-in pairs. Both numbers count alike, so a preference scores a half."""

    def accuracy(run: Tables) -> pd.Series:
        rows = run.rows(PAIRS, "accuracy", task=task)
        by_step = rows[rows["condition"].isin(conditions)].groupby("step")["accuracy"]
        return by_step.mean()[by_step.count() == len(conditions)]

    def measure(run: Tables) -> Measured | None:
        return Measured(curve.iloc[-1], 0.5) if len(curve := accuracy(run)) else None

    def is_met(run: Tables, last: Measured) -> bool:
        return bool(last.value >= _LEARNED and against_control(run, task)["clear"].iloc[-1])

    gate = Gate(name, f"agreement {where} at {_LEARNED:.0%} or more", measure, is_met)
    return gate, Followed(f"agreement {where}", accuracy, lambda r: rise(accuracy(r)).reached(0.5))


SIMPLE, _simple = _agreement(
    "gate-simple", "with an adjacent subject", "simple", "singular", "plural"
)
DISTRACTED, _distracted = _agreement(
    "gate-distractor", "across a distractor", DISTRACTED_TASK, "singular_plural", "plural_singular"
)
PARTS = [SIMPLE, DISTRACTED, _simple, _distracted]
