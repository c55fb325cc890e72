"""A page and its sections. It is one HTML file, with its pictures, styles and scripts inside."""

import base64
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any, Generic, TypeVar

import jinja2
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.report.look import house_style
from lm_dynamics.report.saving import Picture
from lm_dynamics.report.wording import counted

Subject = TypeVar("Subject")  # one folder's Results, or a Comparison of several
HEADLINES = 6
_PHONE_CHARACTERS = 44
_PIXELS_PER_INCH = 122  # on the page, so that all figures' labels are of one size
_LARGEST_CARRIED = 400_000  # bytes; the page links to a larger PDF in figures/


@dataclass(frozen=True)
class Plot(Generic[Subject]):
    """A figure, named after its `draw`, which returns None if there is nothing to show."""

    draw: Callable[[Subject], Figure | None]
    title: str
    reading: str
    absent: str
    """What the page says in its place. Empty if its absence needs no remark."""
    remark: Callable[[Subject], str]
    """What the caption adds for this subject, or nothing."""

    @property
    def name(self) -> str:
        return self.draw.__name__


def plot(
    title: str, reading: str, absent: str = "", remark: Callable[[Any], str] = lambda _: ""
) -> Callable[[Callable[[Subject], Figure | None]], Plot[Subject]]:
    """Make a Plot of a drawing function. `reading` is the caption that says how to read it."""
    return lambda draw: Plot(draw, title, reading, absent, remark)


@dataclass(frozen=True)
class Listing:
    """A table on a page. Its cells are already formatted as text."""

    title: str
    cells: pd.DataFrame
    caption: Sequence[str] = ()
    """Lines under the title. A listing with neither cells nor a caption is left out."""

    @property
    def is_wide(self) -> bool:
        """Whether its columns would not all fit on a phone."""
        lines = [self.cells.columns, *self.cells.to_numpy()]
        words = [[max(map(len, str(cell).split()), default=0) for cell in line] for line in lines]
        return bool((np.max(words, axis=0) + 2).sum() > _PHONE_CHARACTERS)


@dataclass(frozen=True)
class Section(Generic[Subject]):
    """One topic. If it has nothing to show, the page says `absent`, or leaves it out."""

    title: str
    plots: Sequence[Plot[Subject]] = ()
    findings: Callable[[Subject], list[str]] = lambda _: []
    listings: Sequence[Callable[[Subject], Listing]] = ()
    absent: str = ""
    headlines: int = 1
    """How many of its first findings may appear in the summary that a command prints."""
    stage: str = ""
    """The analysis stage that it shows. If that was left out, the reason replaces `absent`."""


def each_figure(
    sections: Sequence[Section[Subject]], subject: Subject
) -> Iterator[tuple[str, Figure]]:
    for each in (each for section in sections for each in section.plots):
        with house_style():
            figure = each.draw(subject)
        if figure is not None:
            yield each.name, figure


def draw_sections(sections: Sequence[Section[Subject]], subject: Subject) -> dict[str, Figure]:
    return dict(each_figure(sections, subject))


@dataclass(frozen=True)
class Answer:
    """One of the findings that a page opens with."""

    question: str
    sentences: Sequence[str]
    figures: Sequence[str] = ()
    """The first of these that was drawn is shown."""
    sections: Sequence[str] = ()
    """The titles of those that say more."""
    units: Sequence[tuple[int, int]] = ()
    """The layer and number of each unit that gets a link to the explorer."""
    terms: str = ""
    """What its words mean, for a new reader."""


def find_in_sections(
    sections: Sequence[Section[Subject]], subject: Subject, answers: Sequence[Answer] = ()
) -> list[str]:
    """All findings: the headlines, and then the rest in the sections' order.

    The first sentence of each answer is a headline. For the places left, each section's first
    finding comes before any section's second.
    """
    leading = [answer.sentences[0] for answer in answers]
    found = [
        ((turn >= section.headlines, turn), sentence)
        for section in sections
        for turn, sentence in enumerate(section.findings(subject))
        if sentence not in leading
    ]
    chosen, room = sorted(range(len(found)), key=lambda i: found[i][0]), HEADLINES - len(leading)
    return leading + [found[i][1] for i in sorted(chosen[:room]) + sorted(chosen[room:])]


@dataclass(frozen=True)
class Frame:
    """The parts of a page that belong to no section."""

    title: str
    subtitle: str
    warnings: Sequence[str]
    commands: Sequence[str]
    notes: Sequence[str] = ()
    records: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Settings, versions and the like: by heading, names and their values."""
    explorer: dict[str, Any] | None = None
    answers: Sequence[Answer] = ()
    methods: str = ""
    references: Sequence[str] = ()
    files: Sequence[str] = ()
    """The tables that lie beside the page."""


def render_page(
    frame: Frame, sections: Sequence[Section[Subject]], subject: Subject, saved: dict[str, Picture]
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lm_dynamics.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    shown = [_shown(section, subject, saved) for section in sections]
    shown = [each for each in shown if each["filled"] or each["findings"] or each["absent"]]
    pictures = {each["plot"].name: each for section in shown for each in section["pictures"]}
    answers = []
    for answer in frame.answers:
        picture = next((pictures.pop(name) for name in answer.figures if name in pictures), None)
        answers.append((answer, picture, [s for s in shown if s["title"] in answer.sections]))
    plotly = files("plotly") / "package_data" / "plotly.min.js"
    return environment.get_template("page.html").render(
        frame=frame,
        answers=answers,
        leading=set(saved).difference(pictures),
        sections=shown,
        plotly=plotly.read_text("utf-8") if frame.explorer else "",
    )


def _shown(
    section: Section[Subject], subject: Subject, saved: dict[str, Picture]
) -> dict[str, Any]:
    pictures = [_picture(p, saved[p.name], subject) for p in section.plots if p.name in saved]
    listings: list[Listing] = [listing(subject) for listing in section.listings]
    listings = [listing for listing in listings if listing.caption or not listing.cells.empty]
    findings = section.findings(subject)
    sizes = {"finding": len(findings), "figure": len(pictures), "table": len(listings)}
    return {
        "title": section.title,
        "anchor": section.title.lower().replace(" ", "-"),
        "contents": ", ".join(counted(n, noun) for noun, n in sizes.items() if n) or "not measured",
        "findings": findings,
        "pictures": pictures,
        "listings": listings,
        "filled": bool(pictures or listings),
        "undrawn": [plot for plot in section.plots if plot.name not in saved and plot.absent],
        "absent": section.absent,
    }


def _picture(plot: Plot[Subject], picture: Picture, subject: Subject) -> dict[str, Any]:
    width, height = (round(inches * _PIXELS_PER_INCH) for inches in picture.inches)
    is_carried = len(picture.pdf) <= _LARGEST_CARRIED
    return {
        "plot": plot,
        "caption": f"{plot.reading} {plot.remark(subject)}".strip(),
        "source": _inline("image/webp", picture.webp),
        "pdf": _inline("application/pdf", picture.pdf)
        if is_carried
        else f"figures/{plot.name}.pdf",
        "width": width,
        "height": height,
    }


def _inline(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
