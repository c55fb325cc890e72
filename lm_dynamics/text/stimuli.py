"""The user's own pairs of context and shared text, from a sheet or from JSON Lines."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_dynamics.core.errors import DataError
from lm_dynamics.text.files import read_decoded
from lm_dynamics.text.sheets import Fields, Sheet, is_json, json_rows, plain_name, spaced

_FEWEST_WORDS = 3
"""A first row is a pair, and not a row of headings, if both cells have this many words."""


@dataclass(frozen=True)
class Stimulus:
    """Raw text. Each context ends with a space if one comes before the shared segment."""

    context: str
    shared: str
    random_contexts: tuple[str, ...] = ()


def read_stimuli(path: str | Path, encoding: str | None = None) -> list[Stimulus]:
    """The pairs in a TSV, CSV or JSON Lines file with the fields `context` and `shared`."""
    text = read_decoded(path, encoding)
    records = json_rows(path, text) if is_json(path, text) else _sheet_rows(path, text)
    stimuli = [_stimulus(place, record) for place, record in records]
    if not stimuli:
        raise DataError(f"{path} holds no stimuli. Give each a row, with `context` and `shared`.")
    return stimuli


def _stimulus(place: str, record: dict[str, Any]) -> Stimulus:
    randoms = record.get("random_contexts") or []
    texts = [record.get("context"), record.get("shared")]
    if not isinstance(randoms, list) or not all(
        isinstance(text, str) and text.strip() for text in texts + randoms
    ):
        raise DataError(
            f"{place} needs text in `context` and `shared` and, if it has `random_contexts`, "
            "a list of texts there. Fill them in, or delete the row."
        )
    shared = record["shared"]
    context, *others = (
        text + " " if shared[0].isspace() else spaced(text, shared)
        for text in (record["context"], *randoms)
    )
    return Stimulus(context, shared.lstrip(), tuple(others))


def _sheet_rows(path: str | Path, text: str) -> Iterator[Fields]:
    sheet = Sheet.find(path, text, lambda cells: {"context", "shared"} <= set(map(_heading, cells)))
    if sheet is None:
        first = text.strip().split("\n")[0].split("\t")
        if text.strip() and [len(cell.split()) >= _FEWEST_WORDS for cell in first] != [True, True]:
            raise DataError(
                f"{path} has no columns named `context` and `shared`. Put those names in a row "
                "above the pairs, with tabs, commas or semicolons between the columns."
            )
        sheet = Sheet(path, text, "\t", ["context", "shared"])
    headings = list(map(_heading, sheet.headings))
    for place, cells in sheet.rows():
        row = list(zip(headings, cells, strict=True))
        randoms = [cell for heading, cell in row if heading.startswith("random") and cell]
        yield place, {**dict(row), "random_contexts": randoms}


def _heading(cell: str) -> str:
    name = plain_name(cell)
    return {"shared segment": "shared", "intact context": "context"}.get(name, name)
