"""Test suites as SyntaxGym stores them, checked before any is scored."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from lm_dynamics.analyses.suites.formulas import Formula
from lm_dynamics.core.errors import DataError
from lm_dynamics.text.files import File, listed, read_decoded
from lm_dynamics.text.sheets import json_rows

_MOST_REGIONS = 200
_CURE = "Correct it there. docs/suites.md shows a whole suite."

Item = dict[str, dict[int, str]]
"""By condition, the content of each region, in order."""


class Suite(NamedTuple):
    name: str
    regions: dict[str, Any]  # their names, by number
    formulas: list[Formula]
    items: dict[int, Item]


def read_suites(source: str, encoding: str | None, setting: str) -> list[Suite]:
    """From a file or a folder. Messages name `setting` as the way to give the encoding."""
    paths, places, suites = [root := Path(source).expanduser()], dict[str, str](), []
    if root.is_dir():
        inner = sorted(path.relative_to(root) for path in root.rglob("*") if path.is_file())
        shown = [p for p in inner if not any(part.startswith((".", "__")) for part in p.parts)]
        paths = [root / path for path in shown if File(path).suffix in (".json", ".jsonl")]
    for path in paths:
        rows = json_rows(path, read_decoded(path, encoding, setting))
        for place, fields in rows or [(str(path), {})]:
            where = place if len(rows) > 1 else str(path)
            suites.append(suite := _suite(fields, re.sub(r"(?i)\.json.*", "", path.name), where))
            if suite.name in places or suite.name == "all":
                raise DataError(
                    f"{where} is named {suite.name!r}, and so is "
                    f"{places.get(suite.name, 'the mean of the suites')}.\nChange its meta.name."
                )
            places[suite.name] = where
    if not suites:
        raise DataError(f"{source} holds no .json file.\nName a suite, or a folder of them.")
    return suites


def _suite(fields: dict[Any, Any], stem: str, where: str) -> Suite:
    meta, names = (
        part if isinstance(part := fields.get(key), dict) else {} for key in ("meta", "region_meta")
    )
    if not re.search("sum|all", metric := str(meta.get("metric") or "sum"), re.IGNORECASE):
        raise DataError(
            f"{where} asks for the metric {metric!r:.40}, and regions are only summed here.\n"
            'If its predictions hold of sums, set meta.metric to "sum".'
        )
    listed_items = _several(fields, "items", where)
    formulas = [_formula(each, where) for each in _several(fields, "predictions", where, object)]
    items: dict[int, Item] = {}
    for count, item in enumerate(listed_items, start=1):
        number = _number(item, "item_number", count, where)
        place = f"item {number} of {where}"
        _refuse_repeat(number, items, "item", where)
        items[number] = conditions = _conditions(item, place)
        for term in (term for formula in formulas for term in formula.terms):
            if term.condition not in conditions:
                lack = f"the condition {term.condition!r:.60}; it has {listed(conditions, 10)}"
            elif term.region not in (None, *conditions[term.condition]):
                lack = f"region {term.region} of the condition {term.condition!r:.60}"
            else:
                continue
            raise DataError(
                f"a prediction names what {place} lacks: {lack}.\nCorrect the formula or the item. "
                'A region with no words needs "content": "".'
            )
    return Suite(str(meta.get("name") or "").strip() or stem, names, formulas, items)


def _formula(prediction: Any, where: str) -> Formula:
    text = prediction.get("formula") if isinstance(prediction, dict) else prediction
    try:
        if not isinstance(text, str):
            raise ValueError("it has no `formula`")
        return Formula(text)
    except ValueError as error:
        raise DataError(
            f"the prediction {text or prediction!r:.80} of {where} cannot be read: {error}.\n"
            'Write it as {"type": "formula", "formula": "(2;%good%) < (2;%bad%)"}.'
        ) from None


def _conditions(item: dict[str, Any], place: str) -> Item:
    conditions: Item = {}
    for condition in _several(item, "conditions", place):
        name, regions = _text(condition, "condition_name", place), dict[int, str]()
        _refuse_repeat(name, conditions, "condition", place)
        where = f"the condition {name!r:.60} in {place}"
        for count, region in enumerate(_several(condition, "regions", where), start=1):
            number = _number(region, "region_number", count, where)
            _refuse_repeat(number, regions, "region", where)
            regions[number] = _text(region, "content", where)
        if not any(regions.values()) or len(regions) > _MOST_REGIONS:
            raise DataError(f"{where} needs some words, in up to {_MOST_REGIONS} regions.\n{_CURE}")
        conditions[name] = dict(sorted(regions.items()))
    return conditions


def _several(fields: dict[Any, Any], key: str, place: str, kind: type = dict) -> list[Any]:
    entries = fields.get(key)
    if not (isinstance(entries, list) and entries and all(isinstance(e, kind) for e in entries)):
        raise DataError(f"{place} has no list of `{key}`.\n{_CURE}")
    return entries


def _text(fields: dict[str, Any], key: str, place: str) -> str:
    """null is no text, and a number is one that a script left unquoted."""
    value = fields.get(key, [])
    if not (value is None or type(value) in (str, int)):
        raise DataError(f"{place} has a `{key}` that is missing, or is not text.\n{_CURE}")
    return "" if value is None else str(value).strip()


def _number(fields: dict[str, Any], key: str, default: int, place: str) -> int:
    if not (number := re.fullmatch(r"\s*(\d{1,9})(\.0)?\s*", str(fields.get(key, default)))):
        raise DataError(f"{place} has the `{key}` {fields[key]!r:.40}.\nUse whole numbers.")
    return int(number[1])


def _refuse_repeat(key: Any, earlier: dict[Any, Any], what: str, place: str) -> None:
    if key in earlier:
        raise DataError(f"{place} has the {what} {key!r:.60} twice.\n{_CURE}")
