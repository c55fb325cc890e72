"""One HTML file that needs nothing else: its pictures, styles and scripts are inside it."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import jinja2
from PIL import Image

from lm_dynamics.report.look import DPI
from lm_dynamics.report.sections import Listing, Section, Subject

_PIXELS_PER_INCH = 122  # on the page, so that all figures' labels are of one size


@dataclass(frozen=True)
class Frame:
    """What a page says around its sections."""

    title: str
    subtitle: str
    warnings: Sequence[str]
    commands: Sequence[str]
    notes: Sequence[str] = ()
    records: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Settings, versions and the like: by heading, names and their values."""
    explorer: dict[str, Any] | None = None


def render_page(
    frame: Frame, sections: Sequence[Section[Subject]], subject: Subject, pngs: dict[str, bytes]
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lm_dynamics.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    shown = [_shown(section, subject, pngs) for section in sections]
    plotly = files("plotly") / "package_data" / "plotly.min.js"
    return environment.get_template("page.html").render(
        frame=frame,
        sections=[section for section in shown if section["filled"] or section["absent"]],
        findings=[section for section in shown if section["findings"]],
        plotly=plotly.read_text("utf-8") if frame.explorer else "",
    )


def _shown(section: Section[Subject], subject: Subject, pngs: dict[str, bytes]) -> dict[str, Any]:
    pictures = [(plot, _picture(pngs[plot.name])) for plot in section.plots if plot.name in pngs]
    listings: list[Listing] = [listing(subject) for listing in section.listings]
    listings = [listing for listing in listings if not listing.cells.empty]
    return {
        "title": section.title,
        "anchor": section.title.lower().replace(" ", "-"),
        "findings": section.findings(subject),
        "pictures": pictures,
        "listings": listings,
        "filled": bool(pictures or listings),
        "undrawn": [plot for plot in section.plots if plot.name not in pngs and plot.absent],
        "absent": section.absent,
    }


def _picture(png: bytes) -> dict[str, Any]:
    """A PNG for the page. WebP takes a third of the space, which keeps the page fit to mail."""
    image, webp = Image.open(io.BytesIO(png)).convert("RGB"), io.BytesIO()
    image.save(webp, "WEBP", quality=88, method=0)
    return {
        "source": "data:image/webp;base64," + base64.b64encode(webp.getvalue()).decode(),
        "width": round(image.width * _PIXELS_PER_INCH / DPI),
        "height": round(image.height * _PIXELS_PER_INCH / DPI),
    }


def flattened(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under the dotted names that override them."""
    flat = {}
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            flat.update(flattened(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat
