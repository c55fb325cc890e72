"""Cutting raw text into words.

A "run" is the characters between two stretches of white space, such as `don't,`. How a run is cut
never depends on its neighbours, so each distinct run of a corpus has to be cut only once.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Literal, get_args

import regex

Style = Literal["plain", "wikitext", "gulordava", "fastai"]
STYLES: tuple[Style, ...] = get_args(Style)

WORD_JOINER = "\u2060"
"""An invisible character. A run that starts with it is taken as one word and is not cut."""

ABBREVIATIONS = frozenset(
    {"Mr", "Mrs", "Ms", "Dr", "Prof", "St", "Mt", "Jr", "Sr", "Messrs", "Mme", "Mlle", "Rev", "Hon"}
    | {"Gen", "Col", "Lt", "Capt", "Sgt", "Maj", "Gov", "Sen", "Rep", "Inc", "Bros", "Sra", "Hr"}
    | {"vs", "pp", "cf", "viz", "approx", "bzw", "vgl", "mr", "mrs", "dr", "MR", "MRS", "DR", "ST"}
)
"""The full stop after one of these words belongs to the word and does not end the sentence."""

GRAPHEME = regex.compile(r"\X")
"""A letter with its accents, or whatever else a reader sees as one character."""

FOLDED = (
    dict.fromkeys("\u201c\u201d\u201e\u201f", '"')
    | dict.fromkeys("\u2018\u2019\u201a\u201b", "'")
    | dict.fromkeys("\u2010\u2011", "-")
    | dict.fromkeys("\ufeff\u00ad\u200b\u2060\0\x1a", "")
    | {"\u2026": "..."}
)
_FOLDABLE = re.compile(f"[{''.join(FOLDED)}]")
# Normalising and cutting neither drop nor merge ASCII (but for "_"), dashes and quotation marks.
_KEEPS_POSITIONS = re.compile(r"[!-^`-~\u2010-\u201f]*")
_ITALICS = regex.compile(r"(?<![\p{L}\p{N}_])_(?!_)|(?<!_)_(?![\p{L}\p{N}_])")

# `bpe.py` hands these patterns to the `tokenizers` library, so they keep to syntax that both know.
# Chinese and Japanese are written without spaces: there, each character is a word.
_LETTER = r"[[\p{L}\p{M}\p{N}_\u200c\u200d]&&[^\p{Han}\p{Hiragana}\p{Katakana}]]"
WORD = regex.compile(
    rf"""
      </?[A-Za-z]{{1,20}}> | @[-.,]@                            # <unk>, and WikiText's @-@
    | (?:\p{{L}}\.){{2,12}}(?!\.)                               # U.S.
    | (?:{"|".join(sorted(ABBREVIATIONS))}|(?!I)[\p{{Lu}}\p{{Ll}}])\.(?!\.)   # Mr. and initials
    | '(?i:s|t|re|m|ve|ll|d)(?!{_LETTER})                       # a clitic on its own
    | (?<compound>{_LETTER}++(?:(?:[-']|(?<=\d)[.,](?=\d)){_LETTER}++)*+)
    | \.{{2,}} | -{{2,}} | \X
    """,
    regex.VERBOSE | regex.VERSION1,
)

_CLITIC = r"(?<=\w)(?=n't$)|(?='(?:s|re|m|ve|ll|d)$)"
_HYPHEN = r"(?=-)|(?<=-)"
_ELISION = r"(?<=^(?:[cdjlmnst]|qu|jusqu|lorsqu|puisqu|un|all|dell|nell)')(?=[aeiouyhàâéèêîôœ])"
# Where each style divides a word that holds a hyphen, an apostrophe or a decimal mark.
JOINTS = {
    "plain": regex.compile(f"{_CLITIC}|{_HYPHEN}|{_ELISION}", regex.I | regex.V1),
    "wikitext": regex.compile(r"(?=[-'.,])|(?<=[-.,])", regex.V1),
    "gulordava": regex.compile(_CLITIC, regex.I | regex.V1),
    "fastai": regex.compile(f"{_CLITIC}|{_HYPHEN}", regex.I | regex.V1),
}
SPELLINGS = {
    ("wikitext", "--"): "\u2014",
    ("gulordava", "\u2014"): "--",
    ("fastai", "..."): "\u2026",
}
# WikiText writes a hyphen, full stop or comma inside a word as "@-@", "@.@" or "@,@".
WIKITEXT_JOINTS = {mark: f"@{mark}@" for mark in "-.,"}
JOINT_MARKS = {joint: mark for mark, joint in WIKITEXT_JOINTS.items()}


def cut(run: str, style: Style) -> tuple[str, ...]:
    """The words of one run of raw text."""
    if run.isascii() and run.isalnum():
        return (run,)
    if run.startswith(WORD_JOINER) and len(run) > 1:
        return (run[1:],)
    # Long runs seldom repeat, and a cache full of them would be large.
    return (_cut_marked if len(run) < 32 else _cut_marked.__wrapped__)(run, style)


def normalise(text: str) -> str:
    """The text with composed accents, straight quotation marks and no invisible characters."""
    if text.isascii() and text.isprintable():
        return text
    return composed(_FOLDABLE.sub(lambda match: FOLDED[match[0]], text))


def composed(text: str) -> str:
    """The text in Unicode's NFC, which makes one character of a letter and its accents."""
    return unicodedata.normalize("NFC", text)


def locate_words(run: str, style: Style) -> list[tuple[int, int]] | None:
    """Where each word of `cut` starts and ends in the run, or None if that cannot be told."""
    text = normalise(run)
    parts = cut(run, style)
    if "".join(parts) != text:  # the style has respelled a word, or italics were dropped
        parts = tuple(part for part, _ in _parts(text, style))
    edges = pairwise(accumulate(map(len, parts), initial=0))
    if _KEEPS_POSITIONS.fullmatch(run):
        return list(edges)
    places = [(letter, c.span()) for c in GRAPHEME.finditer(run) for letter in normalise(c[0])]
    if run.startswith(WORD_JOINER) or "".join(letter for letter, _ in places) != text:
        return None
    italics = {mark.start() for mark in _ITALICS.finditer(text)}
    spans = [span for i, (_, span) in enumerate(places) if i not in italics]
    located = [(spans[start][0], spans[end - 1][1]) for start, end in edges]
    return None if any(a[1] > b[0] for a, b in pairwise(located)) else located


@lru_cache(maxsize=100_000)
def _cut_marked(run: str, style: Style) -> tuple[str, ...]:
    return tuple(word for _, word in _parts(normalise(run), style))


def _parts(run: str, style: Style) -> Iterator[tuple[str, str]]:
    """Each word of a normalised run: as it stands there, and as the style spells it."""
    if "_" in run:
        run = _ITALICS.sub("", run)
    joints = WIKITEXT_JOINTS if style == "wikitext" else {}
    for match in WORD.finditer(run):
        word = match[0]
        if match["compound"] is None:
            yield word, SPELLINGS.get((style, word), word)
        elif word.isalnum():
            yield word, word
        else:
            yield from ((p, joints.get(p, p)) for p in JOINTS[style].split(word) if p)
