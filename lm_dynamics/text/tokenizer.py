"""How words become the tokens that one model reads."""

import io
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Literal, Self

from lm_dynamics.core.errors import DataError
from lm_dynamics.text.cutting import JOINT_MARKS, Style, cut
from lm_dynamics.text.documents import Sentence
from lm_dynamics.text.layout import SAMPLE_CHARACTERS, detect_layout, paragraph_lines
from lm_dynamics.text.lossless import Lossless
from lm_dynamics.text.sentences import segment
from lm_dynamics.text.vocabulary import EOS, UNKNOWN, Vocabulary

Level = Literal["word", "char", "subword"]
Spaces = Literal["original", "between_words", "none"]
Ending = Literal["paragraph", "sentence", "none"]

NUMBER_MARKS = ("N", "NUM")
"""The tokens that replace every number in lower-cased corpora such as the Penn Treebank."""

_REPEATED = re.compile(r"(\S)\1{2,}")


@dataclass(frozen=True)
class Tokenizer:
    """A model's conventions for text. The fields are plain values, since checkpoints store them."""

    level: Level = "word"
    lowercase: bool = False
    spaces: Spaces = "original"
    """Where a character model reads a space: as written, after every word, or nowhere."""
    eos: Ending = "paragraph"
    """Whether `eos_token` comes after each paragraph, after each sentence, or never."""
    eos_token: str = EOS
    style: Style = "plain"
    """How raw text is cut into words, so as to match the vocabulary."""
    filters: str = ""
    """Characters that a word model never reads, as in Keras. A word of only those has no tokens."""
    start_token: str | None = None
    """What the model reads before anything else."""
    starts_bare: bool = False
    """Whether nothing is read before a text: with no start token, not even an end token."""

    # Not a field, so that it is neither stored nor compared: `for_vocabulary` sets it on a copy.
    _vocabulary: ClassVar[Vocabulary | None] = None

    def stored(self) -> dict[str, Any]:
        """The fields that a corpus is hashed by. `filters` counts only if it has some."""
        unhashed = {"starts_bare"} | ({"start_token"} if self.level != "subword" else set())
        unhashed |= set() if self.filters else {"filters"}
        return {name: value for name, value in asdict(self).items() if name not in unhashed}

    @property
    def start_choice(self) -> str | None:
        """Its start, as `load.start_token` would name it."""
        return "none" if self.starts_bare else self.start_token

    def starting_with(self, choice: str | None) -> Self:
        """A copy with that `start_choice`. None changes nothing."""
        if choice is None:
            return self
        is_bare = choice == "none"
        return replace(self, start_token=None if is_bare else choice, starts_bare=is_bare)

    def for_vocabulary(self, vocabulary: Vocabulary | None) -> "Tokenizer":
        """A copy that leaves text as written where only that form is in the vocabulary."""
        fitted = replace(self)
        object.__setattr__(fitted, "_vocabulary", vocabulary)
        return fitted

    @property
    def lossless(self) -> Lossless | None:
        """A new `Lossless` for the vocabulary given to `for_vocabulary`, or None without one."""
        if self._vocabulary is None:
            return None
        return Lossless(self._vocabulary, self.spell_word, self.level == "char")

    def tokenize(self, text: str) -> list[str]:
        """The model's tokens for a text of whole paragraphs, raw or already tokenised."""
        lines = io.StringIO(one_text(text).removeprefix("\ufeff"), newline=None).readlines()
        sample = "".join(lines)[:SAMPLE_CHARACTERS]
        layout = detect_layout(sample)
        paragraphs = closed("".join(paragraph_lines(lines, layout, sample)))
        sentences = segment([paragraphs], self.style, layout, self.lossless).sentences()
        return self.opening() + [token for each in sentences for token in self.tokens(each)]

    def sentence(self, text: str) -> Sentence:
        """The text as one sentence that does not end a paragraph, as a stimulus is read."""
        words: list[str] = []
        spaces: list[bool] = []
        lossless = self.lossless
        for run in lossless.runs(text) if lossless else text.split():
            if pieces := (lossless.cut if lossless else cut)(run, self.style):
                words += pieces
                spaces += [False] * (len(pieces) - 1) + [True]
        if words:
            spaces[-1] = text[-1].isspace()
        return Sentence(tuple(words), tuple(spaces))

    def fold(self, word: str) -> str:
        """The word in lower case if the model reads lower case, and otherwise unchanged."""
        if not self.lowercase and self.style != "fastai":
            return word
        lower = word.lower()
        if lower == word or self._vocabulary is None:
            return lower
        lists = self._vocabulary.lists
        if self.level == "char":
            if all(map(lists, lower)):
                return lower
            return "".join(c if lists(c) and not lists(c.lower()) else c.lower() for c in word)
        return word if lists(word) and (word in NUMBER_MARKS or not lists(lower)) else lower

    def spell(self, sentence: Sentence, spaced: bool = False) -> list[list[str]]:
        """The tokens of each word; for a character model, with the space that follows it.

        `spaced` says that a space comes before the sentence, which only a subword model reads.
        """
        lossless = self.lossless
        words = lossless.words(sentence) if lossless else sentence.words
        if self.filters and self.style == "plain":
            words = _rejoined(words, sentence.spaces)
        if self.lowercase or self.filters or self.style == "fastai" or UNKNOWN in words:
            spelled = list(map(self.spell_word, words))
        else:  # the same as `spell_word` gives, without a call for each word
            spelled = list(map(list, words if self.level == "char" else zip(words)))
        if self.level == "word" or self.spaces == "none":
            return spelled
        for tokens, space in zip(spelled, sentence.spaces, strict=True):
            if space or self.spaces == "between_words":
                tokens.append(" ")
        if spelled and sentence.ends_paragraph and self.eos == "none" and spelled[-1][-1] != " ":
            spelled[-1].append(" ")
        return spelled

    def spell_word(self, word: str) -> list[str]:
        """The tokens of one word, without a space."""
        if self.level == "char":
            # A corpus's "<unk>" is read as one unknown symbol, and not as five characters.
            return [UNKNOWN] if word == UNKNOWN else list(self.fold(word))
        if self.filters and word != UNKNOWN and (not word or word not in (self._vocabulary or ())):
            return self.fold(word).translate(dict.fromkeys(map(ord, self.filters), " ")).split()
        if self.style != "fastai":
            return [self.fold(word)]
        tokens, known = _fastai_tokens(word), self._vocabulary
        lost = known is not None and known.lists(word) and not all(map(known.lists, tokens))
        return [word] if lost else tokens

    def start(self) -> list[str]:
        """The tokens that every reading starts with. They count in no statistic."""
        return [] if self.start_token is None else [self.start_token]

    def opening(self) -> list[str]:
        """The tokens that the model reads before each document."""
        return ["xxbos"] if self.style == "fastai" else []

    def ending(self, sentence: Sentence) -> list[str]:
        """The tokens that the model reads after this sentence: the end token, or none."""
        marked = self.eos == "sentence" or (self.eos == "paragraph" and sentence.ends_paragraph)
        return [self.eos_token] if marked else []

    def spaced_after(self, sentence: Sentence | None) -> bool:
        """Whether the next sentence is read with a space before it, as only subwords can be."""
        return False

    def tokens(self, sentence: Sentence) -> list[str]:
        """All the tokens of a whole sentence, with its ending."""
        return [token for word in self.spell(sentence) for token in word] + self.ending(sentence)


def one_text(text: object) -> str:
    if not isinstance(text, str):
        raise DataError(
            f"tokenize takes one string of raw text, but got {type(text).__name__}. "
            "Call it once for each text, or join words with spaces first."
        )
    return text


def closed(text: str) -> str:
    """The text with a newline after its last paragraph."""
    return text + "\n" if text[text.rfind("\n") + 1 :].strip() else text


def _rejoined(words: Sequence[str], spaces: Sequence[bool]) -> tuple[str, ...]:
    """Keras cuts only at spaces and filters, so a piece such as `'s` goes back to its word."""
    joined, first = list(words), 0
    for n in range(1, len(words)):
        if spaces[n - 1] or "'" not in (words[n - 1][-1:], words[n][:1]):
            first = n
        else:
            joined[first], joined[n] = joined[first] + words[n], ""
    return tuple(joined)


def _fastai_tokens(word: str) -> list[str]:
    """Lower case, with markers for capitals and for a character repeated three times or more."""
    if word == UNKNOWN:
        return ["xxunk"]
    word = JOINT_MARKS.get(word, word)
    tokens: list[str] = []
    for part in _REPEATED.sub(lambda run: f" xxrep {len(run[0])} {run[1]} ", word).split():
        if len(part) > 1 and "A" <= part[0] <= "Z":
            if not any("a" <= letter <= "z" for letter in part):
                tokens.append("xxup")
            elif not any("A" <= letter <= "Z" for letter in part[1:]):
                tokens.append("xxmaj")
        tokens.append(part.lower())
    return tokens
