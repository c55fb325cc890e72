"""Whether the gain from distant context is carried by the slowest units, heads or directions."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from lm_dynamics.core.columns import interval
from lm_dynamics.core.schema import Column, Table
from lm_dynamics.core.settings import Settings
from lm_dynamics.pipeline.analysis import Analysis

DISTANT, KEPT, TARGETS = 56, 8, 24  # the tokens of a passage, in that order
RANDOM_GROUPS = 10

CARRIERS = Table(
    "carriers.csv",
    "How much of the gain from distant context is lost while the slowest units, heads or "
    "directions are held, and while as many random ones are.",
    [
        Column("kind", str, "`units` of a recurrent model, `heads` or `directions`"),
        Column("size", int, "how many were held together"),
        Column("passages", int, "on how many passages"),
        Column("gain", float, "the cost in nats of replacing the intact model's distant context"),
        *interval("gain", "gain_"),
        Column("share", float, "the part of it that is lost; empty if the gain is not clear"),
        *interval("share", "share_"),
        Column("random_share", float, f"the mean of that share in {RANDOM_GROUPS} random groups"),
        Column("overlap", float, "the share of variance that random directions have in common"),
    ],
)


class CarrierSettings(Settings):
    section: ClassVar[str] = "analysis"

    carrier_passages: Literal[0] | Annotated[int, Field(ge=4)] = 0
    """Passages of `ablation_text` on which the slowest units, heads and directions are held, to see
    whether they carry the gain from distant context. It needs windows or directions. 0 skips it."""


ANALYSIS = Analysis(
    "carriers",
    stages=f"{__name__}.stage:stages",
    sections=f"{__name__}.report:SECTIONS",
    claims=f"{__name__}.claims:PARTS",
    tables=[CARRIERS],
    settings=[CarrierSettings],
)
