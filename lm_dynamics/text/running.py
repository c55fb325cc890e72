"""Documents as one run of words, from which passages are cut."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lm_dynamics.text import english
from lm_dynamics.text.documents import Document, Sentence

Indices = NDArray[np.int64]
_QUOTE = re.compile(r"[\"“”„«»「」『』]|``|^''$")
_OPENING, _CLOSING = re.compile(r"[(\[{（]|^-L[RSC]B-$"), re.compile(r"[)\]}）]|^-R[RSC]B-$")
_MARK = re.compile("|".join(mark.pattern for mark in (_QUOTE, _OPENING, _CLOSING)))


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
        marks = {w for w in set(self.words) if _MARK.search(w)}
        ends = self.sentence_starts[1:][[s.ends_paragraph for s in self.sentences]]
        ends = np.union1d(ends, self.document_starts)
        is_open = np.zeros((2, len(self.words)), bool)
        quotes = depth = end = 0
        for place in (n for n, word in enumerate(self.words) if word in marks):
            if place >= end:
                quotes, depth, end = 0, 0, ends[np.searchsorted(ends, place, "right")]
            word = self.words[place]
            quotes += len(_QUOTE.findall(word))
            depth = max(0, depth + len(_OPENING.findall(word)) - len(_CLOSING.findall(word)))
            is_open[:, place:end] = [[quotes % 2], [depth > 0]]
        return is_open

    def stretch(self, start: int, stop: int) -> list[Document]:
        """The words from `start` up to `stop`, with the breaks between their documents."""
        numbers = np.unique(holding(self.sentence_starts, np.arange(start, stop)))
        documents: dict[int, list[Sentence]] = {}
        for number, first in zip(numbers, self.sentence_starts[numbers], strict=True):
            piece = self.sentences[number].slice(max(start - first, 0), stop - first)
            documents.setdefault(int(holding(self.document_starts, first)), []).append(piece)
        return [Document(tuple(sentences)) for sentences in documents.values()]

    def tags(self, places: Indices) -> list[str] | None:
        """These words' Universal tags by HanTa, or None if the text is not English."""
        if not english.is_english(self.documents):
            return None
        numbers = holding(self.sentence_starts, places)
        needed, which = np.unique(numbers, return_inverse=True)
        tagged = english.cached_tags([self.sentences[n] for n in needed])
        within = places - self.sentence_starts[numbers]
        return [tagged[n][i] for n, i in zip(which, within, strict=True)]


def holding(starts: Indices, places: Indices) -> Indices:
    """The number of the sentence or document in which each word lies."""
    return np.searchsorted(starts, places, "right") - 1
