"""What some sections have to say about one folder, or about a comparison of several."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.core.findings import Finding
from lm_dynamics.core.sections import Plot, Section, Subject
from lm_dynamics.report.look import house_style


@dataclass(frozen=True)
class Contents(Generic[Subject]):
    sections: Sequence[tuple[str, Section[Subject]]]
    """Each with the name of its analysis."""
    subject: Subject
    labels: Subject
    """What a figure is given beside its table."""

    @cached_property
    def by_section(self) -> list[list[Finding]]:
        return [
            [
                replace(finding, analysis=name, question=finding.question or section.question)
                for finding in section.findings(self.subject)
                if finding is not None
            ]
            for name, section in self.sections
        ]

    @property
    def findings(self) -> list[Finding]:
        return [finding for findings in self.by_section for finding in findings]

    @property
    def plots(self) -> list[Plot[Subject]]:
        return [plot for _, section in self.sections for plot in section.plots]

    def figures(self) -> Iterator[tuple[Plot[Subject], pd.DataFrame, Figure]]:
        """Those that have something to show, each with the table that it was drawn from."""
        for plot in self.plots:
            if (rows := plot.table(self.subject)) is not None and len(rows):
                rows = rows.reset_index(drop=True)
                with house_style():
                    figure = plot.draw(rows, self.labels)
                yield plot, rows, figure

    def methods(self) -> tuple[str, list[str]]:
        """A paragraph for a paper, and its references."""
        sentences, references = [], set[str]()
        for _, section in self.sections:
            if described := list(section.methods(self.subject)):
                sentences += described
                references.update(section.references)
        return " ".join(sentences), sorted(references)
