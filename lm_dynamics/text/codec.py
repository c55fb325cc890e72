"""From text to one model's ids, with the place of every word, sentence and document."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from lm_dynamics.core.errors import DataError, warn
from lm_dynamics.text.documents import Document, Sentence
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary

MOST_UNKNOWN = 0.2
"""Above this share of unknown tokens, results say little about the text."""


@dataclass(frozen=True)
class EncodedText:
    """Offsets count tokens. An end token belongs to its sentence, but to no word."""

    ids: NDArray[np.int64]  # (tokens,)
    words: list[str]
    word_starts: NDArray[np.int64]  # (words,)
    word_ends: NDArray[np.int64]  # (words,) exclusive
    sentence_offsets: NDArray[np.int64]  # (sentences + 1,)
    document_offsets: NDArray[np.int64]  # (documents + 1,)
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
        """Spell out the documents and look up their tokens."""
        tokens: list[str] = []
        words: list[str] = []
        starts: list[int] = []
        ends: list[int] = []
        sentence_offsets, document_offsets = [0], [0]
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
            document_offsets.append(len(tokens))

        ids = self.vocabulary.encode(tokens)
        return EncodedText(
            ids=ids,
            words=words,
            word_starts=np.array(starts, np.int64),
            word_ends=np.array(ends, np.int64),
            sentence_offsets=np.array(sentence_offsets, np.int64),
            document_offsets=np.array(document_offsets, np.int64),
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
