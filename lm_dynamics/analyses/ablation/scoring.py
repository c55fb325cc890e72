"""The change in the true token's probability when some units are silenced, by passage."""

from collections.abc import Iterable, Sequence
from math import ceil

import numpy as np
from numpy.typing import NDArray

from lm_dynamics.core.progress import with_progress
from lm_dynamics.measures.control_groups import Group
from lm_dynamics.measures.statistics import estimate
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.units import UnitSpace, holding
from lm_dynamics.pipeline.passages import Passages
from lm_dynamics.pipeline.stages import Job
from lm_dynamics.pipeline.trials import FULL_STOPS
from lm_dynamics.text.subwords import SubwordTokenizer

_FEWEST_SAMPLED = 20  # of a passage's tokens
_READ_TOGETHER = 600


class Scorer:
    """Scores every group on the same tokens of some passages, and makes no reading twice.

    All final tokens are scored, and a `share` of the others.
    """

    def __init__(self, job: Job, space: UnitSpace, passages: Passages, share: float) -> None:
        self._job, self._space, self.passages = job, space, passages
        self._means = {}
        if job.held_at == "mean":
            activity = job.material.text.activity(job.model.network, [space])
            self._means[space] = activity[space].mean.float()
        self._weights = token_weights(job.model, passages, share, job.rng("scored tokens"))
        self._at = [np.flatnonzero(row) for row in self._weights["all"]]
        self._scores: dict[tuple[int, Group], NDArray[np.float64]] = {}

    def having(self, tokens: str) -> list[int]:
        """The passages that have some `all` or `final` tokens."""
        return np.flatnonzero(self._weights[tokens].any(1)).tolist()

    def scored(self, tokens: str) -> int:
        return int(np.count_nonzero(self._weights[tokens]))

    def read(self, readings: Iterable[tuple[int, Group]], work: str) -> None:
        """A reading is a passage's number and the silenced units. Those of a passage share work."""
        wanted = {each for passage, units in readings for each in ((passage, ()), (passage, units))}
        new, job = sorted(wanted.difference(self._scores)), self._job
        parts = np.array_split(np.arange(len(new)), ceil(len(new) / _READ_TOGETHER)) if new else []
        for part in with_progress(parts, len(parts), work):
            some = [new[n] for n in part]
            at = [self._at[passage] for passage, _ in some]
            scores = job.model.network.score(
                [self.passages[passage] for passage, _ in some],
                at,
                job.material.text.warmup,
                holding([{self._space: units} for _, units in some], self._means),
            )
            for reading, row, places in zip(some, scores.cpu().numpy(), at, strict=True):
                self._scores[reading] = row[places].astype(np.float64)

    def change(self, passages: Sequence[int], units: Group, tokens: str) -> NDArray[np.float64]:
        """The mean change in probability and in log-probability, over passages that were read."""
        changes = np.empty((len(passages), 2))
        for row, passage in zip(changes, passages, strict=True):
            before, after = self._scores[passage, ()], self._scores[passage, units]
            weights = self._weights[tokens][passage, self._at[passage]]
            row[:] = weights @ (np.exp(after) - np.exp(before)), weights @ (after - before)
        return np.asarray(changes.mean(0))

    def mean_log_probability(self, units: Group) -> float:
        """Over all tokens of every passage, with `units` silenced."""
        readings = [(passage, units) for passage in self.having("all")]
        self.read(readings, "Ablating the whole layer")
        means = [self._weights["all"][n, self._at[n]] @ self._scores[n, units] for n, _ in readings]
        return estimate(means).mean


def token_weights(
    model: LanguageModel, passages: Passages, share: float, rng: np.random.Generator
) -> dict[str, NDArray[np.float64]]:
    """Each token's weight in its passage's mean over `all` and `final` tokens: (passages, time).

    A sampled token also stands for those that were not drawn, so both means are unbiased.
    """
    known = passages != model.vocabulary.unknown_id
    known[:, 0] = False
    final = np.zeros_like(known)
    # A character model of tokenised text reads a space between the last letter and the stop.
    ahead = 1 + (model.codec.by_character and model.tokenizer.spaces == "between_words")
    final[:, :-ahead] = np.isin(passages[:, ahead:], _full_stops(model, np.unique(passages)))
    final &= known
    counts = final.astype(np.float64)
    for row, others in zip(counts, map(np.flatnonzero, known & ~final), strict=True):
        if size := min(len(others), max(_FEWEST_SAMPLED, ceil(share * len(others)))):
            row[rng.choice(others, size, replace=False)] = len(others) / size
    both = {"all": counts, "final": final}
    return {name: x / np.maximum(x.sum(1, keepdims=True), 1) for name, x in both.items()}


def _full_stops(model: LanguageModel, ids: NDArray[np.int64]) -> NDArray[np.int64]:
    """A subword may hold a full stop and what follows it, such as a closing quotation mark."""
    if not isinstance(tokenizer := model.tokenizer, SubwordTokenizer):
        return model.vocabulary.find(FULL_STOPS)
    texts = [tokenizer.detokenize([token]).lstrip(" ") for token in model.vocabulary.decode(ids)]
    return ids[[text[:1] in FULL_STOPS and text[1:2] not in FULL_STOPS for text in texts]]
