"""What it costs to hold directions at their means, beside random ones of the same variance."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.core.progress import with_progress
from lm_dynamics.measures.control_groups import (
    INCONCLUSIVE,
    MOST_OVERLAP,
    ROUND,
    VERDICT_GROUPS,
    fails,
    verdict,
)
from lm_dynamics.measures.covariance import covariance
from lm_dynamics.measures.directions import Rotations
from lm_dynamics.measures.statistics import estimate
from lm_dynamics.models.protocol import Ids, gathered
from lm_dynamics.models.units import Directions, Intervention, Site
from lm_dynamics.pipeline.passages import Passages
from lm_dynamics.pipeline.stages import Job

PASSAGE_TOKENS = 128
_SAMPLED = 32  # of a passage's tokens, for one direction alone: the softmax is most of the cost
_TIE = 1e-6  # nats


def scored_places(job: Job, passages: Passages) -> list[NDArray[np.int64]]:
    """Each passage's known tokens, but for the first, which the intact warm-up predicts."""
    return [np.flatnonzero(row[1:] != job.model.vocabulary.unknown_id) + 1 for row in passages]


class Holder:
    """Holds directions of one site on some passages, at their means over those passages."""

    def __init__(self, job: Job, site: Site, passages: Passages) -> None:
        self._job, self._network, self._warmup = job, job.model.network, job.material.text.warmup
        self._site, self._rows, self._at = site, passages, scored_places(job, passages)
        read = self._network.activations(passages, [site], prefix=self._warmup)
        states, rng = gathered(read)[site].cpu(), job.rng("tokens for directions")
        self._mean = states.double().mean(0)
        self._rotations = Rotations(covariance(states, states))
        self._sample = [np.sort(rng.permutation(places)[:_SAMPLED]) for places in self._at]
        self._intact = self._network.score(passages, self._at, self._warmup).cpu().double()

    def rows(self, space: Directions) -> Iterator[dict[str, Any]]:
        """Those of direction_costs.csv: each direction alone, and then all together."""
        vectors, writes = space.vectors.cpu().double(), space.writes.cpu().double()
        for n in with_progress(range(space.count), space.count, "Holding each slow direction"):
            yield self.ranked(vectors[[n]], writes[[n]], self._sample) | {"direction": n}
        yield self.ranked(vectors, writes, self._at) | {"direction": np.nan}

    def ranked(self, vectors: Tensor, writes: Tensor, at: Sequence[Ids]) -> dict[str, Any]:
        cost, random = estimate(self.rises(vectors[None], writes[None], at)[0]), np.empty(0)
        rng = self._job.rng("random directions")
        rounds = np.diff([*range(0, VERDICT_GROUPS, ROUND), VERDICT_GROUPS]).tolist()
        for count in with_progress(rounds, len(rounds), "Holding random directions"):
            rises = self.rises(*self._rotations.draw(vectors, writes, count, rng), at)
            random = np.append(random, rises.mean(1))
            rank = 1 + (random >= cost.mean - _TIE).sum()
            if has_failed := fails(rank, VERDICT_GROUPS):
                break  # no further draw can change the verdict
        overlap = self._rotations.overlap(vectors)
        said = verdict(rank, len(random), "random", harms=cost.low > 0)
        return {
            "layer": self._site.layer,
            **dict(zip(("cost", "ci_low", "ci_high"), cost, strict=True)),
            "tokens": sum(map(len, at)),
            "draws": len(random),
            "random_cost": np.median(random),
            "random_low": random.min(),
            "random_high": random.max(),
            "rank": rank,
            "overlap": overlap,
            "verdict": INCONCLUSIVE if has_failed and overlap > MOST_OVERLAP else said,
        }

    def rises(self, vectors: Tensor, writes: Tensor, at: Sequence[Ids]) -> NDArray[np.float64]:
        """In loss, with each group held: two of (groups, size, width) -> (groups, passages)."""
        (groups, size, _), count = vectors.shape, len(self._rows)
        flat = (x.flatten(0, 1).float().to(self._network.device) for x in (vectors, writes))
        units = torch.eye(groups).repeat_interleave(size, 1).repeat_interleave(count, 0)
        means = (vectors @ self._mean).flatten().float()
        hold = Intervention(Directions(self._site, *flat), units, means)
        rows = np.tile(self._rows, (groups, 1))
        scores = self._network.score(rows, [*at] * groups, self._warmup, [hold])
        return (self._intact - scores.cpu().view(groups, count, -1)).nanmean(2).numpy()
