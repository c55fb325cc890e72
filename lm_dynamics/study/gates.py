"""What a model must reach before a claim or a question can be tested on it.

A gate that a folder cannot speak to, as with someone else's checkpoint, is left open.
"""

from math import nan

import pandas as pd

from lm_dynamics.analyses.pairs.control import clear_since
from lm_dynamics.analyses.pairs.tables import PAIRS
from lm_dynamics.analyses.readouts.claims import readout_gain
from lm_dynamics.analyses.readouts.tables import READOUT
from lm_dynamics.analyses.timescales.maps import layer_row
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline.claims import NGRAM, Gate, Measured

LEAST_LONG = 0.01  # a share of a layer's units
LEARNED = 0.6  # accuracy on minimal pairs, where chance is a half
# A task of the built-in pairs, with some of its conditions.
SIMPLE = "simple", ("singular", "plural")
DISTRACTED = "attractor", ("singular_plural", "plural_singular")
PairKind = tuple[str, tuple[str, ...]]


def agreement(run: Tables, kind: PairKind) -> pd.Series:
    """Accuracy by step. Both numbers count alike, so a preference for one of them scores a half."""
    task, conditions = kind
    rows = run.rows(PAIRS, "accuracy", task=task)
    by_step = rows[rows["condition"].isin(conditions)].groupby("step")["accuracy"]
    return by_step.mean()[by_step.count() == len(conditions)]


def has_plateau_rule(run: Tables) -> bool:
    return bool(run.training_config.get("optimizer", {}).get("schedule") == "plateau")


def _first_cut(run: Tables) -> Measured | None:
    """Against the last probed step: a later cut has no curve to be compared with."""
    layered = (curve for key, curve in run.metric_curves.items() if key[1] is not None)
    probed = {step for curve in layered for step in curve.index}
    if not has_plateau_rule(run) or len(probed) < 2:
        return None
    return Measured(min(run.curve("rate_cut").index, default=nan), max(probed))


def topic_readout(run: Tables) -> pd.Series:
    return run.top_curve(READOUT, "topic")


def _topic_gain(run: Tables) -> Measured | None:
    curve = topic_readout(run)
    return Measured(curve.iloc[-1], curve[0]) if len(curve) > 1 and 0 in curve.index else None


def _long_units(run: Tables) -> Measured | None:
    # An untrained transformer's curves are flat after the onset, so its share is no floor.
    if not (run.is_recurrent and (untrained := layer_row(run, "untrained"))):
        return None
    return Measured(layer_row(run)["share_long"], untrained["share_long"])


def _agreement_gate(name: str, where: str, kind: PairKind) -> Gate:
    def measure(run: Tables) -> Measured | None:
        return Measured(curve.iloc[-1], 0.5) if len(curve := agreement(run, kind)) else None

    def is_met(run: Tables, accuracy: Measured) -> bool:
        return accuracy.value >= LEARNED and clear_since(run, kind[0]) is not None

    asks = f"agreement {where} at {LEARNED:.0%} or more"
    return Gate(name, asks, measure, is_met, lambda run: agreement(run, kind))


RATE_CUT = Gate(
    "gate-cut",
    "a cut of the rate before the last probe",
    _first_cut,
    lambda _, cut: cut.value < cut.control,
)
TOPIC = Gate(
    "gate-topic",
    "a topic read-out clearly above step 0's",
    _topic_gain,
    lambda run, _: readout_gain(run, "topic").clear,
)
LONG_UNITS = Gate(
    "gate-long",
    f"a share of long units {LEAST_LONG:g} above an untrained model's",
    _long_units,
    lambda _, share: share.value - share.control >= LEAST_LONG - 1e-9,  # 2 of 200 units is enough
)
SIMPLE_AGREEMENT = _agreement_gate("gate-simple", "with an adjacent subject", SIMPLE)
DISTRACTED_AGREEMENT = _agreement_gate("gate-distractor", "across a distractor", DISTRACTED)
GATES = {
    gate.name: gate
    for gate in (NGRAM, RATE_CUT, TOPIC, LONG_UNITS, SIMPLE_AGREEMENT, DISTRACTED_AGREEMENT)
}
