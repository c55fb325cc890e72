"""How words become the tokens that one model reads."""

import io
import re
from dataclasses import dataclass
from typing import Literal

from lm_dynamics.text.cutting import JOINT_MARKS, Style, cut
from lm_dynamics.text.documents import Sentence
from lm_dynamics.text.layout import SAMPLE_CHARACTERS, detect_layout, paragraph_lines
from lm_dynamics.text.segmenting import segment
from lm_dynamics.text.vocabulary import EOS, UNKNOWN

Level = Literal["word", "char"]
Spaces = Literal["original", "between_words", "none"]
Ending = Literal["paragraph", "sentence", "none"]

_REPEATED = re.compile(r"(\S)\1{2,}")


@dataclass(frozen=True)
class Tokenizer:
    """A model's conventions for text. Plain values only, since checkpoints store them."""

    level: Level = "word"
    lowercase: bool = False
    spaces: Spaces = "original"
    """Where a character model reads a space: as written, after every word, or nowhere."""
    eos: Ending = "paragraph"
    """What `eos_token` follows."""
    eos_token: str = EOS
    style: Style = "plain"
    """How raw text is cut into words, so as to match the vocabulary."""

    def tokenize(self, text: str) -> list[str]:
        """The model's tokens for a text of whole paragraphs, raw or already tokenised."""
        lines = io.StringIO(text.removeprefix("\ufeff"), newline=None).readlines()
        sample = "".join(lines)[:SAMPLE_CHARACTERS]
        layout = detect_layout(sample)
        paragraphs = closed("".join(paragraph_lines(lines, layout, sample)))
        tokens = self.opening()
        for sentence in segment([paragraphs], self.style, layout).sentences():
            tokens += self.tokens(sentence)
        return tokens

    def sentence(self, text: str) -> Sentence:
        """One fragment, such as a stimulus. It is not divided further and ends no paragraph."""
        words: list[str] = []
        spaces: list[bool] = []
        for run in text.split():
            if found := cut(run, self.style):
                words += found
                spaces += [False] * (len(found) - 1) + [True]
        if words:
            spaces[-1] = text[-1].isspace()
        return Sentence(tuple(words), tuple(spaces))

    def fold(self, word: str) -> str:
        """The word as this model tells it from others."""
        return word.lower() if self.lowercase or self.style == "fastai" else word

    def spell(self, sentence: Sentence) -> list[list[str]]:
        """The tokens of each word; for a character model, with the space that follows it."""
        spelled = [self.spell_word(word) for word in sentence.words]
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
            # A word that the corpus hides is one unknown symbol, not five letters to be learned.
            return [UNKNOWN] if word == UNKNOWN else list(self.fold(word))
        return _fastai_tokens(word) if self.style == "fastai" else [self.fold(word)]

    def opening(self) -> list[str]:
        """What comes before a document."""
        return ["xxbos"] if self.style == "fastai" else []

    def ending(self, sentence: Sentence) -> list[str]:
        """What follows this sentence, if it is a whole one: the end token or nothing."""
        marked = self.eos == "sentence" or (self.eos == "paragraph" and sentence.ends_paragraph)
        return [self.eos_token] if marked else []

    def tokens(self, sentence: Sentence) -> list[str]:
        """All the tokens of a whole sentence, with its ending."""
        return [token for word in self.spell(sentence) for token in word] + self.ending(sentence)


def closed(text: str) -> str:
    """The text with a newline after its last paragraph."""
    return text + "\n" if text[text.rfind("\n") + 1 :].strip() else text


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
