"""The results of a folder, as users get them."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

from lm_dynamics.analyses import ANALYSES
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import by_importance
from lm_dynamics.core.tables import read_tables
from lm_dynamics.pipeline.analysis import tables_of
from lm_dynamics.study import STUDY

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from lm_dynamics.report.page import Contents

REPORTED = [*ANALYSES, STUDY]
TABLES = tables_of(REPORTED)


class Results(Tables):
    """What an output folder holds, by file name without its suffix.

    Tables are DataFrames; `summary` and `config` are dicts, and `curves` is a dict of arrays.

    >>> results = lm_dynamics.Results.read("runs/demo-analysis")
    >>> slow = results.units.query("timescale >= 7")  # or results["units"]
    >>> results.summary["condition"]
    'conjunction'
    """

    @classmethod
    def read(cls, folder: str | Path) -> Self:
        """Open the folder that a training run or an analysis wrote."""
        folder = Path(folder).expanduser()
        return cls(read_tables(folder, TABLES), folder)

    def figures(self, width: float | None = None) -> dict[str, "Figure"]:
        """The report's figures by name, drawn afresh. Nothing is written.

        They follow your matplotlib style, and with a `width` are fitted to that many inches.
        """
        return self._contents().styled_figures(width)

    def findings(self) -> list[str]:
        """The report's sentences, those that it opens with first."""
        return [finding.sentence for finding in by_importance(self._contents().findings)]

    def _contents(self) -> "Contents[Tables]":
        from lm_dynamics.report.writing import contents_of  # which imports matplotlib

        return contents_of(self.tables, REPORTED)
