"""The metrics of recall, the table of heads, its setting and its part of the summary."""

from typing import ClassVar

from pydantic import NonNegativeInt

from lm_dynamics.core.columns import HEAD, LAYER, STEP
from lm_dynamics.core.schema import Column, Table
from lm_dynamics.core.settings import Settings
from lm_dynamics.pipeline.probes.summary import ProbeRecord

GAIN, ERROR, LOSS = "recall_gain", "recall_standard_error", "recall_loss"
TOP_HEAD = "top_head_attention"
FAMILIES = {"recall": [GAIN, ERROR, LOSS, TOP_HEAD]}
CONTROL = "other_tokens"

HEADS = Table(
    "heads.csv",
    "Where each attention head looks while random tokens are read twice, at each snapshot.",
    [
        STEP,
        LAYER,
        HEAD,
        Column("previous_token", float, "its mean attention to the token before"),
        Column("induction", float, "in the second copy, that to the token after the earlier copy"),
        Column("induction_control", float, "that to the same place, if other tokens follow"),
    ],
)


class RecallSettings(Settings):
    section: ClassVar[str] = "probes"

    recall_pairs: NonNegativeInt = 8
    """How many pairs of random sequences measure recall in context. 0 skips it."""


class RecallSummary(ProbeRecord):
    key: ClassVar[str] = "probes.recall"

    sequences: int
    """How many were read twice."""
    length: int
    """The tokens of each: 50, or half of the model's context."""
    common_tokens: int
    """How many different tokens they were drawn from."""
    source: str
    """What made those common: the `held-out text`, the `analysed text` or the `vocabulary`."""
    chance: float
    """The loss of a uniform guess, in nats."""
    seed: int
    """Of the draw."""
