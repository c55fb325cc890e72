"""The sections of users' own analyses.

They are run once, as the analysis ends, and what they give is stored. Every report is made from
that, so opening a folder never runs anyone's code.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.core.errors import LMDynamicsError, described
from lm_dynamics.core.findings import Finding, Lead, findings_table
from lm_dynamics.core.outputs import CUSTOM_SECTIONS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Plot, Section
from lm_dynamics.core.tables import plain
from lm_dynamics.pipeline.analysis import Analysis, imported
from lm_dynamics.report.contents import Contents
from lm_dynamics.report.look import rendered
from lm_dynamics.report.saving import StoredFigure


def run_sections(analyses: Sequence[Analysis], results: Tables, taken: list[str]) -> list[Any]:
    """The lines of custom_sections.jsonl. `taken` has the names of the other figures."""
    lines = []
    for analysis in analyses:
        try:
            for section in imported(analysis.sections):
                lines.append(_line(analysis.name, section, results, taken))
        except Exception as error:  # not a SettingError, after which the stages would be lost
            raise LMDynamicsError(
                f"a section of the analysis {analysis.name} failed with {described(error)}.\n"
                "Correct it, and go on with resume=true."
            ) from error
    return lines


def _line(name: str, section: Section[Tables], results: Tables, taken: list[str]) -> Any:
    contents, plots = Contents([(name, section)], results, results.labels()), []
    findings_table(contents.findings)  # which checks that their numbers are numbers
    for plot, rows, figure in contents.figures():
        if plot.name in taken:
            raise ValueError(f"there is already another figure named {plot.name}")
        taken.append(plot.name)
        plots.append(
            {"name": plot.name, "title": plot.title, "rows": rows.to_dict("list")}
            | {"reading": f"{plot.reading} {plot.remark(results)}".strip()}
            | {kind: b64encode(rendered(figure, kind)).decode() for kind in ("png", "pdf")}
        )
    methods, references = contents.methods()
    findings = [asdict(finding) for finding in contents.findings]
    about = {"analysis": name, "title": section.title, "methods": methods, "references": references}
    return plain(about | {"findings": findings, "plots": plots})


def stored_sections(results: Tables) -> Iterator[tuple[str, Section[Tables]]]:
    """Each with the name of its analysis."""
    for line in results.get(CUSTOM_SECTIONS, ()):
        yield line["analysis"], _section(line)


def _section(line: dict[str, Any]) -> Section[Tables]:
    findings = [
        Finding(**{key: value for key, value in fields.items() if value is not None})
        for fields in line["findings"]
    ]
    # The user asked for it, so its first finding opens the page.
    findings[:1] = [replace(first, lead=Lead.NEEDED) for first in findings[:1]]
    return Section(
        line["title"],
        [_plot(**plot) for plot in line["plots"]],
        lambda _: findings,
        question=line["title"],
        methods=lambda _: filter(None, [line["methods"]]),
        references=line["references"],
    )


def _plot(name: str, title: str, reading: str, rows: Any, png: str, pdf: str) -> Plot[Tables]:
    def draw(*_: object) -> Figure:
        return StoredFigure(b64decode(png), b64decode(pdf))

    return Plot(name, title, reading, lambda _: pd.DataFrame(rows), draw)
