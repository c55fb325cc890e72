"""Documents as one model's ids, with the place of every word, sentence and document."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lm_dynamics.text.documents import Document
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class EncodedText:
    """Offsets count tokens. An end token belongs to its sentence, but to no word."""

    ids: NDArray[np.int64]  # (tokens,)
    words: list[str]
    word_starts: NDArray[np.int64]  # (words,)
    word_ends: NDArray[np.int64]  # (words,) exclusive
    sentence_offsets: NDArray[np.int64]  # (sentences + 1,)
    document_offsets: NDArray[np.int64]  # (documents + 1,)
    unknown_rate: float
    """The share of the tokens that the model reads as unknown."""


def encode(
    documents: Iterable[Document], tokenizer: Tokenizer, vocabulary: Vocabulary
) -> EncodedText:
    """Spell out the documents and look up their tokens."""
    tokens: list[str] = []
    words: list[str] = []
    starts: list[int] = []
    ends: list[int] = []
    sentence_offsets, document_offsets = [0], [0]
    for document in documents:
        if document.sentences:
            tokens += tokenizer.opening()
        for sentence in document.sentences:
            for spelled in tokenizer.spell(sentence):
                starts.append(len(tokens))
                tokens += spelled
                ends.append(len(tokens))
            words += sentence.words
            tokens += tokenizer.ending(sentence)
            sentence_offsets.append(len(tokens))
        document_offsets.append(len(tokens))

    ids = vocabulary.encode(tokens)
    return EncodedText(
        ids=ids,
        words=words,
        word_starts=np.array(starts, np.int64),
        word_ends=np.array(ends, np.int64),
        sentence_offsets=np.array(sentence_offsets, np.int64),
        document_offsets=np.array(document_offsets, np.int64),
        unknown_rate=np.count_nonzero(ids == vocabulary.unknown_id) / max(len(ids), 1),
    )
