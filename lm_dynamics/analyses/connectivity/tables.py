"""The tables of connections, and their part of the summary."""

from math import nan
from typing import Annotated, ClassVar

from pydantic import BeforeValidator

from lm_dynamics.core.columns import LAYER, STEP, UNIT
from lm_dynamics.core.schema import Column, Table
from lm_dynamics.core.summary import Record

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

Number = Annotated[float, BeforeValidator(lambda value: nan if value is None else value)]


class StrongCount(Record):
    z: float
    """A threshold."""
    count: int
    """The strong projections at that threshold."""
    chance: float
    """The count that is expected of Gaussian weights."""


class Core(Record):
    k: int
    """The least degree within it."""
    size: int
    """How many units it has."""
    p: float
    """From the rank of `k` among `null_k`."""
    null_k: list[int]
    """The k of each shuffle of the weights."""


class GroupTimescales(Record):
    units: int
    """How many there are."""
    mean_half_time: Number
    """Over those that have one."""
    mean_area: Number
    """Over those that have one."""
    share_short: Number
    """Of those that have a rank."""
    share_long: Number
    """Of those that have a rank."""


class DistanceTest(Record):
    units: list[int]
    """The group that was tested."""
    mean_distance: float
    """Its mean distance from the centre of the map."""
    chance_distance: float
    """That of random groups."""
    p: float
    """One-sided, by permutation."""


class MostProjecting(Record):
    unit: int
    """The first by number, if several tie."""
    count: int
    """Its strong projections."""
    tied: list[int] | None = None
    """All units that have as many."""
    targets: list[int]
    """The units that it projects to."""
    target_timescales: GroupTimescales
    """How slow those are."""


class ConnectivitySummary(Record):
    """The connections of the studied layer."""

    key: ClassVar[str] = "connectivity"

    layer: int
    """The studied layer."""
    dead: int | None = None
    """How many of its units are dead, and so left out."""
    gates: list[str]
    """Those whose weights were read."""
    z: float
    """The threshold of a strong projection."""
    z_chosen: bool
    """`true` if the data chose z, and `false` if `analysis.z` did."""
    counts: list[StrongCount]
    """For each threshold."""
    strong_projections: int
    """The count at `z`."""
    pairs: int
    """K, the number of pairs of units that they join."""
    edges: int
    """Those of the graph of the K largest weights."""
    core: Core
    """The main core of that graph."""
    controllers: list[int]
    """The core's units, if it is denser than chance."""
    integrators: list[int]
    """The most central of the slowest units, if those are more central than chance."""
    slowest: list[int]
    """Filled only when there are no integrators. These units are ablated in their place."""
    controller_timescales: GroupTimescales | None = None
    """`null` if there are no controllers."""
    layer_timescales: GroupTimescales
    """The same for the whole layer."""
    periphery_test: DistanceTest | None = None
    """Whether the controllers lie further out; `null` if there is nothing to test."""
    integrator_test: DistanceTest | None = None
    """Whether the slowest other units lie further in; `null` if there is nothing to test."""
    distance_norm_r: Number = nan
    """The correlation of distance from the centre with the norm of the outgoing weights."""
    most_projecting: MostProjecting | None = None
    """`null` if there is no strong projection."""
    mds_stress: float | None = None
    """Kruskal's stress of the map."""
