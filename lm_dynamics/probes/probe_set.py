"""The text that every probe of a run is given."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.probes.passages import Passage
from lm_dynamics.probes.reading import Indices, encode_passage, outputs_at
from lm_dynamics.text.codec import Codec


class ProbeSet:
    """Held-out passages, the same at every step, on which no tagger was trained.

    Each is read from a zero state, and its first `warmup` words are left out. The other words are
    the samples: `words`, `frequencies`, `tags`, `topics` and the rows of `states(model)` line up.

    Example:
        def noun_activity(model, probe_set):
            nouns = [tag == "NOUN" for tag in probe_set.tags]
            for layer, states in probe_set.states(model).items():
                yield Row("noun_activity", states[nouns].abs().mean(), layer)
    """

    passages: tuple[tuple[str, ...], ...]
    """The words of each passage, warm-up included."""
    warmup: int
    """How many words at the start of each passage are no samples."""
    words: tuple[str, ...]
    """Each sample's word, as the text has it."""
    frequencies: tuple[int, ...]
    """Each sample's word's count in the training text."""
    tags: tuple[str, ...]
    """Each sample's Universal tag by the POS tagger (model-labelled); "" if there is no tagger."""
    topics: tuple[str, ...]
    """Each sample's topic, or else the name of its document."""

    def __init__(
        self,
        passages: Sequence[Passage],
        warmup: int,
        frequencies: Sequence[int] = (),
        tags: Sequence[str] = (),
    ) -> None:
        self.passages, self.warmup = tuple(p.words for p in passages), warmup
        self.words = tuple(word for p in passages for word in p.words[warmup:])
        self.topics = tuple(p.topic or p.document for p in passages for _ in p.words[warmup:])
        self.frequencies = tuple(frequencies) or (0,) * len(self.words)
        self.tags = tuple(tags) or ("",) * len(self.words)
        self._passages = passages
        self._encoded: tuple[Codec, list[Indices], list[Indices]] | None = None

    def __repr__(self) -> str:
        return f"ProbeSet({len(self.words):,} words in {len(self.passages):,} passages)"

    def states(self, model: LanguageModel) -> dict[int, Tensor]:
        """Each layer's output after each sample's word: (samples, units), on the model's device.

        Layer -1 is the embedding. A character model's is the output after the space that follows
        the word, or after its last character if none does.
        """
        batches = list(self.batches(model))
        return {layer: torch.cat([batch[layer] for batch in batches]) for layer in batches[0]}

    def batches(self, model: LanguageModel) -> Iterator[dict[int, Tensor]]:
        """The rows of `states`, in order, a few thousand at a time: for models too wide to hold."""
        if self._encoded is None or model.codec != self._encoded[0]:
            texts = [encode_passage(passage, model) for passage in self._passages]
            last_tokens = [text.word_ends[self.warmup :] - 1 for text in texts]
            self._encoded = model.codec, [text.ids for text in texts], last_tokens
        return outputs_at(model.network, *self._encoded[1:])
