"""The stage that silences groups of units, and ranks each among random and matched ones."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import chain, groupby, product
from math import ceil
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from lm_dynamics.analyses.ablation import tables
from lm_dynamics.analyses.ablation.settings import AblationSettings
from lm_dynamics.analyses.ablation.tables import SCORED, AblationSummary
from lm_dynamics.analyses.connectivity.settings import ConnectivitySettings
from lm_dynamics.analyses.connectivity.tables import ConnectivitySummary
from lm_dynamics.analyses.timescales.tables import UNITS
from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.progress import with_progress
from lm_dynamics.measures import control_groups as controls
from lm_dynamics.measures.control_groups import INCONCLUSIVE, ROUND, Group
from lm_dynamics.measures.statistics import contrast, estimate
from lm_dynamics.models.arithmetic import release_memory
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.shortlist import Shortlist
from lm_dynamics.models.units import HEAD, Site, Units
from lm_dynamics.pipeline.passages import Passages, spaces_named
from lm_dynamics.pipeline.stages import Job, Stage, StageTables
from lm_dynamics.pipeline.trials import FULL_STOPS
from lm_dynamics.text.subwords import SubwordTokenizer

log = logging.getLogger(__name__)

_FEWEST_SAMPLED = 20  # of a passage's tokens
_READ_TOGETHER = 600
_SLOWEST = 10  # as many units as there are integrators at most
_LEAST_GAIN = 0.05  # nats a token; untrained models reach 0.02 by chance


class Pool:
    """The units that groups are made of, numbered from 0: those of the studied layer.

    A layer has too few heads to rank a group among, so theirs is every head of the model.
    """

    def __init__(self, job: Job) -> None:
        network, self.is_of_heads = job.model.network, job.plan.state == HEAD
        self.studied = network.space(network.ablated_site(Site(job.plan.layer, job.plan.state)))
        self.spaces = spaces_named(network, HEAD) if self.is_of_heads else [self.studied]
        self._members = [(space, unit) for space in self.spaces for unit in range(space.count)]
        self.places = [(space.site.layer, unit) for space, unit in self._members]
        self._job = job

    @cached_property
    def dead(self) -> NDArray[np.bool_]:
        text, network = self._job.material.text, self._job.model.network
        return np.concatenate([text.dead(network, space.site) for space in self.spaces])

    @cached_property
    def norms(self) -> NDArray[np.float64] | None:
        norms = [self._job.model.network.outgoing_norms(space.site) for space in self.spaces]
        known = [each for each in norms if each is not None]
        return np.concatenate(known) if len(known) == len(norms) else None

    def units(self, group: Group) -> Units:
        by_space = groupby((self._members[n] for n in sorted(group)), itemgetter(0))
        return {space: [unit for _, unit in members] for space, members in by_space}

    def named(self, group: Iterable[int]) -> list[Any]:
        """Each unit's number in its layer. A head comes as its layer and that number."""
        return [self.places[n] if self.is_of_heads else n for n in group]

    def written(self, group: Group) -> str:
        return " ".join(
            ("{}:{}" if self.is_of_heads else "{1}").format(*self.places[n]) for n in group
        )


class Ablation(Stage):
    """Silences each group that connectivity found in the studied layer, and the one named."""

    needs = ("readout",)
    gives = tables.TABLES

    def prepare(self, job: Job) -> None:
        settings, material = job.plan.settings_of(AblationSettings), job.material
        if (last := max(settings.ablate, default=0)) >= (width := Pool(job).studied.count):
            noun = "head" if job.plan.state == HEAD else "unit"
            raise SettingError(
                f"analysis.ablate names {noun} {last}, but layer {job.plan.layer} has {noun}s 0 to "
                f"{width - 1}.\nCount {noun}s from 0 within the layer that analysis.layer= chooses."
            )
        source = settings.ablation_text
        text = material.text if source is None else material.read(source)
        self._passages = text.passages(settings.passages, settings.passage_tokens, "passages")

    def run(self, job: Job) -> StageTables:
        settings = job.plan.settings_of(AblationSettings)
        pool = Pool(job)
        groups, passages = _groups(job, pool), self._passages
        count, length = passages.shape
        if settings.passages == 0:
            job.note("Nothing was ablated, because analysis.passages is 0.")
        elif not groups:
            job.note("Nothing was ablated: no group of units was found, and none was named.")
        elif (passages[:, 1:] == job.model.vocabulary.unknown_id).all():
            job.note("Nothing was ablated: every token of the passages is unknown to the model.")
        else:
            if (count, length) != (settings.passages, settings.passage_tokens):
                is_limited = (count, length) == (settings.passages, job.plan.longest_row)
                job.note(
                    f"{'The context of this model' if is_limited else 'The text'} is short, so "
                    f"ablation read {count} passages of {length:,} tokens "
                    f"instead of {settings.passages} of {settings.passage_tokens:,}."
                )
            log.info("Ablating %s on %d passages", ", ".join(groups), count)
            with job.timed("ablation"):
                return _ablate(job, pool, groups, passages)
        return {}


def _groups(job: Job, pool: Pool) -> dict[str, list[int]]:
    """By their units' numbers in the pool."""
    plan, groups = job.plan, {}
    if roles := ConnectivitySummary.within(job.summary):
        groups = {"controller": roles.controllers, "integrator": roles.integrators}
        groups["slowest"] = roles.slowest
    elif plan.settings_of(ConnectivitySettings).connectivity and UNITS.file in job.tables:
        # The model has no recurrent weights, so its map alone names a group.
        units = job.tables[UNITS.file].set_index(["layer", "unit"]).loc[pool.places].reset_index()
        slowest = units[units["slow_rank"] <= _SLOWEST]
        if pool.is_of_heads:
            slowest = units.dropna(subset="area").nlargest(
                min(_SLOWEST, ceil(len(units) / 10)), "area"
            )
        groups["slowest"] = sorted(slowest.index.tolist())
    first = pool.places.index((plan.layer, 0))
    groups["named"] = sorted({first + n for n in plan.settings_of(AblationSettings).ablate})
    return {name: units for name, units in groups.items() if units}


def _ablate(job: Job, pool: Pool, groups: dict[str, list[int]], passages: Passages) -> StageTables:
    model, plan, settings = job.model, job.plan, job.plan.settings_of(AblationSettings)
    tenth = passages[: ceil(len(passages) / 10)]
    dead, share = pool.dead, settings.scored_share
    if settings.ranking_tokens:
        tenth = tenth[:, : max(2, settings.ranking_tokens // len(tenth))]

    @cache
    def scorers(share: float) -> tuple[Scorer, Scorer, Scorer]:
        part = Scorer(job, pool, tenth, share)
        quick = Scorer(job, pool, tenth, share, is_quick=True) if settings.ranking_tokens else part
        return Scorer(job, pool, passages, share), part, quick if quick.shortlist.words else part

    sampled, everything = scorers(share)[1], tuple(range(len(dead)))
    found = [tuple(units) for name, units in groups.items() if name != "named"]
    sampled.read_all([everything, *found], "Ablating the whole layer")
    without, intact = map(sampled.mean_log_probability, (everything, ()))
    model_gain, layer_gain = intact + np.log(len(model.vocabulary)), intact - without
    # A trained model can lose little without a site that other paths bypass, such as one MLP.
    least = _LEAST_GAIN if pool.studied.site in model.network.outputs else 0
    is_useful = bool(model_gain >= _LEAST_GAIN and layer_gain > least)
    if not is_useful:
        subject = "The heads do" if pool.is_of_heads else f"Layer {plan.layer} does"
        job.note(
            f"{subject} not clearly help the model to predict the passages, as in an untrained "
            "model, so no group of units is said to matter."
        )
    tests = [
        _GroupTest(job, name, tuple(units), *scorers(1 if name == "named" else share))
        for name, units in groups.items()
    ]
    for scorer in dict.fromkeys(test.whole for test in tests):
        silenced = [each for t in tests if t.whole is scorer for each in t.by_passage.values()]
        scorer.read(chain(*map(enumerate, silenced)), "Ablating the groups")
    for test in tests:
        test.rank()
    if not tests[0].whole.having("final"):
        job.note("The passages hold no full stop after a known token, so there is no final token.")
    about = AblationSummary(
        layer=plan.layer,
        passages=len(passages),
        passage_tokens=passages.shape[1],
        warmup_tokens=len(job.material.text.warmup),
        groups={name: pool.named(units) for name, units in groups.items()},
        dead=dead.sum(),
        model_gain=model_gain,
        layer_gain=layer_gain,
        held_at=job.held_at,
        ranking_passages=len(tenth),
        ranking_tokens=tenth.shape[1],
        ranking_words=max(
            filter(None, (test.quick.shortlist.words for test in tests)), default=None
        ),
    )
    job.record(about)
    tests.sort(key=lambda test: test.name)
    parts = [(test, tokens) for test in tests for tokens in SCORED if test.whole.having(tokens)]
    rows = [test.row(tokens, is_useful) for test, tokens in parts]
    return {
        tables.ABLATION: pd.DataFrame(rows),
        tables.ABLATION_DRAWS: pd.concat([t.draws(k) for t, k in parts], ignore_index=True),
        tables.PASSAGES: [model.vocabulary.decode(passage) for passage in passages],
    }


class Scorer:
    """Scores every group on the same tokens of some passages, and makes no reading twice.

    All final tokens are scored, and a `share` of the others. One that `is_quick` serves for ranks.
    """

    def __init__(
        self, job: Job, pool: Pool, passages: Passages, share: float, is_quick: bool = False
    ) -> None:
        self.pool, self.passages = pool, passages
        network, text = job.model.network, job.material.text
        self._network = network
        self._holding = text.holding(network, pool.spaces, job.held_at)
        self._weights = token_weights(job.model, passages, share, job.rng("scored tokens"))
        self._at = [np.flatnonzero(row) for row in self._weights["all"]]
        rng = job.rng("shortlist") if is_quick else None
        self.shortlist = Shortlist(network, passages, self._at, text.warmup, rng)
        self._scores: dict[tuple[int, Group], NDArray[np.float64]] = {}

    def having(self, tokens: str) -> list[int]:
        """The passages that have some `all` or `final` tokens."""
        return np.flatnonzero(self._weights[tokens].any(1)).tolist()

    def scored(self, tokens: str) -> int:
        return int(np.count_nonzero(self._weights[tokens]))

    def read(self, readings: Iterable[tuple[int, Group]], work: str) -> None:
        """A reading is a passage's number and the silenced units. Those of a passage share work."""
        wanted = {each for passage, units in readings for each in ((passage, ()), (passage, units))}
        new = sorted(wanted.difference(self._scores))
        parts = np.array_split(np.arange(len(new)), ceil(len(new) / _READ_TOGETHER)) if new else []
        for part in with_progress(parts, len(parts), work):
            numbers, groups = zip(*(new[n] for n in part), strict=True)
            held = self._holding([self.pool.units(units) for units in groups])
            scores = self.shortlist.score(numbers, held).cpu().numpy()
            release_memory(self._network)
            for number, units, row in zip(numbers, groups, scores, strict=True):
                self._scores[number, units] = row[self._at[number]].astype(np.float64)

    def read_all(self, groups: Iterable[Group], work: str) -> None:
        self.read(product(range(len(self.passages)), groups), work)

    def change(self, passages: Sequence[int], units: Group, tokens: str) -> NDArray[np.float64]:
        """The mean change in probability and in log-probability, over passages that were read."""
        changes = np.empty((len(passages), 2))
        for row, passage in zip(changes, passages, strict=True):
            before, after = self._scores[passage, ()], self._scores[passage, units]
            weights = self._weights[tokens][passage, self._at[passage]]
            row[:] = weights @ (np.exp(after) - np.exp(before)), weights @ (after - before)
        return np.asarray(changes.mean(0))

    def mean_log_probability(self, units: Group) -> float:
        """Over all tokens of every passage, which were read with `units` silenced."""
        weights, passages = self._weights["all"], self.having("all")
        means = [weights[n, self._at[n]] @ self._scores[n, units] for n in passages]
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


class _GroupTest:
    """One group: its effect on the `whole` passages, and its ranks on a `part` of them.

    It is compared with groups of as many live units as it has. `quick` scores those on that part.
    """

    def __init__(
        self, job: Job, name: str, units: Group, whole: Scorer, part: Scorer, quick: Scorer
    ) -> None:
        self.name, self._units = name, units
        self.whole, self.part, self.quick = whole, part, quick
        settings, count = job.plan.settings_of(AblationSettings), len(whole.passages)
        dead = whole.pool.dead
        live, alive = np.flatnonzero(~dead), tuple(unit for unit in units if not dead[unit])
        size, others = len(alive), np.setdiff1d(live, units)
        fresh = controls.random_groups(size, others, count, job.rng(f"random {name}"))
        self.by_passage = {"group": [units] * count, "random": fresh}
        self._ranked: dict[str, list[Group]] = {"matched": [], "fixed": []}
        self._spare: dict[str, list[Group]] = {"matched": [], "fixed": []}
        self._norms, self._is_close = whole.pool.norms, False
        if not fresh:
            why = "is over half of the live units" if alive else "has only dead units"
            job.note(f"The group `{name}` {why}, so it has no random baseline.")
            return
        rng = job.rng(f"groups of {size}")  # so groups of one size share their readings
        fixed = controls.random_groups(size, live, settings.random_groups, rng)
        first = ROUND if settings.ranking_tokens else len(fixed)
        self._ranked["fixed"], self._spare["fixed"] = fixed[:first], fixed[first:]
        if self._norms is not None and (first := settings.matched_groups):
            norms, most = np.where(dead, np.nan, self._norms), max(first, controls.VERDICT_GROUPS)
            drawn = controls.matched_groups(alive, norms, most, job.rng(f"matched {name}"))
            self._match = lambda count: controls.match_of(alive, drawn[:count], norms)
            self._ranked["matched"], self._is_close = drawn[:first], self._match(most).is_matched
            self._spare["matched"] = drawn[first:] if first >= ROUND and self._is_close else []

    def rank(self) -> None:
        """Further groups are read only for as long as they can change a verdict."""
        self.part.read_all([self._units], work := f"Ranking the {self.name} group")
        while True:
            self.quick.read_all([self._units, *chain(*self._ranked.values())], work)
            if not (undecided := [kind for kind in self._spare if self._may_pass(kind)]):
                return
            for kind in undecided:
                self._ranked[kind] += self._spare[kind][:ROUND]
                del self._spare[kind][:ROUND]

    def _changes(self, groups: Sequence[Group], tokens: str) -> NDArray[np.float64]:
        """On the part: (groups, 2). All are moved alike, so that this group's own is exact."""
        passages, own = self.part.having(tokens), self._units
        quick = np.array([self.quick.change(passages, each, tokens) for each in (own, *groups)])
        if self.quick is self.part:
            return quick[1:]
        return np.asarray(self.part.change(passages, own, tokens) + (quick[1:] - quick[0]))

    def _may_pass(self, kind: str) -> bool:
        """Whether groups of that kind are left, and it would pass if none of them did as much."""
        read, left = self._ranked[kind], len(self._spare[kind])
        for tokens in SCORED if left else ():
            if self.part.having(tokens):
                own, *others = self._changes([self._units, *read], tokens)[:, 0]
                if not controls.fails(1 + sum(other <= own for other in others), len(read) + left):
                    return True
        return False

    def draws(self, tokens: str) -> pd.DataFrame:
        """Its rows of ablation_draws.csv."""
        rows = [
            (kind, passage, groups[passage], *self.whole.change([passage], groups[passage], tokens))
            for kind, groups in self.by_passage.items()
            for passage in (self.whole.having(tokens) if groups else ())
        ]
        if self.part.having(tokens):
            rows += [
                (kind, number, groups[number], *change)
                for kind, groups in self._ranked.items()
                for number, change in enumerate(self._changes(groups, tokens))
            ]
        draws = pd.DataFrame(rows, columns=["kind", "draw", "units", "delta_p", "delta_log_p"])
        draws["outgoing_norm"] = [self._norm(units) for units in draws["units"]]
        draws["units"] = [self.whole.pool.written(units) for units in draws["units"]]
        return draws.assign(group=self.name, tokens=tokens)

    def row(self, tokens: str, is_useful: bool = True) -> dict[str, Any]:
        """Its row of ablation.csv. In a layer that is of no use, no group does harm."""
        draws = self.draws(tokens).set_index("kind")
        change, fresh, matched, fixed = (
            draws.loc[draws.index == kind, "delta_p"].to_numpy()
            for kind in ("group", "random", "matched", "fixed")
        )
        logs, fresh_logs = (draws.loc[draws.index == k, "delta_log_p"] for k in self.by_passage)
        passages = self.part.having(tokens) if any(self._ranked.values()) else []
        subset = self.part.change(passages, self._units, tokens)[0] if passages else np.nan
        match = self._match(len(matched)) if len(matched) else controls.Match()
        is_matched, harms = self._is_close and len(matched) > 0, is_useful and change.sum() < 0
        rank, fixed_rank = (
            1 + (others <= subset).sum() if len(others) else np.nan for others in (matched, fixed)
        )
        beats_fresh = harms and change.sum() < fresh.sum()
        beyond_norm = controls.verdict(rank, len(matched), "matched", harms)
        layer, *others = {self.whole.pool.places[unit][0] for unit in self._units}
        return {
            "layer": np.nan if others else layer,
            "group": self.name,
            "tokens": tokens,
            **_interval(change, "delta_p", ""),
            **_interval(logs, "delta_log_p", "log_"),
            "size": len(self._units),
            "passages": len(change),
            "scored_tokens": self.whole.scored(tokens),
            "outgoing_norm": self._norm(self._units),
            **_interval(fresh, "random_delta_p", "random_"),
            "random_delta_log_p": estimate(fresh_logs).mean,
            **contrast(change, fresh)._asdict(),
            "matched_passages": len(passages),
            "subset_delta_p": subset,
            "fixed_groups": len(fixed),
            "fixed_delta_p": estimate(fixed).mean,
            "fixed_rank": fixed_rank,
            "fixed_p": fixed_rank / (len(fixed) + 1),
            "verdict": controls.verdict(fixed_rank, len(fixed), "random", beats_fresh),
            "matched_groups": len(matched),
            "matched_delta_p": estimate(matched).mean,
            "rank": rank,
            "rank_p": rank / (len(matched) + 1),
            **match._replace(is_matched=is_matched)._asdict(),
            "matched_verdict": beyond_norm if is_matched else INCONCLUSIVE,
        }

    def _norm(self, units: Group) -> float:
        return np.nan if self._norms is None else float(self._norms[list(units)].mean())


def _interval(values: ArrayLike, mean: str, prefix: str) -> dict[str, float]:
    return dict(zip((mean, f"{prefix}ci_low", f"{prefix}ci_high"), estimate(values), strict=True))


def stages(job: Job) -> Iterator[Stage]:
    has_roles = any(stage.name == "connectivity" for stage in job.stages)
    if has_roles or job.plan.settings_of(AblationSettings).ablate:
        yield Ablation()
