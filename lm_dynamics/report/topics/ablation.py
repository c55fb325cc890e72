"""What silencing a group of units costs, against random and norm-matched groups."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_dynamics.report import look
from lm_dynamics.report.results import Results
from lm_dynamics.report.sections import Listing, Section, plot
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

ABLATION = "ablation.csv"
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


@plot(
    "Silencing each group",
    "The change in the true token's probability; below zero, the group was helping. Bars have 95% "
    "intervals over passages. Almost any fixed group differs from this baseline, so judge by the "
    "next figure.",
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
    "Each grey dot is a fixed random group matched on outgoing weight norm, on the same passages. "
    "A group matters beyond the size of its weights only if it lies below nearly all of them.",
)
def ablation_matched(results: Results) -> Figure | None:
    if results.rows(ABLATION, "rank").empty:
        return None
    figure, drawn = _by_tokens(results, "rank")
    for ax, rows in drawn:
        for x, row in enumerate(rows.to_dict("records")):
            where = {"group": row["group"], "tokens": row["tokens"], "kind": "matched"}
            if not (draws := results.rows("ablation_draws.csv", "delta_p", **where)).empty:
                spread, y = x + np.linspace(-0.22, 0.22, len(draws)), POINTS * draws["delta_p"]
                ax.plot(spread, y, "o", color=look.GREY, mew=0, label="matched groups")
            ax.plot(x, POINTS * row["subset_delta_p"], "D", color=look.RED, ms=5, label="the group")
    return look.with_legend(figure)


def _points(value: float) -> str:
    return number(POINTS * value, "+.3g")


def findings(results: Results) -> list[str]:
    sentences = [_effect(row) for row in results.rows(ABLATION, "delta_p").to_dict("records")]
    if "inconclusive" in results.distinct(ABLATION, "verdict", "rank"):
        sentences.append("A verdict needs 100 matched groups (analysis=full) and a close match.")
    return sentences


def _effect(row: dict[Any, Any]) -> str:
    sentence = (
        f"Silencing the {ablated_name(row['group'])} ({counted(row['size'], 'unit')}) changes the "
        f"probability of {SCORED[row['tokens']]} by {_points(row['delta_p'])} percentage points"
    )
    if known(row["random_delta_p"]):
        sentence += f", against {_points(row['random_delta_p'])} for random groups"
    if not known(row["rank"]):
        return f"{sentence}. No matched groups were run, so this is inconclusive."
    return (
        f"{sentence}. Among itself and {counted(int(row['matched_groups']), 'group')} matched on "
        f"weight norm, it ranks {count(row['rank'])} in harm: {row['verdict']}."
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
            "rank": f"{count(row['rank'])} of {count(row['matched_groups'] + 1)}",
            "norm ratio": number(row["norm_ratio"]),
            "verdict": row["verdict"],
        }
        for row in results.rows(ABLATION, "delta_p").to_dict("records")
    ]
    title = "Effects: d and the t test are against random groups, the rank among matched ones"
    return Listing(title, pd.DataFrame(rows))


SECTION = Section(
    "Ablation",
    [ablation, ablation_matched],
    findings,
    [ablation_table],
    absent="No units were ablated.",
)
