"""Each passage ends in a few targets, whose loss after the whole passage is the baseline."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression

from lm_dynamics.analyses.context import tables
from lm_dynamics.analyses.context.heads import HeadGains
from lm_dynamics.analyses.context.settings import ContextSettings
from lm_dynamics.analyses.context.tables import CONTEXT, ContextSummary
from lm_dynamics.measures.statistics import SMALL_COST, passage_estimate
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.units import HEAD
from lm_dynamics.pipeline.stages import Job, Stage, StageTables
from lm_dynamics.text.english import WORD_CLASSES
from lm_dynamics.text.running import Indices, RunningText

_TARGETS = 16
_PASSAGES, _LARGE_MODELS_PASSAGES, _LARGE = 96, 24, 5_000_000  # the last counts parameters
_FEWEST_PASSAGES = 8
_TOKENS_PER_PASSAGE = 100  # of the text, at least: passages may share context, but never targets
_FEWEST_TARGETS = 32
_Row = dict[str, Any]
_COSTS = ["loss_increase", "ci_low", "ci_high"]


class Disturbance(NamedTuple):
    """Rows that each end in a block of targets, and those targets' numbers: (rows, block)."""

    manipulation: str
    distance: int
    rows: Indices
    targets: Indices


def block_size(distance: int, targets: int) -> int:
    """How many targets share one reading. The last gets under a quarter more intact context."""
    return min(2 ** (max(distance // 4, 1).bit_length() - 1), targets)


class Context(Stage):
    needs = ("readout",)
    gives = (CONTEXT, tables.EFFECTIVE_CONTEXT)
    every_snapshot, remembers = True, False
    disturbances: Sequence[Disturbance] = ()  # the first is the baseline

    def prepare(self, job: Job) -> None:
        with job.timed("context"):
            self._choose(job)

    def _choose(self, job: Job) -> None:
        settings, network = job.plan.settings_of(ContextSettings), job.model.network
        ids, asked = job.material.text.encoded.ids, sorted(set(settings.context_distances))
        is_large = sum(weight.numel() for weight in network.parameters()) > _LARGE
        wanted = settings.context_passages or (_LARGE_MODELS_PASSAGES if is_large else _PASSAGES)
        room = len(ids) // 3  # so that another part of the text can replace a passage
        if network.max_context:
            room = min(room, network.max_context - len(job.model.codec.start))
        size = block_size(room, _TARGETS)
        history = min(asked[-1] + max(asked[-1] // 2, 20), room - size)
        distances = [n for n in asked if n < history]
        count = min(wanted, (len(ids) - history) // _TOKENS_PER_PASSAGE)
        if count < _FEWEST_PASSAGES or not distances:
            job.note("Context use was not measured: the text or the model's context is too short.")
            return
        if distances != asked:
            job.note(
                f"Context use stops at a distance of {distances[-1]:,} tokens, since the text or "
                "the model's context is too short for more."
            )
        rng, stride = job.rng("context"), (len(ids) - history) // count
        starts = stride * np.arange(count) + rng.integers(stride - size + 1, size=count)
        places = rng.permutation(starts)[:, None] + np.arange(history + size)
        passages, others = ids[places], ids[(places + len(ids) // 2) % len(ids)]
        self._passage_of = np.arange(count).repeat(size)
        self._groups = _groups(job, places[:, history:].ravel())
        # Shuffling and replacing read a whole passage for each block, so they get a third of them.
        enough = [n for n in distances if wanted // 3 * block_size(n, _TARGETS) >= _FEWEST_TARGETS]
        some = passages[: max(count // 3, _FEWEST_PASSAGES)]
        replaced = {n: others[: len(some), : history - n] for n in distances}
        shuffled = [rng.permuted(some[:, : history - n], axis=1) for n in enough]
        self._replaced = {n: _after(far, some, size, "replaced") for n, far in replaced.items()}
        self.disturbances = [
            Disturbance("", history, passages, np.arange(count * size).reshape(-1, size)),
            *(_cut(passages, size, n) for n in distances),
            *(_after(far, some, size, "shuffled") for far in shuffled),
            *(self._replaced[n] for n in enough),
        ]
        if enough != distances:
            job.note(
                "To save time, context was not shuffled at the shortest distances, and replaced "
                f"only as a control. For all of them, set analysis.context_passages={_PASSAGES}."
            )
        self._sample = partial(ContextSummary, passages=count, targets=count * size, tokens=history)

    def run(self, job: Job) -> StageTables:
        if not self.disturbances:
            return {}
        settings = job.plan.settings_of(ContextSettings)
        is_whole = job.is_last or settings.context_over_training == "all"
        with job.timed("context"):
            first = [d for d in self.disturbances[1:] if is_whole or d.manipulation == "cut"]
            intact, *losses = _losses(job.model, [self.disturbances[0], *first])
            known = {each[:2]: loss for each, loss in zip(first, losses, strict=True)}
            measured: dict[tuple[str, int], list[_Row]] = {}

            def cost(disturbance: Disturbance) -> list[float]:
                """Its rise in loss over all targets, and the ends of that rise's interval."""
                if (key := disturbance[:2]) not in measured:
                    loss = known[key] if key in known else _losses(job.model, [disturbance])[0]
                    rise = loss - intact[disturbance.targets.ravel()]
                    measured[key] = list(self._rows(disturbance, rise))
                return [measured[key][0][column] for column in _COSTS]

            cuts = {c.distance: cost(c) for c in first if c.manipulation == "cut"}
            for disturbance in first:
                cost(disturbance)
            # No context can be worth more than the model's whole lead over a uniform guess.
            lead = math.log(len(job.model.vocabulary)) - intact.mean()
            capped = pd.DataFrame(cuts, _COSTS).T.clip(upper=lead)
            worth = _worth(capped, lambda distance: cost(self._replaced[distance]))
        reach = {
            "effective_context": _crossing(worth["loss_increase"]),
            "ci_low": _crossing(worth["ci_low"], is_power_law=True),
            "ci_high": _crossing(worth["ci_high"]),
        }
        job.record(self._sample(effective_context=reach["effective_context"]))
        return {
            CONTEXT: pd.DataFrame(row for rows in measured.values() for row in rows),
            tables.EFFECTIVE_CONTEXT: pd.DataFrame([reach | {"loss": intact.mean()}], dtype=float),
        }

    def _rows(self, disturbance: Disturbance, rise: NDArray[np.float64]) -> Iterator[_Row]:
        """Those of context.csv, for all targets first."""
        targets = disturbance.targets.ravel()
        for group, members in self._groups.items():
            if (chosen := members[targets]).any():
                cost = passage_estimate(rise[chosen], self._passage_of[targets[chosen]])
                values = disturbance.manipulation, disturbance.distance, group, *cost, chosen.sum()
                yield dict(zip(CONTEXT.names[1:], values, strict=True))


def _worth(cuts: pd.DataFrame, replacing: Callable[[int], list[float]]) -> pd.DataFrame:
    """The costs of cutting, by distance, held to what replacing the same context can cost.

    Cutting also costs a model the time to settle from its zero state, and replacing does not. That
    is measured from the longest distance that may matter, down to one that clearly does.
    """
    worth = cuts.copy()
    for distance in cuts.index[cuts["ci_high"] >= SMALL_COST][::-1]:
        mean, _, most = replacing(distance)
        worth.loc[distance] = np.minimum(cuts.loc[distance], [most, mean, most])
        if worth["ci_low"][distance] >= SMALL_COST:
            break
    return worth


def _crossing(costs: pd.Series, is_power_law: bool = False) -> float:
    """The whole distance from which a falling curve through these costs is under 1%. NaN if none.

    Between two distances it is straight in log distance. A power law falls sooner, and at once if
    the next cost is nothing, so it suits a lower bound.
    """
    falling = isotonic_regression(costs, increasing=False).x
    if falling[-1] >= SMALL_COST:
        return math.nan
    if not (after := int(np.argmax(falling < SMALL_COST))):
        return float(costs.index[0])
    levels = np.array([falling[after - 1], SMALL_COST, falling[after]])
    above, goal, below = np.log(levels.clip(np.finfo(float).tiny)) if is_power_law else levels
    near, far = costs.index[after - 1 : after + 1]
    return float(math.floor(near * (far / near) ** ((above - goal) / (above - below))) + 1)


def _cut(passages: Indices, size: int, distance: int) -> Disturbance:
    block, history = block_size(distance, size), passages.shape[1] - size
    places = np.arange(history, history + size, block)[:, None] + np.arange(-distance, block)
    targets = np.arange(len(passages) * size).reshape(-1, block)
    return Disturbance("cut", distance, passages[:, places].reshape(len(targets), -1), targets)


def _after(far: Indices, passages: Indices, size: int, manipulation: str) -> Disturbance:
    """The passages up to their first block of targets, with `far` in place of their beginnings."""
    history = passages.shape[1] - size
    distance = history - far.shape[1]
    block = block_size(distance, size)
    rows = np.hstack([far, passages[:, far.shape[1] : history + block]])
    targets = size * np.arange(len(rows))[:, None] + np.arange(block)
    return Disturbance(manipulation, distance, rows, targets)


def _losses(model: LanguageModel, disturbances: Sequence[Disturbance]) -> list[NDArray[np.float64]]:
    """Of each one's targets, in nats. All are read together, since each alone has few rows."""
    ends = [np.arange(each.rows.shape[1])[-each.targets.shape[1] :] for each in disturbances]
    rows = [row for each in disturbances for row in each.rows]
    counts = [len(each.rows) for each in disturbances]
    at = [places for places, count in zip(ends, counts, strict=True) for _ in range(count)]
    parts = model.network.score(rows, at, model.codec.start).cpu().split(counts)
    return [-part[:, at].double().numpy().ravel() for part, at in zip(parts, ends, strict=True)]


def _groups(job: Job, tokens: Indices) -> dict[str, NDArray[np.bool_]]:
    """Which of the tokens at these places are in each group. An unknown one is in no word class."""
    text, groups = job.material.text, {"all": np.ones(len(tokens), bool)}
    encoded = text.encoded
    words = np.searchsorted(encoded.word_ends, tokens, "right").clip(max=len(encoded.words) - 1)
    if (tags := RunningText(text.documents).tags(words)) is None:
        job.note("Context use is not divided by word class, since the text is not English.")
        return groups
    is_word = (encoded.word_starts[words] <= tokens) & (tokens < encoded.word_ends[words])
    is_word &= encoded.ids[tokens] != job.model.vocabulary.unknown_id
    classes = np.array([WORD_CLASSES.get(tag, "") for tag in tags])
    return groups | {name: is_word & (classes == name) for name in ("open", "closed")}


def stages(job: Job) -> Iterator[Stage]:
    if job.plan.asks_for("context"):
        yield Context()
        has_heads = HEAD in job.model.network.state_names
        if has_heads and job.plan.settings_of(ContextSettings).head_passages:
            yield HeadGains()
