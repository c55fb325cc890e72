"""The findings on what silencing a group of units costs, against random and matched groups."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from typing import Any

import pandas as pd

from lm_dynamics.analyses.ablation.figures import PLOTS, POINTS
from lm_dynamics.analyses.ablation.tables import ABLATION, GROUP_NAMES, SCORED, AblationSummary
from lm_dynamics.analyses.connectivity.report import UNLEARNED
from lm_dynamics.analyses.timescales.maps import has_learned
from lm_dynamics.core.findings import Finding, Lead
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Listing, Section
from lm_dynamics.measures.control_groups import INCONCLUSIVE, NO_HARM, VERDICT_GROUPS
from lm_dynamics.report.wording import (
    MISSING,
    capitalised,
    count,
    counted,
    known,
    listed,
    number,
    p_value,
    signed,
)

_Row = dict[Any, Any]  # of ablation.csv


def _points(value: float) -> str:
    return number(POINTS * value, "+.3g")


def _hurts(*verdicts: str) -> bool:
    return any(verdict.startswith("hurts") for verdict in verdicts)


def _order(row: _Row) -> tuple[bool, bool, float]:
    """What the user asked about comes first, then any positive result, then the nearest to one."""
    rank = next(filter(known, (row["fixed_rank"], row["rank"], inf)))
    return row["group"] != "named", not _hurts(row["verdict"], row["matched_verdict"]), rank


def findings(results: Tables) -> Iterator[Finding]:
    """The tests that do not open the page are also summed up there in one sentence."""
    about, rest = results.record(AblationSummary), dict[str, list[str]]()
    rows = sorted(results.rows(ABLATION, "delta_p").to_dict("records"), key=_order)
    for row in rows:
        hurts = _hurts(row["verdict"], row["matched_verdict"])
        clear, lead = hurts and has_learned(results), None
        if clear or row["group"] == "named":
            lead = Lead.NEEDED
        elif hurts or row is rows[0]:
            lead = Lead.USUAL
        else:
            rest.setdefault(GROUP_NAMES[row["group"]], []).append(SCORED[row["tokens"]])
        finding = _effect(row, about is not None and about.held_at == "mean")
        ranks = _among_random(row) + _among_matched(row) + UNLEARNED * (hurts and not clear)
        figure = "ablation_fixed" if known(row["fixed_rank"]) else "ablation_matched"
        sentence = finding.sentence + ranks
        yield replace(finding, sentence=sentence, clear=clear, lead=lead, figure=figure)
    if rest:
        tests = ", or for ".join(f"the {group} on {' or '.join(on)}" for group, on in rest.items())
        sentence, size = f"No unusual harm was shown for {tests}.", sum(map(len, rest.values()))
        yield Finding(sentence, "ordinary_tests", size, lead=Lead.USUAL)


def _effect(row: _Row, at_mean: bool) -> Finding:
    """Means that stand beside a rank are of the tokens that gave the rank."""
    scored = {"all": "the true token", "final": "a sentence's last token"}[row["tokens"]]
    group = counted(row["size"], GROUP_NAMES[row["group"]].removesuffix("s"))
    action = f"Holding the {group} at the mean" if at_mean else f"Silencing the {group}"
    change, usual, passages = row["delta_p"], row["random_delta_p"], row["passages"]
    where = counted(int(passages), "passage")
    if known(row["subset_delta_p"]):
        change, usual = row["subset_delta_p"], row["fixed_delta_p"]
        passages = row["matched_passages"]
        where = f"the {counted(int(passages), 'passage')} on which groups are ranked"
    against = f", against {_points(usual)} for the average random group" * known(usual)
    sentence = (
        f"{action} changes the probability of {scored} by {_points(change)} percentage points"
        f"{against} (in {where})."
    )
    measure = f"delta_p_{row['group']}_{row['tokens']}"
    return Finding(sentence, measure, change, control=usual, sample=passages)


def _standing(rank: Any, groups: int, kind: str) -> str:
    some = count(rank - 1) if rank > 1 else "none"
    return f"{some} of {counted(int(groups), 'group')} {kind} did as much harm"


def _among_random(row: _Row) -> str:
    if not known(rank := row["fixed_rank"]):
        return ""
    standing = _standing(rank, row["fixed_groups"], "of that size")
    if row["verdict"] == INCONCLUSIVE:
        return f" {capitalised(standing)}, but a verdict needs {VERDICT_GROUPS}."
    if row["verdict"] == NO_HARM:
        return f" {capitalised(standing)}, but the other controls show no clear harm."
    if _hurts(row["verdict"]):
        return f" That stands out: {standing}."
    return f" That is within the range of random groups: {standing}."


def _among_matched(row: _Row) -> str:
    is_ranked = known(row["fixed_rank"])
    if not known(row["rank"]):
        return "" if is_ranked else " No fixed groups were run, so this is inconclusive."
    standing = _standing(row["rank"], row["matched_groups"], "with weights as large")
    is_ordinary = is_ranked and row["verdict"].startswith("no ")
    if _hurts(row["matched_verdict"]):
        if is_ordinary:
            return f" For the size of its weights, though, the harm is unusual: {standing}."
        return f" The size of its weights does not explain it: {standing}."
    if is_ordinary or row["matched_verdict"] == NO_HARM:
        return ""  # there is no effect for the weights to explain
    if row["matched_verdict"] != INCONCLUSIVE:
        return f" The size of its weights may explain it: {standing}."
    if row["is_matched"]:
        return f" {capitalised(standing)}, but a verdict needs {VERDICT_GROUPS} (analysis=full)."
    return " The effect cannot be told apart from weight size: no other group matches it."


def _rank(rank: Any, groups: Any) -> str:
    return f"{count(rank)} of {count(groups + 1)}" if known(rank) else MISSING


def ablation_table(results: Tables) -> Listing:
    rows = [
        {
            "group": f"{GROUP_NAMES[row['group']]} ({row['size']})",
            "tokens": row["tokens"],
            "ΔP, points": _points(row["delta_p"]),
            "95% interval": f"{_points(row['ci_low'])} to {_points(row['ci_high'])}",
            "Δ log P": number(row["delta_log_p"], "+.3f"),
            "Cohen's d": signed(row["cohens_d"]),
            "t test": p_value(row["p"]) if known(row["p"]) else MISSING,
            "rank, random": _rank(row["fixed_rank"], row["fixed_groups"]),
            "verdict": row["verdict"] if known(row["fixed_rank"]) else MISSING,
            "rank, matched": _rank(row["rank"], row["matched_groups"]),
            "norm ratio": number(row["norm_ratio"]),
            "beyond weight size": row["matched_verdict"] if known(row["rank"]) else MISSING,
        }
        for row in results.rows(ABLATION, "delta_p").to_dict("records")
    ]
    cells = pd.DataFrame(rows)
    title = "Effects: d and the t test are against a fresh random group for each passage"
    return Listing(title, cells.loc[:, (cells != MISSING).any()])


def methods(results: Tables) -> Iterator[str]:
    if not (about := results.record(AblationSummary)) or (rows := results.rows(ABLATION)).empty:
        return
    groups = listed(f"the {GROUP_NAMES[group]}" for group in rows["group"].unique())
    fresh = ", beside a fresh random group for each passage" * any(rows["random_delta_p"].notna())
    yield (
        f"We held {groups} at {'the mean' if about.held_at == 'mean' else 'zero'} on "
        f"{counted(about.passages, 'passage')} of {count(about.passage_tokens)} tokens, and took "
        f"the change in the true token's probability{fresh} (Chien et al., 2021)."
    )
    share = results.config.get("analysis", {}).get("scored_share", 1)
    if share < 1 and list(about.groups) != ["named"]:
        yield (
            f"Every sentence-final token was scored, and a seeded {100 * share:g}% of the others"
            f"{' (all, for the named units)' * ('named' in about.groups)}."
        )
    controls = [
        f"{'up to ' * (rows[column].nunique() > 1)}{counted(int(most), noun)} {kind}"
        for column, noun, kind in (
            ("fixed_groups", "fixed random group", "of its size"),
            ("matched_groups", "group", "matched on outgoing weight norm"),
        )
        if (most := rows[column].max()) > 0
    ]
    if controls:
        passages = counted(int(rows["matched_passages"].max()), "passage")
        yield (
            f"On {passages} of {count(about.ranking_tokens)} "
            f"tokens, each group's harm was ranked among {', and among '.join(controls)} "
            "(one-sided, at p ≤ 0.05, uncorrected). A group was said to matter only if it also did "
            "harm over all passages, in a layer that improved the model's predictions."
        )


SECTIONS = [
    Section(
        "Ablation",
        PLOTS,
        findings,
        [ablation_table],
        question="Does any group of units matter more than others?",
        methods=methods,
        references=[
            "Chien, Zhang and Honey (2021). Mapping the Timescale Organization of Neural Language "
            "Models. arXiv:2012.06717."
        ],
        absent="No units were ablated.",
    )
]
