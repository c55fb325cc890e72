"""Questions that the papers could not ask, Q1 to Q4, from the analysis of a run's snapshots.

A slow unit is a long one, in the studied layer.
"""

from collections.abc import Callable
from functools import partial
from math import log2, nan

import pandas as pd

from lm_dynamics.analyses.context.report import context_gain
from lm_dynamics.analyses.effects.tables import UNIT_EFFECTS
from lm_dynamics.analyses.over_training.tables import OVER_TRAINING_LAYERS
from lm_dynamics.analyses.readouts.claims import readout_gain
from lm_dynamics.analyses.similarity.claims import similarity_rise
from lm_dynamics.analyses.similarity.tables import FIXED_RANK
from lm_dynamics.analyses.timescales.tables import UNITS
from lm_dynamics.core.results import Tables
from lm_dynamics.measures.statistics import correlate
from lm_dynamics.pipeline.claims import ClaimPart, Gate, Measured, Sign
from lm_dynamics.report.gains import Gain, rise
from lm_dynamics.study import gates

QUESTIONS = {
    "Q1": "Do slow units appear before or after agreement is learned?",
    "Q2": "Do slow units appear before or after topic is learned?",
    "Q3": "Are the units that agreement depends on slower than the rest?",
    "Q4": "Does effective context grow with the share of slow units?",
}
_MOST_HARMFUL = 10
Course = Callable[[Tables], pd.Series]
"""A measure by step, which is empty if the folder lacks it."""


def slow_share(run: Tables) -> pd.Series:
    rows = run.rows(OVER_TRAINING_LAYERS, "share_long", layer=run.studied_layer)
    return rows.set_index("step")["share_long"].sort_index()


def effective_context(run: Tables) -> pd.Series:
    """Infinite where no distance that was tried is enough."""
    return context_gain(run).curve


def topic_similarity(run: Tables) -> pd.Series:
    return run.top_curve(FIXED_RANK, "topic")


simple_agreement = partial(gates.agreement, kind=gates.SIMPLE)
distracted_agreement = partial(gates.agreement, kind=gates.DISTRACTED)


def _from_the_start(run: Tables, *courses: Course) -> list[pd.Series]:
    """No curves, unless all of them follow a finished run from step 0."""
    curves = [course(run) for course in courses]
    whole = run.training_finished and all(len(c) > 2 and c.index[0] == 0 for c in curves)
    return curves if whole else []


def _after_slow_units(
    run: Tables, course: Course, gain: Callable[[Tables], Gain]
) -> Measured | None:
    """An onset is the step from which a measure keeps half of its gain."""
    if not _from_the_start(run, slow_share, course):
        return None
    slow = rise(slow_share(run), 0).reached(0.5)
    return Measured(log2(gain(run).reached(0.5) / slow), slow)


def unit_dependence(run: Tables, task: str | None = None) -> pd.DataFrame:
    """For each swept unit: `margin_change`, `confirmed`, and the `percentile` of its area.

    Only conditions in which the intact model beats chance count. Area is used since every unit
    has one, and it is ranked among all units of the same layer.
    """
    rows = run.rows(UNIT_EFFECTS, above_chance=True, **({"task": task} if task else {}))
    how = {"margin_change": "mean", "confirmed": "any"}
    effects = rows.groupby(["layer", "unit"]).agg(how).reset_index()
    units = run.rows(UNITS, "area")[["layer", "unit", "area"]]
    areas = units.groupby("layer")["area"]
    return effects.merge(units.assign(percentile=(areas.rank() - 0.5) / areas.transform("size")))


def most_harmful(units: pd.DataFrame) -> pd.DataFrame:
    return units.nsmallest(_MOST_HARMFUL, "margin_change")


def _confirmed(units: pd.DataFrame) -> pd.DataFrame:
    return units[units["confirmed"].astype(bool)]


def _slower_than_rest(
    run: Tables, choose: Callable[[pd.DataFrame], pd.DataFrame], task: str | None = None
) -> Measured | None:
    if run.rows(UNIT_EFFECTS, task=gates.DISTRACTED[0]).empty or run.rows(UNITS).empty:
        return None  # the pairs are not the built-in ones on agreement
    units = unit_dependence(run, task)
    return Measured(choose(units)["percentile"].mean() - 0.5 if len(units) else nan)


def _context_with_share(run: Tables, by_change: bool) -> Measured | None:
    if not (curves := _from_the_start(run, slow_share, effective_context)):
        return None
    ranks = pd.concat(curves, axis=1, join="inner").rank()
    both = ranks.diff() if by_change else ranks
    return Measured(correlate(both.iloc[:, 0], both.iloc[:, 1]).r)


def _order(
    name: str, what: str, course: Course, gain: Callable[[Tables], Gain], gate: Gate
) -> ClaimPart:
    return ClaimPart(
        name,
        f"log2 of the onset of {what} over that of slow units",
        partial(_after_slow_units, course=course, gain=gain),
        Sign(0.5, "slow units first", "slow units later", "at the same time"),
        "the step of the slow units' onset",
        gates=(gates.LONG_UNITS.name, gate.name),
        undefined="no clear gain",
    )


_SLOWER = Sign(0.1, "slower", "faster", "no different")
_GROWS = Sign(0.3, "yes", "it shrinks", "no")
_PERCENTILE = "mean percentile in area, less a half, of the"
_HARMFUL = f"{_PERCENTILE} {_MOST_HARMFUL} units whose silencing most lowers the margin"
PARTS = [
    _order(
        "Q1a",
        "agreement across a distractor",
        distracted_agreement,
        lambda run: rise(distracted_agreement(run)),
        gates.DISTRACTED_AGREEMENT,
    ),
    _order(
        "Q1b",
        "agreement with an adjacent subject",
        simple_agreement,
        lambda run: rise(simple_agreement(run)),
        gates.SIMPLE_AGREEMENT,
    ),
    _order(
        "Q2a",
        "the topic read-out",
        gates.topic_readout,
        partial(readout_gain, group="topic"),
        gates.TOPIC,
    ),
    _order(
        "Q2b",
        "fixed-rank CCA with the topic tagger",
        topic_similarity,
        partial(similarity_rise, tagger="topic"),
        gates.TOPIC,
    ),
    ClaimPart(
        "Q3a",
        _HARMFUL,
        partial(_slower_than_rest, choose=most_harmful),
        _SLOWER,
        gates=(gates.SIMPLE_AGREEMENT.name,),
    ),
    ClaimPart(
        "Q3b",
        f"{_HARMFUL} across a noun",
        partial(_slower_than_rest, choose=most_harmful, task=gates.DISTRACTED[0]),
        _SLOWER,
        gates=(gates.DISTRACTED_AGREEMENT.name,),
    ),
    ClaimPart(
        "Q3c",
        f"{_PERCENTILE} confirmed units",
        partial(_slower_than_rest, choose=_confirmed),
        _SLOWER,
        gates=(gates.SIMPLE_AGREEMENT.name,),
        undefined="no confirmed unit",
    ),
    ClaimPart(
        "Q4a",
        "ρ over snapshots of effective context with the share of slow units",
        partial(_context_with_share, by_change=False),
        _GROWS,
        gates=(gates.LONG_UNITS.name,),
    ),
    ClaimPart(
        "Q4b",
        "r of their changes in rank from one snapshot to the next",
        partial(_context_with_share, by_change=True),
        _GROWS,
        undefined="one of them changes alike at every snapshot",
        gates=(gates.LONG_UNITS.name,),
    ),
]
