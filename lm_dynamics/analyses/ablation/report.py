"""What silencing a group of units costs, against random and norm-matched groups."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_dynamics.analyses.ablation.tables import ABLATION, ABLATION_DRAWS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Listing, Section, plot
from lm_dynamics.measures.control_groups import INCONCLUSIVE, NO_HARM, VERDICT_GROUPS
from lm_dynamics.report import look
from lm_dynamics.report.wording import (
    MISSING,
    SCORED,
    ablated_name,
    capitalised,
    count,
    counted,
    known,
    number,
    p_value,
    signed,
)

POINTS = 100  # changes in probability are small, so they are shown in percentage points


def _by_tokens(results: Tables, column: str) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    """A panel, and its rows, for each kind of token that has a value in `column`."""
    kinds = results.distinct(ABLATION, "tokens", column)
    figure, axes = look.panels(len(kinds), size=(2.5, 1.7))
    tables = [results.rows(ABLATION, column, tokens=kind) for kind in kinds]
    for ax, kind, rows in zip(axes, kinds, tables, strict=True):
        names = [ablated_name(group).replace(" ", "\n") for group in rows["group"]]
        ax.set_xticks(np.arange(len(rows)), names)
        ax.set(title=capitalised(SCORED[kind]), ylabel="ΔP (percentage points)")
        ax.set_xlim(-0.6, len(rows) - 0.4)
        ax.yaxis.set_major_formatter(look.short)
        look.zero_line(ax)
    return figure, list(zip(axes, tables, strict=True))


def _is_held_at_mean(results: Tables) -> bool:
    return bool(results.fact("ablation", "held_at") == "mean")


def _remark(results: Tables) -> str:
    held = "A silenced unit is held at its mean over the text. " * _is_held_at_mean(results)
    if dead := results.fact("ablation", "dead"):
        held += f"No random group holds any of the layer's {counted(dead, 'dead unit')}. "
    if results.rows(ABLATION, "rank").empty and results.rows(ABLATION, "fixed_rank").empty:
        return f"{held}Almost any fixed group differs from this baseline, so there is no verdict."
    return f"{held}Almost any fixed group differs from this baseline, so judge by the ranks."


@plot(
    "Silencing each group",
    "The change in the true token's probability; below zero, the group was helping. Bars have 95% "
    "intervals over passages.",
    remark=_remark,
)
def ablation(results: Tables) -> Figure | None:
    if results.rows(ABLATION, "delta_p").empty:
        return None
    figure, drawn = _by_tokens(results, "delta_p")
    for ax, rows in drawn:
        for prefix, offset, shade, label in (
            ("", -0.19, look.RED, "the group"),
            ("random_", 0.19, look.GREY, "a fresh random group for each passage"),
        ):
            x = np.arange(len(rows)) + offset
            mean, low, high = (POINTS * rows[prefix + c] for c in ("delta_p", "ci_low", "ci_high"))
            ax.bar(x, mean, 0.36, color=shade, label=label)
            ax.vlines(x, low, high, color=look.INK, linewidth=1)
    return look.with_legend(figure)


def _ranked(results: Tables, kind: str, rank: str, label: str) -> Figure | None:
    if results.rows(ABLATION, rank).empty:
        return None
    figure, drawn = _by_tokens(results, rank)
    for ax, rows in drawn:
        for x, row in enumerate(rows.to_dict("records")):
            where = {"group": row["group"], "tokens": row["tokens"], "kind": kind}
            if not (draws := results.rows(ABLATION_DRAWS, "delta_p", **where)).empty:
                spread, y = x + np.linspace(-0.22, 0.22, len(draws)), POINTS * draws["delta_p"]
                ax.plot(spread, y, "o", color=look.GREY, ms=2.6, mew=0, label=label)
            ax.plot(x, POINTS * row["subset_delta_p"], "D", color=look.RED, ms=5, label="the group")
    return look.with_legend(figure)


@plot(
    "Against random groups of the same size",
    "ΔP is the change in the true token's probability, so lower is more harm. A group stands out "
    "if at most 4 of 99 grey dots lie below it. All are scored on the same tokens of a tenth of "
    "the passages, so the diamond can differ from the group's mean over all of them.",
)
def ablation_fixed(results: Tables) -> Figure | None:
    return _ranked(results, "fixed", "fixed_rank", "random groups")


@plot(
    "Against groups with weights as large",
    "Each grey dot is a fixed random group matched on outgoing weight norm. A group matters "
    "beyond the size of its weights only if it lies below nearly all the dots.",
)
def ablation_matched(results: Tables) -> Figure | None:
    return _ranked(results, "matched", "rank", "matched groups")


@plot(
    "Effect against the size of the weights",
    "Every group that was ranked. A diamond that continues the trend of the dots does only "
    "as much harm as the size of its weights would suggest.",
)
def ablation_by_norm(results: Tables) -> Figure | None:
    rows = results.rows(ABLATION, "outgoing_norm", "subset_delta_p")
    if rows.empty:
        return None
    kinds = results.distinct(ABLATION, "tokens", "subset_delta_p")
    groups = results.distinct(ABLATION, "group", "subset_delta_p")
    figure, axes = look.panels(len(kinds) * len(groups), columns=len(kinds), size=(2.5, 1.7))
    for ax, (group, tokens) in zip(axes, product(groups, kinds), strict=True):
        for kind, shade, label in (
            ("fixed", look.GREY, "random"),
            ("matched", look.BLUE, "matched"),
        ):
            draws = results.rows(
                ABLATION_DRAWS, "outgoing_norm", group=group, tokens=tokens, kind=kind
            )
            x, y = draws["outgoing_norm"], POINTS * draws["delta_p"]
            ax.plot(x, y, "o", color=shade, ms=2.6, mew=0, label=f"{label} groups")
        own = rows[(rows["group"] == group) & (rows["tokens"] == tokens)]
        x, y = own["outgoing_norm"], POINTS * own["subset_delta_p"]
        ax.plot(x, y, "D", color=look.RED, ms=5, label="the group")
        ax.set(title=f"{capitalised(ablated_name(group))}, {SCORED[tokens]}")
        ax.set(xlabel="Mean outgoing norm", ylabel="ΔP (percentage points)")
        ax.yaxis.set_major_formatter(look.short)
    return look.with_legend(figure)


def _points(value: float) -> str:
    return number(POINTS * value, "+.3g")


def _tests(results: Tables) -> list[dict[Any, Any]]:
    """What the user asked about comes first, then any positive result, then the nearest to one."""

    def order(row: dict[Any, Any]) -> tuple[bool, bool, Any]:
        rank = next(r for r in (row["fixed_rank"], row["rank"], np.inf) if known(r))
        return row["group"] != "named", not is_clear(row), rank

    return sorted(results.rows(ABLATION, "delta_p").to_dict("records"), key=order)


def notable(results: Tables) -> int:
    """How many of the first findings are positive, or about the units that the user named."""
    return sum(is_clear(row) or row["group"] == "named" for row in _tests(results))


def findings(results: Tables) -> list[str]:
    at_mean = _is_held_at_mean(results)
    return [
        _effect(row, at_mean) + _among_random(row) + _among_matched(row) for row in _tests(results)
    ]


def the_rest(results: Tables, said: int) -> list[str]:
    """Sums up the tests after the first `said`, none of which is positive."""
    rest: dict[str, list[str]] = {}
    for row in _tests(results)[said:]:
        rest.setdefault(ablated_name(row["group"]), []).append(SCORED[row["tokens"]])
    parts = [f"the {group} on {' or '.join(kinds)}" for group, kinds in rest.items()]
    return [f"No unusual harm was shown for {', or for '.join(parts)}."] if parts else []


def is_clear(row: dict[Any, Any], columns: Sequence[str] = ("verdict", "matched_verdict")) -> bool:
    """Whether the harm is clear against the groups that these verdicts are about."""
    return any(row[name].startswith("hurts") for name in columns)


def _effect(row: dict[Any, Any], at_mean: bool) -> str:
    """Means that stand beside a rank are of the tokens that gave the rank."""
    scored = {"all": "the true token", "final": "a sentence's last token"}[row["tokens"]]
    group = counted(row["size"], ablated_name(row["group"]).removesuffix("s"))
    action = f"Holding the {group} at the mean" if at_mean else f"Silencing the {group}"
    change, usual, where = (
        row["delta_p"],
        row["random_delta_p"],
        counted(int(row["passages"]), "passage"),
    )
    if known(row["subset_delta_p"]):
        change, usual = row["subset_delta_p"], row["fixed_delta_p"]
        where = f"the {counted(int(row['matched_passages']), 'passage')} on which groups are ranked"
    sentence = (
        f"{action} changes the probability of {scored} by {_points(change)} percentage points"
    )
    if known(usual):
        sentence += f", against {_points(usual)} for the average random group"
    return f"{sentence} (in {where})."


def _standing(rank: Any, groups: int, kind: str) -> str:
    some = count(rank - 1) if rank > 1 else "none"
    return f"{some} of {counted(int(groups), 'group')} {kind} did as much harm"


def _among_random(row: dict[Any, Any]) -> str:
    if not known(rank := row["fixed_rank"]):
        return ""
    standing = _standing(rank, row["fixed_groups"], "of that size")
    if row["verdict"] == INCONCLUSIVE:
        return f" {capitalised(standing)}, but a verdict needs {VERDICT_GROUPS}."
    if row["verdict"] == NO_HARM:
        return f" {capitalised(standing)}, but the other controls show no clear harm."
    if is_clear(row, ["verdict"]):
        return f" That stands out: {standing}."
    return f" That is within the range of random groups: {standing}."


def _among_matched(row: dict[Any, Any]) -> str:
    is_ranked = known(row["fixed_rank"])
    if not known(row["rank"]):
        return "" if is_ranked else " No fixed groups were run, so this is inconclusive."
    standing = _standing(row["rank"], row["matched_groups"], "with weights as large")
    is_ordinary = is_ranked and row["verdict"].startswith("no ")
    if is_clear(row, ["matched_verdict"]):
        if is_ordinary:
            return f" For the size of its weights, though, the harm is unusual: {standing}."
        return f" The size of its weights does not explain it: {standing}."
    if (
        is_ordinary or row["matched_verdict"] == NO_HARM
    ):  # there is no effect for the weights to explain
        return ""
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
            "group": f"{ablated_name(row['group'])} ({row['size']})",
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


SECTION = Section(
    "Ablation",
    [ablation, ablation_fixed, ablation_matched, ablation_by_norm],
    findings,
    [ablation_table],
    absent="No units were ablated.",
)
SECTIONS = [SECTION]
