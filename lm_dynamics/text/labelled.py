"""Words with labels: a CoNLL-U treebank, or a file with a word and its label on each line."""

import csv
import re
from itertools import groupby
from pathlib import Path
from statistics import mode
from typing import Any

import conllu
from conllu.exceptions import ParseException

from lm_dynamics.core.downloads import resolve
from lm_dynamics.core.errors import DataError
from lm_dynamics.text.cutting import normalise
from lm_dynamics.text.documents import Sentence
from lm_dynamics.text.files import read_decoded

Labelled = tuple[Sentence, tuple[str, ...]]
Annotated = tuple[Sentence, dict[str, tuple[str, ...]]]
"""A sentence with several labellings, by name."""
Line = tuple[int, list[str]]

ABSENT = "_"
ENCODING_SETTING = "probes.encoding"

_COLUMNS = ("lemma", "upos", "xpos", "feats", "deprel")
_DERIVED = ("depth", "subject_number")
_NUMBERS, _HELPERS = {"Sing": "0", "Plur": "1"}, ("aux", "cop")
_CONLLU_FIELDS = 10
_CONLLU_WORD = re.compile(r"^\s*1(?:[ \t]+\S+){7,}", re.M)
_METADATA = re.compile(r"#\s*\w+\s*=|-DOCSTART-")
_DELIMITERS = "\t;,"
_CELL = re.compile(f"[^{_DELIMITERS}]+")
_TITLE_ROWS, _LONGEST_LINE = 10, 1_000
_WORD_HEADINGS = ("word", "words", "token", "tokens", "form")
_LABEL_HEADINGS = ("label", "labels", "tag", "tags", "ner", "entity", "class", "pos")


def read_labelled(
    path: str | Path, column: str = "upos", encoding: str | None = None
) -> list[Labelled]:
    """Sentences and the label of each word.

    In CoNLL-U, `column` is `upos`, `xpos`, `deprel`, `lemma`, `feats`, or one feature such as
    `Number`; a word without it is labelled `_`. In any other file, headings such as `word` and
    `label` (or `column`) name the two columns; without them these are the first and the last.
    """
    path = resolve(path, "treebank")
    text = read_decoded(path, encoding, ENCODING_SETTING)
    if _is_conllu(text, path):
        trees = _trees(text, path)
        sentences = [(s, labels[column]) for s, labels in _treebank(trees, [column], path)]
    else:
        sentences = _columns(text, column, path)
    if not sentences:
        raise DataError(
            f"{path} holds no labelled words. Use CoNLL-U, or a word and its label on each line."
        )
    return sentences


def read_treebank(path: Path, encoding: str | None = None) -> list[Annotated]:
    """Sentences with each word's `pos`, and from CoNLL-U also its `depth` and `subject_number`."""
    text = read_decoded(path, encoding, ENCODING_SETTING)
    if not _is_conllu(text, path) or not (trees := _trees(text, path)):
        return [(s, {"pos": tags}) for s, tags in read_labelled(path, encoding=encoding)]
    for tree in trees:
        _add_syntax(tree)
    annotated = _treebank(trees, ["upos", *_DERIVED], path)
    return [(sentence, {"pos": labels.pop("upos")} | labels) for sentence, labels in annotated]


def _add_syntax(tree: conllu.TokenList) -> None:
    """Give each word its number of arcs from the root, and the number of a subject that is open.

    A subject is open from its head up to the word before its verb, or before an auxiliary of that
    verb. Singular is 0 and plural 1, and an inner subject hides an outer one.
    """
    words = {word["id"]: word for word in tree if isinstance(word["id"], int)}
    for word in words.values():
        depth, above = 0, word
        while above["head"] in words and depth < len(words):
            depth, above = depth + 1, words[above["head"]]
        word["depth"] = str(depth) if above["head"] == 0 else ABSENT
    for place, word in words.items():
        number = _NUMBERS.get((word["feats"] or {}).get("Number", ""))
        if not (number and _relation(word) == "nsubj" and word["head"] in words):
            continue
        if any(w["head"] == place and _relation(w) == "conj" for w in words.values()):
            continue  # "the cat and the dog" has neither noun's number
        helpers = (
            n for n, w in words.items() if w["head"] == word["head"] and _relation(w) in _HELPERS
        )
        for between in range(place, min([word["head"], *helpers])):
            if between in words:
                words[between]["subject_number"] = number


def _relation(word: conllu.Token) -> str:
    return (word["deprel"] or "").partition(":")[0]


def _is_conllu(text: str, path: Path) -> bool:
    return bool(_CONLLU_WORD.search(text)) or ".conllu" in path.suffixes


def _trees(text: str, path: Path) -> list[conllu.TokenList]:
    lines = [_conllu_line(line, n, path) for n, line in enumerate(text.split("\n"), start=1)]
    try:
        return [tree for tree in conllu.parse("\n".join(lines)) if tree]
    except ParseException as error:
        raise DataError(f"{path} is not valid CoNLL-U ({error}). Correct that line.") from None


def _treebank(trees: list[conllu.TokenList], columns: list[str], path: Path) -> list[Annotated]:
    """The first of the columns must be filled in."""
    sentences, column = [], columns[0]
    for words, spaces in map(_written_words, trees):
        if words:
            labels = {name: tuple(_label(word, name) for word in words) for name in columns}
            sentences.append((_sentence([word["form"] for word in words], spaces), labels))
    if sentences and all(set(labels[column]) == {ABSENT} for _, labels in sentences):
        features = sorted({name for tree in trees for word in tree for name in _features(word)})
        raise DataError(
            f"No word in {path} has a value for {column!r}. Name a column that is filled in "
            f"({', '.join(_COLUMNS)}) or a feature ({', '.join(features) or 'it has none'})."
        )
    return sentences


def _conllu_line(line: str, number: int, path: Path) -> str:
    """The line with tabs between its fields, which editors and spreadsheets turn into spaces."""
    line = line.strip()
    if not line or line.startswith("#"):
        return line
    fields = line.split("\t")
    if len(fields) != _CONLLU_FIELDS:
        fields = re.split(r" *\t\s*", line) if "\t" in line else line.split()
    if len(fields) != _CONLLU_FIELDS:
        raise DataError(
            f"Line {number:,} of {path} has {len(fields)} fields, but CoNLL-U has "
            f"{_CONLLU_FIELDS}. Correct it or, if the file was cut short, copy it again."
        )
    # The parser would take two spaces in a field for the end of it.
    index, form, *rest = (re.sub(" +", " ", field.strip()) for field in fields)
    return "\t".join([index, form or " ", *(field or ABSENT for field in rest)])


def _written_words(tree: conllu.TokenList) -> tuple[list[conllu.Token], list[bool]]:
    """The words, and whether a space follows each.

    A contraction whose parts are not written out, like French "du" for "de le", stays whole with
    the label of its first part, since that is how a tagger will meet it in running text.
    """
    words = {word["id"]: word for word in tree if isinstance(word["id"], int)}
    ranges = {w["id"][0]: w for w in tree if isinstance(w["id"], tuple) and w["id"][1] == "-"}
    kept, spaces, covered = [], list[bool](), 0
    for number, word in words.items():
        if number <= covered:
            continue
        written = ranges.get(number, word)
        covered = written["id"][2] if number in ranges else number
        parts = [words[n] for n in range(number, min(covered, max(words)) + 1) if n in words]
        if "".join(part["form"] for part in parts) != written["form"]:
            parts = [conllu.Token(word, form=written["form"])]
        space = (written["misc"] or {}).get("SpaceAfter") != "No"
        for part in parts:
            if not part["form"].isspace():
                kept.append(part)
                spaces.append(space and part is parts[-1])
            elif spaces:  # spaCy writes a row for extra white space
                spaces[-1] = True
    return kept, spaces


def _label(word: conllu.Token, column: str) -> str:
    if column in _DERIVED and "depth" in word:
        return word.get(column, ABSENT)
    if column.lower() == "feats":
        return "|".join(f"{key}={value}" for key, value in (word["feats"] or {}).items()) or ABSENT
    if column.lower() in _COLUMNS:
        return word[column.lower()] or ABSENT
    features = {name.lower(): value for name, value in _features(word).items()}
    return features.get(column.lower()) or ABSENT


def _features(word: conllu.Token) -> dict[str, Any]:
    return {**(word["misc"] or {}), **(word["feats"] or {})}


def _columns(text: str, column: str, path: Path) -> list[Labelled]:
    """Blank lines divide sentences. Whatever comes before a row of headings is a title."""
    lines = [
        (number, line.rstrip())
        for number, line in enumerate(text.split("\n"), start=1)
        if not _METADATA.match(line)
    ]
    # The words are masked, since they may be quotation marks.
    typical = mode([_CELL.sub("x", line[:_LONGEST_LINE]) for _, line in lines if line] or [""])
    delimiter = next((mark for mark in _DELIMITERS if mark in typical), None)
    rows = [(number, _cells(line, delimiter)) for number, line in lines]
    rows = [(n, [cell for cell in cells if cell]) for n, cells in _named_columns(rows, column)]

    width = max(2, mode([len(cells) for _, cells in rows if cells] or [0]))
    # "#" can be a word, so a line is a comment only if it has another number of cells.
    rows = [(n, cells) for n, cells in rows if len(cells) in (0, width) or cells[0][0] != "#"]
    for number, cells in rows:
        if len(cells) not in (0, width):
            raise DataError(
                f"Line {number:,} of {path} is not a word and its label: {' '.join(cells)[:60]!r}. "
                "Give each word a line, with its label last, and a blank line after each sentence."
            )
    groups = (list(group) for filled, group in groupby((row for _, row in rows), bool) if filled)
    return [
        (_sentence([row[0] for row in group], [True] * len(group)), tuple(row[-1] for row in group))
        for group in groups
    ]


def _cells(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return line.split()
    try:
        cells = next(csv.reader([line], delimiter=delimiter, strict=True, skipinitialspace=True))
    except csv.Error:
        cells = line.split(delimiter)  # a quotation mark that is a word
    return [cell.strip() for cell in cells]


def _named_columns(rows: list[Line], column: str) -> list[Line]:
    """The word and the label of each row below the headings, if there are headings."""
    for start, (_, cells) in enumerate(rows[:_TITLE_ROWS], start=1):
        names = [cell.lower() for cell in cells]
        words = [names.index(name) for name in _WORD_HEADINGS if name in names]
        labels = [names.index(name) for name in (column.lower(), *_LABEL_HEADINGS) if name in names]
        if words and labels:
            wanted = (words[0], labels[0])
            return [(n, [row[i] for i in wanted if i < len(row)]) for n, row in rows[start:]]
    return rows


def _sentence(words: list[str], spaces: list[bool]) -> Sentence:
    return Sentence(tuple(normalise(word) or word for word in words), tuple(spaces), tokenized=True)
