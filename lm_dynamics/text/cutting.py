"""Cutting raw text into words.

The unit is a run: the characters between two stretches of white space. How a run is cut never
depends on its neighbours, so a corpus pays once for each distinct run and not for each occurrence.
"""

import unicodedata
from functools import lru_cache
from typing import Literal, get_args

import regex

Style = Literal["plain", "wikitext", "gulordava", "fastai"]
STYLES: tuple[Style, ...] = get_args(Style)

WORD_JOINER = "\u2060"
"""Invisible. A run that starts with it is one word, whatever it holds."""

ABBREVIATIONS = frozenset(
    {"Mr", "Mrs", "Ms", "Dr", "Prof", "St", "Mt", "Jr", "Sr", "Messrs", "Mme", "Mlle", "Rev", "Hon"}
    | {"Gen", "Col", "Lt", "Capt", "Sgt", "Maj", "Gov", "Sen", "Rep", "Inc", "Bros", "Sra", "Hr"}
    | {"vs", "pp", "cf", "viz", "approx", "bzw", "vgl", "mr", "mrs", "dr", "MR", "MRS", "DR", "ST"}
)
"""Words whose full stop is their own and ends no sentence."""

_FOLDED = str.maketrans(
    dict.fromkeys("\u201c\u201d\u201e\u201f", '"')
    | dict.fromkeys("\u2018\u2019\u201a\u201b", "'")
    | dict.fromkeys("\u2010\u2011", "-")
    | dict.fromkeys("\ufeff\u00ad\u200b\u2060\0\x1a", "")
    | {"\u2026": "..."}
)
_ITALICS = regex.compile(r"(?<![\p{L}\p{N}_])_(?!_)|(?<!_)_(?![\p{L}\p{N}_])")

# Chinese and Japanese are written without spaces: there, each character is a word.
_LETTER = r"[[\p{L}\p{M}\p{N}_\u200c\u200d]--[\p{Han}\p{Hiragana}\p{Katakana}]]"
_WORD = regex.compile(
    rf"""
      </?[A-Za-z]{{1,20}}> | @[-.,]@                            # <unk>, and WikiText's joints
    | (?:\p{{L}}\.){{2,12}}(?!\.)                               # U.S.
    | (?:{"|".join(sorted(ABBREVIATIONS))}|(?!I)[\p{{Lu}}\p{{Ll}}])\.(?!\.)   # Mr. and initials
    | '(?i:s|t|re|m|ve|ll|d)(?!{_LETTER})                       # a clitic on its own
    | (?P<compound>{_LETTER}++(?:(?:[-']|(?<=\d)[.,](?=\d)){_LETTER}++)*+)
    | \.{{2,}} | -{{2,}} | \X
    """,
    regex.VERBOSE | regex.VERSION1,
)

_CLITIC = r"(?<=\w)(?=n't$)|(?='(?:s|re|m|ve|ll|d)$)"
_HYPHEN = r"(?=-)|(?<=-)"
_ELISION = r"(?<=^(?:[cdjlmnst]|qu|jusqu|lorsqu|puisqu|un|all|dell|nell)')(?=[aeiouyhàâéèêîôœ])"
_JOINTS = {
    style: regex.compile(pattern, regex.IGNORECASE | regex.VERSION1)
    for style, pattern in {
        "plain": f"{_CLITIC}|{_HYPHEN}|{_ELISION}",
        "wikitext": r"(?=[-'.,])|(?<=[-.,])",
        "gulordava": _CLITIC,
        "fastai": f"{_CLITIC}|{_HYPHEN}",
    }.items()
}
_SPELLINGS: dict[Style, dict[str, str]] = {
    "plain": {},
    "wikitext": {"--": "\u2014"},
    "gulordava": {"\u2014": "--"},
    "fastai": {"...": "\u2026"},
}
WIKITEXT_JOINTS = {mark: f"@{mark}@" for mark in "-.,"}
JOINT_MARKS = {joint: mark for mark, joint in WIKITEXT_JOINTS.items()}


def cut(run: str, style: Style) -> tuple[str, ...]:
    """The words of one run of raw text."""
    if run.isascii() and run.isalnum():
        return (run,)
    return _cut_marked(run, style)


def normalise(text: str) -> str:
    """Composed accents, straight quotes, and no invisible characters."""
    if text.isascii() and text.isprintable():
        return text
    return unicodedata.normalize("NFC", text.translate(_FOLDED))


def cut_by_some_style(word: str) -> bool:
    """Whether this word would come back changed if it were read as raw text."""
    return any(cut(word, style) != (word,) for style in STYLES)


def _cut_marked(run: str, style: Style) -> tuple[str, ...]:
    if run.startswith(WORD_JOINER) and len(run) > 1:
        return (run[1:],)
    # Long runs seldom repeat, and a cache full of them would be large.
    return (_remembered if len(run) < 32 else _cut_normalised)(run, style)


def _cut_normalised(run: str, style: Style) -> tuple[str, ...]:
    run = normalise(run)
    if "_" in run:
        run = _ITALICS.sub("", run)
    words: list[str] = []
    for match in _WORD.finditer(run):
        word = match[0]
        if match["compound"] is None:
            words.append(_SPELLINGS[style].get(word, word))
        elif word.isalnum():
            words.append(word)
        else:
            words += _cut_compound(word, style)
    return tuple(words)


_remembered = lru_cache(maxsize=100_000)(_cut_normalised)


def _cut_compound(word: str, style: Style) -> list[str]:
    parts = [part for part in _JOINTS[style].split(word) if part]
    return [WIKITEXT_JOINTS.get(part, part) for part in parts] if style == "wikitext" else parts
