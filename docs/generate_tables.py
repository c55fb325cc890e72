"""Writes docs/tables.md from the tables' declarations. A test checks that it is current."""

from pathlib import Path

from lm_dynamics.api.results import TABLES as ALL

PAGE = Path(__file__).with_name("tables.md")
OPENING = """# Every file and column

<!-- Written by generate_tables.py from lm_dynamics/store/outputs/. -->

`lm_dynamics.Results.read(FOLDER)` opens each of these files under its name without the suffix.
[outputs.md](outputs.md) and [analysis-outputs.md](analysis-outputs.md) say which command writes
which, and what `summary.json` holds. Layers and units count from 0. An empty cell, or `null` in
JSON, means that there is no such value.
"""


def section(table):
    lines = ["", f"## {table.file}", "", table.about]
    if table.columns:
        lines += ["", "| column | type | meaning |", "|---|---|---|"]
    for column in table.columns:
        name = f"`{column.name}_L`, for each layer L" if column.by_layer else f"`{column.name}`"
        kind = column.type.__name__ + ", optional" * column.optional
        lines.append(f"| {name} | {kind} | {column.meaning} |")
    return "\n".join(lines) + "\n"


def page():
    return OPENING + "".join(map(section, ALL))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
