"""The user's own pairs of context and shared text, from a sheet or from JSON Lines."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_dynamics.errors import DataError
from lm_dynamics.text.formats.files import File, read_decoded
from lm_dynamics.text.formats.records import json_objects

_DELIMITERS = "\t;,|"
_NEEDS_NO_SPACE = re.compile(r"[,.;:!?)\]\u2026\u3001\u3002\uff0c]|['\u2019](?:s|re|m|ve|ll|d|t)\b")
_PLAIN_SPACE = re.compile(r"\s+", re.ASCII)  # a no-break space may be part of a token
_FEWEST_WORDS = 3
"""A first row is a pair, and not a row of headings, if both cells have this many words."""

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Stimulus:
    """Raw text. Each context ends with a space if one comes before the shared segment."""

    context: str
    shared: str
    random_contexts: tuple[str, ...] = ()


def read_stimuli(path: str | Path, encoding: str | None = None) -> list[Stimulus]:
    """The pairs in a TSV, CSV or JSON Lines file with the fields `context` and `shared`."""
    text = read_decoded(path, encoding)
    if re.match(r'\s*\[?\s*\{\s*"', text) or File(Path(path)).suffix in (".jsonl", ".ndjson"):
        records = json_objects(io.StringIO(text), str(path))
        stimuli = [_from_record(record, place) for place, record in records]
    else:
        stimuli = _from_sheet(text, path)
    if not stimuli:
        raise DataError(f"{path} holds no stimuli. Give each a row, with `context` and `shared`.")
    return stimuli


def _from_record(record: dict[str, Any], place: str) -> Stimulus:
    randoms = record.get("random_contexts") or []
    texts = [record.get("context"), record.get("shared")]
    if not isinstance(randoms, list) or not all(
        isinstance(text, str) and text.strip() for text in texts + randoms
    ):
        raise DataError(
            f"{place} needs text in `context` and `shared` and, if it has `random_contexts`, "
            "a list of texts there."
        )
    context, shared = record["context"], record["shared"]

    def spaced(text: str) -> str:
        return text + " " if shared[0].isspace() else _spaced(text, shared)

    return Stimulus(spaced(context), shared.lstrip(), tuple(map(spaced, randoms)))


def _spaced(context: str, shared: str) -> str:
    joined = context[-1].isspace() or _NEEDS_NO_SPACE.match(shared)
    return context if joined else context + " "


def _from_sheet(text: str, path: str | Path) -> list[Stimulus]:
    delimiter, headings, start = _find_headings(text, path)
    body = "\n" * start + "\n".join(text.split("\n")[start:])  # keeps the lines' numbers
    try:
        return [_from_row(row, headings, path) for row in _rows(body, delimiter, quoted=True)]
    except (csv.Error, DataError) as error:
        if delimiter != "\t" and isinstance(error, DataError):
            raise
    # In a file that was typed by hand, quotation marks are part of the text.
    return [_from_row(row, headings, path) for row in _rows(body, delimiter, quoted=False)]


def _find_headings(text: str, path: str | Path) -> tuple[str, list[str], int]:
    """The delimiter, the columns' names, and the number of lines up to the first pair."""
    lines = text.split("\n")
    for number, line in enumerate(lines, start=1):
        for delimiter in _DELIMITERS:
            headings = [_heading(cell) for cell in line.split(delimiter)]
            if "context" in headings and "shared" in headings:
                return delimiter, headings, number
    first = text.strip().split("\n")[0].split("\t")
    if not text.strip() or [len(cell.split()) >= _FEWEST_WORDS for cell in first] == [True, True]:
        return "\t", ["context", "shared"], 0
    raise DataError(
        f"{path} has no columns named `context` and `shared`. Put those names in a row above the "
        "pairs, with tabs, commas or semicolons between the columns."
    )


def _heading(cell: str) -> str:
    name = re.sub(r"[\W_]+", " ", cell).strip().lower()
    return {"shared segment": "shared", "intact context": "context"}.get(name, name)


def _rows(body: str, delimiter: str, quoted: bool) -> Iterator[Row]:
    rows: Iterator[Row]
    if quoted:
        stream = io.StringIO(body)
        reader = csv.reader(stream, delimiter=delimiter, strict=True, skipinitialspace=True)
        rows = ((reader.line_num, cells) for cells in reader)
    else:
        rows = enumerate((line.split(delimiter) for line in body.split("\n")), start=1)
    for number, cells in rows:
        if any(cell.strip() for cell in cells):
            yield number, [_PLAIN_SPACE.sub(" ", cell).strip() for cell in cells]


def _from_row(row: Row, headings: list[str], path: str | Path) -> Stimulus:
    number, cells = row
    named = dict(zip(headings, cells, strict=False))
    if any(cells[len(headings) :]):
        raise DataError(
            f"Line {number:,} of {path} has more cells than there are columns. Put double quotes "
            "around text that holds the delimiter, or save the sheet with tabs."
        )
    if not named.get("context") or not named.get("shared"):
        raise DataError(
            f"Line {number:,} of {path} lacks its `context` or its `shared` text. "
            "Fill in both, or delete the row."
        )
    randoms = [
        _spaced(cell, named["shared"])
        for heading, cell in zip(headings, cells, strict=False)
        if heading.startswith("random") and cell
    ]
    return Stimulus(_spaced(named["context"], named["shared"]), named["shared"], tuple(randoms))
