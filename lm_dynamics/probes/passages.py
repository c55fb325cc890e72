"""Cutting text into the passages that models and taggers read, and sharing them out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lm_dynamics.probes.settings import ProbeSettings
from lm_dynamics.store.cache import fingerprint
from lm_dynamics.text.documents import Document, Sentence

WORDS_PER_UNIT = 100
_FEWEST_WORDS = 20_000  # so that all models up to 200 units wide share one probe set
_STRETCH = 16  # passages; a contiguous quarter of each stretch is kept from the taggers


@dataclass(frozen=True)
class Passage:
    """Consecutive words of one document; its first and last sentences may be fragments."""

    sentences: tuple[Sentence, ...]
    document: str
    topic: str | None

    @cached_property
    def words(self) -> tuple[str, ...]:
        return tuple(word for sentence in self.sentences for word in sentence.words)


@dataclass(frozen=True)
class Division:
    """Held-out passages, each side in a seeded order. No model has a say in it."""

    training: list[Passage]  # trains the taggers
    reserved: list[Passage]  # tests them; the probe set is the first of these


def cut_passages(document: Document, settings: ProbeSettings) -> list[Passage]:
    """In order. A remainder too short to outlast the warm-up is dropped."""
    pieces = _pieces(document.sentences, settings.passage_words)
    passages = (Passage(piece, document.name, document.topic) for piece in pieces)
    return [passage for passage in passages if len(passage.words) > settings.warmup]


def divide(documents: Iterable[Document], settings: ProbeSettings, seed: int) -> Division:
    """Reserve a quarter of every document, in contiguous blocks."""
    rng = np.random.default_rng(seed)
    training, reserved = [], []
    for document in documents:
        passages = cut_passages(document, settings)
        for first in range(0, len(passages), _STRETCH):
            stretch = passages[first : first + _STRETCH]
            size = int(len(stretch) / 4 + rng.random())  # rounded at random: fair to short ones
            start = int(rng.integers(len(stretch) - size + 1))
            reserved += stretch[start : start + size]
            training += stretch[:start] + stretch[start + size :]
    return Division(shuffled(training, rng), shuffled(reserved, rng))


def choose_probe_passages(
    candidates: Sequence[Passage], widest: int, settings: ProbeSettings
) -> list[Passage]:
    """The first of the shuffled `candidates` that are enough for a layer of `widest` units.

    Longest first, so that a batch holds little padding.
    """
    wanted = settings.words or max(WORDS_PER_UNIT * widest, _FEWEST_WORDS)
    chosen = take_words(candidates, wanted, settings.warmup)
    return sorted(chosen, key=lambda passage: -len(passage.words))


def take_words(passages: Sequence[Passage], words: int, warmup: int = 0) -> list[Passage]:
    """The fewest leading passages that hold so many words beyond their warm-ups, or all."""
    totals = np.cumsum([len(passage.words) - warmup for passage in passages])
    return list(passages[: int(np.searchsorted(totals, words)) + 1])


def shuffled(passages: Sequence[Passage], rng: np.random.Generator) -> list[Passage]:
    return [passages[index] for index in rng.permutation(len(passages))]


def text_fingerprint(passages: Iterable[Passage]) -> str:
    return fingerprint([[sentence.words for sentence in p.sentences] for p in passages])


def _pieces(sentences: Iterable[Sentence], length: int) -> Iterator[tuple[Sentence, ...]]:
    piece: list[Sentence] = []
    room = length
    for sentence in sentences:
        start, size = 0, len(sentence.words)
        while start < size:
            end = min(start + room, size)
            piece.append(sentence if end - start == size else sentence.slice(start, end))
            room, start = room - (end - start), end
            if not room:
                yield tuple(piece)
                piece, room = [], length
    if piece:
        yield tuple(piece)
