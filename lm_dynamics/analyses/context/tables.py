"""The tables on context use."""

from typing import ClassVar

from lm_dynamics.core.columns import HEAD, LAYER, STEP, interval
from lm_dynamics.core.schema import Column, Table
from lm_dynamics.core.summary import Record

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
HEAD_GAINS = Table(
    "head_gains.csv",
    "Each head's share of the gain from distant context, in the last snapshot.",
    [
        LAYER,
        HEAD,
        Column("share", float, "`1 - held_gain / gain`; empty if the model has no clear gain"),
        *interval("share", "ci_"),
        Column("gain", float, "the cost in nats of cutting the intact model's context"),
        Column("held_gain", float, "the same with the head held, on the same targets"),
        Column("loss_increase", float, "the cost in nats of holding it, with the whole context"),
        Column("passages", int, "how many passages the row rests on"),
        Column("leader", bool, "whether it led the screen, so that its row is of other passages"),
        Column("confirmed", bool, "whether it is a leader, and clearly above the median head"),
    ],
)
TABLES = [CONTEXT, EFFECTIVE_CONTEXT, HEAD_GAINS]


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


class HeadGainSummary(Record):
    key: ClassVar[str] = "head_gains"

    gain: tuple[float, float, float]
    """The cost in nats of cutting the context, over all passages, and the ends of its interval."""
    median_share: float | None
    """That of the median head in the screen; `null` if the gain is not clearly over 1% in
    perplexity."""
    held_at: str
    """What a head was held at: `zero` or `mean`."""
    screened: tuple[int, int]
    """On how many passages every head was held, and on how many the likeliest ones were."""
    passages: int
    """On how many others the leaders were."""
    targets: int
    """The tokens at the end of each that were scored."""
    whole: tuple[int, int]
    """The least and the most context that a target has."""
    cut: tuple[int, int]
    """The same once it is cut."""
