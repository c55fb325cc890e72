"""The passages on which units are measured, chosen once for a series, and their words' features."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from lm_dynamics.measures.selectivity import Labels
from lm_dynamics.models.cores import workers
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.units import Site, UnitSpace
from lm_dynamics.text.codec import EncodedText
from lm_dynamics.text.labelled import ABSENT
from lm_dynamics.text.running import Indices, RunningText, holding

PASSAGES = 64
"""Also the number of shifts, so the chance of any false `selective` is 1 in this many."""
SHORTEST = 16  # words in a passage
_WARMUP_SHARE = 16  # one word in so many, at a passage's start, is read but not measured
_FEWEST_WORDS, _FEWEST_PASSAGES = 20, 5  # in which a feature must differ from its commonest value
Values = NDArray[np.float64]
"""One for each word; NaN where the feature is not defined."""

_MOST_VALUES = 20  # of one labelling, that each become a feature


class Family(NamedTuple):
    """Features that are defined on the same words of a sample."""

    names: list[str]
    binary: list[bool]
    words: Indices | slice
    labels: Labels


@dataclass(frozen=True)
class Sample:
    """Passages of one length, in the text's order, so that a shift keeps what is slow in both."""

    text: RunningText
    encoded: list[EncodedText]
    places: Indices  # (passages, words): the number in the text of each measured word

    @classmethod
    def of(cls, text: RunningText, model: LanguageModel, words: int) -> Self | None:
        """None if the text or the model's context is too short.

        A passage starts a sentence outside quotes and brackets, so that the model sees them open.
        Only if that gives too few passages do they start anywhere.
        """
        if len(text.words) < PASSAGES * SHORTEST:
            return None
        limit = model.network.max_context
        room = limit - len(model.codec.start) if limit else np.inf
        starts = text.sentence_starts[:-1]
        is_open = np.append(False, text.enclosed.any(0))[starts]
        is_open[1:] &= ~np.array([s.ends_paragraph for s in text.sentences[:-1]], bool)
        for allowed in (starts[~is_open], np.arange(len(text.words))):
            length = int(min(words // PASSAGES, len(text.words) // PASSAGES, room))
            while length >= SHORTEST:
                chosen, longest = _spread(allowed, length, len(text.words)), 0
                if chosen is not None:
                    encoded = [model.codec.encode(text.stretch(n, n + length)) for n in chosen]
                    if (longest := max(len(each.ids) for each in encoded)) <= room:
                        measured = np.arange(length // _WARMUP_SHARE, length)
                        return cls(text, encoded, chosen[:, None] + measured)
                length = int(length * min(0.9, room / max(longest, 1)))
        return None

    def families(self, features: Mapping[str, Values]) -> Iterator[Family]:
        """Without the features that hardly vary in this sample."""
        words = pd.Series([self.text.words[n] for n in self.places.ravel()])
        partial = [name for name, values in features.items() if np.isnan(values).any()]
        for names in ([n for n in features if n not in partial], *([n] for n in partial)):
            defined = np.flatnonzero(~np.isnan(features[names[0]])) if names else np.arange(0)
            defined = defined[: len(defined) // PASSAGES * PASSAGES]
            if names := [name for name in names if _varies(features[name][defined])]:
                values = np.stack([features[name][defined] for name in names])
                binary = [len(np.unique(row)) == 2 for row in values]
                types = torch.from_numpy(pd.factorize(words[defined])[0])
                which = slice(None) if len(defined) == len(words) else defined
                yield Family(names, binary, which, Labels(values, binary, types, PASSAGES))

    def states(self, model: LanguageModel, spaces: Sequence[UnitSpace]) -> dict[Site, torch.Tensor]:
        """(measured words, units), on the CPU: the state after each word's last token."""
        network, size = model.network, self.places.shape[1]
        lasts = np.stack([np.maximum(each.word_ends[-size:] - 1, 0) for each in self.encoded])
        # Two words may end in one token, which is read once.
        stride = int(lasts.max()) + 1
        keys, uses = np.unique(lasts + stride * np.arange(PASSAGES)[:, None], return_inverse=True)
        sites = [space.site for space in spaces]
        states = {space.site: torch.empty(len(keys), space.count) for space in spaces}
        rows, at = [each.ids for each in self.encoded], [np.unique(each) for each in lasts]

        def read(some: Indices) -> None:
            first, end = some[0], some[-1] + 1
            for chunk in network.activations(
                rows[first:end], sites, at[first:end], model.codec.start
            ):
                numbers = ((first + chunk.rows) * stride + chunk.positions).cpu().numpy()
                for site, space in zip(sites, spaces, strict=True):
                    values = space.by_unit(space.coordinates(chunk.values[site]))
                    states[site][np.searchsorted(keys, numbers)] = values.cpu()

        network.side_by_side(read, np.array_split(np.arange(PASSAGES), workers(network.device)))
        words = slice(None) if len(keys) == uses.size else uses.ravel()  # a slice copies nothing
        return {site: states.pop(site)[words] for site in sites}


def _spread(allowed: Indices, length: int, words: int) -> Indices | None:
    """The starts of passages that do not overlap, evenly through the text."""
    starts, at = [], 0
    while at < len(allowed) and allowed[at] + length <= words:
        starts.append(allowed[at])
        at = int(np.searchsorted(allowed, allowed[at] + length))
    if len(starts) < PASSAGES:
        return None
    return np.array(starts)[np.arange(PASSAGES) * len(starts) // PASSAGES]


def _varies(values: Values) -> bool:
    if not len(values):
        return False
    distinct, counts = np.unique(values, return_counts=True)
    unusual = (values != distinct[counts.argmax()]).reshape(PASSAGES, -1)
    return bool(unusual.sum() >= _FEWEST_WORDS and unusual.any(1).sum() >= _FEWEST_PASSAGES)


def text_features(text: RunningText, places: Indices) -> dict[str, Values]:
    """Those that need no labels."""

    def since(starts: Indices) -> Indices:
        return places - starts[holding(starts, places)]

    words, counts = [text.words[n] for n in places], Counter(map(str.lower, text.words))
    features = {
        "inside_quotes": text.enclosed[0, places],
        "inside_brackets": text.enclosed[1, places],
        "sentence_position": since(text.sentence_starts),
        # In a single document it would only be the order of the passages.
        "document_position": since(text.document_starts) * (len(text.documents) > 1),
        "word_length": list(map(len, words)),
        "log_frequency": np.log([counts[word.lower()] for word in words]),
    }
    return {name: np.asarray(values, np.float64) for name, values in features.items()}


def label_features(name: str, labels: Sequence[str]) -> dict[str, Values]:
    """Numbers are one feature. Otherwise each common label is one, such as `pos=NOUN`."""
    column = pd.Series(labels)
    numbers = pd.to_numeric(column, errors="coerce").to_numpy(np.float64)
    if (np.isfinite(numbers) | (column == ABSENT)).all():
        return {name: numbers}
    values = [value for value, _ in Counter(labels).most_common()]
    if len(values) == 2 and ABSENT not in values:  # the commoner one would say the same again
        values = values[1:]
    values = [value for value in values if value != ABSENT][:_MOST_VALUES]
    return {f"{name}={value}": np.asarray(column == value, np.float64) for value in sorted(values)}
