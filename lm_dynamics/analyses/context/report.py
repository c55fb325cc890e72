"""The findings and figures on context use."""

from collections.abc import Iterator
from math import inf

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_dynamics.analyses.context import heads_report
from lm_dynamics.analyses.context.tables import CONTEXT, EFFECTIVE_CONTEXT, ContextSummary
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import HOW_FAR, Course, Finding, Lead, Section, plot
from lm_dynamics.measures.statistics import SMALL_COST
from lm_dynamics.report import look
from lm_dynamics.report.drawing import draw_curve, draw_curves, facets, step_axis
from lm_dynamics.report.gains import Gain, loss_course
from lm_dynamics.report.wording import count, known, listed, number

_TICKS = (-1, -0.3, -0.1, -0.03, 0, 0.03, 0.1, 0.3, 1, 3, 10)
_LOSS = "Rise in loss (nats)"
_CURVES = ("cut", "shuffled", "replaced", "open class", "closed class")
_REACH = ["effective_context", "ci_low", "ci_high"]
_PAIRS = {  # of curves that a finding compares, with the usual distance and the sentence
    "cost_of_shuffling": (
        20,
        [("shuffled", "all"), ("replaced", "all")],
        "Beyond {}, shuffling the context raises the loss in nats by {}, and replacing it with "
        "other text by {}.",
    ),
    "cost_to_open_classes": (
        5,
        [("cut", "open"), ("cut", "closed")],
        "With only {} of context, the loss in nats rises by {} on open-class words, and by {} on "
        "closed-class words.",
    ),
}


def _last(results: Tables, manipulation: str, group: str = "all") -> pd.DataFrame:
    """The last snapshot's rows, by distance."""
    rows = results.last_rows(CONTEXT, "loss_increase", manipulation=manipulation, group=group)
    return rows.set_index("distance").sort_index()


def _effective(results: Tables) -> pd.DataFrame:
    return results.rows(EFFECTIVE_CONTEXT).set_index("step").sort_index()


def _tokens(results: Tables, n: float) -> str:
    return f"{count(n)} {results.token_name.removesuffix('s' * bool(n == 1))}"


def context_gain(results: Tables) -> Gain:
    """The last interval must lie above the first. Beyond all that was tried is infinite."""
    rows = _effective(results)[_REACH].fillna(inf)
    is_longer = len(rows) > 1 and bool(rows["ci_low"].iloc[-1] > rows["ci_high"].iloc[0])
    return Gain(rows["effective_context"], is_longer)


def courses(results: Tables) -> Iterator[Course]:
    if results.curve("train_loss").empty:
        yield loss_course("loss on the text", _effective(results)["loss"].dropna())
    gain = context_gain(results)
    yield Course("effective context", gain.curve, gain.step, count)


def findings(results: Tables) -> Iterator[Finding | None]:
    if (cut := _last(results, "cut")).empty or _effective(results).empty:
        return
    yield (reach := _reach(results, cut))
    if reach.clear:
        yield from (*(_two_rises(results, measure) for measure in _PAIRS), _growth(results))


def _reach(results: Tables, cut: pd.DataFrame) -> Finding:
    """It is clear if the last snapshot needs more than the shortest distance that was tried."""
    reach, low, high = _effective(results)[_REACH].iloc[-1]
    shortest, longest = cut.index[0], _tokens(results, cut.index[-1])
    rise = number(np.expm1(cut["loss_increase"].iloc[-1]), ".1%")
    if not (clear := not low <= shortest):
        sentence = f"The model makes no clear use of context beyond {_tokens(results, shortest)}."
    elif known(reach):
        end = f"to {count(high)}" if known(high) else "or more"
        interval = f" (95% interval {count(low)} {end})" * bool(known(low) and low != high)
        sentence = (
            f"The model's effective context is {_tokens(results, reach)}{interval}: what lies "
            "further back is worth under 1% in perplexity."
        )
    else:
        sentence = (
            f"The model {'seems to use' if known(low) else 'uses'} more than {longest} of context: "
            f"cutting it there still raises perplexity by {rise}."
        )
        if known(low):
            sentence += (
                " Too few passages were read to be sure (analysis.context_passages): the 95% "
                f"interval reaches down to {_tokens(results, low)}."
            )
    about = {"control": shortest, "sample": cut["targets"].iloc[0], "clear": clear}
    about |= {"lead": Lead.USUAL, "figure": context_use.name}
    return Finding(sentence, "effective_context", reach, low, high, **about)


def _two_rises(results: Tables, measure: str) -> Finding | None:
    """At the distance of both curves that is nearest the usual one. The second is the control."""
    usual, pair, wording = _PAIRS[measure]
    curves = [_last(results, *curve) for curve in pair]
    if (distances := curves[0].index.intersection(curves[1].index)).empty:
        return None
    n = min(distances, key=lambda distance: abs(distance - usual))
    rise, other = (rows.loc[n, ["loss_increase", "ci_low", "ci_high"]] for rows in curves)
    values = ("{} ({} to {})".format(*map(number, each)) for each in (rise, other))
    sentence = wording.format(_tokens(results, n), *values)
    return Finding(sentence, measure, *rise, control=other.iloc[0])


def _growth(results: Tables) -> Finding | None:
    reach, gain = _effective(results)["effective_context"], context_gain(results)
    if len(reach) < 2 or not known(first := reach.iloc[0]):
        return None
    if not gain.clear:
        end = "does not end clearly longer than that"
    elif gain.step is None:
        end = "ends beyond the longest distance that was tried"
    else:
        end = f"has made 90% of its gain by step {count(gain.step)}"
    start = f"The effective context is {_tokens(results, first)} at step {count(reach.index[0])}"
    sentence, last = f"{start}, and {end}.", reach.iloc[-1]
    return Finding(sentence, "context_gain", last, control=first, clear=gain.clear, step=gain.step)


def methods(results: Tables) -> Iterator[str]:
    if (about := results.record(ContextSummary)) and len(_last(results, "cut")):
        ways = [
            f"{way} beyond {listed(map(count, distances))}"
            for way in ("cut", "shuffled", "replaced")
            if len(distances := _last(results, way).index)
        ]
        yield (
            f"On {count(about.passages)} passages, with {count(about.targets)} targets in all and "
            f"{_tokens(results, about.tokens)} before each, we took the rise in loss when the "
            f"context was {'; '.join(ways)} {results.token_name} (Khandelwal et al., 2018). "
            + "All but cutting used a third of the passages, and eight at least. "
            * (len(ways) > 1)
            + "The effective context is the distance, interpolated between these, beyond which "
            "cutting raised perplexity by under 1%. That cost was held to the upper bound of the "
            "cost of replacing, so that starting afresh did not count."
        )


def _distance_axis(ax: Axes, distances: pd.Series, which: str, label: str) -> None:
    ax.set(**{f"{which}scale": "log", f"{which}label": label})
    axis = ax.xaxis if which == "x" else ax.yaxis
    ticks = sorted(distances.dropna().unique())[:: -(-distances.nunique() // 8)]
    axis.set_ticks(ticks, list(map(look.short, ticks)))
    axis.set_ticks([], minor=True)


def _colour(curve: str) -> str:
    return look.colour(_CURVES.index(curve))


def _last_costs(results: Tables) -> pd.DataFrame:
    rows = results.last_rows(CONTEXT, "loss_increase")
    rows = rows[(rows["group"] == "all") | (rows["manipulation"] == "cut")]
    return rows.sort_values("distance", kind="stable")


@plot(
    _last_costs,
    "Loss against the context that is left intact",
    "Beyond each distance the context is cut off. Bands are 95% intervals over passages, and the "
    "dotted line is 1% in perplexity.",
    marks={
        "Replacing it by other text is scored on fewer targets.": "manipulation == 'replaced'",
        "So is shuffling it.": "manipulation == 'shuffled'",
        "Large rises are on a logarithmic scale.": "ci_high > 0.3",
    },
)
def context_use(rows: pd.DataFrame, labels: Tables) -> Figure:
    is_all = rows["group"] == "all"
    rows = rows.assign(
        panel=np.where(is_all, "All targets", "Cut, by word class"),
        curve=rows["manipulation"].where(is_all, rows["group"] + " class"),
    )
    figure, panels = facets(rows, "panel", size=(2.5, 1.7))
    for ax, title, part in panels:
        draw_curves(ax, part, "curve", _colour, x="distance", y="loss_increase")
        ax.axhline(SMALL_COST, color=look.INK, linestyle=":", linewidth=0.7)
        look.zero_line(ax)
        if ax.dataLim.ymax > 0.3:
            ax.set_yscale("asinh", linear_width=0.05)
            ax.autoscale_view()
            low, high = ax.get_ylim()
            ax.set_yticks([tick for tick in _TICKS if low <= tick <= high])
            ax.set_yticks([], minor=True)
        ax.yaxis.set_major_formatter(look.short)
        ax.set(title=title, ylabel=_LOSS)
        _distance_axis(ax, rows["distance"], "x", f"Intact context ({labels.token_name})")
    return look.with_legend(figure)


def _costs_by_step(results: Tables) -> pd.DataFrame | None:
    """The cost of each cut, beside that step's effective context and its interval."""
    cut = results.rows(CONTEXT, manipulation="cut", group="all")
    rows = cut[["step", "distance", "loss_increase"]].join(_effective(results)[_REACH], "step")
    return rows if len(_effective(results)) > 1 else None


@plot(
    _costs_by_step,
    "Context use over training",
    "The effective context is the distance beyond which context is worth under 1% in perplexity, "
    "with its 95% interval. Beside it is the cost of some cuts. Early in training, that can be the "
    "cost of starting afresh, which does not count as context.",
    marks={"No point is drawn where no distance is enough.": "effective_context.isna()"},
)
def context_over_training(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, (left, right) = look.panels(2, size=(2.5, 1.7))
    effective, distances = rows.drop_duplicates("step").set_index("step"), rows["distance"]
    high = effective["ci_high"].fillna(distances.max())
    look.band(left, effective.index, effective["ci_low"], high, look.INK)
    draw_curve(left, effective["effective_context"], look.INK)
    left.set_ylim(0.8 * distances.min(), 1.25 * distances.max())
    _distance_axis(left, distances, "y", f"Effective context ({labels.token_name})")
    curves = rows.pivot(index="step", columns="distance", values="loss_increase")
    for n, distance in enumerate(curves.columns[:: -(-curves.shape[1] // 4)]):
        label = f"cut at {_tokens(labels, float(distance))}"
        draw_curve(right, curves[distance], look.colour(n), label=label)
    right.set_ylabel(_LOSS)
    for ax in (left, right):
        step_axis(ax, labels)
    return look.with_legend(figure)


SECTIONS = [
    Section(
        "Context use",
        [context_use, context_over_training],
        findings,
        question=HOW_FAR,
        methods=methods,
        references=[
            "Khandelwal, He, Qi and Jurafsky (2018). Sharp Nearby, Fuzzy Far Away: How Neural "
            "Language Models Use Context. arXiv:1805.04623."
        ],
        courses=courses,
    ),
    heads_report.SECTION,
]
