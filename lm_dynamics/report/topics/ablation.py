"""What silencing a group of units costs, against random and norm-matched groups."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_dynamics.measures.statistics import VERDICT_GROUPS
from lm_dynamics.report import look
from lm_dynamics.report.page import Listing, Section, plot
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
from lm_dynamics.store.outputs import ABLATION, ABLATION_DRAWS
from lm_dynamics.store.results import Results

POINTS = 100  # changes in probability are small, so they are shown in percentage points


def _by_tokens(results: Results, column: str) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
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


def _is_held_at_mean(results: Results) -> bool:
    return bool(results.fact("ablation", "held_at") == "mean")


def _remark(results: Results) -> str:
    held = "A silenced unit is held at its mean over the text. " * _is_held_at_mean(results)
    if results.rows(ABLATION, "rank").empty:
        return f"{held}Almost any fixed group differs from this baseline, so there is no verdict."
    return f"{held}Almost any fixed group differs from this baseline, so judge by the next figure."


@plot(
    "Silencing each group",
    "The change in the true token's probability; below zero, the group was helping. Bars have 95% "
    "intervals over passages.",
    remark=_remark,
)
def ablation(results: Results) -> Figure | None:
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


@plot(
    "Against groups with weights as large",
    "Each grey dot is a fixed random group matched on outgoing weight norm. All are scored on the "
    "first tenth of the passages, so the diamond differs from the bar above. A group matters "
    "beyond the size of its weights only if it lies below nearly all the dots.",
)
def ablation_matched(results: Results) -> Figure | None:
    if results.rows(ABLATION, "rank").empty:
        return None
    figure, drawn = _by_tokens(results, "rank")
    for ax, rows in drawn:
        for x, row in enumerate(rows.to_dict("records")):
            where = {"group": row["group"], "tokens": row["tokens"], "kind": "matched"}
            if not (draws := results.rows(ABLATION_DRAWS, "delta_p", **where)).empty:
                spread, y = x + np.linspace(-0.22, 0.22, len(draws)), POINTS * draws["delta_p"]
                ax.plot(spread, y, "o", color=look.GREY, mew=0, label="matched groups")
            ax.plot(x, POINTS * row["subset_delta_p"], "D", color=look.RED, ms=5, label="the group")
    return look.with_legend(figure)


def _points(value: float) -> str:
    return number(POINTS * value, "+.3g")


def findings(results: Results) -> list[str]:
    rows = results.rows(ABLATION, "delta_p").to_dict("records")
    rows.sort(key=lambda row: row["group"] != "named")  # what the user asked about comes first
    return [_effect(row, _is_held_at_mean(results)) + _standing(row) for row in rows]


def _effect(row: dict[Any, Any], at_mean: bool) -> str:
    scored = {"all": "the true token", "final": "a sentence's last token"}[row["tokens"]]
    group = counted(row["size"], ablated_name(row["group"]).removesuffix("s"))
    action = f"Holding the {group} at the mean" if at_mean else f"Silencing the {group}"
    sentence = (
        f"{action} changes the "
        f"probability of {scored} by {_points(row['delta_p'])} percentage points"
    )
    if known(row["random_delta_p"]):
        sentence += f", against {_points(row['random_delta_p'])} for random groups"
    return sentence + "."


def _standing(row: dict[Any, Any]) -> str:
    if not known(row["rank"]):
        return " No groups with weights as large were run, so this is inconclusive."
    groups, verdict = int(row["matched_groups"]), row["verdict"]
    if verdict != "inconclusive":
        verdict = f"it {verdict if verdict.startswith('hurts') else 'hurts ' + verdict}"
    elif groups < VERDICT_GROUPS:
        verdict += f" (a verdict needs {VERDICT_GROUPS} groups: analysis=full)"
    else:
        verdict += " (their weights are not a close match)"
    return (
        f" Of {counted(groups, 'group')} matched on weight norm, {count(row['rank'] - 1)} did at "
        f"least as much harm: {verdict}."
    )


def ablation_table(results: Results) -> Listing:
    rows = [
        {
            "group": f"{ablated_name(row['group'])} ({row['size']})",
            "tokens": row["tokens"],
            "ΔP, points": _points(row["delta_p"]),
            "95% interval": f"{_points(row['ci_low'])} to {_points(row['ci_high'])}",
            "Δ log P": number(row["delta_log_p"], "+.3f"),
            "Cohen's d": signed(row["cohens_d"]),
            "t test": p_value(row["p"]) if known(row["p"]) else MISSING,
            "rank": count(row["rank"])
            + f" of {count(row['matched_groups'] + 1)}" * known(row["rank"]),
            "norm ratio": number(row["norm_ratio"]),
            "verdict": row["verdict"],
        }
        for row in results.rows(ABLATION, "delta_p").to_dict("records")
    ]
    title, cells = "Effects: d and the t test are against random groups", pd.DataFrame(rows)
    if results.rows(ABLATION, "rank").empty:
        return Listing(title, cells.drop(columns=["rank", "norm ratio"], errors="ignore"))
    return Listing(f"{title}, the rank among matched ones", cells)


SECTION = Section(
    "Ablation",
    [ablation, ablation_matched],
    findings,
    [ablation_table],
    absent="No units were ablated.",
    stage="ablation",
)
