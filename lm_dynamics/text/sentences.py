"""Where sentences end, found for a whole block of words at once."""

from collections.abc import Sequence
from enum import IntEnum, auto
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from lm_dynamics.text.cutting import ABBREVIATIONS

_MOST_CLOSERS = 3
_Scalar = TypeVar("_Scalar", bound=np.generic)


class _Kind(IntEnum):
    OTHER = 0
    UPPER = auto()
    NUMBER = auto()
    STOP = auto()
    EXCLAMATION = auto()
    UNSPACED_STOP = auto()
    COMMA = auto()
    BRACKET = auto()
    QUOTE = auto()
    APOSTROPHE = auto()
    ABBREVIATION = auto()
    NUMBERING = auto()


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


def ends_sentence(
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
    found: NDArray[np.bool_] = ends & ~_next(goes_on)
    return found


def _kind(word: str) -> int:
    if word in _KINDS:
        return _KINDS[word]
    if word[0].isupper():
        return _Kind.UPPER
    return _Kind.NUMBER if word[0].isdigit() else _Kind.OTHER


def _closers(
    kinds: NDArray[np.uint8], spaces: NDArray[np.bool_], paragraphs: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """Closing quotes and brackets."""
    quotes = kinds == _Kind.QUOTE
    # A straight quote between two spaces closes if it is its paragraph's second, fourth, ...
    owners = paragraphs[quotes]
    second = np.zeros(len(kinds), bool)
    second[quotes] = (np.arange(len(owners)) - np.searchsorted(owners, owners)) % 2 == 1
    attached = ~_previous(spaces) & np.isin(kinds, [_Kind.QUOTE, _Kind.BRACKET, _Kind.APOSTROPHE])
    closers: NDArray[np.bool_] = attached | (spaces & (second | (kinds == _Kind.BRACKET)))
    return closers


def _through(stops: NDArray[np.bool_], closers: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The stops, and the closers that follow one."""
    for _ in range(_MOST_CLOSERS):
        stops = stops | (closers & _previous(stops))
    return stops


def _previous(values: NDArray[_Scalar]) -> NDArray[_Scalar]:
    return np.concatenate([np.zeros(1, values.dtype), values[:-1]])


def _next(values: NDArray[_Scalar]) -> NDArray[_Scalar]:
    return np.concatenate([values[1:], np.zeros(1, values.dtype)])
