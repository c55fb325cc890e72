"""What each stage has given so far, so that an interrupted analysis can be resumed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd

from lm_dynamics.core.schema import Table
from lm_dynamics.core.tables import Files, custom_tables, read_table, write_table, write_tables
from lm_dynamics.core.upgrade import upgrade_journal

FILE = "journal.json"
_ENTRY = ".entry.json"  # no table can have this name


class Entry(NamedTuple):
    """Of one stage on one snapshot: its tables, and the summary and notes as it left them."""

    tables: Files
    summary: dict[str, Any]
    notes: list[str]


@dataclass
class Journal:
    """On disk, each entry is a numbered folder that is written once."""

    asked: dict[str, Any] = field(default_factory=dict)
    """The `settings` and the `command` that the analysis began with, and any stages to `repeat`."""
    inputs: dict[str, str] = field(default_factory=dict)
    """A digest of each thing that the results depend on."""
    warnings: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)
    so_far: Files = field(default_factory=dict)
    """The analysis's tables at the moment at which it was interrupted."""
    open_folder: Callable[[], Path] | None = None
    """Gives the folder to keep the entries in. Without it they are only in memory."""
    _kept_inputs: int = 0
    _kept_warnings: int = 0

    def add(self, key: str, entry: Entry) -> None:
        if key in self.entries:
            return
        if self.open_folder:
            folder = self.open_folder() / str(len(self.entries))
            write_tables(folder, entry.tables)
            about = entry._asdict() | {
                "key": key,
                "tables": {file: _types(table) for file, table in entry.tables.items()},
                "inputs": dict(islice(self.inputs.items(), self._kept_inputs, None)),
                "warnings": self.warnings[self._kept_warnings :],
                "seconds": self.seconds,
            }
            write_table(folder / _ENTRY, about)  # last, since it says that the entry is whole
            self._kept_inputs, self._kept_warnings = len(self.inputs), len(self.warnings)
        self.entries[key] = entry

    @classmethod
    def read(cls, folder: Path, built_in: Sequence[Table]) -> Self:
        journal = cls(upgrade_journal(read_table(folder / FILE)))
        for path in takewhile(Path.is_file, (folder / str(n) / _ENTRY for n in count())):
            about, tables = read_table(path), {}
            declared = [*built_in, *custom_tables(about["summary"])]
            for file, types in about["tables"].items():
                content = read_table(path.parent / file, declared)
                tables[file] = content.astype(types) if types else content
            journal.entries[about["key"]] = Entry(tables, about["summary"], about["notes"])
            journal.inputs |= about["inputs"]
            journal.warnings += about["warnings"]
            journal.seconds = about["seconds"]
        journal._kept_inputs, journal._kept_warnings = len(journal.inputs), len(journal.warnings)
        return journal


def _types(table: Any) -> dict[str, str]:
    """A text file does not give a float's width, or say that a column with gaps held integers."""
    if not isinstance(table, pd.DataFrame) or table.empty:
        return {}
    types = {str(name): str(kind) for name, kind in table.dtypes.items()}
    return {name: kind for name, kind in types.items() if kind in ("Int64", "float32")}
