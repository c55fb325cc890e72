"""The tables of connections."""

from lm_dynamics.core.columns import LAYER, STEP, UNIT
from lm_dynamics.core.schema import Column, Table

_WEIGHT = [
    Column("gate", str, "`input`, `forget`, `update`, or a plain RNN's one block"),
    Column("weight", float, "the entry of that gate's hidden-to-gate matrix"),
    Column("z", float, "its signed z-score"),
]
_PROJECTION = [
    LAYER,
    Column("source", int, "the unit whose output is read"),
    Column("target", int, "the unit whose gate reads it"),
    *_WEIGHT,
]
PROJECTIONS = Table(
    "projections.csv", "Every strong projection, self-connections included.", _PROJECTION
)
EDGES = Table(
    "edges.csv",
    "The graph: a row for each directed pair of units, with its larger weight.",
    [*_PROJECTION, Column("in_core", bool, "whether both units are controllers")],
)
PROFILE = Table(
    "profile.csv",
    "All outgoing weights of the studied layer's most projecting unit, or of the first by number if several tie. It has no rows if no unit has a strong projection.",
    _PROJECTION,
)
CONNECTIONS = Table(
    "connections.csv",
    "Each unit's five largest weights in each direction, without self-connections.",
    [
        LAYER,
        UNIT,
        Column("direction", str, "`out` or `in`"),
        Column("other", int, "the unit at the other end"),
        *_WEIGHT,
    ],
)
PROJECTIONS_OVER_TRAINING = Table(
    "projections_over_training.csv",
    "The studied layer's rows of `projections.csv` for every snapshot, at the last one's z.",
    [STEP, *_PROJECTION],
)
TABLES = [PROJECTIONS, EDGES, PROFILE, CONNECTIONS, PROJECTIONS_OVER_TRAINING]
