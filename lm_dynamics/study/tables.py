"""The tables on the papers' claims, and on our own questions."""

from lm_dynamics.core.columns import interval
from lm_dynamics.core.schema import Column, Table

_PART = Column("part", str, "the name of a part of a claim, such as `C2a`")
_MODEL = Column("model", str, "the label of the pooled folders; empty in a single folder's tables")
_CONTROL_VALUE = Column("control", float, "the value of the statistic's control")
_VERDICT = [
    Column("claim", str, "`S1` to `C9`, or a question, `Q1` to `Q9`"),
    Column("statistic", str, "what is measured, in words"),
    Column("value", float, "its mean over seeds"),
    *interval("value", "ci_"),
    _CONTROL_VALUE,
    Column("published", str, "the paper's value for that kind of model"),
    Column(
        "verdict",
        str,
        "`supported`, `not supported`, `inconclusive`, `not testable at this size` or `not measured`",
    ),
    _PART,
    _MODEL,
    Column("seeds", int, "how many seeds had a value"),
    Column("rule", str, "what the interval must show"),
    Column("control_is", str, "what the control is"),
    Column("reason", str, "why, if the verdict is not by the rule alone; or a caveat"),
    Column(
        "seeds_to_settle",
        float,
        "if it is inconclusive, [how many seeds](study.md#how-many-seeds-would-settle-it) would give a verdict four times in five; `inf` if over 100",
        optional=True,
    ),
]
CLAIMS = Table("claims.csv", "A row for each part of the papers' claims and each model.", _VERDICT)
CHECKS = Table(
    "checks.csv",
    "The same for our own checks: the other similarity measures, `area` in place of timescale, the peaks of the frequency correlation, and each gain over its control.",
    _VERDICT,
)
QUESTIONS = Table(
    "questions.csv",
    "The same for the questions that the papers could not ask. In place of `supported` and `not supported`, the verdict is the answer in words.",
    _VERDICT,
)
GATES = Table(
    "gates.csv",
    "What each model has reached of the things that claims and questions need.",
    [
        _MODEL,
        Column("gate", str, "its name, such as `gate-ngram`"),
        Column("asks", str, "what a run must reach, in words"),
        Column("value", float, "the mean over seeds of what was reached"),
        Column("low", float, "its lowest value in a seed"),
        Column("high", float, "its highest"),
        Column("control", float, "the mean of what it is set against"),
        Column("seeds", int, "how many seeds were measured"),
        Column("reached", int, "how many of them reached it"),
    ],
)
STATISTICS = Table(
    "statistics.csv",
    "In a comparison, each folder's own value for each part and gate.",
    [
        _MODEL,
        Column("folder", str, "the run or analysis"),
        Column("kind", str, "the kind of model"),
        _PART,
        Column("value", float, "the statistic"),
        _CONTROL_VALUE,
        Column("z", float, "the threshold of strong projections, if the part depends on it"),
        Column(
            "unmet",
            str,
            "the first of the part's gates that the run has not reached, or `unchecked` if it has no n-gram baseline",
            True,
        ),
        Column("item", str, "if the part has a value for each of many words, its checksum", True),
    ],
)
TABLES = [CLAIMS, CHECKS, QUESTIONS, GATES, STATISTICS]
