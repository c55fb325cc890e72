"""The features of each word: from the text itself, from a treebank, and from the user's files."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lm_dynamics.text import english
from lm_dynamics.text.documents import Document, Sentence
from lm_dynamics.text.formats.labelled import ABSENT

Indices = NDArray[np.int64]
Values = NDArray[np.float64]
"""One for each word; NaN where the feature is not defined."""

_QUOTE = re.compile(r"[\"“”„«»「」『』]|``|^''$")
_OPENING, _CLOSING = re.compile(r"[(\[{（]|^-L[RSC]B-$"), re.compile(r"[)\]}）]|^-R[RSC]B-$")
_MOST_VALUES = 20  # of one labelling, that each become a feature


@dataclass(frozen=True)
class RunningText:
    """Documents laid end to end, with their words numbered from 0."""

    documents: Sequence[Document]

    @cached_property
    def sentences(self) -> list[Sentence]:
        return [sentence for document in self.documents for sentence in document.sentences]

    @cached_property
    def words(self) -> list[str]:
        return [word for sentence in self.sentences for word in sentence.words]

    @cached_property
    def sentence_starts(self) -> Indices:
        """With one more entry, for the end."""
        return np.cumsum([0, *(len(sentence.words) for sentence in self.sentences)])

    @cached_property
    def document_starts(self) -> Indices:
        counts = [len(document.sentences) for document in self.documents]
        return self.sentence_starts[np.cumsum([0, *counts])]

    @cached_property
    def enclosed(self) -> NDArray[np.bool_]:
        """(2, words): whether a quotation, and a bracket, is open once the word has been read.

        Whatever is still open at the end of a paragraph closes there.
        """
        marks = {
            word: (len(_QUOTE.findall(word)), len(_OPENING.findall(word) + _CLOSING.findall(word)))
            for word in set(self.words)
        }
        ends = self.sentence_starts[1:][[s.ends_paragraph for s in self.sentences]]
        ends = np.union1d(ends, self.document_starts)
        found = np.zeros((2, len(self.words)), bool)
        quotes = depth = end = 0
        for place in (n for n, word in enumerate(self.words) if marks[word] != (0, 0)):
            if place >= end:
                quotes, depth, end = 0, 0, ends[np.searchsorted(ends, place, "right")]
            word = self.words[place]
            quotes += marks[word][0]
            depth = max(0, depth + len(_OPENING.findall(word)) - len(_CLOSING.findall(word)))
            found[:, place:end] = [[quotes % 2], [depth > 0]]
        return found

    def stretch(self, start: int, stop: int) -> list[Document]:
        """The words from `start` up to `stop`, with the breaks between their documents."""
        numbers = np.unique(_holding(self.sentence_starts, np.arange(start, stop)))
        firsts = self.sentence_starts[numbers]
        documents: dict[int, list[Sentence]] = {}
        for n, first, document in zip(
            numbers, firsts, _holding(self.document_starts, firsts), strict=True
        ):
            piece = self.sentences[n].slice(max(start - first, 0), stop - first)
            documents.setdefault(document, []).append(piece)
        return [Document(tuple(sentences)) for sentences in documents.values()]

    def tags(self, places: Indices) -> list[str] | None:
        """These words' Universal tags by HanTa, or None if the text is not English."""
        if not english.is_english(self.documents):
            return None
        numbers = _holding(self.sentence_starts, places)
        needed, which = np.unique(numbers, return_inverse=True)
        tagged = english.cached_tags([self.sentences[n] for n in needed])
        return [
            tagged[n][i] for n, i in zip(which, places - self.sentence_starts[numbers], strict=True)
        ]

    def features(self, places: Indices) -> dict[str, Values]:
        """Those that need no labels."""
        words, counts = [self.words[n] for n in places], Counter(map(str.lower, self.words))
        found = {
            "inside_quotes": self.enclosed[0, places],
            "inside_brackets": self.enclosed[1, places],
            "sentence_position": _since(self.sentence_starts, places),
            # In a single document it would only be the order of the passages.
            "document_position": _since(self.document_starts, places) * (len(self.documents) > 1),
            "word_length": list(map(len, words)),
            "log_frequency": np.log([counts[word.lower()] for word in words]),
        }
        return {name: np.asarray(values, np.float64) for name, values in found.items()}


def label_features(name: str, labels: Sequence[str]) -> dict[str, Values]:
    """Numbers are one feature. Otherwise each common label is one, such as `pos=NOUN`."""
    given = pd.Series(labels)
    numbers = pd.to_numeric(given, errors="coerce").to_numpy(np.float64)
    if (np.isfinite(numbers) | (given == ABSENT)).all():
        return {name: numbers}
    values = [value for value, _ in Counter(labels).most_common()]
    if len(values) == 2 and ABSENT not in values:  # the commoner one would say the same again
        values = values[1:]
    values = [value for value in values if value != ABSENT][:_MOST_VALUES]
    return {f"{name}={value}": np.asarray(given == value, np.float64) for value in sorted(values)}


def _holding(starts: Indices, places: Indices) -> Indices:
    return np.searchsorted(starts, places, "right") - 1


def _since(starts: Indices, places: Indices) -> Indices:
    return places - starts[_holding(starts, places)]
