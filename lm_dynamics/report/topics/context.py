"""How much of its context the model uses."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_dynamics.claims.gains import context_gain
from lm_dynamics.report import look
from lm_dynamics.report.drawing import draw_curve, step_axis
from lm_dynamics.report.page import Section, plot
from lm_dynamics.report.wording import count, known, number
from lm_dynamics.store.outputs import CONTEXT, EFFECTIVE_CONTEXT
from lm_dynamics.store.results import Results

_SMALL_COST = float(np.log(1.01))
_TICKS = (-1, -0.3, -0.1, -0.03, 0, 0.03, 0.1, 0.3, 1, 3, 10)
_LOSS = "Rise in loss (nats)"


def _last(results: Results, manipulation: str, group: str = "all") -> pd.DataFrame:
    """The last snapshot's rows, by distance."""
    last = results.rows(CONTEXT)["step"].max()
    rows = results.rows(CONTEXT, "loss_increase", step=last, manipulation=manipulation, group=group)
    return rows.set_index("distance").sort_index()


def _effective(results: Results) -> pd.DataFrame:
    return results.rows(EFFECTIVE_CONTEXT).set_index("step").sort_index()


def _tokens(results: Results, n: float) -> str:
    return f"{count(n)} {results.token_name.removesuffix('s' * bool(n == 1))}"


def uses_context(results: Results) -> bool:
    """Whether the last snapshot clearly needs more than the shortest distance that was tried."""
    return not _effective(results)["ci_low"].iloc[-1] <= _last(results, "cut").index[0]


def findings(results: Results) -> list[str]:
    if (cut := _last(results, "cut")).empty or _effective(results).empty:
        return []
    if not uses_context(results):
        return [f"The model makes no clear use of context beyond {_tokens(results, cut.index[0])}."]
    sentences = [_reach(results), _word_order(results), _classes(results), _growth(results)]
    return [sentence for sentence in sentences if sentence]


def _reach(results: Results) -> str:
    cost, last = np.expm1(_last(results, "cut")["loss_increase"]), _effective(results).iloc[-1]
    if not known(reach := last["effective_context"]):
        longest, rise = _tokens(results, cost.index[-1]), number(cost.iloc[-1], ".1%")
        if known(last["ci_low"]):
            return (
                f"The model's effective context is at least {_tokens(results, last['ci_low'])}: "
                f"cutting it at {longest} raises perplexity by {rise}, and too few passages were "
                "read to be sure of more (analysis.context_passages)."
            )
        return (
            f"The model uses more than {longest} of context: cutting it there still raises "
            f"perplexity by {rise}."
        )
    return (
        f"The model's effective context is {_tokens(results, reach)}{_interval(last)}: what lies "
        "further back is worth under 1% in perplexity."
    )


def _interval(reach: pd.Series) -> str:
    if not known(low := reach["ci_low"]) or low == reach["ci_high"]:
        return ""
    high = f"to {count(reach['ci_high'])}" if known(reach["ci_high"]) else "or more"
    return f" (95% interval {count(low)} {high})"


def _rises(near: int, *curves: pd.DataFrame) -> tuple[int, list[str]] | None:
    """The distance nearest to `near` that both curves have, and their values with intervals."""
    if (distances := curves[0].index.intersection(curves[1].index)).empty:
        return None
    n = min(distances, key=lambda distance: abs(distance - near))
    values = (rows.loc[n, ["loss_increase", "ci_low", "ci_high"]] for rows in curves)
    return n, ["{} ({} to {})".format(*map(number, each)) for each in values]


def _word_order(results: Results) -> str:
    if not (found := _rises(20, _last(results, "shuffled"), _last(results, "replaced"))):
        return ""
    distance, (shuffled, replaced) = found
    return (
        f"Beyond {_tokens(results, distance)}, shuffling the context raises the loss in nats by "
        f"{shuffled}, and replacing it with other text by {replaced}."
    )


def _classes(results: Results) -> str:
    if not (found := _rises(5, _last(results, "cut", "open"), _last(results, "cut", "closed"))):
        return ""
    distance, (opened, closed) = found
    return (
        f"With only {_tokens(results, distance)} of context, the loss in nats rises by {opened} on "
        f"open-class words, and by {closed} on closed-class words."
    )


def _growth(results: Results) -> str:
    rows, gain = _effective(results), context_gain(results)
    if len(rows) < 2 or not known(first := rows["effective_context"].iloc[0]):
        return ""
    start = f"The effective context is {_tokens(results, first)} at step {count(rows.index[0])}"
    if not gain.clear:
        return f"{start}, and does not end clearly longer than that."
    if gain.step is None:
        return f"{start}, and ends beyond the longest distance that was tried."
    return f"{start}, and has made 90% of its gain by step {count(gain.step)}."


def _distance_axis(ax: Axes, results: Results, which: str, label: str) -> None:
    distances = results.distinct(CONTEXT, "distance")
    ax.set(**{f"{which}scale": "log", f"{which}label": f"{label} ({results.token_name})"})
    axis = ax.xaxis if which == "x" else ax.yaxis
    ticks = sorted(distances)[:: -(-len(distances) // 8)]
    axis.set_ticks(ticks, list(map(look.short, ticks)))
    axis.set_ticks([], minor=True)


@plot(
    "Loss against the context that is left intact",
    "Beyond each distance the context is cut off, shuffled, or replaced by other text. Bands are "
    "95% intervals over passages; shuffling and replacing score fewer targets. The dotted line is "
    "1% in perplexity, and large rises are on a logarithmic scale.",
)
def context_use(results: Results) -> Figure | None:
    panels = {
        "All targets": {name: _last(results, name) for name in ("cut", "shuffled", "replaced")},
        "Cut, by word class": {f"{g} class": _last(results, "cut", g) for g in ("open", "closed")},
    }
    panels = {k: some for k, some in panels.items() if any(len(rows) for rows in some.values())}
    if not panels:
        return None
    figure, axes = look.panels(len(panels), size=(2.5, 1.7))
    for first, ax, (title, curves) in zip((0, 3), axes, panels.items(), strict=False):
        for n, (name, rows) in enumerate(curves.items(), first):
            look.band(ax, rows.index, rows["ci_low"], rows["ci_high"], look.colour(n))
            draw_curve(ax, rows["loss_increase"], look.colour(n), label=name)
        ax.axhline(_SMALL_COST, color=look.INK, linestyle=":", linewidth=0.7)
        look.zero_line(ax)
        if ax.dataLim.ymax > 0.3:
            ax.set_yscale("asinh", linear_width=0.05)
            ax.autoscale_view()
            low, high = ax.get_ylim()
            ax.set_yticks([tick for tick in _TICKS if low <= tick <= high])
            ax.set_yticks([], minor=True)
        ax.yaxis.set_major_formatter(look.short)
        ax.set(title=title, ylabel=_LOSS)
        _distance_axis(ax, results, "x", "Intact context")
    return look.with_legend(figure)


@plot(
    "Context use over training",
    "The effective context is the distance beyond which context is worth under 1% in perplexity, "
    "with its 95% interval. It is not drawn where no distance is enough. Early in training, the "
    "cost of cutting can be that of settling from a zero state, which does not count as context.",
)
def context_over_training(results: Results) -> Figure | None:
    effective, cut = _effective(results), results.rows(CONTEXT, manipulation="cut", group="all")
    if len(effective) < 2 or cut.empty:
        return None
    figure, (left, right) = look.panels(2, size=(2.5, 1.7))
    high = effective["ci_high"].fillna(cut["distance"].max())
    look.band(left, effective.index, effective["ci_low"], high, look.INK)
    draw_curve(left, effective["effective_context"], look.INK)
    left.set_ylim(0.8 * cut["distance"].min(), 1.25 * cut["distance"].max())
    _distance_axis(left, results, "y", "Effective context")
    curves = cut.pivot(index="step", columns="distance", values="loss_increase")
    for n, distance in enumerate(curves.columns[:: -(-curves.shape[1] // 4)]):
        label = f"cut at {_tokens(results, float(distance))}"
        draw_curve(right, curves[distance], look.colour(n), label=label)
    right.set_ylabel(_LOSS)
    for ax in (left, right):
        step_axis(ax, results)
    return look.with_legend(figure)


SECTION = Section("Context use", [context_use, context_over_training], findings, stage="context")
