"""A page and its sections. It is one HTML file, with its pictures, styles and scripts inside."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any, Generic, TypeVar

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.report.look import house_style
from lm_dynamics.report.saving import Picture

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


def draw_sections(sections: Sequence[Section[Subject]], subject: Subject) -> dict[str, Figure]:
    with house_style():
        drawn = {p.name: p.draw(subject) for section in sections for p in section.plots}
    return {name: figure for name, figure in drawn.items() if figure is not None}


def find_in_sections(sections: Sequence[Section[Subject]], subject: Subject) -> list[str]:
    """All findings: the headlines, and then the rest, each in the page's order.

    Each section's first finding becomes a headline before any section's second does.
    """
    found = [
        ((turn >= section.headlines, turn), sentence)
        for section in sections
        for turn, sentence in enumerate(section.findings(subject))
    ]
    chosen = sorted(range(len(found)), key=lambda i: found[i][0])
    return [found[i][1] for i in sorted(chosen[:HEADLINES]) + sorted(chosen[HEADLINES:])]


_PIXELS_PER_INCH = 122  # on the page, so that all figures' labels are of one size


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
    plotly = files("plotly") / "package_data" / "plotly.min.js"
    return environment.get_template("page.html").render(
        frame=frame,
        sections=[section for section in shown if section["filled"] or section["absent"]],
        findings=[section for section in shown if section["findings"]],
        plotly=plotly.read_text("utf-8") if frame.explorer else "",
    )


def _shown(
    section: Section[Subject], subject: Subject, saved: dict[str, Picture]
) -> dict[str, Any]:
    pictures = [
        (plot, _picture(saved[plot.name]), f"{plot.reading} {plot.remark(subject)}".strip())
        for plot in section.plots
        if plot.name in saved
    ]
    listings: list[Listing] = [listing(subject) for listing in section.listings]
    listings = [listing for listing in listings if listing.caption or not listing.cells.empty]
    return {
        "title": section.title,
        "anchor": section.title.lower().replace(" ", "-"),
        "findings": section.findings(subject),
        "pictures": pictures,
        "listings": listings,
        "filled": bool(pictures or listings),
        "undrawn": [plot for plot in section.plots if plot.name not in saved and plot.absent],
        "absent": section.absent,
    }


def _picture(picture: Picture) -> dict[str, Any]:
    width, height = (round(inches * _PIXELS_PER_INCH) for inches in picture.inches)
    source = "data:image/webp;base64," + base64.b64encode(picture.webp).decode()
    return {"source": source, "width": width, "height": height}
