"""What each stage has given so far, so that an interrupted analysis can be resumed."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd

from lm_dynamics.store.outputs import ALL
from lm_dynamics.store.tables import Tables, custom_tables, read_table, write_table, write_tables

FILE = "journal.json"


class Entry(NamedTuple):
    """Of one stage on one snapshot: its tables, and the summary and notes as it left them."""

    tables: Tables
    summary: dict[str, Any]
    notes: list[str]


@dataclass
class Journal:
    about: dict[str, Any] = field(default_factory=dict)
    """What the analysis was asked, for checking that a resumed one is the same."""
    entries: dict[str, Entry] = field(default_factory=dict)
    so_far: Tables = field(default_factory=dict)
    """The analysis's tables at the moment at which it was interrupted."""

    def write(self, folder: Path) -> None:
        listed = {}
        for number, (key, entry) in enumerate(self.entries.items()):
            write_tables(folder / str(number), entry.tables)
            listed[key] = entry._asdict() | {
                "tables": {file: _types(table) for file, table in entry.tables.items()}
            }
        write_table(folder / FILE, {"about": self.about, "entries": listed})

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored, entries = read_table(folder / FILE), {}
        for number, (key, entry) in enumerate(stored["entries"].items()):
            declared, tables = [*ALL, *custom_tables(entry["summary"])], {}
            for file, types in entry["tables"].items():
                content = read_table(folder / str(number) / file, declared)
                tables[file] = (
                    content.astype(types) if isinstance(content, pd.DataFrame) else content
                )
            entries[key] = Entry(**entry | {"tables": tables})
        return cls(stored["about"], entries)


def _types(table: Any) -> dict[str, str]:
    """A text file does not give a float's width, or say that a column with gaps held integers."""
    if not isinstance(table, pd.DataFrame) or table.empty:
        return {}
    types = {str(name): str(kind) for name, kind in table.dtypes.items()}
    return {name: kind for name, kind in types.items() if kind in ("Int64", "float32")}
