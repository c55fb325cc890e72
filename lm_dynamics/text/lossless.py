"""Cutting text for one model, without losing a token that its vocabulary lists.

Raw text is normally given straight quotation marks and cut at hyphens and clitics. If the model
lacks a token that results, but knows the text as it was written, the written form is used instead.
"""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from lm_dynamics.text.cutting import GRAPHEME, Style, composed, cut, locate_words, normalise
from lm_dynamics.text.documents import Sentence
from lm_dynamics.text.vocabulary import Vocabulary

_MOST_PARTS = 12
"""The most words that are joined again into one known token, such as `mother-in-law`."""


@dataclass(slots=True)
class Lossless:
    """Cuts text for one vocabulary. It remembers its results, so make a new one for each text."""

    vocabulary: Vocabulary
    spell: Callable[[str], list[str]]
    """The model's tokens for a word."""
    by_character: bool
    _known: dict[str, bool] = field(default_factory=dict, init=False)
    _cuts: dict[tuple[str, Style], tuple[str, ...]] = field(default_factory=dict, init=False)

    def runs(self, text: str) -> list[str]:
        """`text.split()`, except that a known token with a no-break space in it stays whole."""
        pattern = self.vocabulary.run_pattern
        return text.split() if pattern is None else pattern.findall(text)

    def cut(self, run: str, style: Style) -> tuple[str, ...]:
        """The words of one run of raw text."""
        if run.isascii() and run.isalnum():
            return (run,)
        if (words := self._cuts.get((run, style))) is None:
            words = self._cuts[run, style] = self._cut(run, style)
        return words

    def _cut(self, run: str, style: Style) -> tuple[str, ...]:
        words = cut(run, style)
        if words == (run,) or all(map(self._knows, words)):
            return words
        if not self.by_character and (whole := self._respelled(run, normalise)):
            return words if self._same_ids(words, whole) else (whole,)
        if len(words) == 2 and "".join(words) == run and run.isascii() and run.isprintable():
            return words  # as in "Levin,": every stretch of the run has been tried
        if (spans := locate_words(run, style)) is None:
            return words
        restored = self._restored(run, words, spans)
        return tuple(part for word in restored for part in self._unless_spaced(word))

    def composed(self, token: str) -> tuple[str, ...]:
        """The words of one run of tokenised text."""
        word = composed(token)
        if word != token and not self._knows(word):
            word = self._respelled(token, composed) or word
        return tuple(self._unless_spaced(word))

    def words(self, sentence: Sentence) -> tuple[str, ...]:
        """The words with this model's quotation marks, in case they were cut for another model."""
        text = "".join(sentence.words)
        if sentence.tokenized or ('"' not in text and normalise(text) == text):
            return sentence.words
        return tuple(
            word if word.isalnum() or self._knows(word) else self._requoted(sentence, i)
            for i, word in enumerate(sentence.words)
        )

    def _knows(self, word: str) -> bool:
        if (known := self._known.get(word)) is None:
            known = self._known[word] = all(map(self.vocabulary.lists, self.spell(word)))
        return known

    def _same_ids(self, words: Iterable[str], other: str) -> bool:
        tokens = [token for word in words for token in self.spell(word)]
        find = self.vocabulary.find
        return bool(find(tokens).tolist() == find(self.spell(other)).tolist())

    def _unless_spaced(self, word: str) -> list[str]:
        parts = word.split()
        return [word] if len(parts) > 1 and self._knows(word) else parts

    def _restored(
        self, run: str, words: tuple[str, ...], spans: list[tuple[int, int]]
    ) -> Iterator[str]:
        """The words, with the longest known stretch of the run in place of each unknown one."""
        known, start = list(map(self._knows, words)), 0
        while start < len(words):
            pieces, end = [words[start]], start + 1
            furthest = min(len(words), start + (1 if self.by_character else _MOST_PARTS))
            for stop in range(furthest, start, -1):
                if all(known[start:stop]):
                    break
                written = run[spans[start][0] : spans[stop - 1][1]]
                if whole := self._respelled(written, normalise):
                    if not self._same_ids(words[start:stop], whole):
                        pieces, end = [whole], stop
                    break
                if stop == start + 1 and self._are_known_marks(written):
                    pieces = list(written)
            yield from pieces
            start = end

    def _are_known_marks(self, written: str) -> bool:
        """Whether this is known punctuation that normalising would merge, such as two ellipses."""
        marks = all(unicodedata.category(mark).startswith("P") for mark in written)
        return marks and normalise(written) != written and all(map(self._knows, written))

    def _respelled(self, written: str, usual: Callable[[str], str]) -> str | None:
        """The most normalised spelling that the model knows, by characters if it reads those."""
        if not self.by_character:
            return self._known_spelling(written, usual)
        return "".join(
            usual(character) if (s := self._known_spelling(character, usual)) is None else s
            for character in GRAPHEME.findall(written)
        )

    def _known_spelling(self, text: str, usual: Callable[[str], str]) -> str | None:
        return next(filter(self._knows, (usual(text), composed(text), text)), None)

    def _requoted(self, sentence: Sentence, index: int) -> str:
        word = sentence.words[index]
        other = normalise(word)
        if other == '"' and not self._knows(other):
            other = _curled(sentence, index) if word == '"' else word
        return other if other and self._knows(other) else word


def _curled(sentence: Sentence, index: int) -> str:
    """An opening or closing quotation mark for a straight one, if its spacing tells which."""
    joined = [False, *(not space for space in sentence.spaces[:-1]), False]
    before, after = joined[index : index + 2]
    if after and (not before or sentence.words[index + 1][0].isalnum()):
        return "\u201c"
    return "\u201d" if before else '"'
