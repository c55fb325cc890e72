"""Plain text and JSON Lines as a stream of records, one for each document."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, TextIO

from lm_dynamics.core.errors import DataError
from lm_dynamics.text.layout import SAMPLE_CHARACTERS
from lm_dynamics.text.settings import DataSettings

RECORD_CHARACTERS = 32_000_000
"""The longest JSON Lines record or MediaWiki page that is read."""

_LINE_PART = 1_000_000
_START = re.compile(r"^\W*\*{3} ?START OF (?:THE|THIS) PROJECT GUTENBERG", re.I | re.M)
_END = re.compile(r"\W*\*{3} ?END OF (?:THE|THIS) PROJECT GUTENBERG", re.I)
_SIGN_OFF = ("End of the Project Gutenberg", "End of Project Gutenberg")  # older books have one
_HEADING = re.compile(r" ?= ([^=].*) = *\n")
_HEADING_BETWEEN_BLANKS = re.compile(rf"(?:\A|^ *\n){_HEADING.pattern} *\n", re.M)


@dataclass(frozen=True)
class RawDoc:
    """One document. Its lines must be read before the next record is asked for."""

    lines: Iterable[str]
    title: str | None = None
    """None if the file is not divided into documents."""
    topic: str | None = None
    sample: str = ""
    """The start of the text, from which its layout is detected."""
    markup: bool = False
    """The text is MediaWiki source."""

    def name(self, file_name: str, number: int) -> str:
        """A unique name for the file's `number`th document, since titles can repeat."""
        return file_name if self.title is None else f"{file_name} #{number} {self.title}".rstrip()


def read_lines(stream: TextIO) -> Iterator[str]:
    """The lines of a text, without its byte order mark. A very long one comes in parts."""
    first = stream.readline(_LINE_PART).removeprefix("\ufeff")
    return chain([first] if first else [], iter(partial(stream.readline, _LINE_PART), ""))


def peek(lines: Iterator[str]) -> tuple[str, Iterator[str]]:
    """The start of the text, and an iterator that still gives every line."""
    head: list[str] = []
    size = 0
    for line in lines:
        head.append(line)
        size += len(line)
        if size >= SAMPLE_CHARACTERS:
            break
    return "".join(head)[:SAMPLE_CHARACTERS], chain(head, lines)


def plain_records(lines: Iterator[str], separator: str | None) -> Iterator[RawDoc]:
    """The documents of a text: divided at `separator`, else at WikiText's headings, else whole."""
    head, lines = peek(lines)
    sample, lines = peek(_without_boilerplate(lines, has_header=bool(_START.search(head))))
    if separator is not None:
        titled = _separated(lines, separator.strip())
    elif _HEADING_BETWEEN_BLANKS.search(sample):
        titled = _articles(lines)
    else:
        yield RawDoc(lines, sample=sample)
        return
    for (_, title), group in groupby(titled, itemgetter(0)):
        yield RawDoc(map(itemgetter(1), group), title, sample=sample)


def _without_boilerplate(lines: Iterator[str], has_header: bool) -> Iterator[str]:
    """The lines without the header and licence of each Project Gutenberg book in the file."""
    inside = not has_header
    for line in lines:
        if "***" not in line:
            inside = inside and not (has_header and line.startswith(_SIGN_OFF))
            if inside:
                yield line
        elif _START.match(line):
            inside = True
            if not line.rstrip().endswith("*"):  # a long title wraps
                next(lines, "")
        elif _END.match(line):
            inside = False
        elif inside:
            yield line


def _separated(lines: Iterable[str], separator: str) -> Iterator[tuple[tuple[int, str], str]]:
    document = (0, "")
    for line in lines:
        if line.strip() == separator:
            document = (document[0] + 1, "")
        else:
            yield document, line


def _articles(lines: Iterable[str]) -> Iterator[tuple[tuple[int, str], str]]:
    """Each line with the number and title of its WikiText article.

    A heading counts only between blank lines, since a formula can look like one.
    """
    number, title = 0, ""
    blank_before = True
    # Each line is held until the next is seen. Blank lines at the start join the first article.
    waiting: list[str] = []
    for line in chain(lines, [""]):
        blank = not line.strip()
        if waiting:
            heading = _HEADING.fullmatch(waiting[-1]) if blank_before and blank else None
            if heading:
                number, title = number + 1, heading[1]
            blank_before = waiting[-1].isspace()
            if number or not blank_before or not line:
                yield from (((number, title), held) for held in waiting)
                waiting.clear()
        waiting.append(line)


def json_records(lines: Iterable[str], name: str, settings: DataSettings) -> Iterator[RawDoc]:
    """A record for each line of the file called `name`."""
    for place, content in json_objects(lines, name):
        if settings.text_field not in content:
            fields = ", ".join(content) or "none"
            raise DataError(
                f"{place} has no field {settings.text_field!r} (it has: {fields}). "
                "Name the one that holds the text: data.text_field=NAME"
            )
        text, topic = content[settings.text_field], content.get(settings.topic_field)
        if not isinstance(text, str | None):
            raise DataError(
                f"{place}: {settings.text_field!r} must be a string. Correct that line."
            )
        # Drop lone surrogates, which truncated posts contain and UTF-8 cannot store.
        text = (text or "").encode(errors="ignore").decode()
        stream = io.StringIO(text, newline=None)
        yield RawDoc(
            read_lines(stream),
            title=str(content.get("title") or ""),
            topic=None if topic in (None, "") else str(topic),
            sample=stream.getvalue()[:SAMPLE_CHARACTERS],
        )


def json_objects(lines: Iterable[str], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line's place, as in "Line 3 of NAME", and its object. Blank lines are skipped."""
    for number, line in enumerate(_whole(lines, name), start=1):
        if not line.strip():
            continue
        place = f"Line {number:,} of {name}"
        if line.lstrip().startswith("["):
            raise DataError(
                f"{place} starts an array. JSON Lines has one whole object on each line, with no "
                "brackets around them and no commas between them."
            )
        try:
            content = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"{place} is not JSON ({getattr(error, 'msg', 'too large')}). "
                "JSON Lines has one whole object on each line."
            ) from None
        if not isinstance(content, dict):
            raise DataError(f"{place} is not an object. JSON Lines has one object on each line.")
        yield place, content


def _whole(lines: Iterable[str], name: str) -> Iterator[str]:
    line = ""
    for part in lines:
        line += part
        if len(line) > RECORD_CHARACTERS:
            raise DataError(
                f"{name} has a record of over {RECORD_CHARACTERS:,} characters. "
                "Divide it, or save it as a plain text file, which may have any size."
            )
        if line.endswith("\n"):
            yield line
            line = ""
    yield line
