"""How a text is laid out: whether it is tokenised, wrapped, or written without spaces."""

import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import mode
from typing import Literal

import regex

from lm_dynamics.core.errors import warn
from lm_dynamics.text.cutting import Style
from lm_dynamics.text.vocabulary import EOS, UNKNOWN

Lines = Literal["auto", "wrapped", "paragraphs", "sentences"]

SAMPLE_CHARACTERS = 100_000
"""The layout of a text is detected from this much of its start."""

_DETACHED = re.compile(r"\S [,.](?!\S)(?! \.)")
_ATTACHED = re.compile(r"[^\W\d]{2},(?!\S)|[^\W\d]{3}\.(?!\S)")
_HYPHENATED = re.compile(r"[^\W\d]-[^\W\d]")
_FINISHED = re.compile(r"[.!?:\u2026\u3002][\"'\u201d\u2019\u00bb)\]_]*$")
_BROKEN_WORD = re.compile(r"[\w\u0300-\u036f]-|[^\s-]--|\S\u2014")
_WRAP_WIDTHS = range(25, 201)
_LINES_IN_A_LONG_PARAGRAPH = 50

_LONGEST_WORD = 20
_LONGEST_THAI_WORD = 10
_SAMPLE_WORDS = 50_000
_ENOUGH_WORDS = 1_000
_MOST_DISTINCT = 0.9
"""The highest type-token ratio of real words. Even 1,000 words of Finnish stay well below it."""

_UNSPACED_SCRIPTS = regex.compile(r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")
_MARKS = regex.compile(r"[\p{Sentence_Terminal},\u3001\uff0c]")


@dataclass(frozen=True)
class TextLayout:
    """The layout that all the files of a corpus are taken to share."""

    tokenized: bool = False
    lines: Lines = "auto"
    style: Style = "plain"
    """The style that cuts raw text into words like those of this text."""
    holds_eos: bool = False
    """The text marks its own sentence ends with `<eos>`."""
    joins_unspaced: bool = False
    """Join the lines of text without spaces like any others. Only older runs resume with this."""
    first_space: bool = True
    """Keep the space that a subword tokeniser puts before a text. Older runs resume without it."""


def detect_layout(sample: str, tokenized: bool | None = None, lines: Lines = "auto") -> TextLayout:
    """The layout of the text that starts with `sample`; the other arguments overrule it."""
    if tokenized is None:
        marks = len(_DETACHED.findall(sample)) + sample.count(f" {UNKNOWN} ")
        tokenized = marks + sample.count(f" {EOS}") > 2 * len(_ATTACHED.findall(sample))
    if not tokenized:
        return TextLayout(lines=lines)
    holds_eos = sample.split().count(EOS) > 1 or sample.rstrip().endswith(f" {EOS}")
    if holds_eos:
        lines = "sentences"
    return TextLayout(True, "paragraphs" if lines == "auto" else lines, _style(sample), holds_eos)


def paragraph_lines(lines: Iterable[str], layout: TextLayout, sample: str) -> Iterator[str]:
    """The same text in fragments, with a newline only at the end of each paragraph.

    A very long line may come in several parts, of which only the last has a newline.
    """
    if layout.holds_eos:
        return (line.replace("\n", " ").replace(EOS, "\n") for line in lines)
    if layout.lines in ("paragraphs", "sentences"):
        return iter(lines)
    shown = [line.rstrip() for line in sample.strip().split("\n")]
    breaks = [(line, after) for line, after in pairwise(shown) if line and after]
    gaps = sum(bool(line) and not after for line, after in pairwise(shown))
    width = _wrap_width(breaks)
    is_detected = layout.lines == "auto"
    if is_detected and not _looks_wrapped(breaks, width) and gaps <= len(breaks):
        return iter(lines)
    blank_lines_divide = gaps * _LINES_IN_A_LONG_PARAGRAPH > len(breaks)
    if is_detected and not layout.joins_unspaced and _lacks_word_and_sentence_marks(sample):
        # With no full stops to go by, only full lines in blocks are evidence of wrapping.
        full = sum(len(line) > 0.8 * width for line, _ in breaks)
        if not blank_lines_divide or full < 0.9 * len(breaks):
            return iter(lines)
    margin = mode([_indent(b) for a, b in breaks if not _FINISHED.search(a[-8:])] or [0])
    return _unwrapped(lines, 0 if blank_lines_divide else width, margin)


def _style(sample: str) -> Style:
    if " @-@ " in sample or " 't " in sample:
        return "wikitext"
    return "gulordava" if _HYPHENATED.search(sample) else "plain"


def _wrap_width(breaks: list[tuple[str, str]]) -> int:
    """The length of a full line. The longest 5% are ignored, since they may be tables or URLs."""
    lengths = sorted(len(line) for pair in breaks for line in pair)
    return lengths[len(lengths) * 95 // 100] if lengths else 0


def _looks_wrapped(breaks: list[tuple[str, str]], width: int) -> bool:
    """Whether many lines end in mid-sentence, where the next word would hardly have fitted."""
    forced = sum(
        not _FINISHED.search(line[-8:]) and _length_with_next_word(line, after) > 0.9 * width
        for line, after in breaks
    )
    return width in _WRAP_WIDTHS and forced >= 0.4 * len(breaks)


def _length_with_next_word(line: str, after: str) -> int:
    return len(line) + 1 + len(after.split(maxsplit=1)[0])


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _unwrapped(lines: Iterable[str], width: int, margin: int) -> Iterator[str]:
    """Join lines up to each blank one or, given the `width`, up to each one that is not full.

    `margin` is the indent of the lines inside a paragraph.
    """
    last = ""  # the line before, while its break is still to be decided
    for line in lines:
        if line.isspace():
            yield "\n"
            last = ""
            continue
        if last:
            yield "\n" if width and _ends_early(last, line, width, margin) else _joint(last)
        text, whole = line.lstrip() if last else line, line.endswith("\n")
        last = line.rstrip() if whole else ""
        yield text.rstrip() if whole else text


def _ends_early(line: str, after: str, width: int, margin: int) -> bool:
    needed = _length_with_next_word(line, after)
    if _FINISHED.search(line[-8:]):
        return needed <= width or _indent(after) > margin
    return needed < width / 2


def _joint(line: str) -> str:
    """What replaces the line break: a space, or nothing after a hyphen or an unspaced dash."""
    return "" if _BROKEN_WORD.fullmatch(line[-3:] if line.endswith("--") else line[-2:]) else " "


def _lacks_word_and_sentence_marks(sample: str) -> bool:
    """Whether only the line ends divide this text: it has few spaces and few full stops."""
    if 2 * len(_UNSPACED_SCRIPTS.findall(sample)) > len(sample):
        return True
    return _mostly_long(sample.split()) and 10 * len(_MARKS.findall(sample)) < sample.count("\n")


def warn_if_unspaced(words: Iterable[str], name: str) -> None:
    """Warn if the tokens that a word model would read are phrases or lines, and not words."""
    sample = list(islice(words, _SAMPLE_WORDS))
    types = dict.fromkeys(sample)
    distinct = len(sample) >= _ENOUGH_WORDS and len(types) > _MOST_DISTINCT * len(sample)
    # Thai and its like put spaces between phrases, which may be as short as a long English word.
    phrases = {w for w in types if len(w) > _LONGEST_THAI_WORD and _UNSPACED_SCRIPTS.search(w)}
    if distinct or _mostly_long(sample, phrases):
        warn(
            f"{name} seems to have no spaces between its words: its first {len(sample):,} tokens "
            f"are of {len(types):,} types, such as {max(types, key=len)[:40]!r}. A word model "
            "would take each phrase for one word. Put spaces between the words with a word "
            "segmenter, or use a character model: model=char_lstm"
        )


def _mostly_long(words: list[str], also_long: Container[str] = ()) -> bool:
    """Whether over half of the characters are in words that are too long to be real ones."""
    long = [word for word in words if len(word) > _LONGEST_WORD or word in also_long]
    return 2 * sum(map(len, long)) > sum(map(len, words))
