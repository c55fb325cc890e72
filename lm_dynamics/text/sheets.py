"""Tables of text as programs save them and people type them: CSV, TSV, JSON and JSON Lines."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import regex

from lm_dynamics.core.errors import DataError
from lm_dynamics.text.files import SMALL_FILE_BYTES, File

_FIRST_LINES, _LONGEST_LINE = 100, 2000  # where headings are looked for
# One that held both a tab and a line break would be two rows that open and close a quotation.
_QUOTED_CELL = re.compile(r'(?<![^\t\n]) *+"(?:(?:[^"\t]|"")*+|(?:[^"\n]|"")*+)"(?![^\t\n])')
_OPENS_QUOTED = r'(?<![^{0}\n]) *+("(?:[^"]|"")*+")([^{0}\n]*)'  # {0} is the delimiter
_WELL_QUOTED = r'(?:[^"]++|(?<![^{0}\n])"(?:[^"]++|"")*+"(?![^{0}\n]))*+'
_VISIBLE = re.compile(r"\S")
_NEEDS_NO_SPACE = re.compile(r"[,.;:!?)\]\u2026\u3001\u3002\uff0c]|['\u2019](?:s|re|m|ve|ll|d|t)\b")
_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
)

Fields = tuple[str, dict[Any, Any]]
"""A place, as in "Line 3 of FILE", and the fields there."""


@dataclass(frozen=True)
class Sheet:
    path: str | Path
    text: str
    delimiter: str
    headings: list[str]
    start: int = 0
    """The number of lines before the first row."""

    @classmethod
    def find(cls, path: str | Path, text: str, wanted: Callable[[list[str]], Any]) -> Self | None:
        """The rows under the first line whose cells are the `wanted` headings, if there is one."""
        for number, line in enumerate(text.split("\n", _FIRST_LINES)[:_FIRST_LINES], start=1):
            cuts = {
                delimiter: _headings(line[:_LONGEST_LINE], delimiter)
                for delimiter in ("\t" if "\t" in line.strip() else "\t;,|")
            }
            # A line such as ",sentence" passes for one heading, too.
            for delimiter in sorted(cuts, key=lambda delimiter: -len(cuts[delimiter])):
                if wanted(cuts[delimiter]):
                    return cls(path, text, delimiter, cuts[delimiter], number)
        return None

    def rows(self) -> Iterator[tuple[str, list[str]]]:
        """Each row's place and its cell under each heading, without the white space around it."""
        *above, body = (self.text + "\n").split("\n", self.start)
        # Tabs need no quoting, so a quotation mark is text unless the whole file is quoted as a
        # program would quote it.
        may_be_typed = self.delimiter == "\t" and '"' not in "".join(above[-1:]) and '"' in body
        options: Any = {"delimiter": self.delimiter, "skipinitialspace": True, "strict": True}
        if may_be_typed and '"' in _QUOTED_CELL.sub("", body):
            options["quoting"] = csv.QUOTE_NONE
        elif not re.fullmatch(_WELL_QUOTED.format(self.delimiter), body):
            body = re.sub(_OPENS_QUOTED.format(self.delimiter), _requoted, body)
        csv.field_size_limit(max(csv.field_size_limit(), SMALL_FILE_BYTES))
        reader, width = csv.reader(io.StringIO(body), **options), len(self.headings)
        place = f"Line {self.start + 1:,} of {self.path}"
        try:
            for written in reader:
                cells = list(map(str.strip, written))
                if not len(cells) == width > 1:
                    self._check(place, cells)
                    cells = (cells + [""] * width)[:width]
                if any(cells):
                    yield place, cells
                place = f"Line {self.start + reader.line_num + 1:,} of {self.path}"
        except csv.Error:
            raise DataError(
                f"{place} has a cell that opens with a quotation mark and does not end with one.\n"
                "Put double quotes around the whole cell, and double each one inside it."
            ) from None

    def records(self) -> list[Fields]:
        return [(place, dict(zip(self.headings, row, strict=True))) for place, row in self.rows()]

    def _check(self, place: str, cells: list[str]) -> None:
        if any(cells[len(self.headings) :]):
            cure = "Put double quotes around text that holds the delimiter."
            if self.delimiter == "\t":
                cure = "Give every column a heading, and take any tab out of the text."
            raise DataError(f"{place} has more cells than there are columns.\n{cure}")
        if len(cells) < len(self.headings) and self.delimiter == "\t" and "\t" in "".join(cells):
            raise DataError(
                f"{place} opens a quotation in one cell and closes it in another.\n"
                "Put double quotes around each of those cells, and double each one inside it."
            )
        is_list = len(self.headings) == 1 and File(Path(self.path)).suffix != ".csv"
        if is_list and "\n" in "".join(cells):
            raise DataError(
                f"{place} opens a quotation that a later line closes, so they may be one row or "
                "several.\nIf they are one, name the file .csv. If not, add a column of numbers."
            )


def _headings(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [" ".join(cell.split()) for cell in cells]


def _requoted(cell: re.Match[str]) -> str:
    """A typed cell such as `"Go," he said.` as a program would quote it: its marks are text."""
    quotation, rest = cell[1], cell[2].rstrip()
    if not rest or "\n" in quotation or re.match(r"\w", rest, re.ASCII):  # or is in doubt
        return quotation + rest
    return '"' + (quotation + rest).replace('"', '""') + '"'


def is_json(path: str | Path, text: str) -> bool:
    suffix = File(Path(path)).suffix
    return suffix in (".json", ".jsonl", ".ndjson") or bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def json_rows(path: str | Path, text: str) -> list[Fields]:
    """The objects of a JSON array or of JSON Lines, whether indented or not."""
    rows, decoder = [], json.JSONDecoder(strict=False)
    line, counted, end = 1, 0, 0
    while start := _VISIBLE.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"Line {getattr(error, 'lineno', line):,} of {path} is not JSON "
                f"({getattr(error, 'msg', 'too large')}).\nCorrect it there, or just before."
            ) from None
        if isinstance(value, list):
            rows += [(f"Item {n:,} of {path}", item) for n, item in enumerate(value, start=1)]
        else:
            rows.append((f"Line {line:,} of {path}", value))
    for place, fields in rows:
        if not isinstance(fields, dict):
            raise DataError(f"{place} is not an object.\nWrite each row as one, with named fields.")
    return rows


def plain_name(heading: str) -> str:
    """A heading in lower case, with spaces between its words and no punctuation."""
    return re.sub(r"[\W_]+", " ", heading).strip().lower()


def is_word(cell: str) -> bool:
    """Whether it is one word. In a script without spaces it could be a sentence, so it is not."""
    return len(cell.split()) == 1 and not _UNSPACED.search(cell)


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d+([.,]\d+)?", cell))


def spaced(text: str, following: str) -> str:
    """`text`, with a space at its end if one belongs between it and what follows."""
    has_space = not text[-1:].strip() or not following[:1].strip()
    needs_none = _NEEDS_NO_SPACE.match(following) or _UNSPACED.match(following[:1])
    return text if has_space or needs_none else text + " "
