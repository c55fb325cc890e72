"""Text that is written without spaces between its words."""

from collections.abc import Iterable
from itertools import islice

import regex

from lm_dynamics.errors import warn

_LONGEST_WORD = 20
_SAMPLE_WORDS = 50_000
_ENOUGH_WORDS = 1_000
_MOST_DISTINCT = 0.9
"""Types over tokens. In 1,000 words even of Finnish or Turkish it is well below this."""

_UNSPACED_SCRIPTS = regex.compile(r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")
_MARKS = regex.compile(r"[\p{Sentence_Terminal},\u3001\uff0c]")


def lacks_word_and_sentence_marks(sample: str) -> bool:
    """Whether only the line ends divide this text: it has few spaces and few full stops."""
    if 2 * len(_UNSPACED_SCRIPTS.findall(sample)) > len(sample):
        return True
    return _mostly_long(sample.split()) and 10 * len(_MARKS.findall(sample)) < sample.count("\n")


def warn_if_unspaced(words: Iterable[str], name: object) -> None:
    """For a word model: say so if what was cut from the text cannot be words."""
    sample = list(islice(words, _SAMPLE_WORDS))
    types = dict.fromkeys(sample)
    distinct = len(sample) >= _ENOUGH_WORDS and len(types) > _MOST_DISTINCT * len(sample)
    if distinct or _mostly_long(sample):
        warn(
            f"{name} seems to have no spaces between its words: its first {len(sample):,} tokens "
            f"are of {len(types):,} types, such as {max(types, key=len)[:40]!r}. A word model "
            "can make nothing of that. Put spaces between the words with a word segmenter, or "
            "use a character model: model=char_lstm"
        )


def _mostly_long(words: list[str]) -> bool:
    lengths = list(map(len, words))
    return 2 * sum(length for length in lengths if length > _LONGEST_WORD) > sum(lengths)
