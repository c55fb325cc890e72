"""The user's own pairs of context and shared text, from a sheet or from JSON Lines."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_dynamics.core.errors import DataError
from lm_dynamics.text.files import read_decoded
from lm_dynamics.text.sheets import Sheet, is_json, json_rows, plain_name, spaced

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
    if is_json(path, text):
        stimuli = [_from_record(record, place) for place, record in json_rows(path, text)]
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
    shared = record["shared"]
    context, *others = (
        text + " " if shared[0].isspace() else spaced(text, shared)
        for text in (record["context"], *randoms)
    )
    return Stimulus(context, shared.lstrip(), tuple(others))


def _from_sheet(text: str, path: str | Path) -> list[Stimulus]:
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
    return [_from_row(headings, place, cells) for place, cells in sheet.rows()]


def _heading(cell: str) -> str:
    name = plain_name(cell)
    return {"shared segment": "shared", "intact context": "context"}.get(name, name)


def _from_row(headings: list[str], place: str, cells: list[str]) -> Stimulus:
    named = dict(zip(headings, cells, strict=True))
    if not named["context"] or not named["shared"]:
        raise DataError(
            f"{place} lacks its `context` or its `shared` text. Fill in both, or delete the row."
        )
    randoms = [
        spaced(cell, named["shared"])
        for heading, cell in zip(headings, cells, strict=True)
        if heading.startswith("random") and cell
    ]
    return Stimulus(spaced(named["context"], named["shared"]), named["shared"], tuple(randoms))
