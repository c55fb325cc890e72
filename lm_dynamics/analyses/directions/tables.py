"""The tables on slow directions, and their part of the summary."""

from typing import ClassVar

from lm_dynamics.analyses.features.tables import UNIT_FEATURES, UNIT_PASSAGES
from lm_dynamics.core.columns import DIRECTION, LAYER, UNIT, interval
from lm_dynamics.core.schema import Column, Table
from lm_dynamics.core.summary import Record

FIRST_TEXT, SECOND_TEXT = "held_out_trials", "second_text"
CHANCE_MARGIN = 2
"""How many times the untrained model's a direction's area and `far` must be, if the model is not
known to use the order of tokens. Untrained models differ by chance."""

DIRECTIONS = Table(
    "directions.csv",
    "Each layer's slowest directions, the slowest first, and then its fastest, the fastest last. They were fitted on every other trial, and no number here comes from those trials.",
    [
        LAYER,
        DIRECTION,
        Column("kind", str, "`slow` or `fast`"),
        Column("area", float, "its mean difference from the onset on, over that before the onset"),
        *interval("area", "area_"),
        Column(
            "untrained_area", float, "that of the untrained model's direction in the same place"
        ),
        Column(
            "learned",
            bool,
            "whether it is slow, its window falls with distance, its `far` is clearly over `untrained_far`, and its `area` clearly over that of every slow direction of the untrained model, or of several if the layer is narrow",
        ),
        Column("second_text_area", float, "`area` on the trials of `analysis.compare_text`"),
        Column("untrained_second_text_area", float, "`untrained_area` on those trials"),
        Column("near", float, "its word-swap window 1 and 2 tokens after the swap"),
        Column("far", float, "its window over the second half of the distances"),
        *interval("far", "far_"),
        Column("untrained_far", float, "that of the untrained model's direction in the same place"),
        Column("exponent", float, "minus the slope of its window on log-log axes"),
        *interval("exponent", "exponent_"),
        Column("untrained_exponent", float, "that of the same untrained direction"),
    ],
)
ARRAYS = Table(
    "directions.npz",
    'For each layer L, row n of `vectors_L` is direction n: its product with the activations at `analysis.site` is the coordinate. Adding row n of `writes_L` to them raises that coordinate by 1, and changes no other direction\'s. `dimensions_L` numbers the slowest single dimensions. For each group G of `direction_groups.csv`, `G_difference_L` and `G_window_L` have a row for each member: its held-out difference at `positions`, over its mean before the onset, and its window from distance 0. `Results` has this file as `results["directions.npz"]`.',
)
GROUPS = Table(
    "direction_groups.csv",
    "The mean area of each layer's slow directions, and of what they are compared with.",
    [
        LAYER,
        Column(
            "group",
            str,
            "`slow` or `fast` directions; `dimension`, the slowest single dimensions in the fitted trials; or `untrained`, the untrained model's slow directions",
        ),
        Column("text", str, f"`{FIRST_TEXT}` or `{SECOND_TEXT}`"),
        Column("size", int, "how many the group has"),
        Column("area", float, "the mean of their areas"),
        *interval("area", "ci_"),
    ],
)
COSTS = Table(
    "direction_costs.csv",
    "What it costs to hold the studied layer's slow directions at their means, each alone and all together, beside random directions of the same variance.",
    [
        LAYER,
        Column("direction", int, "the one that was held; empty for all the slow ones together"),
        Column("cost", float, "the rise in loss, in nats a token"),
        *interval("cost", "ci_"),
        Column(
            "tokens", int, "how many were scored: all for the directions together, else a sample"
        ),
        Column("draws", int, "how many random draws were read; under 99 if the rank was settled"),
        Column("random_cost", float, "their median cost"),
        Column("random_low", float, "the least of their costs"),
        Column("random_high", float, "the greatest"),
        Column("rank", int, "1 if it costs more than every draw"),
        Column("overlap", float, "the share of its variance that a draw has in common with it"),
        Column(
            "verdict",
            str,
            "`hurts more than random groups`, `no more than random groups`, `no clear harm` (it ranks low, but its interval reaches 0) or `inconclusive` (it does not rank low, and `overlap` is over a half)",
        ),
    ],
)


def _of_directions(table: Table, file: str, about: str) -> Table:
    return Table(file, about, [DIRECTION if each == UNIT else each for each in table.columns])


FEATURES = _of_directions(
    UNIT_FEATURES,
    "direction_features.csv",
    "`unit_features.csv` for directions. The untrained control is that model's own directions.",
)
PASSAGES = _of_directions(
    UNIT_PASSAGES,
    "direction_passages.jsonl",
    "The three passages in which each direction is highest, and the three in which it is lowest.",
)
TABLES = [DIRECTIONS, ARRAYS, GROUPS, COSTS, FEATURES, PASSAGES]


class DirectionSummary(Record):
    key: ClassVar[str] = "directions"

    fitted_trials: int
    """How many trials the directions were fitted on."""
    held_out_trials: int
    """How many others they were measured on."""
    second_text_trials: int | None = None
    """How many trials of the second text they were measured on."""
    shrinkage: float
    """How far the second moments before the onset were shrunk to the identity."""
    band: float
    """The factor in variance within which random directions mixed principal axes."""
    untrained_seed: int
    """That of the untrained model in the tables."""
    untrained_models: int
    """How many a learned direction's area had to beat. Their seeds follow that one."""
    margin: float
    """How many times the untrained model's area and `far` a learned direction's had to be."""
    swaps: int | None = None
    """The passages that gave the windows."""
    swap_tokens: tuple[int, int] | None = None
    """The tokens that were read before the swap, and after it."""
    passages: int | None = None
    """On how many passages directions were held."""
    passage_tokens: int | None = None
    """The length of each."""
