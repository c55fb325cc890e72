"""The stage that silences groups of units, and ranks each among random and matched ones."""

import logging
from collections.abc import Iterator, Sequence
from functools import cache
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_dynamics.analyses.ablation.scoring import Reading, Scorer
from lm_dynamics.analyses.ablation.settings import AblationSettings
from lm_dynamics.analyses.ablation.tables import (
    ABLATION,
    ABLATION_DRAWS,
    PASSAGES,
    SCORED,
    AblationSummary,
)
from lm_dynamics.analyses.connectivity.settings import ConnectivitySettings
from lm_dynamics.analyses.connectivity.tables import ConnectivitySummary
from lm_dynamics.analyses.timescales.tables import UNITS
from lm_dynamics.core.errors import SettingError
from lm_dynamics.measures.control_groups import (
    INCONCLUSIVE,
    ROUND,
    VERDICT_GROUPS,
    Group,
    Norms,
    match_of,
    matched_groups,
    other_groups,
    random_groups,
    verdict,
)
from lm_dynamics.measures.statistics import contrast, estimate
from lm_dynamics.models.units import Site, UnitSpace
from lm_dynamics.pipeline.passages import Passages
from lm_dynamics.pipeline.stages import Job, Stage, StageTables

log = logging.getLogger(__name__)

_SLOWEST = 10  # as many units as there are integrators at most
_LEAST_GAIN = 0.05  # nats a token; untrained models reach 0.02 by chance


class Ablation(Stage):
    """Silences each group that connectivity found in the studied layer, and the one named."""

    needs = ("readout",)
    gives = (ABLATION, ABLATION_DRAWS, PASSAGES)

    def prepare(self, job: Job) -> None:
        settings, material = job.plan.settings_of(AblationSettings), job.material
        if (last := max(settings.ablate, default=0)) >= (width := _space(job).count):
            raise SettingError(
                f"analysis.ablate names unit {last}, but layer {job.plan.layer} has units 0 to "
                f"{width - 1}.\nCount units from 0 within the layer that analysis.layer= chooses."
            )
        source = settings.ablation_text
        text = material.text if source is None else material.read(source)
        self._passages = text.passages(settings.passages, settings.passage_tokens, "passages")

    def run(self, job: Job) -> StageTables:
        settings = job.plan.settings_of(AblationSettings)
        groups, passages = _groups(job), self._passages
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
                return _ablate(job, groups, passages)
        return {}


def _space(job: Job) -> UnitSpace:
    network = job.model.network
    return network.space(network.ablated_site(Site(job.plan.layer, job.plan.state)))


def _groups(job: Job) -> dict[str, list[int]]:
    plan, groups = job.plan, {}
    if roles := ConnectivitySummary.within(job.summary):
        groups = {"controller": roles.controllers, "integrator": roles.integrators}
        groups["slowest"] = roles.slowest
    elif plan.settings_of(ConnectivitySettings).connectivity and UNITS.file in job.tables:
        # The model has no recurrent weights, so its map alone names a group.
        units = job.tables[UNITS.file].query(f"layer == {plan.layer}")
        groups["slowest"] = sorted(units.loc[units["slow_rank"] <= _SLOWEST, "unit"].tolist())
    groups["named"] = sorted(set(plan.settings_of(AblationSettings).ablate))
    return {name: units for name, units in groups.items() if units}


def _ablate(job: Job, groups: dict[str, list[int]], passages: Passages) -> StageTables:
    model, plan, settings = job.model, job.plan, job.plan.settings_of(AblationSettings)
    space, tenth = _space(job), passages[: ceil(len(passages) / 10)]
    dead = job.material.text.activity(model.network, [space])[space].dead
    live, norms = np.flatnonzero(~dead), model.network.outgoing_norms(plan.layer)
    if settings.ranking_tokens:
        tenth = tenth[:, : max(2, settings.ranking_tokens // len(tenth))]

    @cache
    def scorers(share: float) -> tuple[Scorer, Scorer]:
        return Scorer(job, space, passages, share), Scorer(job, space, tenth, share)

    sampled = scorers(settings.scored_share)[1]
    without, intact = map(sampled.mean_log_probability, (tuple(range(len(dead))), ()))
    model_gain, layer_gain = intact + np.log(len(model.vocabulary)), intact - without
    # A trained model can lose little without a site that other paths bypass, such as one MLP.
    least = _LEAST_GAIN if space.site in model.network.outputs else 0
    is_useful = bool(model_gain >= _LEAST_GAIN and layer_gain > least)
    if not is_useful:
        job.note(
            f"Layer {plan.layer} does not clearly help the model to predict the passages, as in an "
            "untrained model, so no group of its units is said to matter."
        )
    shares = dict.fromkeys(groups, settings.scored_share) | {"named": 1.0}
    tests = [
        _GroupTest(job, name, tuple(units), live, norms, is_useful, *scorers(shares[name]))
        for name, units in groups.items()
    ]
    for scorer in dict.fromkeys(test.whole for test in tests):
        together = [each for t in tests if t.whole is scorer for each in (*t.readings, *t.fresh)]
        scorer.read(together, "Ablating the groups")
    for test in tests:
        test.rank()
    if not tests[0].whole.having("final"):
        job.note("The passages hold no full stop after a known token, so there is no final token.")
    about = AblationSummary(
        layer=plan.layer,
        passages=len(passages),
        passage_tokens=passages.shape[1],
        groups=groups,
        dead=dead.sum(),
        model_gain=model_gain,
        layer_gain=layer_gain,
        held_at=job.held_at,
        ranking_passages=len(tenth),
        ranking_tokens=tenth.shape[1],
    )
    job.record(about)
    tests.sort(key=lambda test: test.name)
    parts = [(test, tokens) for test in tests for tokens in SCORED if test.whole.having(tokens)]
    return {
        ABLATION: [test.row(tokens) for test, tokens in parts],
        ABLATION_DRAWS: [row for test, tokens in parts for row in test.draws(tokens)],
        PASSAGES: [model.vocabulary.decode(passage) for passage in passages],
    }


class _GroupTest:
    """One group: its effect on the `whole` passages, and its ranks on a `part` of them.

    It is compared with groups of as many `live` units as it has.
    """

    def __init__(
        self,
        job: Job,
        name: str,
        units: Group,
        live: NDArray[np.int64],
        norms: Norms | None,
        is_useful: bool,
        whole: Scorer,
        part: Scorer,
    ) -> None:
        self.name, self.whole, self._part = name, whole, part
        self._units, self._norms, self._layer = units, norms, job.plan.layer
        settings, count = job.plan.settings_of(AblationSettings), len(whole.passages)
        self.readings = [(passage, units) for passage in range(count)]
        self._is_useful, self._is_close = is_useful, False
        self._fixed: list[Group] = []
        self._matched: list[Group] = []
        self._spare: list[Group] = []
        places = tuple(np.flatnonzero(np.isin(live, units)).tolist())  # among the live units

        def as_units(groups: Sequence[Group]) -> list[Group]:
            return [tuple(live[list(group)].tolist()) for group in groups]

        fresh = other_groups(places, len(live), count, job.rng(f"random {name}")) if places else []
        self.fresh = list(enumerate(as_units(fresh)))
        if not fresh:
            why = "is over half of its layer's live units" if places else "has only dead units"
            job.note(f"The group `{name}` {why}, so it has no random baseline.")
            return
        rng = job.rng(f"groups of {len(places)}")  # so groups of one size share their readings
        self._fixed = as_units(random_groups(len(places), len(live), settings.random_groups, rng))
        if norms is not None and (first := settings.matched_groups):
            most = max(first, VERDICT_GROUPS)
            drawn = matched_groups(places, norms[live], most, job.rng(f"matched {name}"))
            self._match = lambda count: match_of(places, drawn[:count], norms[live])
            self._matched, self._is_close = as_units(drawn[:first]), self._match(most).is_close
            self._spare = as_units(drawn[first:]) if first >= ROUND and self._is_close else []

    def rank(self) -> None:
        """Further matched groups are read only for as long as they can change a verdict."""
        self._read([self._units, *self._fixed, *self._matched])
        kinds = [tokens for tokens in SCORED if self._part.having(tokens)]
        while self._spare and any(
            self._among_matched(k)["matched_verdict"] == INCONCLUSIVE for k in kinds
        ):
            self._matched, self._spare = self._matched + self._spare[:ROUND], self._spare[ROUND:]
            self._read(self._matched)

    def row(self, tokens: str) -> dict[str, Any]:
        change, fresh = (self._by_passage(r, tokens)[1].T for r in (self.readings, self.fresh))

        def interval(values: Any, mean: str, prefix: str) -> dict[str, float]:
            names = (mean, f"{prefix}ci_low", f"{prefix}ci_high")
            return dict(zip(names, estimate(values), strict=True))

        ranked = [self._units] if self._fixed or self._matched else []
        return {
            "group": self.name,
            "tokens": tokens,
            **interval(change[0], "delta_p", ""),
            **interval(change[1], "delta_log_p", "log_"),
            "layer": self._layer,
            "size": len(self._units),
            "passages": change.shape[1],
            "scored_tokens": self.whole.scored(tokens),
            "outgoing_norm": self._norm(self._units),
            **interval(fresh[0], "random_delta_p", "random_"),
            "random_delta_log_p": estimate(fresh[1]).mean,
            **contrast(change[0], fresh[0])._asdict(),
            "matched_passages": len(self._part.having(tokens)) if ranked else 0,
            "subset_delta_p": estimate(self._effects(ranked, tokens)[:, 0]).mean,
            **self._among_random(tokens),
            **self._among_matched(tokens),
        }

    def draws(self, tokens: str) -> Iterator[dict[str, Any]]:
        kinds = {
            "group": self._by_passage(self.readings, tokens),
            "random": self._by_passage(self.fresh, tokens),
            "matched": (list(enumerate(self._matched)), self._effects(self._matched, tokens)),
            "fixed": (list(enumerate(self._fixed)), self._effects(self._fixed, tokens)),
        }
        for kind, (numbered, changes) in kinds.items():
            for (draw, units), (delta_p, delta_log_p) in zip(numbered, changes, strict=False):
                yield {
                    "group": self.name,
                    "tokens": tokens,
                    "kind": kind,
                    "draw": draw,
                    "delta_p": delta_p,
                    "delta_log_p": delta_log_p,
                    "units": " ".join(map(str, units)),
                    "outgoing_norm": self._norm(units),
                }

    def _among_random(self, tokens: str) -> dict[str, Any]:
        groups, rank, mean = self._standing(self._fixed, tokens)
        return {
            "fixed_groups": groups,
            "fixed_delta_p": mean,
            "fixed_rank": rank,
            "fixed_p": rank / (groups + 1),
            "verdict": verdict(rank, groups, "random", self._harms(tokens, self.fresh)),
        }

    def _among_matched(self, tokens: str) -> dict[str, Any]:
        groups, rank, mean = self._standing(self._matched, tokens)
        ratio, gap, overlap = self._match(len(self._matched))[:3] if groups else [np.nan] * 3
        is_close = bool(groups) and self._is_close
        judged = verdict(rank, groups, "matched", self._harms(tokens)) if is_close else INCONCLUSIVE
        return {
            "matched_groups": groups,
            "matched_delta_p": mean,
            "rank": rank,
            "rank_p": rank / (groups + 1),
            "norm_ratio": ratio,
            "norm_gap": gap,
            "overlap": overlap,
            "is_matched": is_close,
            "matched_verdict": judged,
        }

    def _harms(self, tokens: str, baseline: Sequence[Reading] = ()) -> bool:
        """Whether, on all passages, the group does harm, and more than the `baseline` does."""
        change, usual = (
            self._by_passage(each, tokens)[1][:, 0] for each in (self.readings, baseline)
        )
        return self._is_useful and bool(change.sum() < min(0, usual.sum()))

    def _standing(self, groups: Sequence[Group], tokens: str) -> tuple[int, float, float]:
        """How many `groups` have an effect, the group's rank among them, and their mean effect."""
        if not len(theirs := self._effects(groups, tokens)[:, 0]):
            return 0, np.nan, np.nan
        effect = self._effects([self._units], tokens)[0, 0]
        return len(theirs), 1 + (theirs <= effect).sum(), theirs.mean()

    def _read(self, groups: Sequence[Group]) -> None:
        readings = ((n, units) for n in range(len(self._part.passages)) for units in groups)
        self._part.read(readings, f"Ranking the {self.name} group")

    def _effects(self, groups: Sequence[Group], tokens: str) -> Any:
        """Each group's mean changes over the ranking passages: (groups, 2), or no rows."""
        passages = self._part.having(tokens)
        changes = [self._part.changes([(n, units) for n in passages], tokens) for units in groups]
        return np.array([each.mean(0) for each in changes if passages]).reshape(-1, 2)

    def _by_passage(self, readings: Sequence[Reading], tokens: str) -> tuple[list[Reading], Any]:
        having = set(self.whole.having(tokens))
        some = [reading for reading in readings if reading[0] in having]
        return some, self.whole.changes(some, tokens)

    def _norm(self, units: Group) -> float:
        return np.nan if self._norms is None else float(self._norms[list(units)].mean())


def stages(job: Job) -> Iterator[Stage]:
    has_roles = any(stage.name == "connectivity" for stage in job.stages)
    if has_roles or job.plan.settings_of(AblationSettings).ablate:
        yield Ablation()
