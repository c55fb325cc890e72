"""Plain text files: Project Gutenberg's wrapping, and the breaks between documents."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter

from lm_dynamics.text.records import Record, peek

_START = re.compile(r"^\W*\*{3} ?START OF (?:THE|THIS) PROJECT GUTENBERG", re.I | re.M)
_END = re.compile(r"\W*\*{3} ?END OF (?:THE|THIS) PROJECT GUTENBERG", re.I)
_SIGN_OFF = ("End of the Project Gutenberg", "End of Project Gutenberg")  # older books have one
_HEADING = re.compile(r" ?= ([^=].*) = *\n")
_HEADING_BETWEEN_BLANKS = re.compile(rf"(?:\A|^ *\n){_HEADING.pattern} *\n", re.M)


def plain_records(lines: Iterator[str], separator: str | None) -> Iterator[Record]:
    """The documents of a text: divided at `separator`, else at WikiText's headings, else whole."""
    head, lines = peek(lines)
    sample, lines = peek(_without_boilerplate(lines, has_header=bool(_START.search(head))))
    if separator is not None:
        titled = _separated(lines, separator.strip())
    elif _HEADING_BETWEEN_BLANKS.search(sample):
        titled = _articles(lines)
    else:
        yield Record(lines, sample=sample)
        return
    for (_, title), group in groupby(titled, itemgetter(0)):
        yield Record(map(itemgetter(1), group), title, sample=sample)


def _without_boilerplate(lines: Iterator[str], has_header: bool) -> Iterator[str]:
    """Only what lies between the markers, for each of the books in a file."""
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
    """A heading counts only between blank lines: formulas in an article can look like one."""
    number, title = 0, ""
    blank_before = True
    # A line waits until the next is seen; the blank ones that open a file wait for its first text.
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
