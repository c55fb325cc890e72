"""Tables of text as spreadsheets save them and people type them: CSV, TSV and the like."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from lm_dynamics.errors import DataError
from lm_dynamics.text.formats.files import File

DELIMITERS = "\t;,|"
_PLAIN_SPACE = re.compile(r"\s+", re.ASCII)  # a no-break space may be part of a token

Item = TypeVar("Item")


@dataclass(frozen=True)
class Sheet:
    path: str | Path
    text: str
    delimiter: str
    headings: list[str]
    start: int = 0
    """The number of lines before the first row."""

    @classmethod
    def find(cls, path: str | Path, text: str, wanted: Callable[[list[str]], bool]) -> Self | None:
        """The rows under the first line whose cells are the `wanted` headings, if there is one."""
        for number, line in enumerate(text.split("\n"), start=1):
            cuts = {d: cells for d in DELIMITERS if wanted(cells := cells_of(line, d))}
            if cuts:  # a line such as ",sentence" passes for one heading, too
                delimiter = max(cuts, key=lambda d: len(cuts[d]))
                return cls(path, text, delimiter, cuts[delimiter], number)
        return None

    def read(self, parse: Callable[[str, list[str]], Item]) -> list[Item]:
        """`parse` of each row's place, as in "Line 3 of FILE", and its cell under each heading."""
        try:
            return [parse(*row) for row in self._rows(quoted=True)]
        except (csv.Error, DataError) as error:
            if self.delimiter != "\t" and isinstance(error, DataError):
                raise
        # In a file that was typed by hand, quotation marks are part of the text.
        return [parse(*row) for row in self._rows(quoted=False)]

    def _rows(self, quoted: bool) -> Iterator[tuple[str, list[str]]]:
        lines, width = self.text.split("\n")[self.start :], len(self.headings)
        rows: Iterator[tuple[int, list[str]]]
        if quoted:
            stream = io.StringIO("\n".join(lines))
            reader = csv.reader(
                stream, delimiter=self.delimiter, strict=True, skipinitialspace=True
            )
            rows = ((reader.line_num, cells) for cells in reader)
        else:
            rows = enumerate((line.split(self.delimiter) for line in lines), start=1)
        for number, written in rows:
            place, cells = f"Line {self.start + number:,} of {self.path}", list(map(tidy, written))
            if any(cells[width:]):
                raise DataError(
                    f"{place} has more cells than there are columns. Put double quotes "
                    "around text that holds the delimiter, or save the sheet with tabs."
                )
            if any(cells):
                yield place, (cells + [""] * width)[:width]


def cells_of(line: str, delimiter: str) -> list[str]:
    """The cells of one line."""
    try:
        cells = next(csv.reader([line], delimiter=delimiter, strict=True, skipinitialspace=True))
    except csv.Error:
        cells = line.split(delimiter)
    return list(map(tidy, cells))


def tidy(cell: str) -> str:
    return _PLAIN_SPACE.sub(" ", cell).strip()


def plain_name(heading: str) -> str:
    """A heading in lower case, with spaces between its words and no punctuation."""
    return re.sub(r"[\W_]+", " ", heading).strip().lower()


def is_json_lines(path: str | Path, text: str) -> bool:
    return bool(re.match(r'\s*\[?\s*\{\s*"', text)) or File(Path(path)).suffix in (
        ".jsonl",
        ".ndjson",
    )
