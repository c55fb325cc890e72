"""A page and its sections. It is one HTML file, with its pictures, styles and scripts inside."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from lm_dynamics.core.findings import Finding, answers
from lm_dynamics.core.sections import Listing, Plot, Section, Subject
from lm_dynamics.report.contents import Contents
from lm_dynamics.report.saving import Picture
from lm_dynamics.report.wording import counted

_PHONE_CHARACTERS = 44
_PIXELS_PER_INCH = 122  # on the page, so that all figures' labels are of one size
_LARGEST_CARRIED = 400_000  # bytes; the page links to a larger PDF in figures/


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
    methods: str = ""
    references: Sequence[str] = ()
    files: Sequence[str] = ()
    """The tables that lie beside the page."""


def render_page(frame: Frame, contents: Contents[Any], saved: dict[str, Picture]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lm_dynamics.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    shown = [
        _shown(section, findings, contents.subject, saved)
        for (_, section), findings in zip(contents.sections, contents.by_section, strict=True)
    ]
    shown = [each for each in shown if each["filled"] or each["findings"] or each["absent"]]
    pictures = {each["plot"].name: each for section in shown for each in section["pictures"]}
    opening = []
    for question, findings in answers(contents.findings).items():
        sources = [s for f in findings for s in shown if any(f is each for each in s["findings"])]
        names = [f.figure for f in findings] + [
            p["plot"].name for s in sources for p in s["pictures"]
        ]
        picture = next((pictures.pop(name) for name in names if name in pictures), None)
        opening.append((question, findings, picture, sources))
    plotly = files("plotly") / "package_data" / "plotly.min.js"
    return environment.get_template("page.html").render(
        frame=frame,
        answers=opening,
        leading=set(saved).difference(pictures),
        sections=shown,
        plotly=plotly.read_text("utf-8") if frame.explorer else "",
    )


def _shown(
    section: Section[Subject], findings: list[Finding], subject: Subject, saved: dict[str, Picture]
) -> dict[str, Any]:
    pictures = [_picture(p, saved[p.name], subject) for p in section.plots if p.name in saved]
    listings: list[Listing] = [listing(subject) for listing in section.listings]
    listings = [listing for listing in listings if listing.caption or not listing.cells.empty]
    sizes = {"finding": len(findings), "figure": len(pictures), "table": len(listings)}
    return {
        "title": section.title,
        "anchor": section.title.lower().replace(" ", "-"),
        "contents": ", ".join(counted(n, noun) for noun, n in sizes.items() if n) or "not measured",
        "findings": findings,
        "pictures": pictures,
        "listings": [(listing, _is_wide(listing.cells)) for listing in listings],
        "filled": bool(pictures or listings),
        "undrawn": [plot for plot in section.plots if plot.name not in saved and plot.absent],
        "absent": section.absent,
    }


def _is_wide(cells: pd.DataFrame) -> bool:
    """Whether its columns would not all fit on a phone."""
    lines = [cells.columns, *cells.to_numpy()]
    words = [[max(map(len, str(cell).split()), default=0) for cell in line] for line in lines]
    return bool((np.max(words, axis=0) + 2).sum() > _PHONE_CHARACTERS)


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
