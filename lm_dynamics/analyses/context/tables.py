"""The tables on context use."""

from math import log
from typing import ClassVar

from lm_dynamics.core.columns import STEP, interval
from lm_dynamics.core.schema import Column, Table
from lm_dynamics.core.summary import Record

SMALL_COST = log(1.01)  # 1% in perplexity
CONTEXT = Table(
    "context.csv",
    "The rise in loss when the context beyond a distance is disturbed, at each snapshot.",
    [
        STEP,
        Column("manipulation", str, "`cut`, `shuffled` or `replaced`"),
        Column(
            "distance",
            int,
            "how many tokens before a target stay intact; from 8 on, some targets keep up to a quarter more",
        ),
        Column("group", str, "the targets: `all`, or those in `open` or `closed` class words"),
        Column("loss_increase", float, "the mean over the targets, in nats"),
        *interval("loss_increase", "ci_"),
        Column("targets", int, "how many tokens were scored"),
    ],
)
EFFECTIVE_CONTEXT = Table(
    "effective_context.csv",
    "How much context each snapshot needs. A cell is empty if no distance that was tried is enough.",
    [
        STEP,
        Column(
            "effective_context",
            float,
            "the distance beyond which context is worth under 1% in perplexity, interpolated",
        ),
        Column("ci_low", float, "the same for the lower end of that worth's 95% interval"),
        Column("ci_high", float, "the same for its upper end"),
        Column("loss", float, "the targets' mean loss with their context intact, in nats"),
    ],
)
TABLES = [CONTEXT, EFFECTIVE_CONTEXT]


class ContextSummary(Record):
    key: ClassVar[str] = "context"

    passages: int
    """How many were read."""
    targets: int
    """The tokens at their ends that were scored."""
    tokens: int
    """The intact context before the targets."""
    effective_context: float | None = None
    """The last snapshot's, as in `effective_context.csv`."""
