"""The timescale map, and what was read for it."""

from lm_dynamics.core.columns import LAYER, UNIT, interval
from lm_dynamics.core.schema import Column, Table
from lm_dynamics.core.summary import Record

_CONDITION = Column("condition", str, "the condition; the main one comes first")
_TIMESCALE = [
    LAYER,
    UNIT,
    Column("timescale", float, "the floor of `half_time`"),
    Column(
        "half_time", float, "where the fitted curve has fallen by half; empty for an excluded unit"
    ),
    *interval("half_time", "ci_"),
    Column(
        "area",
        float,
        "the mean difference from position 0 on, over the mean before the onset; empty, like `retained`, for a dead unit or a counter",
    ),
    Column(
        "retained", float, "the difference at the last position, over the mean before the onset"
    ),
    Column(
        "excluded",
        str,
        "empty, `dead`, `counter`, `no difference before the onset`, `fit rises` or `cannot be fitted`",
    ),
]
_FIT = [
    Column(
        "fit_L",
        float,
        "the fit is `fit_L / (1 + exp(-fit_k * (position - fit_x0))) + fit_d`; positive if it falls",
    ),
    Column("fit_k", float, "its steepness, which is always negative"),
    Column("fit_x0", float, "its midpoint"),
    Column("fit_d", float, "the level that it ends at"),
    Column("r_squared", float, "the share of the curve's variance that the fit explains"),
]
_SPEED = [
    Column("slower_than_window", bool, "whether `retained` is over 0.5"),
    Column(
        "speed",
        str,
        "`short`, `medium`, `long`, `counter`, or empty for a unit that no share counts",
    ),
    Column(
        "slow_rank",
        float,
        "1 for a layer's slowest unit; empty for a counter, and where `speed` is",
    ),
    Column("failed_refits", float, "the share of the resampled curves that gave no half-time"),
]
UNITS = Table(
    "units.csv",
    "A row for each layer and unit, in the main condition. The columns on intervals and connections are empty if those were not asked for.",
    [
        *_TIMESCALE,
        Column("strong_projections", int, "its outgoing weights beyond the z that was used"),
        Column("core_number", int, "the highest k-core that it belongs to; 0 outside the graph"),
        Column("role", str, "empty, `controller` or `integrator`; for the studied layer only"),
        *_FIT,
        Column("map_x", float, "an MDS coordinate; for the studied layer only"),
        Column("map_y", float, "an MDS coordinate; for the studied layer only"),
        *_SPEED,
        Column(
            "gate_timescale",
            float,
            "-1 / ln(mean forget or update gate); empty without such a gate, or if it is stuck at 1",
        ),
        *(Column(f"strong_projections_z{z}", int, f"the count at z = {z}") for z in (3, 4, 5)),
        Column(
            "outgoing_norm",
            float,
            "the length of its outgoing weight vector; empty if its output is dead",
        ),
        Column(
            "distance_from_centre", float, "the distance of that vector from the layer's mean one"
        ),
    ],
)
CURVES = Table(
    "curves.npz",
    "The main condition's curves, for each layer L. `positions` is the window. `difference_L` and `error_L`, (units, positions), are the mean absolute difference in z-scores and its standard error over trials. `correlation_L`, (trials, positions), is r across live units between the intact and a random run, averaged over a trial's random contexts; it is NaN where a state is the same in every unit. `area_L` and `retained_L`, (trials,), are each trial's part in the layer's mean `area` and `retained`, by the delta method: their mean is the layer's, and their standard error is that of the layer's mean. `mean_L` and `deviation_L` are what the states were z-scored with; a deviation of 0 marks a dead unit.",
)
LAYER_MAP = [
    LAYER,
    Column("trials", int, "the number of trials"),
    Column("units", int, "the number of units"),
    Column("dead", int, "how many of them are constant on the text"),
    Column("counters", int, "how many seem long only because they count tokens"),
    Column("fitted", int, "how many have a half-time"),
    Column("slower_than_window", int, "how many are slower than the window"),
    Column(
        "counted",
        int,
        "how many the shares are taken over: the fitted ones, counters, and excluded ones that are slower than the window",
    ),
    Column("share_short", float, "the share of short units"),
    Column("share_long", float, "the share of long units"),
    Column("share_zero", float, "the share with a timescale of 0"),
    Column("median_half_time", float, "over the fitted units"),
    Column("mean_area", float, "over all units that have one"),
    Column("median_r_squared", float, "over the fitted units"),
    Column("onset_r", float, "the layer's correlation curve at position 0, as a mean over trials"),
    *interval("onset_r", "onset_r_"),
    Column(
        "reliability_half_time",
        float,
        "r between the maps of two halves of the trials, with no correction for length",
    ),
    Column("reliability_area", float, "the same for `area`"),
]
LAYERS = Table("layers.csv", "A row for each condition and layer.", [_CONDITION, *LAYER_MAP])
_CORRELATION = [
    Column("n", int, "how many units have both values"),
    Column(
        "r", float, "Pearson's r across those units; empty, like the rest, if a side is constant"
    ),
    *interval("r", "ci_"),
    Column("p", float, "its two-sided p"),
    Column("spearman", float, "Spearman's correlation"),
]
CORRELATIONS = Table(
    "correlations.csv",
    "How each layer's timescales go with its gates and connections.",
    [
        LAYER,
        Column("x", str, "`gate_timescale`, `outgoing_norm`, or a count of strong projections"),
        Column(
            "y", str, "`timescale` (the fitted units) or `area` (all but dead units and counters)"
        ),
        *_CORRELATION,
    ],
)
CONDITIONS = Table(
    "conditions.csv",
    "For every condition, the columns of `units.csv` that come from curves.",
    [_CONDITION, *_TIMESCALE, *_FIT, *_SPEED],
)
CONDITION_COMPARISON = Table(
    "condition_comparison.csv",
    "Each further condition against the main one, unit by unit.",
    [
        Column("condition", str, "the further condition"),
        Column(
            "reference",
            str,
            "the main condition; each `second_text_*` also has rows against `second_text`",
        ),
        LAYER,
        Column("measure", str, "`half_time` or `area`"),
        *_CORRELATION,
        Column("mean", float, "of those units, in this condition"),
        Column("reference_mean", float, "of those units, in the reference"),
    ],
)
CONDITION_CURVES = Table(
    "condition_curves.npz",
    "For each further condition, `CONDITION_difference_L`, `CONDITION_error_L`, `CONDITION_correlation_L`, `CONDITION_area_L` and `CONDITION_retained_L`, as in `curves.npz`.",
)


def _trial(kind: type) -> list[Column]:
    return [
        Column("context", kind, "the true context"),
        Column("shared", kind, "the segment that follows every context"),
        Column("random_contexts", list, "the contexts that replace the true one"),
    ]


TRIALS = Table(
    "trials.jsonl",
    "The main condition's trials as tokens, exactly as they were read.",
    [
        *_trial(list),
        Column("context_ids", list, "for a subword model, the ids of `context`", optional=True),
        Column("shared_ids", list, "the ids of `shared`", optional=True),
        Column("random_context_ids", list, "the ids of `random_contexts`", optional=True),
        Column(
            "prefix_ids",
            list,
            "all that is read before a context: the start token and the warm-up",
            optional=True,
        ),
    ],
)
STIMULI = Table(
    "stimuli.jsonl", "The same trials as raw text, which `analysis.stimuli=` takes.", _trial(str)
)
WARMUP = Table(
    "warmup.jsonl",
    "One line: the tokens that were read before every trial and passage. With `analysis.warmup=0` it holds only a subword model's start token.",
)
ACTIVATION_TOKENS = Table(
    "activation_tokens.jsonl",
    "One line: the tokens of the short passage that the report shows. For a subword model, a second line has the text of each.",
)
ACTIVATIONS = Table(
    "activations.npz",
    "`state_L`, (tokens, units): layer L's z-scored state after each token of that passage, in float16.",
)
CURVES_OVER_TRAINING = Table(
    "curves_over_training.npz",
    "`steps`, and for the studied layer L, `difference_L` and `error_L` of `curves.npz` and `state_L` of `activations.npz`, in float16 with a first axis of snapshots.",
)
TABLES = [
    *(UNITS, CURVES, LAYERS, CORRELATIONS, CONDITIONS, CONDITION_COMPARISON, CONDITION_CURVES),
    *(TRIALS, STIMULI, WARMUP, ACTIVATION_TOKENS, ACTIVATIONS, CURVES_OVER_TRAINING),
]


class MapSummary(Record):
    condition: str
    """The main condition."""
    conditions: list[str]
    """Every condition that was run, the main one first."""
    window: tuple[int, int]
    """The first and last position."""
    tokens_per_word: float | None = None
    """In the shared segments, where a punctuation mark counts as a word."""
    short_below: int
    """A unit with a lower timescale is short."""
    long_from: int
    """The lowest timescale of a long unit."""
    warmup_tokens: int
    """How many tokens were read before every trial and passage."""
    normalisation_tokens: int
    """How many tokens each unit was z-scored over."""
    resamples: int
    """The refits behind each unit's interval."""
    untrained_seed: int | None = None
    """The seed of the untrained control's weights."""
    untrained_contexts: int | None = None
    """How many of each trial's random contexts that control read."""
    layers: list[dict[str, str | int | float | None]]
    """The main condition's rows of `layers.csv`."""
    z: float | None = None
    """The threshold of a strong projection; `null` without connectivity."""
