"""What an analysis gives to a report, as data: findings, figures and tables, in sections."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import IntEnum
from functools import partial
from math import nan
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
import pandas as pd

from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.outputs import FINDINGS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Subject = TypeVar("Subject")  # one folder's results, or a comparison of several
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
    kind: str = ""
    """`head` or `direction`, if those are not units of the studied site."""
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


@dataclass(frozen=True)
class Plot(Generic[Subject]):
    """A figure: a table of the plotted numbers, and a function that draws that table.

    >>> from matplotlib.figure import Figure
    >>> def draw(rows, labels):
    ...     figure = Figure(figsize=(3, 2), layout="constrained")
    ...     figure.subplots().hist(rows["area"])
    ...     return figure
    >>> areas = lambda results: results.units[["layer", "unit", "area"]]
    >>> plot = lm_dynamics.Plot("areas", "Area of each unit", "Right is slower.", areas, draw)
    """

    name: str
    """Of its files: figures/NAME.csv, NAME.png and NAME.pdf."""
    title: str
    reading: str
    """The caption, which says how to read it."""
    table: Callable[[Subject], pd.DataFrame | None]
    """Without any rows, the figure is not drawn."""
    draw: Callable[[pd.DataFrame, Subject], "Figure"]
    """Gets those rows, and the results less their tables, from which to label the axes."""
    absent: str = ""
    """What the page says in its place. Empty if its absence needs no remark."""
    remark: Callable[[Subject], str] = lambda _: ""
    """What the caption adds for these results."""
    marks: Mapping[str, str] = field(default_factory=dict, compare=False)
    """Sentences on what is not always drawn, each with a condition for `DataFrame.eval`. The
    caption has those whose condition holds of some row."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w-]*", self.name):
            raise SettingError(
                f"a figure cannot be saved as {self.name!r}.\nUse letters, digits and underscores."
            )

    def caption(self, rows: pd.DataFrame, subject: Subject) -> str:
        holds = partial(rows.eval, engine="python")
        marks = [said for said, condition in self.marks.items() if np.any(holds(condition))]
        return " ".join([self.reading, *marks, self.remark(subject)]).strip()


def plot(
    table: Callable[[Subject], pd.DataFrame | None], title: str, reading: str, **more: Any
) -> Callable[[Callable[[pd.DataFrame, Subject], "Figure"]], Plot[Subject]]:
    """Make a `Plot` of a drawing function, under that function's name."""
    return lambda draw: Plot(draw.__name__, title, reading, table, draw, **more)


@dataclass(frozen=True)
class Listing:
    """A table on a page. Its cells are already formatted as text."""

    title: str
    cells: pd.DataFrame
    caption: Sequence[str] = ()
    """Lines under the title. A listing with neither cells nor a caption is left out."""


@dataclass(frozen=True)
class Widget:
    """A part of a page that the reader can work."""

    title: str
    caption: str
    script: Path
    """The body of a JavaScript function of `root`, the element to fill, and of `data`."""
    data: Any
    """Anything that JSON can hold."""


@dataclass(frozen=True)
class Section(Generic[Subject]):
    """One topic of a report. Each function is given the results.

    >>> def findings(results):
    ...     area = results.units["area"].max()
    ...     yield lm_dynamics.Finding(f"The largest area is {area:.2f}.", "area", area)
    >>> section = lm_dynamics.Section("Areas", findings=findings, question="How slow are units?")
    """

    title: str
    plots: Sequence[Plot[Subject]] = ()
    findings: Callable[[Subject], Iterable[Finding | None]] = lambda _: ()
    listings: Sequence[Callable[[Subject], Listing]] = ()
    _: KW_ONLY
    question: str = ""
    """What its findings answer, unless they name a question of their own."""
    methods: Callable[[Subject], Iterable[str]] = lambda _: ()
    """Sentences for a paper, on what the results show to have been done."""
    references: Sequence[str] = ()
    """The works that those sentences cite."""
    courses: Callable[[Subject], Iterable[Course]] = lambda _: ()
    """Its measures over training, for the timeline."""
    widget: Callable[[Subject], Widget | None] = lambda _: None
    """What the reader can look up in it."""
    kinds: Sequence[str] = ("analysis",)
    """The kinds of folder whose report has it: `training`, `analysis` or both."""
    absent: str = ""
    """What the report of the first of those kinds says if it has nothing to show."""
