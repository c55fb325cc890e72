"""MediaWiki XML dumps: the articles, and the prose in their markup."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, ParseError

import mwparserfromhell
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse
from mwparserfromhell import nodes
from mwparserfromhell.wikicode import Wikicode

from lm_dynamics.core.errors import DataError
from lm_dynamics.text.files import NotTextError
from lm_dynamics.text.formats import records
from lm_dynamics.text.formats.records import RawDoc

_NOT_PROSE = frozenset(
    {"ref", "references", "table", "gallery", "imagemap", "timeline", "math", "chem", "score"}
    | {"source", "syntaxhighlight", "pre", "graph", "hiero", "mapframe", "templatestyles"}
)
_HIDDEN_LINK = re.compile(
    r"\s*(?i:file|image|media|category|datei|bild|kategorie|fichier|catégorie|archivo|categor[ií]a"
    r"|файл|категория)\s*:|[a-z]{2,3}(?:-[a-z-]+)?:\S"
)
_CAPTION_OPTION = re.compile(r"(?:^|\|)\s*(?:thumb|mini|vignette|\d+px)\s*(?:\||$)")
_LEFTOVERS = re.compile(r"'{2,5}|__[A-Z]+__|^[{|!].*$|^[ \t]*[*#:;]+", re.M)
# The empty brackets and stray spaces that remain where a template was removed.
_EMPTIED = re.compile(r" ?\([ ,;]*\)|(?<=\()[ ,;]+|(?<! ) +(?=[,.;)](?:\s|$))")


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


def _shown(code: Wikicode | None) -> str:
    return "" if code is None else "".join(map(_shown_node, code.nodes))


def _shown_node(node: nodes.Node) -> str:
    match node:
        case nodes.Text():
            return str(node.value)
        case nodes.HTMLEntity():
            return str(node.normalize())
        case nodes.Heading():
            return _shown(node.title)
        case nodes.ExternalLink():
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
    return ":" in title and bool(
        _HIDDEN_LINK.match(title) or _CAPTION_OPTION.search(str(link.text))
    )


def _article(page: Element) -> str:
    texts = page.findall("{*}revision/{*}text")
    if not texts or page.findtext("{*}ns", "0") != "0" or page.find("{*}redirect") is not None:
        return ""
    text = texts[-1].text or ""
    return "" if text.lstrip()[:9].upper() == "#REDIRECT" else text


def _tag(element: Element) -> str:
    return element.tag.rpartition("}")[2]


class _Feed:
    """The file object that the XML parser reads. It refuses a page over the size limit."""

    def __init__(self, lines: Iterator[str], name: str) -> None:
        self._lines = lines
        self._name = name
        self.page_characters = 0

    def read(self, size: int) -> str:
        text = ""
        while len(text) < size and (line := next(self._lines, "")):
            text += line
        self.page_characters += len(text)
        if self.page_characters > records.RECORD_CHARACTERS:
            raise DataError(
                f"{self._name} has a page of over {records.RECORD_CHARACTERS:,} characters. "
                "Use a dump of current articles (pages-articles), not of their history."
            )
        return text
