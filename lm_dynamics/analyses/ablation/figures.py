"""The figures of what silencing each group costs, beside random and norm-matched groups."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from lm_dynamics.analyses.ablation.tables import (
    ABLATION,
    ABLATION_DRAWS,
    GROUP_NAMES,
    SCORED,
    AblationSummary,
)
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Plot, plot
from lm_dynamics.report import look
from lm_dynamics.report.drawing import facets
from lm_dynamics.report.wording import capitalised, counted

POINTS = 100  # changes in probability are small, so they are shown in percentage points
_TEST = ["group", "tokens"]
_BARS = ["delta_p", "ci_low", "ci_high"]
_DOTS = {"fixed": "random groups", "matched": "matched groups"}


def _by_tokens(rows: pd.DataFrame) -> tuple[Figure, list[tuple[Axes, str, pd.DataFrame]]]:
    """A panel for each kind of token, with a place along it for each group."""
    figure, panels = facets(rows, "tokens", size=(2.5, 1.7))
    for ax, tokens, part in panels:
        names = [GROUP_NAMES[group].replace(" ", "\n") for group in part["group"].unique()]
        ax.set_xticks(np.arange(len(names)), names)
        ax.set(title=capitalised(SCORED[tokens]), ylabel="ΔP (percentage points)")
        ax.set_xlim(-0.6, len(names) - 0.4)
        ax.yaxis.set_major_formatter(look.short)
        look.zero_line(ax)
    return figure, panels


def _means(results: Tables) -> pd.DataFrame:
    return results.rows(ABLATION, "delta_p")[[*_TEST, *_BARS, *(f"random_{c}" for c in _BARS)]]


def _remark(results: Tables) -> str:
    held = ""
    if about := results.record(AblationSummary):
        held = "A silenced unit is held at its mean over the text. " * (about.held_at == "mean")
        if about.dead:
            held += f"No random group holds any of the layer's {counted(about.dead, 'dead unit')}. "
    is_ranked = results.rows(ABLATION)[["rank", "fixed_rank"]].notna().to_numpy().any()
    advice = "judge by the ranks" if is_ranked else "there is no verdict"
    return f"{held}Almost any fixed group differs from this baseline, so {advice}."


@plot(
    _means,
    "Silencing each group",
    "The change in the true token's probability; below zero, the group was helping. Bars have 95% "
    "intervals over passages.",
    remark=_remark,
)
def ablation(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = _by_tokens(rows)
    for ax, _, groups in panels:
        for prefix, offset, shade, label in (
            ("", -0.19, look.RED, "the group"),
            ("random_", 0.19, look.GREY, "a fresh random group for each passage"),
        ):
            x = np.arange(len(groups)) + offset
            mean, low, high = (POINTS * groups[prefix + column] for column in _BARS)
            ax.bar(x, mean, 0.36, color=shade, label=label)
            ax.vlines(x, low, high, color=look.INK, linewidth=1)
    return look.with_legend(figure)


def _ranked(results: Tables, filled: str, kinds: list[str]) -> pd.DataFrame:
    """Each group with a value in `filled`, and then the draws of `kinds` that rank it."""
    tests = results.rows(ABLATION, filled, "subset_delta_p")
    draws = results.rows(ABLATION_DRAWS, "delta_p").merge(tests[_TEST])
    groups = tests.assign(kind="group", delta_p=tests["subset_delta_p"])
    columns = [*_TEST, "kind", "delta_p", "outgoing_norm"]
    return pd.concat([groups[columns], draws.loc[draws["kind"].isin(kinds), columns]])


def _dots(ax: Axes, x: ArrayLike, draws: pd.DataFrame, shade: str) -> None:
    if len(draws):
        label = _DOTS[draws["kind"].iloc[0]]
        ax.plot(x, POINTS * draws["delta_p"], "o", color=shade, ms=2.6, mew=0, label=label)


def _diamond(ax: Axes, x: float, test: pd.DataFrame) -> None:
    ax.plot(x, POINTS * test["delta_p"].iloc[0], "D", color=look.RED, ms=5, label="the group")


def _draw_ranks(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = _by_tokens(rows)
    for ax, _, part in panels:
        for x, (_, test) in enumerate(part.groupby("group", sort=False)):
            _dots(ax, x + np.linspace(-0.22, 0.22, len(test) - 1), test.iloc[1:], look.GREY)
            _diamond(ax, x, test)
    return look.with_legend(figure)


ablation_fixed = Plot(
    "ablation_fixed",
    "Against random groups of the same size",
    "ΔP is the change in the true token's probability, so lower is more harm. A group stands out "
    "if at most 4 of 99 grey dots lie below it. All are scored on the same tokens of a tenth of "
    "the passages, so the diamond can differ from the group's mean over all of them.",
    partial(_ranked, filled="fixed_rank", kinds=["fixed"]),
    _draw_ranks,
)
ablation_matched = Plot(
    "ablation_matched",
    "Against groups with weights as large",
    "Each grey dot is a fixed random group matched on outgoing weight norm. A group matters "
    "beyond the size of its weights only if it lies below nearly all the dots.",
    partial(_ranked, filled="rank", kinds=["matched"]),
    _draw_ranks,
)


@plot(
    partial(_ranked, filled="outgoing_norm", kinds=list(_DOTS)),
    "Effect against the size of the weights",
    "Every group that was ranked. A diamond that continues the trend of the dots does only "
    "as much harm as the size of its weights would suggest.",
)
def ablation_by_norm(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, _TEST, columns=rows["tokens"].nunique(), size=(2.5, 1.7))
    for ax, (group, tokens), test in panels:
        for kind, shade in (("fixed", look.GREY), ("matched", look.BLUE)):
            draws = test[test["kind"] == kind]
            _dots(ax, draws["outgoing_norm"], draws, shade)
        _diamond(ax, test["outgoing_norm"].iloc[0], test)
        ax.set(title=f"{capitalised(GROUP_NAMES[group])}, {SCORED[tokens]}")
        ax.set(xlabel="Mean outgoing norm", ylabel="ΔP (percentage points)")
        ax.yaxis.set_major_formatter(look.short)
    return look.with_legend(figure)


PLOTS = [ablation, ablation_fixed, ablation_matched, ablation_by_norm]
