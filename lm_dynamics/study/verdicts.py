"""The papers' claims and our questions, from each run's statistics to verdicts over seeds."""

from collections.abc import Mapping
from math import isfinite, nan
from typing import Any

import numpy as np
import pandas as pd

from lm_dynamics.core.results import Tables
from lm_dynamics.core.tables import Files
from lm_dynamics.measures.statistics import correlate, estimate, estimate_difference
from lm_dynamics.pipeline.claims import (
    INCONCLUSIVE,
    NGRAM,
    NOT_MEASURED,
    NOT_TESTABLE,
    PRETRAINED,
    SUPPORTED,
    ClaimPart,
    Gate,
    jointly,
    kind_of,
    seeds_to_settle,
)
from lm_dynamics.study import questions, tables
from lm_dynamics.study.questions import DECLARED, QUESTIONS

CLAIMS = {
    "S1": "Gradient concentration correlates with word frequency, and rises over training",
    "S2": "That correlation levels off early for closed classes, and keeps rising for open ones",
    "S3": "Similarity to the POS tagger comes first, peaks before the rate is cut, and slips",
    "S4": "Similarity to the topic tagger keeps rising",
    "C1": "Higher layers converge more slowly",
    "C2": "Long timescales are sparse",
    "C3": "Timescales hold across texts and split points",
    "C4": "A full stop resets context",
    "C5": "Shuffled context gives much the same timescales, but for a few long units",
    "C6": "Slower units project more, and the most projecting unit targets slower ones",
    "C7": "A dense core of slower units lies at the map's edge, and integrators at its centre",
    "C8": "Ablating controllers hurts all tokens, and ablating integrators the final ones",
    "C9": "A GRU is like the LSTM but for more short units, no C6, and a mixed core",
}
_PARTS = [each for each in (*DECLARED, *questions.PARTS) if isinstance(each, ClaimPart)]
PARTS = {
    part.name: part
    for claim in CLAIMS | QUESTIONS
    for part in (_PARTS if claim in CLAIMS else sorted(_PARTS, key=lambda part: part.name))
    if part.claim == claim
}
# The order of gates.csv. Any other gate follows these.
_FIRST = (NGRAM.name, "gate-cut", "gate-topic", "gate-long", "gate-simple", "gate-distractor")
_GATES = {each.name: each for each in (NGRAM, *DECLARED) if isinstance(each, Gate)}
GATES = {name: _GATES[name] for name in (*_FIRST, *_GATES) if name in _GATES}
FEWEST_SEEDS, ONSET, _FEWEST_ITEMS = 3, "onset", 30
_SETTLE = "seeds_to_settle"
SENTENCE_SEEDS = "seeds vary the sentences, not the model"
_UNMEASURED = {"verdict": NOT_MEASURED, "model": "", "seeds": 0, "reason": ""}
_UNCHECKED = "unchecked"  # in place of a gate: the weights were not scored against an n-gram model


def run_statistics(run: Tables, with_onsets: bool = False) -> pd.DataFrame:
    """A row of statistics.csv for each part and gate that this folder speaks to.

    The part `ONSET` has each followed measure's step as its value, and its tokens as the control.
    """
    kind = kind_of(run)
    reached = {name: pair for name, gate in GATES.items() if (pair := gate.measure(run))}
    unmet = [name for name, pair in reached.items() if not GATES[name].is_met(run, pair)]

    def first_unmet(part: ClaimPart) -> str:
        gates = part.gates if part.is_check else (NGRAM.name, *part.gates)
        unchecked = NGRAM.name in gates and NGRAM.name not in reached and kind != PRETRAINED
        return next((name for name in gates if name in unmet), _UNCHECKED * unchecked)

    rows: list[tuple[Any, ...]] = []
    for part in (p for p in PARTS.values() if p.is_about(kind) and GATES.keys() >= set(p.gates)):
        if pair := part.measure(run):
            rows.append((part.name, *pair, part.z(run), first_unmet(part), ""))
        elif part.profile and (profile := part.profile(run)) is not None:
            short = first_unmet(part)
            rows += [(part.name, value, nan, None, short, item) for item, value in profile.items()]
    rows += [(name, *pair, None, name * (name in unmet), "") for name, pair in reached.items()]
    for each in questions.FOLLOWED if with_onsets else ():
        if questions.from_the_start(run, each.curve(run)):
            step = nan if each.gate in unmet else each.onset(run)
            rows.append((ONSET, step, run.in_tokens(step), None, "", each.name))
    table = pd.DataFrame(rows, columns=["part", "value", "control", "z", "unmet", "item"])
    table.insert(0, "kind", kind)
    return table.astype(dict.fromkeys(["value", "control", "z"], float))


def judge(statistics: pd.DataFrame, lstm_of: Mapping[str, str]) -> Files:
    """`statistics` is `run_statistics` of one run for each seed, with a `model` column.

    `lstm_of` names, for any other model, the plain LSTM that is otherwise the same.
    """
    statistics = statistics.fillna({"unmet": ""})
    is_gate = statistics["part"].isin(list(GATES))
    of_parts = statistics[statistics["part"].isin(list(PARTS))]
    seeds = dict(iter(of_parts.groupby(["part", "model"], sort=False)))
    by_rule = {}
    for (name, model), runs in seeds.items():
        part = PARTS[str(name)]
        lstm = seeds.get((part.against_lstm, lstm_of.get(str(model))))
        if lstm is not None and part.profile:
            by_rule[name, model] = _row(part, _correlated(runs, lstm), None)
        elif lstm is not None or not part.against_lstm:
            by_rule[name, model] = _row(part, runs, lstm)
    rows = []
    for part in PARTS.values():
        keys = [key for key in by_rule if key[0] == part.name]
        measured = [_with_caveat(_at_most(part, by_rule[key], by_rule), seeds[key]) for key in keys]
        rows += measured or [_described(part, "") | _UNMEASURED]
    table = pd.DataFrame(rows, columns=[*tables.CLAIMS.names, _SETTLE])
    checks = table["part"].map(lambda name: PARTS[name].is_check)
    asked, measured_rows = table["claim"].isin(list(QUESTIONS)), table["verdict"] != NOT_MEASURED
    judged = {
        tables.CLAIMS.file: table[~checks & ~asked],
        tables.CHECKS.file: table[checks & measured_rows],
        tables.QUESTIONS.file: table[~checks & asked & measured_rows],
        tables.GATES.file: _gate_table(statistics[is_gate]),
    }
    return {name: each.reset_index(drop=True) for name, each in judged.items()}


def _gate_table(statistics: pd.DataFrame) -> pd.DataFrame:
    rows = [
        {"model": model, "gate": name, "asks": gate.asks, "control": runs["control"].mean()}
        | {"value": runs["value"].mean(), "low": runs["value"].min(), "high": runs["value"].max()}
        | {"seeds": len(runs), "reached": int((runs["unmet"] == "").sum())}
        for name, gate in GATES.items()
        for model, runs in statistics[statistics["part"] == name].groupby("model", sort=False)
    ]
    return pd.DataFrame(rows, columns=tables.GATES.names)


def judge_alone(files: Files) -> Files:
    """One folder's statistics beside the published values. One seed carries no verdict."""
    return judge(run_statistics(Tables(files)).assign(model=""), {})


def _described(part: ClaimPart, kind: str) -> dict[str, Any]:
    published, kind = part.published, kind or next(iter(part.kinds), "")
    return {
        "claim": part.claim,
        "part": part.name,
        "statistic": part.statistic,
        "published": published if isinstance(published, str) else published.get(kind, ""),
        "rule": str(part.rule),
        "control_is": part.control,
    }


def _correlated(runs: pd.DataFrame, lstm: pd.DataFrame) -> pd.DataFrame:
    """A row for each pair of runs, with their items' rank correlation, against two LSTMs'.

    No run is in two pairs. Each meets the LSTM's next seed, since one seed may give one order of
    the text.
    """
    ours, theirs = (
        [run.set_index("item") for _, run in rows.groupby(rows.groupby("item").cumcount())]
        for rows in (runs, lstm)
    )

    def rho(first: pd.DataFrame, second: pd.DataFrame) -> float:
        both = correlate(first["value"], second["value"].reindex(first.index))
        return both.spearman if both.n >= _FEWEST_ITEMS and first is not second else nan

    pairs = [
        run.iloc[0].to_dict()
        | {"value": rho(run, partner), "control": rho(same_seed, partner)}
        | {"unmet": run["unmet"].iloc[0] or partner["unmet"].iloc[0]}
        for run, same_seed, partner in zip(ours, theirs, [*theirs[1:], theirs[0]], strict=False)
    ]
    return pd.DataFrame(pairs)


def _row(part: ClaimPart, runs: pd.DataFrame, lstm: pd.DataFrame | None) -> dict[str, Any]:
    usable = runs.dropna(subset="value")
    interval, control = estimate(usable["value"]), usable["control"].mean()
    reason, short = _undecidable(part, runs), _untestable(part, pd.concat([runs, lstm]))
    deviations = [usable["value"].std()]
    if lstm is not None:
        deviations.append(lstm["value"].std())
        interval = estimate_difference(usable["value"], lstm["value"])
        control, reason = lstm["value"].mean(), reason or _undecidable(part, lstm)
    verdict = NOT_TESTABLE if short else INCONCLUSIVE if reason else part.rule(interval)
    needed = nan
    if verdict == INCONCLUSIVE and not reason and isfinite(interval.low):
        needed = seeds_to_settle(part.rule, interval.mean, deviations, len(usable) + 1)
    return _described(part, runs["kind"].iloc[0]) | {
        **dict(zip(("value", "ci_low", "ci_high"), interval, strict=True)),
        "control": control,
        "verdict": verdict,
        _SETTLE: np.ceil(needed * len(runs) / max(len(usable), 1)),  # some runs have no value
        "model": runs["model"].iloc[0],
        "seeds": len(usable),
        "reason": short or reason,
    }


def _with_caveat(row: dict[str, Any], runs: pd.DataFrame) -> dict[str, Any]:
    """A verdict that rests on less than usual says so."""
    if row["verdict"] in (INCONCLUSIVE, NOT_TESTABLE):
        return row
    caveats = [
        # Such a model is not trained here, so its seeds are those of its analyses.
        SENTENCE_SEEDS * (runs["kind"].iloc[0] == PRETRAINED),
        "not checked against an n-gram model" * bool((runs["unmet"] == _UNCHECKED).any()),
    ]
    return row | {"reason": "; ".join(filter(None, [row["reason"], *caveats]))}


def _untestable(part: ClaimPart, runs: pd.DataFrame) -> str:
    """The first gate that some seed has not reached. Dropping that seed would bias the rest."""
    for gate in (GATES[name] for name in (NGRAM.name, *part.gates)):
        if short := int((runs["unmet"] == gate.name).sum()):
            return f"it needs {gate.asks}, which {short} of {len(runs)} runs did not reach"
    return ""


def _undecidable(part: ClaimPart, runs: pd.DataFrame) -> str:
    """Why these seeds cannot carry a verdict, if they cannot."""
    usable = int(runs["value"].count())
    if runs["z"].nunique() > 1:
        return "the seeds differ in z: set analysis.z"
    if usable < len(runs) and (usable < FEWEST_SEEDS or usable <= len(runs) / 2):
        return f"{part.undefined} in {len(runs) - usable} of {len(runs)} runs"
    return f"a verdict needs {FEWEST_SEEDS} seeds" if usable < FEWEST_SEEDS else ""


def _at_most(part: ClaimPart, row: dict[str, Any], by_rule: Mapping[Any, Any]) -> dict[str, Any]:
    """`row`, whose verdict can be no better than those of the parts that it rests on."""
    for name in () if row["verdict"] == NOT_TESTABLE else part.rests_on:
        other = by_rule.get((name, row["model"]), _UNMEASURED)
        verdict = jointly([row["verdict"], other["verdict"]])
        needs = [r.get(_SETTLE, nan) for r in (row, other) if r["verdict"] != SUPPORTED]
        row = row | {_SETTLE: np.max(needs) if verdict == INCONCLUSIVE else nan}
        if verdict != row["verdict"]:
            row = row | {"verdict": verdict, "reason": f"{name} is {other['verdict']}"}
    return row
