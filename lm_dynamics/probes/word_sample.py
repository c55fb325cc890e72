"""A fixed sample of occurrences of word types, across the range of frequency.

Running text would spend the softmax on "the"; a few occurrences each of many types say more.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.probes.passages import Passage, shuffled
from lm_dynamics.probes.reading import Indices, encode_passage
from lm_dynamics.probes.settings import ProbeSettings
from lm_dynamics.probes.tagger_training import TrainedTagger
from lm_dynamics.text.codec import EncodedText

WORD_CLASSES = {
    **dict.fromkeys(("ADJ", "ADV", "INTJ", "NOUN", "PROPN", "VERB"), "open"),
    **dict.fromkeys(("ADP", "AUX", "CCONJ", "DET", "PART", "PRON", "SCONJ"), "closed"),
}


class Occurrence(NamedTuple):
    word: str  # as the text has it
    document: str
    sample: int  # its place among all the words read beyond a warm-up
    tokens: list[int]  # the offsets of its own tokens, with the passages laid end to end


@dataclass(frozen=True)
class WordSample:
    ids: list[Indices]  # of each passage that is read
    types: pd.DataFrame  # word, frequency, tag, word_class, length, occurrences
    tokens: Indices  # the offset of each measured token, with the passages laid end to end
    token_types: Indices  # and its row of `types`


class WordSampler:
    """Reads held-out passages in a seeded order, until the budget of tokens is spent."""

    def __init__(
        self, passages: Sequence[Passage], model: LanguageModel, settings: ProbeSettings, seed: int
    ) -> None:
        self._model, self._settings = model, settings
        self._rng = np.random.default_rng(seed)
        self._read: list[tuple[Passage, EncodedText]] = []
        budget = settings.concentration_tokens
        for passage in shuffled(passages, self._rng):
            text = encode_passage(passage, model)
            budget -= len(text.ids)
            if budget < 0:
                break
            self._read.append((passage, text))

    def draw(self, frequencies: Mapping[str, int], pos: TrainedTagger | None) -> WordSample:
        found: defaultdict[str, list[Occurrence]] = defaultdict(list)
        for occurrence in self._occurrences():
            found[self._model.tokenizer.fold(occurrence.word)].append(occurrence)
        words = self._choose_types(found, frequencies)
        chosen = [self._choose_occurrences(found[word]) for word in words]
        tags = self._commonest_tags([found[word] for word in words], pos)
        types = {
            "word": words,
            "frequency": [frequencies[word] for word in words],
            "tag": tags,
            "word_class": [WORD_CLASSES.get(tag, "") for tag in tags],
            "length": [len(word) for word in words],
            "occurrences": [len(occurrences) for occurrences in chosen],
        }
        pairs = [(t, row) for row, some in enumerate(chosen) for o in some for t in o.tokens]
        tokens, token_types = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
        ids = [text.ids for _, text in self._read]
        return WordSample(ids, pd.DataFrame(types), tokens, token_types)

    def _occurrences(self) -> Iterator[Occurrence]:
        """The known words beyond the warm-up that some token of their passage follows."""
        vocabulary, warmup = self._model.vocabulary, self._settings.warmup
        not_its_own = {*vocabulary.special_ids, *vocabulary.find([" "]).tolist()}
        offset = samples = 0
        for passage, text in self._read:
            ids = text.ids.tolist()
            spans = zip(
                passage.words, text.word_starts.tolist(), text.word_ends.tolist(), strict=True
            )
            for sample, (word, start, end) in enumerate(list(spans)[warmup:], samples):
                own = [offset + i for i in range(start, end) if ids[i] not in not_its_own]
                followed = own and own[-1] + 1 < offset + len(ids)
                if followed and vocabulary.unknown_id not in ids[start:end]:
                    yield Occurrence(word, passage.document, sample, own)
            offset, samples = offset + len(ids), samples + len(passage.words) - warmup

    def _choose_types(
        self, found: Mapping[str, list[Occurrence]], frequencies: Mapping[str, int]
    ) -> list[str]:
        """Evenly spaced in rank of training frequency, commonest first."""
        fewest = self._settings.min_occurrences
        words = [w for w, some in found.items() if len(some) >= fewest and frequencies.get(w)]
        words.sort(key=lambda word: (-frequencies[word], word))
        ranks = np.linspace(0, len(words) - 1, min(self._settings.types, len(words)))
        return [words[round(rank)] for rank in ranks]

    def _choose_occurrences(self, occurrences: list[Occurrence]) -> list[Occurrence]:
        """At random, but one from every document before a second from any."""
        seen: Counter[str] = Counter()
        turns = []
        for index in self._rng.permutation(len(occurrences)).tolist():
            seen[occurrences[index].document] += 1
            turns.append((seen[occurrences[index].document], occurrences[index]))
        turns.sort(key=lambda turn: turn[0])
        return [occurrence for _, occurrence in turns[: self._settings.max_occurrences]]

    def _commonest_tags(
        self, types: list[list[Occurrence]], pos: TrainedTagger | None
    ) -> list[str]:
        """As the labelled text has each word; the tagger speaks only for words that it lacks."""
        if pos is None or not types:
            return [""] * len(types)
        guesses = pos.tagger.predict([p.words for p, _ in self._read], self._settings.warmup)
        votes = (
            Counter(pos.lexicon.get(o.word, guesses[o.sample]) for o in some) for some in types
        )
        return [tags.most_common(1)[0][0] for tags in votes]
