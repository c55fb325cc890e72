"""The parts of a report that an analysis supplies. They are declarations, and draw nothing."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import pandas as pd

from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.findings import Course, Finding

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Subject = TypeVar("Subject")  # one folder's results, or a comparison of several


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

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w-]*", self.name):
            raise SettingError(
                f"a figure cannot be saved as {self.name!r}.\nUse letters, digits and underscores."
            )

    def caption(self, subject: Subject) -> str:
        return f"{self.reading} {self.remark(subject)}".strip()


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
    kinds: Sequence[str] = ("analysis",)
    """The kinds of folder whose report has it: `training`, `analysis` or both."""
    absent: str = ""
    """What the report of the first of those kinds says if it has nothing to show."""
