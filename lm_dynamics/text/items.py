"""The sentences whose surprisal is wanted: a sheet's column, or the lines of a text."""

from pathlib import Path

import pandas as pd

from lm_dynamics.errors import DataError
from lm_dynamics.text.formats.files import File, read_decoded
from lm_dynamics.text.sheets import Sheet, plain_name

_USUAL_COLUMNS = ("sentence", "text")


def read_items(
    path: str | Path, column: str | None = None, encoding: str | None = None
) -> tuple[list[str], pd.DataFrame]:
    """The sentences, and a row for each of a sheet's other columns, as text."""
    text = read_decoded(path, encoding, "encoding")
    names = _USUAL_COLUMNS if column is None else (plain_name(column),)
    lines = [line for line in text.split("\n") if line.strip()]
    # A spreadsheet saves tab-separated columns as .txt.
    has_columns = bool(lines) and all("\t" in line.strip() for line in lines[:1] + lines[-1:])
    if column is None and File(Path(path)).suffix not in (".csv", ".tsv") and not has_columns:
        return lines, pd.DataFrame(index=range(len(lines)))
    sheet = Sheet.find(path, text, lambda cells: any(plain_name(c) in names for c in cells))
    if sheet is None:
        first = text.strip().partition("\n")[0]
        raise DataError(
            f"{path} has no column named {' or '.join(map(repr, names))}; it begins "
            f"{first!r:.100}.\nName the sentences' heading: column=NAME"
        )
    found = [n for n, heading in enumerate(sheet.headings) if plain_name(heading) in names]
    found = [n for n in found if sheet.headings[n] == column] or found
    if len(found) > 1:
        raise DataError(
            f"the sentences of {path} may be under {sheet.headings[found[0]]!r} or "
            f"{sheet.headings[found[1]]!r}.\nGive them a heading of their own, and column=NAME"
        )

    def checked(place: str, cells: list[str]) -> list[str]:
        if not cells[found[0]]:
            raise DataError(f"{place} has no sentence.\nFill it in, or delete the row.")
        return cells

    rows = pd.DataFrame(sheet.read(checked), columns=sheet.headings, dtype=str)
    others = [n for n, name in enumerate(rows) if n != found[0] and (name or any(rows.iloc[:, n]))]
    return rows.iloc[:, found[0]].tolist(), rows.iloc[:, others]
