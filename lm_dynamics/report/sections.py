"""What a page is made of: sections, each with findings, figures and tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.report.look import house_style

Subject = TypeVar("Subject")  # one folder's Results, or a Comparison of several
HEADLINES = 6


@dataclass(frozen=True)
class Plot(Generic[Subject]):
    """A figure, named after its `draw`, which returns None if there is nothing to show."""

    draw: Callable[[Subject], Figure | None]
    title: str
    reading: str
    absent: str
    """What the page says in its place. Empty if its absence needs no remark."""

    @property
    def name(self) -> str:
        return self.draw.__name__


def plot(
    title: str, reading: str, absent: str = ""
) -> Callable[[Callable[[Subject], Figure | None]], Plot[Subject]]:
    """Give a drawing function its title and its line on how to read it."""
    return lambda draw: Plot(draw, title, reading, absent)


@dataclass(frozen=True)
class Listing:
    """A table on a page, its cells already text."""

    title: str
    cells: pd.DataFrame


@dataclass(frozen=True)
class Section(Generic[Subject]):
    """One topic. If it has nothing to show, the page says `absent`, or leaves it out."""

    title: str
    plots: Sequence[Plot[Subject]] = ()
    findings: Callable[[Subject], list[str]] = lambda _: []
    listings: Sequence[Callable[[Subject], Listing]] = ()
    absent: str = ""
    headlines: int = 1
    """How many of its first findings are fit for the closing summary."""


def draw_sections(sections: Sequence[Section[Subject]], subject: Subject) -> dict[str, Figure]:
    with house_style():
        drawn = {p.name: p.draw(subject) for section in sections for p in section.plots}
    return {name: figure for name, figure in drawn.items() if figure is not None}


def find_in_sections(sections: Sequence[Section[Subject]], subject: Subject) -> list[str]:
    """The headlines, which the sections fill by turns, and then the rest: each in page order."""
    found = [
        ((turn >= section.headlines, turn), sentence)
        for section in sections
        for turn, sentence in enumerate(section.findings(subject))
    ]
    chosen = sorted(range(len(found)), key=lambda i: found[i][0])
    return [found[i][1] for i in sorted(chosen[:HEADLINES]) + sorted(chosen[HEADLINES:])]
