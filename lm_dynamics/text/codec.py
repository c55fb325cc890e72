"""From running text, or a sentence as a user wrote it, to one model's ids and each word's place."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_dynamics.core.errors import DataError, warn
from lm_dynamics.text.documents import Document, Sentence
from lm_dynamics.text.subwords import NO_BREAK, SubwordTokenizer
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary

MOST_UNKNOWN = 0.2
"""Above this share of unknown tokens, results say little about the text."""


_RUN = re.compile(r"\S+")
_MAY_END_INSIDE = re.compile(r"[.!?\u2026\u3002\uff01\uff1f].*\w")


@dataclass(frozen=True)
class EncodedText:
    """Offsets count tokens. An end token belongs to its sentence, but to no word."""

    ids: NDArray[np.int64]  # (tokens,)
    words: list[str]
    word_starts: NDArray[np.int64]  # (words,)
    word_ends: NDArray[np.int64]  # (words,) exclusive
    sentence_offsets: NDArray[np.int64]  # (sentences + 1,)
    unknown_tokens: int

    @property
    def unknown_rate(self) -> float:
        return self.unknown_tokens / max(len(self.ids), 1)


@dataclass(frozen=True)
class Codec:
    """A model's tokeniser and vocabulary together. Equal codecs give any text the same ids."""

    tokenizer: Tokenizer
    vocabulary: Vocabulary

    @property
    def by_character(self) -> bool:
        return self.tokenizer.level == "char"

    @property
    def by_subword(self) -> bool:
        return self.tokenizer.level == "subword"

    @property
    def start(self) -> NDArray[np.int64]:
        """The ids that every reading starts with, such as BOS. Pass them as the `prefix`."""
        return self.vocabulary.encode(self.tokenizer.start())

    def encode(self, documents: Iterable[Document]) -> EncodedText:
        tokens: list[str] = []
        words: list[str] = []
        starts: list[int] = []
        ends: list[int] = []
        sentence_offsets = [0]
        spaced = self.tokenizer.spaced_after(None)
        for document in documents:
            if document.sentences:
                tokens += self.tokenizer.opening()
            for sentence in document.sentences:
                for spelled in self.tokenizer.spell(sentence, spaced):
                    starts.append(len(tokens))
                    tokens += spelled
                    ends.append(len(tokens))
                words += sentence.words
                tokens += self.tokenizer.ending(sentence)
                spaced = self.tokenizer.spaced_after(sentence)
                sentence_offsets.append(len(tokens))

        ids = self.vocabulary.encode(tokens)
        return EncodedText(
            ids=ids,
            words=words,
            word_starts=np.array(starts, np.int64),
            word_ends=np.array(ends, np.int64),
            sentence_offsets=np.array(sentence_offsets, np.int64),
            unknown_tokens=int(np.count_nonzero(ids == self.vocabulary.unknown_id)),
        )

    def readable(self, documents: Sequence[Document], name: str) -> Sequence[Document]:
        """The text that the model can read: all of it, if it has a token for unknown words.

        Otherwise the sentences that its vocabulary does not cover are left out, with a warning.
        """
        if self.vocabulary.unknown is not None or self.by_subword:
            return documents

        def covered(sentence: Sentence) -> bool:
            return all(token in self.vocabulary for token in self.tokenizer.tokens(sentence))

        kept = [
            replace(document, sentences=tuple(run))
            for document in documents
            for is_covered, run in groupby(document.sentences, covered)
            if is_covered
        ]
        before, after = (sum(len(d.sentences) for d in some) for some in (documents, kept))
        cure = "If one of its tokens stands for unknown words, name it: load.unknown_token=TOKEN"
        if before and not after:
            raise DataError(
                f"every sentence of {name} holds a token that the vocabulary lacks, and it has no "
                f"unknown token.\nUse a text in its language and spelling. {cure}"
            )
        if after < before:
            warn(
                f"The vocabulary has no unknown token, so {before - after:,} of the {before:,} "
                f"sentences of {name} were left out for holding a token that it lacks. {cure}"
            )
        return kept


class Written(NamedTuple):
    """A text's words as they stand between spaces. The other fields have one entry a token."""

    words: list[str]
    tokens: list[str]
    ids: NDArray[np.int64]  # -1 for a token that the model cannot read, even as an unknown one
    owners: NDArray[np.int64]  # the word that it belongs to, or -1 for the end of a sentence
    unknown: NDArray[np.bool_]

    def last_token(self, word: int) -> int:
        """The position by which the model has read that word. -1 if it has read nothing yet."""
        read = np.flatnonzero((self.owners >= 0) & (self.owners <= word))
        return int(read[-1]) if len(read) else -1


class WordReader:
    """Reads sentences for one model, with no token before or after them. It remembers words."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._run = (None if codec.by_subword else codec.vocabulary.run_pattern) or _RUN
        self._cuts: dict[str, Sentence] = {}

    def __call__(self, text: str, spaced: bool = False) -> Written:
        """`spaced` puts a space after the last word, which only a character model reads."""
        tokenizer, vocabulary = self._codec.tokenizer, self._codec.vocabulary
        spans = self._spans(text)
        words = [text[start:end] for start, end in spans]
        if isinstance(tokenizer, SubwordTokenizer):
            # White space is read as it was written, and belongs to the word after it.
            ends = [end for _, end in spans[:-1]]
            located = tokenizer.located(text[: spans[-1][1]]) if spans else []
            owned = [(token, bisect_right(ends, start)) for token, start in located]
        else:
            owned = list(self._spelled(words, spaced))
            if tokenizer.eos == "sentence" and _MAY_END_INSIDE.search(text):
                owned = self._with_endings(owned, " ".join(words))
        tokens = [token for token, _ in owned]
        ids = vocabulary.find(tokens)
        unknown = (ids < 0) | (ids == vocabulary.unknown_id)
        if vocabulary.unknown_id is not None:
            ids[unknown] = vocabulary.unknown_id
        return Written(words, tokens, ids, np.array([n for _, n in owned], np.int64), unknown)

    def _spans(self, text: str) -> list[tuple[int, int]]:
        """Where each word starts and ends. A no-break space does not end one."""
        spans: list[tuple[int, int]] = []
        for run in self._run.finditer(text):
            is_joined = spans and not text[spans[-1][1] : run.start()].strip(NO_BREAK)
            spans.append((spans.pop()[0] if is_joined else run.start(), run.end()))
        return spans

    def _spelled(self, words: list[str], spaced: bool) -> Iterator[tuple[str, int]]:
        tokenizer = self._codec.tokenizer
        for word in set(words).difference(self._cuts):
            self._cuts[word] = tokenizer.sentence(word + " ")
        cuts = [self._cuts[word] for word in words]
        parts = tuple(part for cut in cuts for part in cut.words)
        spaces = [space for cut in cuts for space in cut.spaces]
        spaces[-1:] = [spaced] * bool(parts)
        spelled = iter(tokenizer.spell(Sentence(parts, tuple(spaces))))
        for number, cut in enumerate(cuts):
            for tokens in islice(spelled, len(cut.words)):
                yield from ((token, number) for token in tokens)

    def _with_endings(self, owned: list[tuple[str, int]], text: str) -> list[tuple[str, int]]:
        """With the end token between two sentences, where the model read one in training."""
        tokenizer, merged = self._codec.tokenizer, []
        whole = iter(tokenizer.tokenize(text)[len(tokenizer.opening()) :])
        for token, word in owned:
            if next(whole, None) == tokenizer.eos_token != token:
                merged.append((tokenizer.eos_token, -1))
                next(whole, None)
            merged.append((token, word))
        return merged
