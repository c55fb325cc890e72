"""What a model loses without a group of units, beside what it loses without random ones."""

import logging
from collections.abc import Iterator, Mapping
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from lm_dynamics.analysis.passages import Passages
from lm_dynamics.analysis.pipeline import Given, Job, Stage
from lm_dynamics.analysis.plan import Plan
from lm_dynamics.analysis.timescales.curves import calibrate
from lm_dynamics.analysis.timescales.cuts import FULL_STOPS
from lm_dynamics.measures.statistics import (
    ALPHA,
    VERDICT_GROUPS,
    contrast,
    estimate,
    match_achieved,
    matched_groups,
    random_groups,
    rank_p,
)
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.protocol import Site
from lm_dynamics.store import outputs
from lm_dynamics.text.subwords import SubwordTokenizer

log = logging.getLogger(__name__)

Norms = NDArray[np.float64] | None

_SLOWEST = 10  # as many units as there are integrators at most
_CLOSE_MATCH = 0.25  # standard deviations of the layer's norms
_CHANGES = ["delta_p", "delta_log_p"]


class _Run(NamedTuple):
    group: str
    kind: str
    draw: int
    passage: int
    units: list[int]


class Ablation(Stage):
    """Silences each group that connectivity found in the studied layer, and the one named."""

    needs = ("readout",)
    gives = (outputs.ABLATION, outputs.ABLATION_DRAWS, outputs.PASSAGES)

    def prepare(self, job: Job) -> None:
        settings, material = job.plan.settings, job.material
        source = settings.ablation_text
        text = material.text if source is None else material.read(source)
        self._passages = text.passages(settings.passages, settings.passage_tokens, "passages")

    def run(self, job: Job) -> Given:
        settings, groups, passages = job.plan.settings, _groups(job), self._passages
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
            sizes = {"passages": count, "passage_tokens": length}
            job.summary["ablation"] = {"layer": job.plan.layer, **sizes, "groups": groups}
            job.summary["ablation"]["held_at"] = _held_at(job)
            with job.timed("ablation"):
                return _ablate(job, groups, passages)
        return {}


def _groups(job: Job) -> dict[str, list[int]]:
    settings, groups = job.plan.settings, {}
    if roles := job.summary.get("connectivity"):
        groups = {"controller": roles["controllers"], "integrator": roles["integrators"]}
        groups["slowest"] = roles["slowest"]
    elif settings.enabled and settings.connectivity:  # asked for, but the model has none
        units = job.tables[outputs.UNITS.file].query(f"layer == {job.plan.layer}")
        groups["slowest"] = sorted(units.loc[units["slow_rank"] <= _SLOWEST, "unit"].tolist())
    groups["named"] = sorted(set(settings.ablate))
    return {name: units for name, units in groups.items() if units}


def _held_at(job: Job) -> str:
    return job.plan.settings.ablate_to or job.model.network.ablates_to


def _held_values(job: Job, site: Site) -> torch.Tensor:
    """The value that each unit of `site` is held at while it is ablated."""
    network, text = job.model.network, job.material.text
    if _held_at(job) == "zero":
        return torch.zeros(network.sites[site], device=network.device)
    if site.name == job.plan.state and (mapped := job.tables.get(outputs.CURVES.file)):
        return torch.from_numpy(mapped[f"mean_{site.layer}"]).to(network.device)
    return calibrate(network, text.sample, text.warmup, site.name).mean[site]


def _ablate(job: Job, groups: Mapping[str, list[int]], passages: Passages) -> Given:
    model, plan, count = job.model, job.plan, len(passages)
    site = model.network.ablated_site(Site(plan.layer, plan.state))
    width, norms = model.network.sites[site], model.network.outgoing_norms(plan.layer)
    if norms is None:
        job.note(
            "The model has no outgoing weights to match groups on, so ablation has no verdict."
        )
    runs = [run for item in groups.items() for run in _runs(*item, width, norms, count, plan)]
    rows = [*passages, *(passages[run.passage] for run in runs)]
    silenced = [{plan.layer: list[int]()}] * count + [{plan.layer: run.units} for run in runs]
    held = {site: _held_values(job, site)}
    scores = model.network.score(rows, None, job.material.text.warmup, silenced, held)
    intact, ablated = np.split(scores[:, 1:].cpu().numpy(), [count])
    changes = _changes(pd.DataFrame(runs), intact, ablated, _scored(model, passages))
    if not (changes["tokens"] == "final").any():
        job.note("The passages hold no full stop after a known token, so there is no final token.")
    elif model.codec.by_character and model.tokenizer.spaces == "between_words":
        job.note(
            "This model reads a space before every full stop, so the final tokens are mostly "
            "those spaces: they test only whether it knows that the last word has ended."
        )
    parts = changes.groupby(["group", "tokens"], sort=False)
    return {
        outputs.ABLATION: [_row(part, norms, plan) for _, part in parts],
        outputs.ABLATION_DRAWS: _draws(changes),
        outputs.PASSAGES: [model.vocabulary.decode(passage) for passage in passages],
    }


def _runs(
    name: str, units: list[int], width: int, norms: Norms, passages: int, plan: Plan
) -> Iterator[_Run]:
    fresh = random_groups(units, width, passages, plan.rng(f"random {name}"))
    if not fresh:
        plan.note(f"The group `{name}` is over half of its layer, so it has no random baseline.")
    yield from (_Run(name, "group", n, n, units) for n in range(passages))
    yield from (_Run(name, "random", n, n, drawn) for n, drawn in enumerate(fresh))
    if norms is not None:
        rng = plan.rng(f"matched {name}")
        for draw, drawn in enumerate(
            matched_groups(units, norms, plan.settings.matched_groups, rng)
        ):
            yield from (_Run(name, "matched", draw, n, drawn) for n in range(ceil(passages / 10)))


def _scored(model: LanguageModel, passages: Passages) -> dict[str, NDArray[np.bool_]]:
    """Which tokens after the first count as `all` and as `final`: (passages, time - 1)."""
    vocabulary = model.vocabulary
    known = passages[:, 1:] != vocabulary.unknown_id
    before_stop = np.zeros_like(known)
    before_stop[:, :-1] = np.isin(passages[:, 2:], _full_stops(model, np.unique(passages)))
    return {"all": known, "final": known & before_stop}


def _full_stops(model: LanguageModel, ids: NDArray[np.int64]) -> NDArray[np.int64]:
    """A subword may hold a full stop and what follows it, such as a closing quotation mark."""
    if not isinstance(tokenizer := model.tokenizer, SubwordTokenizer):
        return model.vocabulary.find(FULL_STOPS)
    texts = [tokenizer.detokenize([token]).lstrip(" ") for token in model.vocabulary.decode(ids)]
    return ids[[text[:1] in FULL_STOPS and text[1:2] not in FULL_STOPS for text in texts]]


def _changes(
    runs: pd.DataFrame,
    intact: NDArray[np.float32],
    ablated: NDArray[np.float32],
    scored: Mapping[str, NDArray[np.bool_]],
) -> pd.DataFrame:
    """A row for each run and each kind of token that its passage has."""
    passage = runs["passage"].to_numpy()
    before, after = intact[passage].astype(np.float64), ablated.astype(np.float64)
    by_token = {"delta_p": np.exp(after) - np.exp(before), "delta_log_p": after - before}
    tables = []
    for tokens, mask in scored.items():
        some = mask[passage].any(1)
        means = {k: v[some].mean(1, where=mask[passage[some]]) for k, v in by_token.items()}
        tables.append(runs[some].assign(tokens=tokens, **means))
    return pd.concat(tables).sort_values("group", kind="stable")


def _draws(changes: pd.DataFrame) -> pd.DataFrame:
    spelled = changes.assign(units=[" ".join(map(str, units)) for units in changes["units"]])
    keys = ["group", "tokens", "kind", "draw", "units"]
    return spelled.groupby(keys, sort=False)[_CHANGES].mean().reset_index()


def _row(changes: pd.DataFrame, norms: Norms, plan: Plan) -> dict[str, Any]:
    """One group on one kind of token."""
    own, fresh, fixed = (changes[changes["kind"] == k] for k in ("group", "random", "matched"))
    first = own.iloc[0]

    def interval(values: "pd.Series[float]", mean: str, prefix: str) -> dict[str, float]:
        names = (mean, f"{prefix}ci_low", f"{prefix}ci_high")
        return dict(zip(names, estimate(values), strict=True))

    return {
        "group": first["group"],
        "tokens": first["tokens"],
        **interval(own["delta_p"], "delta_p", ""),
        **interval(own["delta_log_p"], "delta_log_p", "log_"),
        "layer": plan.layer,
        "size": len(first["units"]),
        "passages": len(own),
        **interval(fresh["delta_p"], "random_delta_p", "random_"),
        "random_delta_log_p": fresh["delta_log_p"].mean(),
        **contrast(own["delta_p"], fresh["delta_p"])._asdict(),
        **_among_matched(own, fixed, norms),
    }


def _among_matched(own: pd.DataFrame, fixed: pd.DataFrame, norms: Norms) -> dict[str, Any]:
    subset = own[own["passage"].isin(fixed["passage"])]
    effect, theirs = subset["delta_p"].mean(), fixed.groupby("draw")["delta_p"].mean()
    rank = p = ratio = gap = np.nan
    if len(theirs) and norms is not None:
        rank, p = 1 + (theirs <= effect).sum(), rank_p(-effect, -theirs)
        drawn = fixed.drop_duplicates("draw")["units"].tolist()
        ratio, gap = match_achieved(own["units"].iloc[0], drawn, norms)
    return {
        "matched_groups": len(theirs),
        "matched_passages": len(subset),
        "subset_delta_p": effect,
        "matched_delta_p": theirs.mean(),
        "rank": rank,
        "rank_p": p,
        "norm_ratio": ratio,
        "norm_gap": gap,
        "verdict": verdict(len(theirs), gap, p),
    }


def verdict(groups: int, norm_gap: float, p: float) -> str:
    if groups < VERDICT_GROUPS or norm_gap > _CLOSE_MATCH:
        return "inconclusive"
    return "hurts more than matched groups" if p <= ALPHA else "no more than matched groups"
