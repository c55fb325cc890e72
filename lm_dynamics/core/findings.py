"""What a report says about a model, as data. Nothing reads a finding's sentence back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum
from math import nan
from typing import Any

import pandas as pd

from lm_dynamics.core.outputs import FINDINGS

MOST_ANSWERS = 5
LEARNED_WHEN = "What was learned when?"
HOW_FAR = "How far back does the model look?"
WHAT_UNITS_DO = "What do units do?"


class Lead(IntEnum):
    """How much a finding deserves one of the few places at the top of a report."""

    FIRST = -1  # a rare result, which opens its answer
    NEEDED = 0  # a positive result, or what the user asked for
    USUAL = 1
    SPARE = 2


@dataclass(frozen=True)
class Finding:
    """One result, with the numbers that its sentence is made from. It is a row of findings.csv.

    >>> cost, control = 0.31, 0.02
    >>> sentence = f"Silencing unit 3 costs {cost} nats, against {control} for the median unit."
    >>> finding = lm_dynamics.Finding(sentence, "cost", cost, control=control, units=[(1, 3)])
    """

    sentence: str
    measure: str = ""
    value: float = nan
    ci_low: float = nan
    ci_high: float = nan
    _: KW_ONLY
    control: float = nan
    sample: float = nan
    clear: bool = False
    step: int | None = None
    units: Sequence[tuple[int, int]] = ()
    """The layer and number of each unit that it names. Each gets a link to the explorer."""
    question: str = ""
    """By default, that of its section."""
    lead: Lead | None = None
    """Without one, it is shown only under the report's details."""
    figure: str = ""
    """The figure to show beside it if it leads. By default, the first of its section."""
    terms: str = ""
    """What its words mean, for a new reader."""
    analysis: str = ""
    """The report fills this in."""


def findings_table(findings: Iterable[Finding]) -> pd.DataFrame:
    rows = [[getattr(finding, name) for name in FINDINGS.names] for finding in findings]
    table = pd.DataFrame(rows, columns=FINDINGS.names).astype({"clear": bool})
    return table.astype(dict.fromkeys(FINDINGS.of_type(table, int, float), float))


def answers(findings: Iterable[Finding]) -> dict[str, list[Finding]]:
    """The questions that open a report, in order of appearance, each with its leading findings."""
    asked: dict[str, list[Finding]] = {}
    for finding in findings:
        if finding.lead is not None:
            asked.setdefault(finding.question, []).append(finding)
    for leading in asked.values():
        leading.sort(key=lambda finding: finding.lead or 0)
    kept = sorted(asked, key=lambda question: asked[question][0].lead or 0)[:MOST_ANSWERS]
    return {question: leading for question, leading in asked.items() if question in kept}


def by_importance(findings: Sequence[Finding]) -> list[Finding]:
    """The first finding of each answer, then the answers' others, and then the rest."""
    answered = answers(findings).values()
    leading = [each[0] for each in answered] + [other for each in answered for other in each[1:]]
    return leading + [each for each in findings if not any(each is one for one in leading)]


@dataclass(frozen=True)
class Course:
    """One measure by step, for the timeline and for the study."""

    name: str
    curve: pd.Series
    step: int | None
    """From which it keeps 90% of its gain. None if that is not clear."""
    form: Callable[[Any], str] = lambda value: f"{value:z.2f}".replace("-", "−")
    control: tuple[str, Any] = ("", None)
    """Its name, and its value at the last step."""
    sign: int = 1
    """-1 if lower is better."""
