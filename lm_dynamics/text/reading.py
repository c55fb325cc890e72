"""Reading a text into memory, for analysis."""

import io
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from lm_dynamics.text.documents import Document, Sentence
from lm_dynamics.text.layout import Layout, detect_layout
from lm_dynamics.text.pieces import Origin, Piece, Reader, no_text, record_pieces, segment_pieces
from lm_dynamics.text.plain_text import plain_records
from lm_dynamics.text.records import peek, read_lines
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.text.sources import ONLY_DOCUMENT, find_source
from lm_dynamics.text.splits import TEST, TRAIN, VALID
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.unspaced import warn_if_unspaced

MAX_WORDS = 2_000_000
_READING_ORDER = (VALID, TEST, TRAIN, None)

logger = logging.getLogger(__name__)


def read_text(
    source: str | Path,
    tokenizer: Tokenizer,
    settings: DataSettings | None = None,
    max_words: int = MAX_WORDS,
) -> list[Document]:
    """The documents at anything that `data.path` takes, up to about `max_words` words.

    Of a corpus that comes split, the validation and test text is read before the training text.
    """
    found = find_source(source, "text")
    parts = sorted(found.parts, key=lambda part: _READING_ORDER.index(part.split))
    found = replace(found, parts=tuple(parts))
    reader = Reader(found, settings or DataSettings())
    sentences = _sentences(reader.pieces(), tokenizer, reader.layout)
    documents = _documents(_first(sentences, max_words))
    if not documents:
        raise no_text(found)
    return _checked(documents, tokenizer)


def parse_text(text: str, tokenizer: Tokenizer) -> list[Document]:
    """The documents in a string, read as a plain text file would be."""
    sample, lines = peek(read_lines(io.StringIO(text, newline=None)))
    layout = detect_layout(sample)
    pieces = (
        piece
        for number, record in enumerate(plain_records(lines, None), start=1)
        for piece in record_pieces(
            record, Origin(number, record.name(ONLY_DOCUMENT, number), None, None), layout
        )
    )
    return _checked(_documents(_sentences(pieces, tokenizer, layout)), tokenizer)


def _checked(documents: list[Document], tokenizer: Tokenizer) -> list[Document]:
    if tokenizer.level == "word":
        warn_if_unspaced((w for d in documents for s in d.sentences for w in s.words), "The text")
    return documents


def _sentences(
    pieces: Iterable[Piece], tokenizer: Tokenizer, layout: Layout
) -> Iterator[tuple[Origin, Sentence]]:
    for piece in pieces:
        for sentence in segment_pieces(
            [piece], tokenizer.style, layout, tokenizer.lossless
        ).sentences():
            if sentence.words:
                yield piece.origin, sentence


def _first(
    sentences: Iterable[tuple[Origin, Sentence]], max_words: int
) -> Iterator[tuple[Origin, Sentence]]:
    words = 0
    for origin, sentence in sentences:
        if words >= max_words:
            logger.info("The text is long: using its first %s words.", f"{words:,}")
            return
        words += len(sentence.words)
        yield origin, sentence


def _documents(sentences: Iterable[tuple[Origin, Sentence]]) -> list[Document]:
    return [
        Document(tuple(sentence for _, sentence in group), origin.topic, origin.name)
        for origin, group in groupby(sentences, itemgetter(0))
    ]
