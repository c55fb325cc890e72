"""Reading the documents of a source, in any format.

A `Reader` streams them in pieces of bounded size, from which a corpus of any size is prepared.
`read_text` and `parse_text` collect the pieces into documents in memory, for an analysis.
"""

import io
import logging
import math
import re
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import regex

from lm_dynamics.core.errors import DataError, warn
from lm_dynamics.text.cutting import Style
from lm_dynamics.text.documents import Document, Sentence
from lm_dynamics.text.files import NotTextError, open_text, warn_of_guesses
from lm_dynamics.text.layout import (
    SAMPLE_CHARACTERS,
    TextLayout,
    detect_layout,
    paragraph_lines,
    warn_if_unspaced,
)
from lm_dynamics.text.lossless import Lossless
from lm_dynamics.text.records import (
    RawDoc,
    json_records,
    peek,
    plain_records,
    prose,
    read_lines,
    wiki_records,
)
from lm_dynamics.text.sentences import Segmented, check_word_length, segment
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.text.sources import (
    ONLY_DOCUMENT,
    TEST,
    VALID,
    CorpusFile,
    Source,
    find_source,
    warn_skipped,
)
from lm_dynamics.text.tokenizer import Tokenizer, closed

MAX_WORDS = 2_000_000
PIECE_CHARACTERS = 500_000

_STRAY_NULS = 10
_JSON = re.compile(r'\s*\{\s*"')
_XML = re.compile(r"\s*(?:<\?xml|<mediawiki|<!DOCTYPE mediawiki)")
# Where to divide an enormous paragraph, best first. Each is matched against the text backwards.
_DIVISIONS = [regex.compile(p) for p in (r"(?<=\p{Lu})\s+\. ?\p{Ll}{5}", "\u3002", r"\s")]

logger = logging.getLogger(__name__)


class DocumentInfo(NamedTuple):
    """What is known of a document besides its text. `number` counts through the whole source."""

    number: int
    name: str
    topic: str | None
    split: int | None


class Piece(NamedTuple):
    """Whole sentences of one document, with a newline after each paragraph; or a wiki page."""

    text: str
    document: DocumentInfo
    markup: bool = False


class Reader:
    """Streams the documents of a source. Its layout is detected once, from its start."""

    def __init__(self, source: Source, settings: DataSettings) -> None:
        self._source, self._settings = source, settings
        self._detected: dict[CorpusFile, str] = {}
        self._skipped: list[str] = []
        self.layout = detect_layout(self._sample(), settings.tokenized, settings.lines)

    def pieces(self) -> Iterator[Piece]:
        numbers = count()
        self._skipped.clear()
        if self.layout.holds_eos:
            warn(
                "The text marks its sentences with <eos>, like Gulordava et al.'s corpus. If they "
                "are shuffled, as there, no result about consecutive sentences means anything."
            )
        for part in self._source.parts:
            yield from _pieces(self._records(part), self.layout, numbers, part.name, part.split)
        warn_skipped(self._skipped, "not text")
        separator = self._settings.document_separator
        if separator is not None and next(numbers) <= len(self._source.parts):
            warn(
                f"No line that holds only {separator!r} divides the text (data.document_separator)."
            )

    def _sample(self) -> str:
        sample = ""
        for part in self._source.parts:
            with closing(self._records(part)) as records:
                for record in records:
                    sample += record.sample + "\n"
                    if record.markup or len(sample) >= SAMPLE_CHARACTERS:
                        return sample
        return sample

    def _records(self, part: CorpusFile) -> Generator[RawDoc, None, None]:
        try:
            encoding = self._settings.encoding or self._detected.get(part)
            with open_text(part.file, encoding) as stream:
                if not encoding:
                    self._detected[part] = stream.encoding
                yield from _records(read_lines(stream), part, self._settings)
        except NotTextError:
            if len(self._source.parts) == 1:
                raise
            self._skipped.append(part.name)

    def warn_of_guesses(self) -> None:
        """Name the files read so far whose encoding is a guess."""
        # No folder is named, since a cached corpus repeats its warnings wherever it has moved.
        names = {p: p.file.path.name if p.name == ONLY_DOCUMENT else p.name for p in self._detected}
        warn_of_guesses({names[part]: encoding for part, encoding in self._detected.items()})


def _pieces(
    records: Iterable[RawDoc], layout: TextLayout, ids: Iterator[int], file: str, split: int | None
) -> Iterator[Piece]:
    """The pieces of one file's documents, each of which takes the next of the `ids`."""
    # train.txt and valid.txt must not count as two topics.
    untitled = ONLY_DOCUMENT if split is not None and "/" not in file else file
    for index, record in enumerate(records, start=1):
        name = untitled if record.title is None else f"{file} #{index} {record.title}".rstrip()
        document = DocumentInfo(next(ids), name, record.topic, split)
        if record.markup:
            yield Piece("".join(record.lines), document, markup=True)
        else:
            for text in _bounded(paragraph_lines(record.lines, layout, record.sample)):
                yield Piece(text, document)


def segment_pieces(
    pieces: Sequence[Piece], style: Style, layout: TextLayout, lossless: Lossless | None = None
) -> Segmented:
    return segment([prose(p.text) if p.markup else p.text for p in pieces], style, layout, lossless)


def no_text(source: Source) -> DataError:
    return DataError(f"{source.path} is empty: it holds no text. Name a file or folder that does.")


def _records(lines: Iterator[str], part: CorpusFile, settings: DataSettings) -> Iterator[RawDoc]:
    head, lines = peek(lines)
    name, suffix = str(part.file), part.file.suffix
    if head.count("\0") > _STRAY_NULS:
        raise NotTextError(f"{name} holds binary data, not text. Save it as plain text.")
    if suffix == ".xml" or _XML.match(head):
        return wiki_records(lines, name) if head.strip() else iter(())
    if suffix == ".json" and not (_JSON.match(head) and settings.text_field in head.split("\n")[0]):
        raise NotTextError(
            f"{name} is not JSON Lines. Write one object on each line, with the text in its field "
            f"{settings.text_field!r} (data.text_field)."
        )
    if suffix in (".jsonl", ".ndjson") or _JSON.match(head):
        return json_records(lines, name, settings)
    return plain_records(lines, settings.document_separator)


def _bounded(fragments: Iterable[str]) -> Iterator[str]:
    held, size = [], 0
    for fragment in fragments:
        held.append(fragment)
        size += len(fragment)
        if size > PIECE_CHARACTERS:
            text = "".join(held)
            end = _division(text)
            yield text[:end]
            held, size = [text[end:]], len(text) - end
    yield closed("".join(held))


def _division(text: str) -> int:
    """The end of the last paragraph, or failing that of the last sentence, or of the last word."""
    if end := text.rfind("\n") + 1:
        return end
    backwards = text.rstrip()[::-1]
    for pattern in _DIVISIONS:
        if match := pattern.search(backwards, 1):
            return len(backwards) - match.start()
    check_word_length(text.strip())
    return 0


def read_text(
    source: str | Path,
    tokenizer: Tokenizer,
    settings: DataSettings | None = None,
    max_words: int = MAX_WORDS,
) -> list[Document]:
    """The documents at anything that `data.path` takes, up to about `max_words` words.

    Of a corpus that comes split, only the validation text and then the test text are read.
    """
    corpus = find_source(source, "text")
    if held_out := [p for split in (VALID, TEST) for p in corpus.parts if p.split == split]:
        logger.info("%s comes split: reading all but its training text.", corpus.path)
        corpus = replace(corpus, parts=tuple(held_out))
    reader = Reader(corpus, settings or DataSettings())
    documents = _documents(reader.pieces(), tokenizer, reader.layout, max_words)
    reader.warn_of_guesses()
    if not documents:
        raise no_text(corpus)
    return documents


def parse_text(text: str, tokenizer: Tokenizer) -> list[Document]:
    """The documents in a string, read as a plain text file would be."""
    sample, lines = peek(read_lines(io.StringIO(text, newline=None)))
    layout = detect_layout(sample)
    pieces = _pieces(plain_records(lines, None), layout, count(), ONLY_DOCUMENT, None)
    return _documents(pieces, tokenizer, layout)


def _documents(
    pieces: Iterable[Piece], tokenizer: Tokenizer, layout: TextLayout, max_words: float = math.inf
) -> list[Document]:
    lossless = tokenizer.lossless  # one for all the pieces, since it remembers its results
    sentences = (
        (piece.document, sentence)
        for piece in pieces
        for sentence in segment_pieces([piece], tokenizer.style, layout, lossless).sentences()
        if sentence.words
    )
    by_info: dict[DocumentInfo, list[Sentence]] = defaultdict(list)
    words = 0
    for document, sentence in sentences:
        if words >= max_words:
            logger.info("The text is long: using its first %s words.", f"{words:,}")
            break
        words += len(sentence.words)
        by_info[document].append(sentence)
    if tokenizer.level == "word":
        read = (word for some in by_info.values() for s in some for word in s.words)
        warn_if_unspaced(read, "The text")
    return [Document(tuple(some), info.topic, info.name) for info, some in by_info.items()]
