"""The tables of one run, in memory."""

from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Self

from lm_dynamics.store.tables import Tables, read_tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Results(Mapping[str, Any]):
    """What an output folder holds, by file name without its suffix.

    Tables are DataFrames; `summary` and `config` are dicts, and `curves` is a dict of arrays.

    Example:
        results = lm_dynamics.Results.read("runs/first-analysis")
        slow = results.units.query("timescale >= 7")  # or results["units"]
        figures = results.figures()
    """

    def __init__(self, tables: Tables, folder: Path | None = None) -> None:
        self._tables = tables
        self._files = {PurePosixPath(name).stem: name for name in tables}
        self.folder = folder

    @classmethod
    def read(cls, folder: str | Path) -> Self:
        """Open the folder that a training run or an analysis wrote."""
        folder = Path(folder).expanduser()
        return cls(read_tables(folder), folder)

    def figures(self) -> dict[str, "Figure"]:
        """The report's figures by name, drawn afresh. Nothing is written."""
        from lm_dynamics.report.figures import draw_figures

        return draw_figures(self._tables)

    def findings(self) -> list[str]:
        """The sentences that the report opens with."""
        from lm_dynamics.report.findings import findings

        return findings(self._tables)

    def __getitem__(self, name: str) -> Any:
        return self._tables[self._files.get(name, name)]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # asked of a half-made object while it is being unpickled
            raise AttributeError(name)
        if name not in self._files:
            raise AttributeError(f"there is no table {name!r} among: {', '.join(self)}")
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __repr__(self) -> str:
        return f"Results({', '.join(self)})"
