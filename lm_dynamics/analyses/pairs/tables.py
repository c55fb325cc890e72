"""The tables on minimal pairs."""

from typing import ClassVar

from pydantic import Field

from lm_dynamics.core.columns import STEP, interval
from lm_dynamics.core.schema import Column, Table
from lm_dynamics.core.summary import Record
from lm_dynamics.pipeline.probes.summary import ProbeRecord

PAIR_ACCURACY = "pair_accuracy"
PAIR_CONTROLS = {"accuracy": "", "control": "context_free", "threshold": "threshold"}
"""Columns of pairs.csv, each with its `control` in that metric's rows of metrics.csv."""

CELL = [
    Column("task", str, "what the pairs test; by default, the name of their file"),
    Column("condition", str, "a kind of pair within the task, or `all`"),
]
PAIRS = Table(
    "pairs.csv",
    "Accuracy on minimal pairs, for each snapshot, task and condition. Intervals are Wilson's.",
    [
        STEP,
        *CELL,
        Column("pairs", int, "how many pairs were scored"),
        Column("skipped", int, "how many others were not, as when a differing word is unknown"),
        Column(
            "accuracy", float, "the share in which the good sentence is likelier; a tie is wrong"
        ),
        *interval("accuracy", "ci_"),
        Column(
            "control",
            float,
            "the accuracy of the model's own preference between the differing words, without their context",
        ),
        Column(
            "threshold",
            float,
            "what the task's accuracy, the mean over its conditions, must exceed to be clearly above its control",
        ),
    ],
)


class PairSummary(Record):
    key: ClassVar[str] = "pairs"

    built_in: bool
    """Whether they are the built-in agreement pairs."""
    pairs: int
    """How many were scored."""
    skipped: int
    """How many others were not."""
    skipped_for: dict[str, int] = Field(default_factory=dict)
    """The same by reason."""
    with_unknown_words: int
    """How many of those scored have an unknown word in both sentences."""


class ProbedPairs(ProbeRecord, PairSummary):
    key: ClassVar[str] = "probes.pairs"
