"""Every file that a command writes. docs/generate_tables.py makes docs/tables.md from these."""

from lm_dynamics.store.schema import Column, Table

_STEP = Column("step", int, "how many updates the model had had")
_TOKENS = Column("tokens", int, "how many tokens it had trained on; empty if that is not recorded")
_LAYER = Column("layer", int, "counted from 0")
_UNIT = Column("unit", int, "counted from 0 within its layer")
_CONDITION = Column("condition", str, "the condition; the main one comes first")
# Two columns are called `control`. This one holds a name, and _CONTROL_VALUE below a number.
_CONTROL_NAME = Column(
    "control", str, "the name of the control that the row belongs to; empty for the real measure"
)


def _interval(of: str, prefix: str = "") -> list[Column]:
    ends = {"low": "lower", "high": "upper"}
    return [
        Column(f"{prefix}{end}", float, f"the {word} end of the 95% interval of `{of}`")
        for end, word in ends.items()
    ]


# Every folder

SUMMARY = Table("summary.json", "The headline numbers, the warnings, and where they came from.")
CONFIG = Table("config.yaml", "Every setting, with those that were left open filled in.")

# Training and probes

METRICS = Table(
    "metrics.csv",
    "Every number that was measured over training, one to a row.",
    [
        _STEP,
        _TOKENS,
        Column("metric", str, "what was measured"),
        Column("layer", int, "-1 for the embedding; empty where no layer is meant"),
        Column("group", str, "a tagger or a word class, if the metric has groups"),
        _CONTROL_NAME,
        Column("value", float, "the number"),
    ],
)
SAMPLES = Table(
    "samples.jsonl",
    "Text drawn from an early, a middle and the last snapshot of a finished run.",
    [
        _STEP,
        Column("seed", int, "the seed with which that snapshot's `generate` gives this text"),
        Column("prompt", str, "the text that it was given; empty if it began a paragraph itself"),
        Column("text", str, "the prompt, and the tokens that were drawn at temperature 1"),
    ],
)
WORDS = Table(
    "probes/words.jsonl",
    "Concentration for each probed step and word type. A model without a decoder has no gradient or decoder columns.",
    [
        _STEP,
        Column("word", str, "the type, lower-cased if the model is"),
        Column("frequency", int, "its count in the training text"),
        Column("tag", str, "its commonest Universal tag, or empty"),
        Column("word_class", str, "`open`, `closed` or empty"),
        Column("length", int, "its number of characters; for a subword model, of tokens"),
        Column("occurrences", int, "how many occurrences were measured"),
        Column(
            "gradient_concentration",
            float,
            "the mean over the steps that predict the word",
            optional=True,
        ),
        Column(
            "input_gradient_concentration",
            float,
            "the mean over the steps that read it",
            optional=True,
        ),
        Column("decoder_row_concentration", float, "of its row of the decoder", optional=True),
        Column(
            "activation_concentration",
            float,
            "of the layer's output: the mean over the steps that read the word",
            by_layer=True,
        ),
    ],
)
_SIMILARITY = [
    _STEP,
    _LAYER,
    Column("other_layer", int, "of the other model; -1 is the embedding, here and in `layer`"),
    Column("metric", str, "`svcca`, `fixed_rank_cca`, `pwcca` or `cka`"),
    _CONTROL_NAME,
    Column("value", float, "the similarity"),
]
SIMILARITY = Table(
    "similarity.csv",
    "Each layer of each snapshot against each layer of the model that `compare=` names.",
    _SIMILARITY,
)
SELF_SIMILARITY = Table(
    "self_similarity.csv",
    "Each layer of each snapshot against each layer of the last one. For a large transformer or state-space model, only against the same layer.",
    _SIMILARITY,
)

# Timescales

_TIMESCALE = [
    _LAYER,
    _UNIT,
    Column("timescale", float, "the floor of `half_time`"),
    Column(
        "half_time", float, "where the fitted curve has fallen by half; empty for an excluded unit"
    ),
    *_interval("half_time", "ci_"),
    Column("area", float, "the mean difference from position 0 on, over the mean before the onset"),
    Column(
        "retained", float, "the difference at the last position, over the mean before the onset"
    ),
    Column(
        "excluded",
        str,
        "empty, `no difference before the onset`, `fit rises` or `cannot be fitted`",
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
    Column("speed", str, "`short`, `medium`, `long`, or empty for a unit that no share counts"),
    Column("slow_rank", float, "1 for a layer's slowest unit; empty where `speed` is"),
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
        *(
            Column(f"map_{axis}", float, "an MDS coordinate; for the studied layer only")
            for axis in "xy"
        ),
        *_SPEED,
        Column(
            "gate_timescale",
            float,
            "-1 / ln(mean forget or update gate); empty without such a gate, or if it is stuck at 1",
        ),
        *(Column(f"strong_projections_z{z}", int, f"the count at z = {z}") for z in (3, 4, 5)),
        Column("outgoing_norm", float, "the length of its outgoing weight vector"),
        Column(
            "distance_from_centre", float, "the distance of that vector from the layer's mean one"
        ),
    ],
)
CURVES = Table(
    "curves.npz",
    "The main condition's curves, for each layer L. `positions` is the window. `difference_L` and `error_L`, (units, positions), are the mean absolute difference in z-scores and its standard error over trials. `correlation_L`, (trials, positions), is r across units between the intact and a random run, averaged over a trial's random contexts; it is NaN where a state is the same in every unit. `area_L` and `retained_L`, (trials,), are each trial's part in the layer's mean `area` and `retained`, by the delta method: their mean is the layer's, and their standard error is that of the layer's mean. `mean_L` and `deviation_L` are what the states were z-scored with; a deviation of 0 marks a constant unit.",
)
_LAYER_MAP = [
    _LAYER,
    Column("trials", int, "the number of trials"),
    Column("units", int, "the number of units"),
    Column("fitted", int, "how many of them have a half-time"),
    Column("slower_than_window", int, "how many are slower than the window"),
    Column(
        "counted",
        int,
        "how many the shares are taken over: the fitted ones, and excluded ones that are slower than the window",
    ),
    Column("share_short", float, "the share of short units"),
    Column("share_long", float, "the share of long units"),
    Column("share_zero", float, "the share with a timescale of 0"),
    Column("median_half_time", float, "over the fitted units"),
    Column("mean_area", float, "over all units"),
    Column("median_r_squared", float, "over the fitted units"),
    Column("onset_r", float, "the layer's correlation curve at position 0, as a mean over trials"),
    *_interval("onset_r", "onset_r_"),
    Column(
        "reliability_half_time",
        float,
        "r between the maps of two halves of the trials, with no correction for length",
    ),
    Column("reliability_area", float, "the same for `area`"),
]
LAYERS = Table("layers.csv", "A row for each condition and layer.", [_CONDITION, *_LAYER_MAP])
_CORRELATION = [
    Column("n", int, "how many units have both values"),
    Column(
        "r", float, "Pearson's r across those units; empty, like the rest, if a side is constant"
    ),
    *_interval("r", "ci_"),
    Column("p", float, "its two-sided p"),
    Column("spearman", float, "Spearman's correlation"),
]
CORRELATIONS = Table(
    "correlations.csv",
    "How each layer's timescales go with its gates and connections.",
    [
        _LAYER,
        Column("x", str, "`gate_timescale`, `outgoing_norm`, or a count of strong projections"),
        Column("y", str, "`timescale` (the fitted units) or `area` (all units)"),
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
        _LAYER,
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

# What was read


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
PASSAGES = Table("passages.jsonl", "A line for each ablation passage: the list of its tokens.")
ACTIVATION_TOKENS = Table(
    "activation_tokens.jsonl",
    "One line: the tokens of the short passage that the report shows. For a subword model, a second line has the text of each.",
)
ACTIVATIONS = Table(
    "activations.npz",
    "`state_L`, (tokens, units): layer L's z-scored state after each token of that passage, in float16.",
)

# Connectivity

_WEIGHT = [
    Column("gate", str, "`input`, `forget`, `update`, or a plain RNN's one block"),
    Column("weight", float, "the entry of that gate's hidden-to-gate matrix"),
    Column("z", float, "its signed z-score"),
]
_PROJECTION = [
    _LAYER,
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
    "All outgoing weights of the studied layer's most projecting unit. It has no rows if no unit has a strong projection.",
    _PROJECTION,
)
CONNECTIONS = Table(
    "connections.csv",
    "Each unit's five largest weights in each direction, without self-connections.",
    [
        _LAYER,
        _UNIT,
        Column("direction", str, "`out` or `in`"),
        Column("other", int, "the unit at the other end"),
        *_WEIGHT,
    ],
)

# Ablation

_ABLATED = [
    Column("group", str, "`controller`, `integrator`, `slowest` or `named`"),
    Column("tokens", str, "which tokens were scored: `all` or `final`"),
]
_DELTA_P = Column("delta_p", float, "the ablated minus the intact probability of the true token")
_DELTA_LOG_P = Column("delta_log_p", float, "the same for its natural logarithm")
ABLATION = Table(
    "ablation.csv",
    "What silencing each group of units costs. Means and intervals are over passages.",
    [
        *_ABLATED,
        _DELTA_P,
        *_interval("delta_p", "ci_"),
        _DELTA_LOG_P,
        *_interval("delta_log_p", "log_ci_"),
        _LAYER,
        Column("size", int, "the number of units in the group"),
        Column("passages", int, "how many passages have such tokens"),
        Column("random_delta_p", float, "`delta_p` with a fresh random group for each passage"),
        *_interval("random_delta_p", "random_ci_"),
        Column("random_delta_log_p", float, "`delta_log_p` with those groups"),
        Column(
            "t", float, "Student's t of the group against them; negative if the group hurts more"
        ),
        Column("p", float, "its two-sided p"),
        Column("cohens_d", float, "its effect size"),
        Column("matched_groups", int, "how many different norm-matched groups were drawn"),
        Column("matched_passages", int, "on how many passages, the first ones, they were run"),
        Column("subset_delta_p", float, "the group's `delta_p` on those passages"),
        Column("matched_delta_p", float, "the matched groups' mean `delta_p`"),
        Column("rank", int, "1 if the group hurts more than every matched one"),
        Column("rank_p", float, "`rank / (matched_groups + 1)`"),
        Column("norm_ratio", float, "the matched groups' mean outgoing norm over the group's"),
        Column(
            "norm_gap",
            float,
            "their mean absolute difference, in standard deviations of the layer's norms",
        ),
        Column(
            "verdict",
            str,
            "`hurts more than matched groups`, `no more than matched groups` or `inconclusive`",
        ),
    ],
)
ABLATION_DRAWS = Table(
    "ablation_draws.csv",
    "The values that `ablation.csv` was computed from.",
    [
        *_ABLATED,
        Column("kind", str, "`group`, `random` or `matched`"),
        Column(
            "draw",
            int,
            "a line of `passages.jsonl`, from 0; or the number of a matched group, whose values are means over its passages",
        ),
        _DELTA_P,
        _DELTA_LOG_P,
        Column("units", str, "the silenced units, separated by spaces"),
    ],
)

# A series of snapshots

OVER_TRAINING = Table(
    "over_training.csv",
    "`units.csv` for every snapshot. Only the last has an MDS map.",
    [_STEP, _TOKENS, *UNITS.columns],
)
OVER_TRAINING_LAYERS = Table(
    "over_training_layers.csv",
    "The main condition's rows of `layers.csv` for every snapshot.",
    [
        _STEP,
        _TOKENS,
        *_LAYER_MAP,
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

# The papers' claims

_PART = Column("part", str, "the name of a part of a claim, such as `C2a`")
_MODEL = Column("model", str, "the label of the pooled folders; empty in a single folder's tables")
_CONTROL_VALUE = Column("control", float, "the value of the statistic's control")
_VERDICT = [
    Column("claim", str, "`S1` to `C9`"),
    Column("statistic", str, "what is measured, in words"),
    Column("value", float, "its mean over seeds"),
    *_interval("value", "ci_"),
    _CONTROL_VALUE,
    Column("published", str, "the paper's value for that kind of model"),
    Column("verdict", str, "`supported`, `not supported`, `inconclusive` or `not measured`"),
    _PART,
    _MODEL,
    Column("seeds", int, "how many seeds had a value"),
    Column("rule", str, "what the interval must show"),
    Column("control_is", str, "what the control is"),
    Column("reason", str, "why, if the verdict is not by the rule alone"),
]
CLAIMS = Table("claims.csv", "A row for each part of the papers' claims and each model.", _VERDICT)
CHECKS = Table(
    "checks.csv",
    "The same for our own checks: the other similarity measures, `area` in place of timescale, the peaks of the frequency correlation, and each gain over its control.",
    _VERDICT,
)
STATISTICS = Table(
    "statistics.csv",
    "In a comparison, each folder's own value for each part.",
    [
        _MODEL,
        Column("folder", str, "the run or analysis"),
        Column("kind", str, "the kind of model"),
        _PART,
        Column("value", float, "the statistic"),
        _CONTROL_VALUE,
        Column("z", float, "the threshold of strong projections, if the part depends on it"),
    ],
)

ALL = [value for value in list(globals().values()) if isinstance(value, Table)]
