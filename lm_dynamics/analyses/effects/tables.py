"""The tables of units' effects on minimal pairs."""

from typing import ClassVar

from lm_dynamics.analyses.pairs.tables import CELL
from lm_dynamics.core.columns import LAYER, STEP, UNIT, interval
from lm_dynamics.core.schema import Column, Table
from lm_dynamics.core.summary import Record

_POSITION = [
    Column("position", int, "in words; 0 is the first word at which a pair's sentences differ"),
    Column("word", str, "the word there in one of the good sentences, as an example"),
]
_CHANGE = Column("change", float, "`accuracy` less that of the intact model on the same pairs")
_MARGIN = Column(
    "margin_change",
    float,
    "the mean change in the good less the bad sentence's log-probability, in nats",
)
UNIT_EFFECTS = Table(
    "unit_effects.csv",
    "What silencing each unit alone does to the minimal pairs. Dead units have no rows, and nor have some others if the sweep was over its budget.",
    [
        LAYER,
        UNIT,
        *CELL,
        Column("accuracy", float, "with the unit silenced, on both halves of the swept pairs"),
        _CHANGE,
        Column(
            "z", float, "the z-score of `change` among the layer's swept units, or among all heads"
        ),
        Column("confirmed", bool, "whether it was chosen and `p` is at most 0.05"),
        _MARGIN,
        Column("margin_z", float, "the z-score of `margin_change`"),
        Column("pairs", int, "how many pairs were swept"),
        Column(
            "above_chance",
            bool,
            "whether the intact model beats chance here, and its control in the task; if not, no unit is chosen",
        ),
        Column("chosen", bool, "whether it stood out on the first half of the pairs"),
        Column("held_out_change", float, "`change` on the second half alone"),
        Column(
            "p",
            float,
            "on that half, the larger p of McNemar's test and of the test that the harm is more than a shift of preference, with Holm's correction; empty unless chosen",
        ),
    ],
)
EFFECTS_OVER_TRAINING = Table(
    "effects_over_training.csv",
    "At each snapshot of a series, the effects of the units that were confirmed in the last one, on the half of the pairs that did not choose them.",
    [
        STEP,
        LAYER,
        UNIT,
        *CELL,
        Column("accuracy", float, "with the unit silenced"),
        _CHANGE,
        _MARGIN,
        Column("above_chance", bool, "as in unit_effects.csv, for the intact snapshot"),
        Column("p", float, "as in unit_effects.csv, but uncorrected"),
    ],
)
UNIT_TRACES = Table(
    "unit_traces.csv",
    "The confirmed units' states and gates after each word of the good sentences, in the tasks that depend on them.",
    [
        LAYER,
        UNIT,
        *CELL,
        Column(
            "site",
            str,
            "a state or a gate, such as `cell` or `forget`; `head` is the length of its output",
        ),
        *_POSITION,
        Column("sentences", int, "how many sentences have a word there"),
        Column("mean", float, "the mean over them"),
        *interval("mean", "ci_"),
    ],
)
UNIT_PATCHES = Table(
    "unit_patches.csv",
    "What happens when a confirmed unit is given, after one word, its value from a sentence that calls for the other answer.",
    [
        LAYER,
        UNIT,
        *CELL,
        *_POSITION,
        Column("pairs", int, "how many pairs have such a donor sentence and are right when intact"),
        Column("flipped", float, "the share of those that the patch makes wrong"),
        *interval("flipped", "ci_"),
        _MARGIN,
        Column(
            "control",
            float,
            "`flipped` for random unconfirmed units of the layer, each patched alone",
        ),
    ],
)
TABLES = [UNIT_EFFECTS, EFFECTS_OVER_TRAINING, UNIT_TRACES, UNIT_PATCHES]


class EffectSummary(Record):
    key: ClassVar[str] = "effects"

    held_at: str
    """What a silenced unit was held at: `zero` or `mean`."""
    site: str
    """The state that was silenced."""
    pairs: int
    """On how many pairs each unit was silenced."""
    swept_units: int
    """How many units were silenced."""
    units: int
    """How many are live."""
