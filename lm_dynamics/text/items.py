"""The text whose surprisal is wanted: lines, a table of sentences, or a table of words."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from lm_dynamics.core.errors import DataError, warn
from lm_dynamics.text.files import File, listed, read_decoded
from lm_dynamics.text.sheets import Sheet, is_json, is_number, is_word, json_rows, plain_name

_SENTENCES, _WORDS = ("sentence", "text"), ("word", "words", "token")
_POSITIONS = ("position", "zone", "wordnumber", "wordnum", "wordindex", "wordposition", "wordid")
_MOSTLY = 0.8
_GROUP = "group=COLUMN, for the column that tells which words make up one text"


@dataclass(frozen=True)
class Items:
    sentences: list[str]
    others: pd.DataFrame
    """The table's other columns, as text."""
    parts: pd.DataFrame | None = None
    """Of a table of words: each row's `sentence`, its `index` there, and its `word`."""

    def beside(self, words: pd.DataFrame) -> pd.DataFrame:
        """The surprisals with the table's other columns. A table of words keeps its rows."""
        if self.parts is None:
            others = self.others.iloc[words["sentence"].tolist()].reset_index(drop=True)
        else:
            words, others = _by_row(words, self.parts), self.others
        return pd.concat([words, others.rename(columns={n: f"{n}_given" for n in words})], axis=1)


def _in_reading_order(parts: pd.DataFrame) -> pd.DataFrame:
    return parts.drop_duplicates(["sentence", "index"]).sort_values(["sentence", "index"])


def _by_row(words: pd.DataFrame, parts: pd.DataFrame) -> pd.DataFrame:
    """A row may hold several words, such as a region of a sentence, and then has their sum."""
    read = _in_reading_order(parts)
    row_ends, word_ends = (
        np.cumsum([len("".join(word.split())) for word in table["word"]]) for table in (read, words)
    )
    rows = words.groupby(np.searchsorted(row_ends, word_ends))
    sums = rows.agg({"surprisal": "sum", "unknown": "any", "tokens": "sum"}).set_axis(read.index)
    sums["surprisal"] = sums["surprisal"].mask(rows["surprisal"].count().lt(rows.size()).to_numpy())
    return parts.merge(read.join(sums), "left", ["sentence", "index", "word"])


def read_items(
    path: str | Path,
    column: str | None = None,
    encoding: str | None = None,
    group: Sequence[str] = (),
) -> Items:
    """With `group`, a row is a word, and the rows that agree in those columns are one text."""
    text = read_decoded(path, encoding, "encoding")
    names = (plain_name(column),) if column else _SENTENCES + _WORDS
    if (table := _table(path, text, names, is_wanted=bool(column or group))) is None:
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        return Items(lines, pd.DataFrame(index=range(len(lines))))
    keys = [_one(table, _named(table, name), path, name, "group") for name in group]
    chosen = _named(table, column) if column else _usual(table, keys)
    number = _one(table, chosen, path, column or ("word" if group else "sentence"), "column")
    for filled in (number, *keys):
        if (empty := table.iloc[:, filled].str.strip() == "").any():
            raise DataError(
                f"{empty.idxmax()} has nothing under {table.columns[filled]!r}.\n"
                "Fill it in, or delete the row."
            )
    table = table.reset_index(drop=True)
    cells = table.iloc[:, number]
    kept = [n for n, name in enumerate(table) if n != number and (name or any(table.iloc[:, n]))]
    others = table.iloc[:, kept]
    _check_is_text(cells, others, path, is_grouped=bool(keys))
    if not keys:
        return Items(cells.tolist(), others)
    parts = _parts(table, cells, keys, path)
    texts = _in_reading_order(parts).groupby("sentence")["word"].agg(" ".join)
    return Items(texts.tolist(), others, parts)


def _table(
    path: str | Path, text: str, names: Sequence[str], is_wanted: bool
) -> pd.DataFrame | None:
    """Its cells as text, indexed by each row's place. None for a file of plain lines."""
    if is_json(path, text):
        records = json_rows(path, text)
        rows = [{key: _as_text(value) for key, value in fields.items()} for _, fields in records]
        return pd.DataFrame(rows, [place for place, _ in records], dtype=str).fillna("")
    sheet = Sheet.find(path, text, lambda cells: any(plain_name(c) in names for c in cells))
    lines = text.strip().split("\n")
    # A sheet may be named .txt, too.
    has_tabs = 2 * sum("\t" in line.strip() for line in lines) > len(lines)
    has_headings = sheet and sheet.start == 1 and not any(" " in name for name in sheet.headings)
    if not (is_wanted or has_tabs or has_headings or File(Path(path)).suffix in (".csv", ".tsv")):
        return None
    if sheet is None:
        raise DataError(
            f"{path} has no column named {' or '.join(map(repr, names))}; it begins "
            f"{lines[0]!r:.100}.\nName the heading of the text: column=NAME"
        )
    cells = dict(sheet.rows())
    return pd.DataFrame(list(cells.values()), list(cells), sheet.headings, dtype=str)


def _as_text(value: object) -> str:
    if isinstance(value, str | None):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _named(table: pd.DataFrame, name: str) -> list[int]:
    alike = [n for n, heading in enumerate(table) if plain_name(str(heading)) == plain_name(name)]
    return [n for n in alike if table.columns[n] == name] or alike


def _usual(table: pd.DataFrame, keys: list[int]) -> list[int]:
    """The columns that may hold the text. One that holds only numbers is the last choice."""
    words, sentences = (
        [n for name in names for n in _named(table, name) if n not in keys]
        for names in (_WORDS, _SENTENCES)
    )
    texts = [n for n in sentences if not table.iloc[:, n].map(is_number).all()]
    return (words or texts or sentences) if keys else (texts or sentences)


def _one(table: pd.DataFrame, numbers: list[int], path: object, name: str, setting: str) -> int:
    if not numbers:
        raise DataError(
            f"{path} has no column named {name!r}; it has: {listed(table.columns) or 'none'}."
            f"\nName one of those: {setting}=NAME"
            + (f". If a row is a word, add {_GROUP}." if name == "sentence" else "")
        )
    if len(numbers) > 1:
        first, second = table.columns[numbers[:2]]
        raise DataError(
            f"{path} has both {first!r} and {second!r}, and either may be meant.\n"
            f"Give the one that you want a heading of its own, and {setting}=NAME"
        )
    return numbers[0]


def _check_is_text(cells: pd.Series, others: pd.DataFrame, path: object, is_grouped: bool) -> None:
    heading = plain_name(str(cells.name))
    if len(cells) and cells.str.match(r'\["|\{"').all():
        raise DataError(f"{cells.name!r} in {path} holds lists or objects.\nMake each one string.")
    if len(cells) and cells.map(is_number).all():
        raise DataError(
            f"{cells.name!r} in {path} holds numbers, and no text.\nName the heading of the text: "
            f"column=NAME. If a row is a word, add {_GROUP}."
        )
    if is_grouped or len(cells) < 2:
        return
    if heading in _WORDS:
        are_words = cells.map(lambda cell: len(cell.split()) == 1).mean() >= _MOSTLY
    else:  # under the heading `sentence`, single words are sentences unless a column holds words
        has_words = any(plain_name(str(name)) in _WORDS for name in others)
        may_group = heading != "sentence" and (others.nunique() < len(cells)).any()
        are_words = bool(has_words or may_group) and cells.map(is_word).mean() >= _MOSTLY
    if are_words:
        raise DataError(
            f"{path} has a word to a row, and each would be read with no context.\nAdd {_GROUP}. "
            "To score words alone, name a column that differs in every row."
        )


def _parts(table: pd.DataFrame, words: pd.Series, keys: list[int], path: object) -> pd.DataFrame:
    """Words are read by their positions if the table has those, and else in the order of its rows.

    Rows with the same position, such as one for each participant, are then one word.
    """
    names = [table.iloc[:, key].str.normalize("NFKC") for key in keys]  # a full-width 1 is a 1
    texts = table.groupby(names, sort=False).ngroup()
    parts = pd.DataFrame({"sentence": texts, "index": texts.groupby(texts).cumcount()})
    parts["word"] = words
    for heading, cells in table.items():
        if plain_name(str(heading)).replace(" ", "") in _POSITIONS and cells.str.isdecimal().all():
            ranks = cells.map(int).groupby(texts).rank("dense").astype(int) - 1
            ranked = parts.assign(index=ranks)
            if not ranked.drop_duplicates().duplicated(["sentence", "index"]).any():
                return ranked
    runs = parts.groupby(texts.diff().ne(0).cumsum()).agg({"sentence": "first", "word": " ".join})
    cure = "Add a column `position`, or name all that tell texts apart: 'group=[participant,item]'"
    # If a text repeats itself, it occurs in `text * 2` before the second copy begins.
    whole = parts.groupby("sentence")["word"].agg(" ".join) + " "
    if any(2 < text[: (text * 2).find(text, 1)].count(" ") < text.count(" ") for text in whole):
        raise DataError(
            f"a text of {path} is there several times, and would predict itself.\n{cure}"
        )
    if runs["sentence"].duplicated().any():
        warn(f"In {path}, rows that lie apart are read as one text. If they are not: {cure}")
    return parts
