"""The tables on unit features."""

from typing import ClassVar

from lm_dynamics.core.columns import LAYER, STEP, UNIT, interval
from lm_dynamics.core.schema import Column, Table
from lm_dynamics.core.summary import Record

_FEATURE = Column("feature", str, "such as `inside_quotes`, `sentence_position` or `pos=NOUN`")
_SCORES = [
    Column(
        "score",
        float,
        "the AUC (from 0.5) for a binary feature, or the size of Spearman's correlation for a graded one, in whichever direction the unit goes",
    ),
    Column(
        "control",
        float,
        "the score to beat: the higher of what any unit of the layer gets with the labels shifted by whole passages, and of what an untrained layer's units reach",
    ),
    Column("selective", bool, "whether `score_low` is over `control`"),
    Column("correlation", float, "Spearman's, with its sign, for either kind of feature"),
    *interval("score", "score_"),
]
FEATURE_SCORES = [column.name for column in _SCORES]
UNIT_FEATURES = Table(
    "unit_features.csv",
    "How closely each live unit's mapped state follows each feature of the text.",
    [
        LAYER,
        UNIT,
        _FEATURE,
        *_SCORES,
        Column(
            "strength",
            float,
            "what a unit's features are ranked by: the size of `correlation`, or 2 AUC - 1 from an AUC of 0.9, since a rare feature's correlation cannot be high",
        ),
        Column("measure", str, "what `score` is: `auc` or `spearman`"),
        Column(
            "within_word",
            float,
            "what remains of `score` when each word's mean is taken out of the unit's ranks",
        ),
        Column(
            "beyond_word",
            bool,
            "whether the unit is selective, and `within_word` also beats a control of its own",
        ),
    ],
)
UNIT_PASSAGES = Table(
    "unit_passages.jsonl",
    "The three passages in which each unit is highest, and the three in which it is lowest. Of a model with over 1,500 units it holds the slowest and the most selective.",
    [
        LAYER,
        UNIT,
        Column("end", str, "`highest` or `lowest`; the most extreme passage comes first"),
        Column("value", float, "the unit's mapped state after `word`"),
        Column("before", str, "the text before the word"),
        Column("word", str, "the word"),
        Column("after", str, "the text after it"),
    ],
)
FEATURES_OVER_TRAINING = Table(
    "features_over_training.csv",
    "Some rows of unit_features.csv at every snapshot. In each layer of the last one, they are the strongest feature of its ten slowest units, and the three strongest selective units of each feature.",
    [STEP, LAYER, UNIT, _FEATURE, *_SCORES],
)
TABLES = [UNIT_FEATURES, UNIT_PASSAGES, FEATURES_OVER_TRAINING]


class FeatureSummary(Record):
    key: ClassVar[str] = "features"

    state: str
    """The state that was compared with the features."""
    passages: int
    """How many were read of each text."""
    words: int
    """How many were scored in the first text."""
    false_positive_rate: float
    """The most that the chance of any false `selective` in a snapshot can be."""
    measured_on: dict[str, str]
    """For each feature, `the text` or the name of a file."""
