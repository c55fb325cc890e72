"""The tables of word-swap windows."""

from typing import ClassVar

from lm_dynamics.core.columns import CONTROL_NAME, HEAD, LAYER, STEP, UNIT, interval
from lm_dynamics.core.schema import Column, Table
from lm_dynamics.core.summary import Record

UNTRAINED = "untrained"
_MEASURES = {
    "near": "the window's mean 1 and 2 tokens after the swap",
    "far": "its mean from half of the longest distance on: by default, 16 to 32 tokens",
    "exponent": "minus its slope on log-log axes, from distance 1 on; 0 is flat",
    "time_constant": "of an exponential from distance 4 on, in tokens; empty if it does not fall",
}
_SHAPE = [
    *(Column(name, float, meaning) for name, meaning in _MEASURES.items()),
    Column("peak", int, "the distance of its largest value; 0 is the swapped token"),
    Column("better_fit", str, "`power_law` or `exponential`, from distance 1 on"),
    *(end for name in _MEASURES for end in interval(name, f"{name}_")),
]
_GATE = Column(
    "gate_timescale", float, "−1 / ln of the mean forget gate or keep rate", optional=True
)
_OF_LAYER = [STEP, Column("site", str, "`analysis.site`, or `head`"), CONTROL_NAME, LAYER]

WINDOWS = Table(
    "windows.csv",
    "The shape of each unit's word-swap window, at each snapshot. A constant unit's cells are empty.",
    [STEP, LAYER, UNIT, *_SHAPE, _GATE],
)
HEAD_WINDOWS = Table(
    "head_windows.csv",
    "The same for each head, unless `analysis.site=head` has put them in `windows.csv`.",
    [STEP, LAYER, HEAD, *_SHAPE, _GATE],
)
WINDOW_LAYERS = Table(
    "window_layers.csv",
    "The shape of each layer's mean window, at each snapshot, and at the last an untrained model's.",
    [
        *_OF_LAYER,
        Column("units", int, "how many are in the mean: those that are not constant"),
        *_SHAPE,
        Column(
            "reliability",
            float,
            "Spearman's correlation of units' `far` in two halves of the passages",
        ),
    ],
)
WINDOW_CURVES = Table(
    "window_curves.csv",
    "Those mean windows.",
    [
        *_OF_LAYER,
        Column("distance", int, "in tokens after the swap"),
        Column("window", float, "a unit's change, over its distance between unrelated passages"),
        *interval("window", "ci_"),
    ],
)
UNIT_WINDOWS = Table(
    "unit_windows.npz",
    "The last snapshot's windows. `SITE_L`, such as `block_0` or `head_0`, is (units, distances) "
    "for layer L, from distance 0.",
)
TABLES = [WINDOWS, HEAD_WINDOWS, WINDOW_LAYERS, WINDOW_CURVES, UNIT_WINDOWS]


class WindowSummary(Record):
    key: ClassVar[str] = "windows"

    passages: int
    """How many had a token swapped."""
    before: int
    """The tokens that were read before the swap."""
    after: int
    """Those after it."""
    groups: int
    """Into how many groups the passages were put for the jackknife."""
    head_reliability: float | None = None
    """Spearman's correlation of the `far` of all layers' heads in two halves of the passages."""
    untrained_passages: int
    """How many of the passages the untrained model read."""
    untrained_seed: int
    """Of that model's weights."""
