"""Held-out text cut into passages, how a model reads them, and the probe set chosen from them."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.core.cache import fingerprint
from lm_dynamics.core.errors import CheckpointError
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.prediction import windows
from lm_dynamics.models.protocol import Network, gathered
from lm_dynamics.pipeline.probes.settings import SuiteSettings
from lm_dynamics.text.codec import Codec, EncodedText
from lm_dynamics.text.documents import Document, Sentence

Indices = NDArray[np.int64]

WORDS_PER_UNIT = 100
ROWS = 256
"""How many samples are added to running sums at once."""
_FEWEST_WORDS = 20_000  # so that all models up to 200 units wide share one probe set
_STRETCH = 16  # passages; a contiguous quarter of each stretch is kept from the taggers
# A recurrent model is fast only on many passages at once. A model with positions has many layers
# and needs few passages, so its batch is also bounded in activations.
_BATCH_TOKENS, _BATCH_VALUES = 16_384, 2**22


@dataclass(frozen=True)
class Passage:
    """Consecutive words of one document; its first and last sentences may be fragments."""

    sentences: tuple[Sentence, ...]
    document: str
    topic: str | None

    @cached_property
    def words(self) -> tuple[str, ...]:
        return tuple(word for sentence in self.sentences for word in sentence.words)

    def encoded(self, model: LanguageModel) -> EncodedText:
        return model.codec.encode([Document(self.sentences, self.topic, self.document)])


@dataclass(frozen=True)
class Division:
    """Held-out passages in two groups, each in a seeded order. It does not depend on the model."""

    training: list[Passage]  # trains the taggers
    reserved: list[Passage]  # tests them; the probe set is the first of these


def cut_passages(document: Document, settings: SuiteSettings) -> list[Passage]:
    """The document's passages, in order. A remainder no longer than the warm-up is dropped."""
    pieces = _pieces(document.sentences, settings.passage_words)
    passages = (Passage(piece, document.name, document.topic) for piece in pieces)
    return [passage for passage in passages if len(passage.words) > settings.warmup]


def divide(documents: Iterable[Document], settings: SuiteSettings, seed: int) -> Division:
    """Reserve a quarter of every document, in contiguous blocks."""
    rng = np.random.default_rng(seed)
    training, reserved = [], []
    for document in documents:
        passages = cut_passages(document, settings)
        for first in range(0, len(passages), _STRETCH):
            stretch = passages[first : first + _STRETCH]
            size = int(len(stretch) / 4 + rng.random())  # random rounding is unbiased
            start = int(rng.integers(len(stretch) - size + 1))
            reserved += stretch[start : start + size]
            training += stretch[:start] + stretch[start + size :]
    return Division(shuffled(training, rng), shuffled(reserved, rng))


def choose_probe_passages(
    candidates: Sequence[Passage], widest: int, settings: SuiteSettings
) -> list[Passage]:
    """The first of the shuffled `candidates` that are enough for a layer of `widest` units.

    They are sorted longest first, so that a batch holds little padding.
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


def output_widths(network: Network) -> dict[int, int]:
    """By layer, with the embedding as layer -1."""
    return {site.layer: network.sites[site] for site in network.outputs}


def widest_view(network: Network) -> int:
    return max(output_widths(network).values())


def outputs_at(
    model: LanguageModel,
    ids: Sequence[Indices],
    positions: Sequence[Indices],
    layers: Container[int] | None = None,
) -> Iterator[dict[int, Tensor]]:
    """The output of `layers`, or of all, at the given positions, a batch of passages at a time.

    By layer, (positions in the batch, width), in the order given. A position may be repeated. A
    passage that is longer than the model's context is read in windows that overlap by half.
    """
    ids, positions = zip(*_in_windows(model, ids, positions), strict=True)
    network, tokens = model.network, _BATCH_TOKENS
    if network.has_positions:
        tokens = min(tokens, _BATCH_VALUES // sum(output_widths(network).values()))
    sites = [site for site in network.outputs if layers is None or site.layer in layers]
    size = max(tokens // max(map(len, ids)), 1)
    for batch in (slice(first, first + size) for first in range(0, len(ids), size)):
        once = [np.unique(each, return_counts=True) for each in positions[batch]]
        at, repeats = [at for at, _ in once], np.concatenate([counts for _, counts in once])
        outputs = gathered(network.activations(ids[batch], sites, at, model.codec.start))
        if (repeats > 1).any():
            rows = torch.as_tensor(np.arange(len(repeats)).repeat(repeats), device=network.device)
            outputs = {site: x[rows] for site, x in outputs.items()}
        if not all(x.sum().isfinite() for x in outputs.values()):
            raise CheckpointError(
                "the model's activations are NaN or infinite, so it cannot be probed.\n"
                "Its training has diverged: use an earlier checkpoint, or a lower learning rate."
            )
        yield {site.layer: x for site, x in outputs.items()}


def _in_windows(
    model: LanguageModel, ids: Sequence[Indices], positions: Sequence[Indices]
) -> Iterator[tuple[Indices, Indices]]:
    """Each window that holds some of the positions, with those counted from its own start."""
    for row, at in zip(ids, positions, strict=True):
        spans = windows(model.network, len(model.codec.start), len(row))
        parts = np.split(at, np.searchsorted(at, [end for *_, end in spans[:-1]]))
        for (start, _, end), part in zip(spans, parts, strict=True):
            if len(part) or len(spans) == 1:
                yield row[start:end], part - start


class ProbeSet:
    """Held-out passages, the same at every step, on which no tagger was trained.

    Each is read on its own, and its first `warmup` words are left out. The other words are
    the samples: `words`, `frequencies`, `tags`, `topics` and the rows of `states(model)` line up.

    >>> def on_capitals(model, probe_set):
    ...     chosen = [word.istitle() for word in probe_set.words]
    ...     for layer, states in probe_set.states(model).items():
    ...         yield lm_dynamics.Row("on_capitals", states[chosen].abs().mean(), layer)
    >>> results = lm_dynamics.analyze("runs/demo", preset="none", custom_probes=[on_capitals])
    >>> "on_capitals" in set(results.metrics.metric)
    True
    """

    passages: tuple[tuple[str, ...], ...]
    """The words of each passage, warm-up included."""
    warmup: int
    """How many words at the start of each passage are not samples."""
    words: tuple[str, ...]
    """Each sample's word, as the text has it."""
    frequencies: tuple[int, ...]
    """Each sample's word's count in the training text."""
    tags: tuple[str, ...]
    """Each sample's Universal tag by the POS tagger (model-labelled); "" if there is no tagger."""
    topics: tuple[str, ...]
    """Each sample's topic, or else the name of its document."""

    def __init__(self, passages: Sequence[Passage], warmup: int) -> None:
        self.passages, self.warmup = tuple(p.words for p in passages), warmup
        self.words = tuple(word for p in passages for word in p.words[warmup:])
        self.topics = tuple(p.topic or p.document for p in passages for _ in p.words[warmup:])
        self.frequencies, self.tags = (0,) * len(self.words), ("",) * len(self.words)
        self._passages = passages
        self._encoded: list[tuple[Codec, list[EncodedText]]] = []

    def __repr__(self) -> str:
        return f"ProbeSet({len(self.words):,} words in {len(self.passages):,} passages)"

    def states(self, model: LanguageModel) -> dict[int, Tensor]:
        """Each layer's output after each sample's word: (samples, units), on the model's device.

        Layer -1 is the embedding. A character model's is the output after the space that follows
        the word, or after its last character if none does. A subword model's is the output after
        the word's last token, which two words may share, as those of GPT-2's `,"` do.
        """
        batches = list(self.batches(model))
        return {layer: torch.cat([batch[layer] for batch in batches]) for layer in batches[0]}

    def batches(
        self, model: LanguageModel, layers: Container[int] | None = None
    ) -> Iterator[dict[int, Tensor]]:
        """The rows of `states`, in order, a few thousand at a time: for models too wide to hold."""
        texts = self._texts(model)
        last_tokens = [np.maximum(text.word_ends[self.warmup :] - 1, 0) for text in texts]
        return outputs_at(model, [text.ids for text in texts], last_tokens, layers)

    def unknown_words(self, model: LanguageModel) -> int:
        """How many samples have a token that the model reads as unknown."""
        count, unknown = 0, model.vocabulary.unknown_id
        for text in self._texts(model):
            before = np.cumsum(np.append(False, text.ids == unknown))
            count += int((before[text.word_ends] > before[text.word_starts])[self.warmup :].sum())
        return count

    def _texts(self, model: LanguageModel) -> list[EncodedText]:
        for codec, texts in self._encoded:
            if codec == model.codec:
                return texts
        texts = [passage.encoded(model) for passage in self._passages]
        self._encoded.append((model.codec, texts))
        return texts
