"""Questions that the papers could not ask. Those here set one analysis's curve against another's.

A slow unit is a long one, in the studied layer. A curve is empty if the folder lacks it.
"""

from functools import partial
from math import log2, nan

import pandas as pd

from lm_dynamics.analyses import ANALYSES
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Course
from lm_dynamics.measures.statistics import correlate
from lm_dynamics.pipeline.analysis import imported, tables_of
from lm_dynamics.pipeline.claims import ClaimPart, Followed, Measured, Sign
from lm_dynamics.report.gains import rise

QUESTIONS = {
    "Q1": "Do slow units appear before or after agreement is learned?",
    "Q2": "Do slow units appear before or after topic is learned?",
    "Q3": "Are the units that agreement depends on slower than the rest?",
    "Q4": "Does effective context grow with the share of slow units?",
}
DECLARED = [each for analysis in ANALYSES for each in imported(analysis.claims)]


def followed(name: str) -> Followed:
    """A measure that no analysis declares is never measured."""
    measures = (each for each in DECLARED if isinstance(each, Followed) and each.name == name)
    return next(measures, Followed(name, lambda _: pd.Series(dtype=float), lambda _: nan))


def course(analysis: str, name: str, run: Tables) -> Course:
    sections = (s for each in ANALYSES if each.name == analysis for s in imported(each.sections))
    courses = (each for section in sections for each in section.courses(run) if each.name == name)
    return next(courses, Course(name, pd.Series(dtype=float), None))


SIMPLE = followed("agreement with an adjacent subject")
DISTRACTED = followed("agreement across a distractor")
READOUT, SIMILARITY = followed("topic read-out"), followed("topic similarity")
_LONG_UNITS, _LAYERS = "gate-long", "over_training_layers"


def slow_share(run: Tables) -> pd.Series:
    if not (table := next((t for t in tables_of(ANALYSES) if t.name == _LAYERS), None)):
        return pd.Series(dtype=float)
    rows = run.rows(table, "share_long", layer=run.studied_layer)
    return rows.set_index("step")["share_long"].sort_index()


def effective_context(run: Tables) -> pd.Series:
    """Infinite where no distance that was tried is enough."""
    return course("context", "effective context", run).curve


def _from_the_start(run: Tables, *curves: pd.Series) -> bool:
    return run.training_finished and all(len(c) > 2 and c.index[0] == 0 for c in curves)


def _order(name: str, what: str, learned: Followed, gate: str) -> ClaimPart:
    """An onset is the step from which a measure keeps half of its gain."""

    def measure(run: Tables) -> Measured | None:
        share = slow_share(run)
        if not _from_the_start(run, share, learned.curve(run)):
            return None
        slow = rise(share, 0).reached(0.5)
        return Measured(log2(learned.onset(run) / slow), slow)

    return ClaimPart(
        name,
        f"log2 of the onset of {what} over that of slow units",
        measure,
        Sign(0.5, "slow units first", "slow units later", "at the same time"),
        "the step of the slow units' onset",
        gates=(_LONG_UNITS, gate),
        undefined="no clear gain",
    )


def _context_with_share(run: Tables, by_change: bool = False) -> Measured | None:
    curves = [slow_share(run), effective_context(run)]
    if not _from_the_start(run, *curves):
        return None
    ranks = pd.concat(curves, axis=1, join="inner").rank()
    both = ranks.diff() if by_change else ranks
    return Measured(correlate(both.iloc[:, 0], both.iloc[:, 1]).r)


_growth = partial(ClaimPart, rule=Sign(0.3, "yes", "it shrinks", "no"), gates=(_LONG_UNITS,))
PARTS = [
    _order("Q1a", DISTRACTED.name, DISTRACTED, "gate-distractor"),
    _order("Q1b", SIMPLE.name, SIMPLE, "gate-simple"),
    _order("Q2a", "the topic read-out", READOUT, "gate-topic"),
    _order("Q2b", "fixed-rank CCA with the topic tagger", SIMILARITY, "gate-topic"),
    _growth(
        "Q4a",
        "ρ over snapshots of effective context with the share of slow units",
        _context_with_share,
    ),
    _growth(
        "Q4b",
        "r of their changes in rank from one snapshot to the next",
        partial(_context_with_share, by_change=True),
        undefined="one of them changes alike at every snapshot",
    ),
]
