"""What a model loses without a group of units, beside what it loses without random ones."""

from collections.abc import Iterator, Mapping
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lm_dynamics.analysis.baselines import match_achieved, matched_groups, random_groups
from lm_dynamics.analysis.calibration import warmed_up
from lm_dynamics.analysis.connectivity import gate_weights
from lm_dynamics.analysis.pairs import FULL_STOPS
from lm_dynamics.analysis.passages import Ids
from lm_dynamics.analysis.plan import Plan
from lm_dynamics.analysis.silencing import Silenced, silenced_log_probabilities
from lm_dynamics.measures.statistics import ALPHA, VERDICT_GROUPS, contrast, estimate, rank_p
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.store.tables import Tables

_CLOSE_MATCH = 0.25  # standard deviations of the layer's norms
_CHANGES = ["delta_p", "delta_log_p"]


class _Run(NamedTuple):
    group: str
    kind: str
    draw: int
    passage: int
    units: list[int]


def ablate(
    model: LanguageModel, groups: Mapping[str, list[int]], warmup: Ids, passages: Ids, plan: Plan
) -> Tables:
    """ablation.csv, ablation_draws.csv and passages.jsonl, for groups of the studied layer."""
    network, count = model.network, len(passages)
    norms = np.linalg.norm(gate_weights(network.cells[plan.layer]), axis=(0, 1))
    runs = [run for item in groups.items() for run in _runs(*item, norms, count, plan)]
    intact: list[Silenced] = [(n, []) for n in range(count)]
    silenced = intact + [(run.passage, run.units) for run in runs]
    start = warmed_up(network, warmup)
    scores = silenced_log_probabilities(network, start, passages, plan.layer, silenced)
    changes = _changes(pd.DataFrame(runs), scores[:count], scores[count:], _scored(model, passages))
    if not (changes["tokens"] == "final").any():
        plan.note("The passages hold no full stop after a known token, so there is no final token.")
    elif model.tokenizer.level == "char" and model.tokenizer.spaces == "between_words":
        plan.note(
            "This model reads a space before every full stop, so the final tokens are mostly "
            "those spaces: they test only whether it knows that the last word has ended."
        )
    parts = changes.groupby(["group", "tokens"], sort=False)
    rows = [_row(part, norms, plan) for _, part in parts]
    return {
        "ablation.csv": pd.DataFrame(rows),
        "ablation_draws.csv": _draws(changes),
        "passages.jsonl": [model.vocabulary.decode(passage) for passage in passages],
    }


def _runs(
    name: str, units: list[int], norms: NDArray[np.float64], passages: int, plan: Plan
) -> Iterator[_Run]:
    fresh = random_groups(units, len(norms), passages, plan.rng(f"random {name}"))
    fixed = matched_groups(units, norms, plan.settings.matched_groups, plan.rng(f"matched {name}"))
    if not fresh:
        plan.note(f"The group `{name}` is over half of its layer, so it has no random baseline.")
    yield from (_Run(name, "group", n, n, units) for n in range(passages))
    yield from (_Run(name, "random", n, n, drawn) for n, drawn in enumerate(fresh))
    for draw, drawn in enumerate(fixed):
        yield from (_Run(name, "matched", draw, n, drawn) for n in range(ceil(passages / 10)))


def _scored(model: LanguageModel, passages: Ids) -> dict[str, NDArray[np.bool_]]:
    """Which tokens after the first count as `all` and as `final`: (passages, time - 1)."""
    vocabulary = model.vocabulary
    known = passages[:, 1:] != vocabulary.unknown_id
    before_stop = np.zeros_like(known)
    before_stop[:, :-1] = np.isin(passages[:, 2:], vocabulary.find(FULL_STOPS))
    return {"all": known, "final": known & before_stop}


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
    keys = ["group", "tokens", "kind", "draw"]
    means = spelled.groupby([*keys, "units"], sort=False)[_CHANGES].mean().reset_index()
    return means[[*keys, *_CHANGES, "units"]]


def _row(changes: pd.DataFrame, norms: NDArray[np.float64], plan: Plan) -> dict[str, Any]:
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


def _among_matched(
    own: pd.DataFrame, fixed: pd.DataFrame, norms: NDArray[np.float64]
) -> dict[str, Any]:
    subset = own[own["passage"].isin(fixed["passage"])]
    effect, theirs = subset["delta_p"].mean(), fixed.groupby("draw")["delta_p"].mean()
    rank = p = ratio = gap = np.nan
    if len(theirs):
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
