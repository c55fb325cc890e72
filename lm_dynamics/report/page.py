"""What sections have to say, and the page that shows it: one HTML file with everything inside."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib.resources import files
from typing import Any, Generic

import jinja2
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.sections import Finding, Plot, Section, Subject, answers
from lm_dynamics.report.fitting import fitted, recoloured
from lm_dynamics.report.look import house_style, users_choices
from lm_dynamics.report.saving import Picture, StoredFigure
from lm_dynamics.report.wording import counted

_PHONE_CHARACTERS = 44


@dataclass(frozen=True)
class Contents(Generic[Subject]):
    """What some sections have to say about one folder, or about a comparison of several."""

    sections: Sequence[tuple[str, Section[Subject]]]
    """Each with the name of its analysis. A page shows those that have one title as one."""
    subject: Subject
    labels: Subject
    """What a figure is given beside its table."""

    @cached_property
    def by_title(self) -> dict[str, list[Finding]]:
        findings: dict[str, list[Finding]] = {section.title: [] for _, section in self.sections}
        for name, section in self.sections:
            findings[section.title] += [
                replace(finding, analysis=name, question=finding.question or section.question)
                for finding in filter(None, section.findings(self.subject))
            ]
        return findings

    @property
    def findings(self) -> list[Finding]:
        return [finding for findings in self.by_title.values() for finding in findings]

    @property
    def plots(self) -> list[Plot[Subject]]:
        return [plot for _, section in self.sections for plot in section.plots]

    def figures(
        self, choices: dict[str, Any] | None = None
    ) -> Iterator[tuple[Plot[Subject], pd.DataFrame, Figure]]:
        """Those that have something to show, each with the table that it was drawn from."""
        for plot in self.plots:
            if (rows := plot.table(self.subject)) is not None and len(rows):
                rows = rows.reset_index(drop=True)
                with house_style(choices):
                    figure = plot.draw(rows, self.labels)
                yield plot, rows, figure

    def styled_figures(self, width: float | None) -> dict[str, Figure]:
        """By name, in the caller's matplotlib style, and `width` inches wide if that is given."""
        if width is not None and not (isinstance(width, int | float) and 2 <= width <= 50):
            raise SettingError(
                f"a figure cannot be {width!r} inches wide.\n"
                "Give a width from 2 to 50 inches, such as 3.3 for one column."
            )
        choices = users_choices()
        figures = {plot.name: figure for plot, _, figure in self.figures(choices)}
        with house_style(choices):
            for figure in figures.values() if width or choices else ():
                if isinstance(figure, StoredFigure):  # it is a picture, which can only be scaled
                    size = figure.get_size_inches()
                    figure.set_size_inches(size * (width or size[0]) / size[0])
                else:
                    recoloured(fitted(figure, width or figure.get_figwidth()), choices)
        return figures

    def methods(self) -> tuple[str, list[str]]:
        """A paragraph for a paper, and its references."""
        sentences, references = self.sentences()
        return " ".join(sentences), references

    def sentences(self) -> tuple[list[str], list[str]]:
        sentences, references = [], set[str]()
        for _, section in self.sections:
            if described := list(section.methods(self.subject)):
                sentences += described
                references.update(section.references)
        return sentences, sorted(references)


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


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lm_dynamics.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template("page.html")


def render_page(frame: Frame, contents: Contents[Any], saved: dict[str, Picture]) -> str:
    shown = [_shown(title, contents, saved) for title in contents.by_title]
    unplaced = {plot.name: plot for section in shown for plot in section["plots"]}
    explorer, opening = frame.explorer or {}, []
    studied, layers = explorer.get("studiedKind", ""), explorer.get("layers", {})
    for question, findings in answers(contents.findings).items():
        sources = [s for f in findings for s in shown if any(f is each for each in s["findings"])]
        names = [f.figure for f in findings] + [plot.name for s in sources for plot in s["plots"]]
        plot = next((unplaced.pop(name) for name in names if name in unplaced), None)
        named = [(f.kind or studied, *unit) for f in findings for unit in f.units]
        units = dict.fromkeys(unit for unit in named if str(unit[1]) in layers.get(unit[0], ()))
        opening.append((question, findings, plot, sources, units))
    plotly = files("plotly") / "package_data" / "plotly.min.js"
    return _template().render(
        frame=frame,
        answers=opening,
        sections=[each for each in shown if each["filled"] or each["findings"] or each["absent"]],
        unplaced=unplaced,
        saved=saved,
        plotly=plotly.read_text("utf-8") if frame.explorer else "",
    )


def _shown(title: str, contents: Contents[Any], saved: dict[str, Picture]) -> dict[str, Any]:
    parts = [section for _, section in contents.sections if section.title == title]
    planned, findings = [plot for part in parts for plot in part.plots], contents.by_title[title]
    plots = [plot for plot in planned if plot.name in saved]
    listings = [listing(contents.subject) for part in parts for listing in part.listings]
    listings = [listing for listing in listings if listing.caption or not listing.cells.empty]
    widgets = [widget for part in parts if (widget := part.widget(contents.subject))]
    sizes = {"finding": len(findings), "figure": len(plots), "table": len(listings)}
    sizes["look-up"] = len(widgets)
    return {
        "title": title,
        "anchor": title.lower().replace(" ", "-"),
        "contents": ", ".join(counted(n, noun) for noun, n in sizes.items() if n) or "not measured",
        "findings": findings,
        "plots": plots,
        "listings": [(listing, _is_wide(listing.cells)) for listing in listings],
        "widgets": widgets,
        "filled": bool(plots or listings or widgets),
        "undrawn": [plot for plot in planned if plot.name not in saved and plot.absent],
        "absent": parts[0].absent,
    }


def _is_wide(cells: pd.DataFrame) -> bool:
    """Whether its columns would not all fit on a phone."""
    lines = [cells.columns, *cells.to_numpy()]
    words = [[max(map(len, str(cell).split()), default=0) for cell in line] for line in lines]
    return bool((np.max(words, axis=0) + 2).sum() > _PHONE_CHARACTERS)
