"""The tables on test suites."""

from typing import ClassVar

from lm_dynamics.core.columns import STEP, interval
from lm_dynamics.core.schema import Column, Table
from lm_dynamics.core.summary import Record
from lm_dynamics.pipeline.probes.summary import ProbeRecord

SUITE_ACCURACY = "suite_accuracy"

_SUITE = Column("suite", str, "its `meta.name`, or else the name of its file")
_ITEM = Column("item", int, "its `item_number`")
SUITES = Table(
    "suites.csv",
    "Each snapshot's accuracy on each test suite. Intervals are Wilson's.",
    [
        STEP,
        _SUITE,
        Column("items", int, "how many items were scored"),
        Column("skipped", int, "how many others were not, because of a word that the model lacks"),
        Column("accuracy", float, "the share of the items in which every prediction holds"),
        *interval("accuracy", "ci_"),
        Column("control", float, "chance: the mean accuracy of models that predict at random"),
        Column(
            "order_gain",
            float,
            "the nats a token by which the model predicts some of the suite's sentences better than the same tokens shuffled, and than a uniform guess",
        ),
    ],
)
SUITE_ITEMS = Table(
    "suite_items.csv",
    "Each snapshot's verdict on each item of the test suites that was scored.",
    [STEP, _SUITE, _ITEM, Column("correct", bool, "whether every prediction holds")],
)
SUITE_REGIONS = Table(
    "suite_regions.csv",
    "Each snapshot's surprisal in each region of those items.",
    [
        STEP,
        _SUITE,
        _ITEM,
        Column("condition", str, "its `condition_name`"),
        Column("region", int, "its `region_number`"),
        Column("name", str, "its name in `region_meta`, or empty"),
        Column("content", str, "its words"),
        Column(
            "surprisal",
            float,
            "the plain sum over its tokens, in bits; 0 for an empty region, and empty if it has an unknown word",
        ),
    ],
)
TABLES = [SUITES, SUITE_ITEMS, SUITE_REGIONS]


class SuitesSummary(Record):
    key: ClassVar[str] = "suites"

    start: str
    """The tokens that were read before each sentence."""
    with_unknown_words: int
    """How many scored items have an unknown word in all their conditions."""
    digest: str
    """Of the suites' sentences and formulas."""


class ProbedSuites(ProbeRecord, SuitesSummary):
    key: ClassVar[str] = "probes.suites"
