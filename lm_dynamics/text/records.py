"""What every format is read as: a stream of records, one for each document."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TextIO

from lm_dynamics.text.layout import SAMPLE_CHARACTERS

_LINE_PART = 1_000_000


@dataclass(frozen=True)
class Record:
    """One document. Its lines must be read before the next record is asked for."""

    lines: Iterable[str]
    title: str | None = None
    """None if the file is not divided into documents."""
    topic: str | None = None
    sample: str = ""
    """Text to tell the layout by."""
    markup: bool = False
    """The text is MediaWiki source."""

    def name(self, file_name: str, number: int) -> str:
        """A name of its own for the file's `number`th document, since titles repeat."""
        return file_name if self.title is None else f"{file_name} #{number} {self.title}".rstrip()


def read_lines(stream: TextIO) -> Iterator[str]:
    """The lines of a text, without its byte order mark. A very long one comes in parts."""
    first = stream.readline(_LINE_PART).removeprefix("\ufeff")
    return chain([first] if first else [], iter(partial(stream.readline, _LINE_PART), ""))


def peek(lines: Iterator[str]) -> tuple[str, Iterator[str]]:
    """The start of the text, and all its lines again."""
    head: list[str] = []
    size = 0
    for line in lines:
        head.append(line)
        size += len(line)
        if size >= SAMPLE_CHARACTERS:
            break
    return "".join(head)[:SAMPLE_CHARACTERS], chain(head, lines)
