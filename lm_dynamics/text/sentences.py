"""Finding the words and sentences of a text, with array operations on all its words at once."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from lm_dynamics.core.errors import DataError
from lm_dynamics.text.cutting import ABBREVIATIONS, Style, composed, cut, normalise
from lm_dynamics.text.documents import Sentence
from lm_dynamics.text.layout import TextLayout
from lm_dynamics.text.lossless import Lossless

WORD_CHARACTERS = 100_000
"""The longest word that is read."""

_LONGEST_SENTENCE = 400
"""A longer sentence is divided, so that text without punctuation can still be split."""

_MOST_CLOSERS = 3
_Scalar = TypeVar("_Scalar", bound=np.generic)


@dataclass(frozen=True)
class Segmented:
    """The words and sentences of some texts.

    A blank line of tokenised text is a sentence with no words, because it has an end token.
    """

    types: list[str]
    words: NDArray[np.integer]  # (words,) into types
    spaces: NDArray[np.bool_]  # (words,)
    offsets: NDArray[np.int64]  # (sentences + 1,) into words
    ends_paragraph: NDArray[np.bool_]  # (sentences,)
    texts: NDArray[np.int64]  # (sentences,) which of the texts each is from
    tokenized: bool

    def sentence(self, index: int) -> Sentence:
        span = slice(self.offsets[index], self.offsets[index + 1])
        return Sentence(
            tuple(map(self.types.__getitem__, self.words[span].tolist())),
            tuple(self.spaces[span].tolist()),
            bool(self.ends_paragraph[index]),
            self.tokenized,
        )

    def sentences(self) -> Iterator[Sentence]:
        return map(self.sentence, range(len(self.texts)))


def segment(
    texts: Sequence[str], style: Style, layout: TextLayout, lossless: Lossless | None = None
) -> Segmented:
    """Find the words and sentences of texts in which a newline ends each paragraph."""
    indices: dict[str, int] = {}

    @cache
    def encoded(run: str) -> bytes:
        """An integer for each word: twice its index among the types, plus 1 if a space follows.

        A line is then encoded by lookups and `bytes.join`, with no Python loop over its words.
        """
        if layout.tokenized:
            parts = lossless.composed(run) if lossless else (composed(run),)
        else:
            parts = (lossless.cut if lossless else cut)(run, style)
        if len(run) > WORD_CHARACTERS:
            check_word_length(max(parts, key=len, default=""))
        codes = array("i", [2 * indices.setdefault(word, len(indices)) for word in parts])
        if codes:
            codes[-1] += 1
        return codes.tobytes()

    runs = lossless.runs if lossless else str.split
    lines: list[bytes] = []
    closed: list[bool] = []
    owners: list[int] = []
    for owner, text in enumerate(texts):
        segments = text.split("\n")
        for number, line in enumerate(segments, start=1):
            packed = b"".join(map(encoded, runs(line)))
            has_newline = number < len(segments)
            if packed or (has_newline and layout.tokenized):
                lines.append(packed)
                closed.append(has_newline)
                owners.append(owner)

    codes = np.frombuffer(b"".join(lines), np.int32)
    types, words, spaces = list(indices), codes >> 1, (codes & 1).astype(bool)
    lengths = np.fromiter(map(len, lines), np.int64, len(lines)) // codes.itemsize
    line_ends, is_closed = np.cumsum(lengths), np.array(closed, bool)
    line_of_word = np.repeat(np.arange(len(lines)), lengths)

    inner = np.zeros(0, np.int64)
    if len(words) and layout.lines != "sentences":
        # Sentences end in the same places whichever spellings a model keeps.
        usual = [normalise(t) or t for t in types] if lossless and not layout.tokenized else types
        stops = np.flatnonzero(_ends_sentence(usual, words, spaces, line_of_word)) + 1
        inner = np.setdiff1d(_bounded(np.union1d(stops, line_ends)), line_ends)
    spaces[line_ends[is_closed & (lengths > 0)] - 1] = False

    ends = np.concatenate([inner, line_ends])
    order = np.argsort(ends, kind="stable")
    line_of_sentence = np.concatenate([line_of_word[inner], np.arange(len(lines))])[order]
    return Segmented(
        types=types,
        words=words.astype(np.min_scalar_type(len(types))),
        spaces=spaces,
        offsets=np.concatenate([[0], ends[order]]),
        ends_paragraph=np.concatenate([np.zeros(len(inner), bool), is_closed])[order],
        texts=np.array(owners, np.int64)[line_of_sentence],
        tokenized=layout.tokenized,
    )


def _bounded(ends: NDArray[np.int64]) -> NDArray[np.int64]:
    """The sentence ends, with more wherever two lie too far apart."""
    starts = np.concatenate([[0], ends[:-1]])
    extra = [
        np.arange(starts[i] + _LONGEST_SENTENCE, ends[i], _LONGEST_SENTENCE)
        for i in np.flatnonzero(ends - starts > _LONGEST_SENTENCE)
    ]
    return np.concatenate([ends, *extra])


def check_word_length(word: str) -> None:
    if len(word) > WORD_CHARACTERS:
        raise DataError(
            f"The text holds a word of over {WORD_CHARACTERS:,} characters, starting "
            f"{word[:30]!r}. Remove it: it is probably data and not language."
        )


_Kind = IntEnum(
    "_Kind",
    "OTHER UPPER NUMBER STOP EXCLAMATION UNSPACED_STOP COMMA BRACKET QUOTE APOSTROPHE "
    "ABBREVIATION NUMBERING",
    start=0,
)
_KINDS = (
    dict.fromkeys([".", "\u0964", "\u06d4"], _Kind.STOP)
    | dict.fromkeys(["!", "?", "...", "....", "\u2026", "\u061f"], _Kind.EXCLAMATION)
    | dict.fromkeys("\u3002\uff01\uff1f", _Kind.UNSPACED_STOP)
    | dict.fromkeys(",;:", _Kind.COMMA)
    | dict.fromkeys(")]}\u00bb\u201d\u2019\u300d\u300f\uff09", _Kind.BRACKET)
    | dict.fromkeys("'\u00ab", _Kind.APOSTROPHE)
    | {'"': _Kind.QUOTE, "''": _Kind.BRACKET}
    | dict.fromkeys([*ABBREVIATIONS, *"ABCDEFGHJKLMNOPQRSTUVWXYZ"], _Kind.ABBREVIATION)
    | dict.fromkeys(["No", "Nos", "Nr", "Vol", "Fig", "Op", "no", "vol", "ca"], _Kind.NUMBERING)
)


def _ends_sentence(
    types: Sequence[str],
    words: NDArray[np.int32],
    spaces: NDArray[np.bool_],
    paragraphs: NDArray[np.int64],
) -> NDArray[np.bool_]:
    """Whether a sentence ends after each word; the ends of paragraphs are left to the caller.

    `words` index `types`, `spaces` say whether a space follows each word, and `paragraphs` number
    the paragraph that each is in. All three are (words,).
    """
    kinds = np.fromiter(map(_kind, types), np.uint8, len(types))[words]
    lower = np.fromiter((word[0].islower() for word in types), bool, len(types))[words]
    closers = _closers(kinds, spaces, paragraphs)

    abbreviated = (_previous(kinds) == _Kind.ABBREVIATION) | (
        (_previous(kinds) == _Kind.NUMBERING) & (_next(kinds) == _Kind.NUMBER)
    )
    unspaced = _through(kinds == _Kind.UNSPACED_STOP, closers)
    stops = ((kinds == _Kind.STOP) & ~abbreviated) | (kinds == _Kind.EXCLAMATION)
    ends = (_through(stops, closers) & spaces) | unspaced

    # In lower-cased text a small letter does not show that the sentence goes on.
    cased = np.bincount(paragraphs, kinds == _Kind.UPPER)[paragraphs] > 0
    marks = np.isin(kinds, [_Kind.STOP, _Kind.EXCLAMATION, _Kind.UNSPACED_STOP, _Kind.COMMA])
    goes_on = (lower & cased) | closers | marks
    is_end: NDArray[np.bool_] = ends & ~_next(goes_on)
    return is_end


def _kind(word: str) -> int:
    if word in _KINDS:
        return _KINDS[word]
    if word[0].isupper():
        return _Kind.UPPER
    return _Kind.NUMBER if word[0].isdigit() else _Kind.OTHER


def _closers(
    kinds: NDArray[np.uint8], spaces: NDArray[np.bool_], paragraphs: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """Whether each word is a closing quotation mark or bracket."""
    quotes = kinds == _Kind.QUOTE
    # A straight quote between two spaces closes if it is its paragraph's second, fourth, ...
    owners = paragraphs[quotes]
    second = np.zeros(len(kinds), bool)
    second[quotes] = (np.arange(len(owners)) - np.searchsorted(owners, owners)) % 2 == 1
    attached = ~_previous(spaces) & np.isin(kinds, [_Kind.QUOTE, _Kind.BRACKET, _Kind.APOSTROPHE])
    closers: NDArray[np.bool_] = attached | (spaces & (second | (kinds == _Kind.BRACKET)))
    return closers


def _through(stops: NDArray[np.bool_], closers: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Marks the stops, and also the closing quotation marks and brackets that follow one."""
    for _ in range(_MOST_CLOSERS):
        stops = stops | (closers & _previous(stops))
    return stops


def _previous(values: NDArray[_Scalar]) -> NDArray[_Scalar]:
    return np.concatenate([np.zeros(1, values.dtype), values[:-1]])


def _next(values: NDArray[_Scalar]) -> NDArray[_Scalar]:
    return np.concatenate([values[1:], np.zeros(1, values.dtype)])
