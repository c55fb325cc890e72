"""The tables of each snapshot's map."""

from typing import ClassVar

from lm_dynamics.analyses.timescales.tables import LAYER_MAP, UNITS
from lm_dynamics.core.columns import STEP, TOKENS
from lm_dynamics.core.schema import Column, Table
from lm_dynamics.core.summary import Record

OVER_TRAINING = Table(
    "over_training.csv",
    "`units.csv` for every snapshot. Only the last has an MDS map.",
    [STEP, TOKENS, *UNITS.columns],
)
OVER_TRAINING_LAYERS = Table(
    "over_training_layers.csv",
    "The main condition's rows of `layers.csv` for every snapshot.",
    [
        STEP,
        TOKENS,
        *LAYER_MAP,
        Column("final_r_half_time", float, "r of `half_time` with the last snapshot's"),
        Column("final_r_area", float, "the same for `area`"),
        Column("strong_projections", int, "the layer's count, at the last snapshot's z"),
        Column("core_k", int, "the k of the main core; like the rest, for the studied layer only"),
        Column("core_p", float, "its p against shuffled weights"),
        Column("controllers", int, "the number of controllers"),
        Column(
            "final_controllers",
            int,
            "how many of the last snapshot's controllers are controllers already",
        ),
    ],
)
TABLES = [OVER_TRAINING, OVER_TRAINING_LAYERS]


class Settled(Record):
    layer: int
    """Counted from 0."""
    half_time: int | None
    """The step from which half-times stay at r of 0.9 or more with the final map: the last step if
    none before it does, and `null` if r is undefined."""
    area: int | None
    """The same for areas."""


class Joined(Record):
    unit: int
    """A controller of the last snapshot."""
    first_step: int
    """The first at which it was one."""
    since_step: int
    """The step from which it stayed one."""


class SeriesSummary(Record):
    key: ClassVar[str] = "over_training"

    steps: list[int]
    """Those of the snapshots."""
    settled: list[Settled]
    """When each layer's map settled."""
    controllers: list[Joined]
    """When each final controller joined the core."""
