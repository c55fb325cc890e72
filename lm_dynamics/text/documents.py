"""Text in memory: documents of sentences of words."""

from dataclasses import dataclass

from lm_dynamics.text.cutting import JOINT_MARKS, STYLES, WORD_JOINER, cut


@dataclass(frozen=True, slots=True)
class Sentence:
    """Words in their original case, and whether a space follows each."""

    words: tuple[str, ...]
    spaces: tuple[bool, ...]
    ends_paragraph: bool = False
    tokenized: bool = False
    """Whether the words come from tokenised text, so that they must not be cut again."""

    @property
    def text(self) -> str:
        """Raw text that `Tokenizer.sentence` cuts into these words and spaces again."""
        return "".join(self._written(i) + " " * space for i, space in enumerate(self.spaces))

    def slice(self, start: int, stop: int | None = None) -> "Sentence":
        """The fragment `words[start:stop]`."""
        ends = self.ends_paragraph and (stop is None or stop >= len(self.words))
        return Sentence(self.words[start:stop], self.spaces[start:stop], ends, self.tokenized)

    def _written(self, i: int) -> str:
        word = self.words[i]
        joined_before = i > 0 and not self.spaces[i - 1]
        joined_after = i < len(self.words) - 1 and not self.spaces[i]
        if joined_before and joined_after:
            return JOINT_MARKS.get(word, word)
        if not self.tokenized or joined_before or joined_after:
            return word
        return word if all(cut(word, style) == (word,) for style in STYLES) else WORD_JOINER + word


@dataclass(frozen=True, slots=True)
class Document:
    """Consecutive sentences. Where some are left out, a new `Document` of the same name starts."""

    sentences: tuple[Sentence, ...]
    topic: str | None = None
    """The label that the user gave, if any."""
    name: str = "text"
    """No two documents of a corpus share a name, even if they share a title."""
