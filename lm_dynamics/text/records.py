"""Plain text, JSON Lines and MediaWiki dumps as a stream of records, one for each document."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple, TextIO
from xml.etree.ElementTree import Element, ParseError

import mwparserfromhell
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse
from mwparserfromhell import nodes
from mwparserfromhell.wikicode import Wikicode

from lm_dynamics.core.errors import DataError
from lm_dynamics.text.files import NotTextError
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

_NOT_PROSE = frozenset(
    {"ref", "references", "table", "gallery", "imagemap", "timeline", "math", "chem", "score"}
    | {"source", "syntaxhighlight", "pre", "graph", "hiero", "mapframe", "templatestyles"}
)
_HIDDEN_LINK = re.compile(
    r"\s*(?i:file|image|media|category|datei|bild|kategorie|fichier|catégorie|archivo|categor[ií]a"
    r"|файл|категория)\s*:|[a-z]{2,3}(?:-[a-z-]+)?:\S"
)
_CAPTION = re.compile(r"(?:^|\|)\s*(?:thumb|mini|vignette|\d+px)\s*(?:\||$)")
_LEFTOVERS = re.compile(r"'{2,5}|__[A-Z]+__|^[{|!].*$|^[ \t]*[*#:;]+", re.M)
# The empty brackets and stray spaces that remain where a template was removed.
_EMPTIED = re.compile(r" ?\([ ,;]*\)|(?<=\()[ ,;]+|(?<! ) +(?=[,.;)](?:\s|$))")


class RawDoc(NamedTuple):
    """One document. Its lines must be read before the next record is asked for."""

    lines: Iterable[str]
    title: str | None = None
    """None if the file is not divided into documents."""
    topic: str | None = None
    sample: str = ""
    """The start of the text, from which its layout is detected."""
    markup: bool = False
    """The text is MediaWiki source."""


def read_lines(stream: TextIO) -> Iterator[str]:
    """The lines of a text, without its byte order mark. A very long one comes in parts."""
    first = stream.readline(_LINE_PART).removeprefix("\ufeff")
    return chain([first] if first else [], iter(partial(stream.readline, _LINE_PART), ""))


def peek(lines: Iterator[str]) -> tuple[str, Iterator[str]]:
    """The start of the text, and an iterator that still gives every line."""
    head, size = [], 0
    while size < SAMPLE_CHARACTERS and (line := next(lines, "")):
        head.append(line)
        size += len(line)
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
        if "***" in line and _START.match(line):
            inside = True
            if not line.rstrip().endswith("*"):  # a long title wraps
                next(lines, "")
        elif ("***" in line and _END.match(line)) or (has_header and line.startswith(_SIGN_OFF)):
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
    article, before = (0, ""), ""
    waiting: list[str] = []  # blank lines at the start join the first article
    for line, after in pairwise(chain(lines, [""])):
        if not before.strip() and not after.strip() and (heading := _HEADING.fullmatch(line)):
            article = article[0] + 1, heading[1]
        before = line
        waiting.append(line)
        if article[0] or not line.isspace() or not after:
            yield from ((article, held) for held in waiting)
            waiting.clear()


def json_records(lines: Iterable[str], name: str, settings: DataSettings) -> Iterator[RawDoc]:
    """A record for each line of the file called `name`. Blank lines are skipped."""
    field = settings.text_field
    for number, line in enumerate(_whole(lines, name), start=1):
        if not line.strip():
            continue
        place = f"Line {number:,} of {name}"
        content = _json_object(line, place)
        if field not in content:
            raise DataError(
                f"{place} has no field {field!r} (it has: {', '.join(content) or 'none'}). "
                "Name the one that holds the text: data.text_field=NAME"
            )
        text, topic = content[field], content.get(settings.topic_field)
        if not isinstance(text, str | None):
            raise DataError(f"{place}: {field!r} must be a string. Correct that line.")
        # Drop lone surrogates, which truncated posts contain and UTF-8 cannot store.
        text = (text or "").encode(errors="ignore").decode()
        stream = io.StringIO(text, newline=None)
        yield RawDoc(
            read_lines(stream),
            title=str(content.get("title") or ""),
            topic=None if topic in (None, "") else str(topic),
            sample=stream.getvalue()[:SAMPLE_CHARACTERS],
        )


def _json_object(line: str, place: str) -> dict[str, Any]:
    try:
        if line.lstrip().startswith("["):
            fault = "starts an array"
        elif isinstance(content := json.loads(line, strict=False), dict):
            return content
        else:
            fault = "is not an object"
    except (ValueError, RecursionError) as error:
        fault = f"is not JSON ({getattr(error, 'msg', 'too large')})"
    raise DataError(
        f"{place} {fault}. JSON Lines has one whole object on each line, with no brackets around "
        "them and no commas between them."
    )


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


def wiki_records(lines: Iterator[str], name: str) -> Iterator[RawDoc]:
    """The articles of a dump, still in markup. Redirects and other namespaces are left out."""
    feed = _Feed(lines, name)
    try:
        events = iterparse(feed, events=("start", "end"))
        _, root = next(events)
        if _tag(root) != "mediawiki":
            raise NotTextError(f"{name} is XML, but not a MediaWiki dump. Save it as plain text.")
        for event, element in events:
            if event == "end" and _tag(element) == "page":
                if text := _article(element):
                    yield RawDoc([text], element.findtext("{*}title", ""), markup=True)
                root.clear()
                feed.page_characters = 0
    except DefusedXmlException:
        raise DataError(
            f"{name} declares XML entities, which can expand without end and which no MediaWiki "
            "dump has. Remove its DOCTYPE."
        ) from None
    except ParseError as error:
        raise DataError(
            f"{name} is not well-formed XML ({error}). If it was cut short, download it again."
        ) from None


def prose(markup: str) -> str:
    """An article's text, a paragraph a line, without references, tables, captions and templates."""
    text = _shown(mwparserfromhell.parse(markup, skip_style_tags=True))
    lines = _EMPTIED.sub("", _LEFTOVERS.sub("", text)).split("\n")
    return "".join(f"{line}\n" for line in lines if any(map(str.isalpha, line)))


def _shown(node: Wikicode | nodes.Node | None) -> str:
    match node:
        case Wikicode():
            return "".join(map(_shown, node.nodes))
        case nodes.Text():
            return str(node.value)
        case nodes.HTMLEntity():
            return str(node.normalize())
        case nodes.Heading() | nodes.ExternalLink():
            return _shown(node.title)
        case nodes.Wikilink() if not _is_hidden(node):
            return _shown(node.text or node.title)
        case nodes.Tag() if (tag := str(node.tag).strip().lower()) not in _NOT_PROSE:
            return " " if tag == "br" else _shown(node.contents)
        case nodes.Template() if str(node.name).strip().lower() == "convert":
            # A measurement is part of its sentence.
            return " ".join(_shown(parameter.value) for parameter in node.params[:2])
    return ""


def _is_hidden(link: nodes.Wikilink) -> bool:
    """Whether the link is a picture, a category or another language's page, and so not prose."""
    title = str(link.title)
    return ":" in title and bool(_HIDDEN_LINK.match(title) or _CAPTION.search(str(link.text)))


def _article(page: Element) -> str:
    texts = page.findall("{*}revision/{*}text")
    if not texts or page.findtext("{*}ns", "0") != "0" or page.find("{*}redirect") is not None:
        return ""
    text = texts[-1].text or ""
    return "" if text.lstrip()[:9].upper() == "#REDIRECT" else text


def _tag(element: Element) -> str:
    return element.tag.rpartition("}")[2]


@dataclass
class _Feed:
    """The file object that the XML parser reads. It refuses a page over the size limit."""

    lines: Iterator[str]
    name: str
    page_characters: int = 0

    def read(self, size: int) -> str:
        text = ""
        while len(text) < size and (line := next(self.lines, "")):
            text += line
        self.page_characters += len(text)
        if self.page_characters > RECORD_CHARACTERS:
            raise DataError(
                f"{self.name} has a page of over {RECORD_CHARACTERS:,} characters. "
                "Use a dump of current articles (pages-articles), not of their history."
            )
        return text
