"""Questions that the papers could not ask. Those here set one analysis's curve against another's.

A slow unit is a long one, in the studied layer. A curve is empty if the folder lacks it.
"""

from dataclasses import replace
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
    "Q5": "Do architectures learn the same things in the same order?",
    "Q6": "When does the swap window take its shape, and what shape is it?",
    "Q7": "Do the slowest units, heads or directions carry the gain from distant context?",
    "Q8": "Do set timescales help an LSTM on rare words and distant context?",
    "Q9": "Does the fit to reading times go on rising, or peak?",
}
DECLARED = [each for analysis in ANALYSES for each in imported(analysis.claims)]


def followed(name: str) -> Followed:
    """A measure that no analysis declares is never measured."""
    measures = (each for each in FOLLOWED if each.name == name)
    return next(measures, Followed(name, lambda _: pd.Series(dtype=float), lambda _: nan))


def course(analysis: str, name: str, run: Tables) -> Course:
    sections = (s for each in ANALYSES if each.name == analysis for s in imported(each.sections))
    courses = (each for section in sections for each in section.courses(run) if each.name == name)
    return next(courses, Course(name, pd.Series(dtype=float), None))


_LONG_UNITS, _LAYERS = "gate-long", "over_training_layers"


def slow_share(run: Tables) -> pd.Series:
    if not (table := next((t for t in tables_of(ANALYSES) if t.name == _LAYERS), None)):
        return pd.Series(dtype=float)
    rows = run.rows(table, "share_long", layer=run.studied_layer)
    return rows.set_index("step")["share_long"].sort_index()


def effective_context(run: Tables) -> pd.Series:
    """Infinite where no distance that was tried is enough."""
    return course("context", "effective context", run).curve


SLOW = Followed(
    "slow units", slow_share, lambda r: rise(slow_share(r), 0).reached(0.5), _LONG_UNITS
)
FOLLOWED = [SLOW, *(each for each in DECLARED if isinstance(each, Followed))]
SIMPLE = followed("agreement with an adjacent subject")
DISTRACTED = followed("agreement across a distractor")
READOUT, SIMILARITY = replace(followed("topic read-out"), gate="gate-topic"), followed("topic")
_WINDOW = followed("the window's shape")
_UNIGRAM, _BIGRAM, _TRIGRAM = (followed(f"the {n}gram phase") for n in ("uni", "bi", "tri"))


def from_the_start(run: Tables, *curves: pd.Series) -> bool:
    return run.training_finished and all(len(c) > 2 and c.index[0] == 0 for c in curves)


def _order(name: str, one: Followed, other: Followed, *gates: str, what: str = "") -> ClaimPart:
    """An onset is the step from which a measure keeps half of its gain. A phase's is its peak."""

    def measure(run: Tables) -> Measured | None:
        if not from_the_start(run, one.curve(run), other.curve(run)):
            return None
        step = one.onset(run)
        return Measured(log2(other.onset(run) / step), step)

    return ClaimPart(
        name,
        f"log2 of the onset of {what or other.name} over that of {one.name}",
        measure,
        Sign(0.5, f"{one.name} first", f"{one.name} later", "at the same time"),
        f"the step of the onset of {one.name}",
        gates=tuple(filter(None, [one.gate, other.gate, *gates])),
        undefined="no clear gain",
    )


def _context_with_share(run: Tables, by_change: bool = False) -> Measured | None:
    curves = [slow_share(run), effective_context(run)]
    if not from_the_start(run, *curves):
        return None
    ranks = pd.concat(curves, axis=1, join="inner").rank()
    both = ranks.diff() if by_change else ranks
    return Measured(correlate(both.iloc[:, 0], both.iloc[:, 1]).r)


_growth = partial(ClaimPart, rule=Sign(0.3, "yes", "it shrinks", "no"), gates=(_LONG_UNITS,))
PARTS = [
    _order("Q1a", SLOW, DISTRACTED),
    _order("Q1b", SLOW, SIMPLE),
    _order("Q2a", SLOW, READOUT, what="the topic read-out"),
    _order("Q2b", SLOW, SIMILARITY, what="fixed-rank CCA with the topic tagger"),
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
    _order("Q5a", followed("part of speech"), SIMILARITY),
    _order("Q5b", _UNIGRAM, _BIGRAM, "gate-unigram"),
    _order("Q5c", _BIGRAM, _TRIGRAM, "gate-bigram"),
    _order("Q6a", _WINDOW, followed("words")),
    _order("Q6c", _WINDOW, SIMPLE),
    _order("Q6d", _WINDOW, DISTRACTED),
    _order("Q6e", _WINDOW, followed("recall")),
]
