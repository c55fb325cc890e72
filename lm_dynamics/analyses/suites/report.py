"""Accuracy on test suites, and the surprisal of their regions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lm_dynamics.analyses.suites.tables import SUITE_REGIONS, SUITES, ProbedSuites, SuitesSummary
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Course, Finding, Lead, Listing, Section, plot
from lm_dynamics.measures.effects import wilson
from lm_dynamics.report import look
from lm_dynamics.report.drawing import draw_curve, facets, step_axis
from lm_dynamics.report.gains import Gain, last_value, over_control
from lm_dynamics.report.pools import Compared, Comparison, for_each_pool
from lm_dynamics.report.wording import MISSING, count, counted, known, percent

_LEAST_LEAD = 0.05
# Items share their words, so the whims of an untrained model can get a whole suite right.
_LEAST_ORDER_GAIN = 0.1  # nats a token
_MOST_PANELS, _MOST_ROWS = 12, 80
_QUESTION = "Does it pass the test suites?"


def _about(results: Tables) -> SuitesSummary | None:
    return results.record(SuitesSummary) or results.record(ProbedSuites)


def _overall(results: Tables) -> pd.DataFrame:
    """By step, the mean over the suites, with its interval and whether it is `clear`."""
    rows = results.rows(SUITES, "accuracy")
    steps = rows.assign(weight=1 / rows["items"]).groupby("step")
    means = steps[["accuracy", "control", "order_gain"]].mean()
    # As many items as would give a plain share the variance of this mean.
    size = steps.size() ** 2 / steps["weight"].sum()
    _, means["ci_low"], means["ci_high"] = wilson(means["accuracy"] * size, size)
    leads = (means["ci_low"] > means["control"]) & (
        means["accuracy"] - means["control"] > _LEAST_LEAD
    )
    return means.assign(leads=leads, clear=leads & (means["order_gain"] >= _LEAST_ORDER_GAIN))


def _rise_step(means: pd.DataFrame) -> int | None:
    accuracy = means["accuracy"]
    gain = over_control(accuracy, means["control"], accuracy - means["ci_low"], _LEAST_LEAD)
    return Gain(accuracy, gain.clear and bool(means["clear"].iloc[-1])).step


def courses(results: Tables) -> Iterator[Course]:
    if len(means := _overall(results)):
        control = "chance", means["control"].iloc[-1]
        yield Course("test suites", means["accuracy"], _rise_step(means), percent, control)


def findings(results: Tables) -> Iterator[Finding]:
    if (means := _overall(results)).empty:
        return
    suites, last, step = results.last_rows(SUITES, "accuracy"), means.iloc[-1], _rise_step(means)
    items = suites["items"].sum()
    sentence = (
        f"Accuracy on {counted(len(suites), 'test suite')} ({counted(items, 'item')}) is "
        f"{percent(last['accuracy'])} (95% interval {percent(last['ci_low'])} to "
        f"{percent(last['ci_high'])}), against {percent(last['control'])} by chance"
    )
    if len(means) > 1:
        sentence += f" and {percent(means['accuracy'].iloc[0])} at step {count(means.index[0])}"
    if step is not None:
        sentence += f"; nine tenths of its rise came by step {count(step)}"
    # A run that began from a trained model need not improve on it.
    is_clear = bool(last["clear"] and (step is not None or means["clear"].get(0, True)))
    if not last["leads"]:
        sentence += ", so it is not shown to be above chance"
    elif not last["clear"]:
        sentence += ". The model makes no use of these sentences' order, so this may be luck"
    elif not is_clear:
        sentence += ", so training is not shown to have raised it"
    numbers = last[["accuracy", "ci_low", "ci_high"]]
    more = {"control": last["control"], "clear": is_clear, "sample": items, "step": step}
    yield Finding(f"{sentence}.", "suite_accuracy", *numbers, lead=Lead.NEEDED, **more)
    shares = suites.set_index("suite")["accuracy"]
    if is_clear and shares.min() < shares.max():
        sentence = (
            f"It is highest on {shares.idxmax()} ({percent(shares.max())}) and lowest on "
            f"{shares.idxmin()} ({percent(shares.min())}). The suites count equally."
        )
        yield Finding(sentence, "range_of_suite_accuracy", shares.max() - shares.min())


def _cut(name: object, most: int) -> str:
    return str(name) if len(str(name)) <= most else f"{str(name)[: most - 1]}…"


def _drawn(results: Tables) -> pd.DataFrame:
    return results.last_rows(SUITES, "accuracy").head(_MOST_ROWS)[
        ["suite", "accuracy", "ci_low", "ci_high", "control"]
    ]


@plot(
    _drawn,
    "Accuracy by suite",
    "The share of items in which every prediction holds, with its 95% interval. Chance is the mean "
    "accuracy of models that predict at random.",
    remark=lambda results: (
        f"Only the first {_MOST_ROWS} are drawn."
        * (len(results.last_rows(SUITES, "accuracy")) > _MOST_ROWS)
    ),
)
def suite_accuracy(rows: pd.DataFrame, labels: Tables) -> Figure:
    names, y = [_cut(name, 28) for name in rows["suite"]], np.arange(len(rows))
    figure, (ax,) = look.panels(size=(size := (2.0, 0.3 + 0.16 * len(rows))))
    look.arrange(figure, 1, size, look.Margins(left=0.45 + 0.066 * max(map(len, names)), right=0.2))
    ax.hlines(y, rows["ci_low"], rows["ci_high"], color=look.BLUE, linewidth=1)
    ax.plot(rows["control"], y, "|", color=look.INK, ms=6, label="chance")
    ax.plot(rows["accuracy"], y, "o", color=look.BLUE, ms=3.5, label="accuracy")
    ax.set_yticks(y, names)
    ax.set(xlim=(-0.03, 1.03), ylim=(len(rows) - 0.4, -0.6), xlabel="Accuracy", ylabel="Suite")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return look.with_legend(figure)


def _by_step(results: Tables) -> pd.DataFrame | None:
    if len(means := _overall(results)) < 2:
        return None
    each = results.rows(SUITES, "accuracy")[["step", "suite", "accuracy"]]
    mean = means[["accuracy", "ci_low", "ci_high", "control"]].reset_index().assign(suite="all")
    return pd.concat([each, mean])


@plot(
    _by_step,
    "Test suites over training",
    "Each thin line is a suite. The blue one is their mean, with its 95% interval.",
)
def suites_over_training(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, (ax,) = look.panels(size=(3.0, 1.8))
    curves = dict(list(rows.set_index("step").groupby("suite")))
    mean = curves.pop("all")
    for curve in curves.values():
        ax.plot(curve["accuracy"], color=look.GREY, linewidth=0.5, alpha=0.6, label="a suite")
    look.band(ax, mean.index, mean["ci_low"], mean["ci_high"], look.BLUE)
    draw_curve(ax, mean["accuracy"], look.BLUE, label="mean")
    draw_curve(ax, mean["control"], look.INK, "chance", label="chance")
    ax.set(ylim=(-0.03, 1.03), ylabel="Accuracy")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    step_axis(ax, labels)
    return look.with_legend(figure)


def _regions(results: Tables) -> pd.DataFrame:
    rows = results.last_rows(SUITE_REGIONS, "surprisal")
    rows = rows[rows["suite"].isin(rows["suite"].unique()[:_MOST_PANELS])]
    cells = rows.groupby(["suite", "condition", "region", "name"], sort=False)["surprisal"]
    return cells.agg(surprisal="mean", standard_error="sem").reset_index()


@plot(
    _regions,
    "Surprisal by region and condition",
    "The mean over items at the last snapshot, with two standard errors. An empty region counts as "
    "0, and one with an unknown word is left out.",
    remark=lambda results: (
        f"Only the first {_MOST_PANELS} suites are drawn."
        * (len(results.last_rows(SUITES, "accuracy")) > _MOST_PANELS)
    ),
)
def suite_regions(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, "suite", columns=2, size=(size := (2.5, 1.3)))
    lines = -(-rows.groupby("suite")["condition"].nunique().max() // 2)
    margins = look.Margins(left=0.62, below=0.95, above=0.22 + 0.14 * lines)
    look.arrange(figure, min(2, len(panels)), size, margins)
    for ax, suite, part in panels:
        names = part.groupby("region")["name"].first().fillna("")
        conditions = list(part.groupby("condition", sort=False))
        for n, (condition, points) in enumerate(conditions):
            points = points.sort_values("region")
            x = np.searchsorted(names.index, points["region"]) + 0.4 * (n / len(conditions) - 0.4)
            style: Any = {
                "c": look.colour(n),
                "lw": 0.8,
                "ms": 2.5,
                "label": f" {_cut(condition, 18)}",
            }
            ax.errorbar(x, points["surprisal"], 2 * points["standard_error"], fmt="o-", **style)
        ticks = [f"{number} {_cut(name, 14)}".strip() for number, name in names.items()]
        slanted: Any = {"rotation": 40, "ha": "right", "rotation_mode": "anchor", "size": "small"}
        ax.set_xticks(range(len(names)), ticks, **slanted)
        ax.set(xlabel="Region", ylabel="Surprisal (bits)")
        ax.xaxis.set_label_coords(0.5, -0.78 / size[1])
        place: Any = {
            "loc": "lower left",
            "bbox_to_anchor": (0, 1),
            "borderaxespad": 0,
            "borderpad": 0,
        }
        title: Any = {"title": _cut(suite, 40), "alignment": "left", "labelspacing": 0.2}
        ax.legend(ncols=2, fontsize="small", handlelength=1, **place, **title)
    return figure


def accuracies(results: Tables) -> Listing:
    rows = results.last_rows(SUITES)
    ends = rows[["ci_low", "ci_high"]].to_numpy()
    cells = {
        "suite": rows["suite"],
        "scored": rows["items"].map(count),
        "skipped": rows["skipped"].map(count),
        "accuracy": rows["accuracy"].map(percent),
        "95% interval": [f"{percent(a)} to {percent(b)}" if known(a) else MISSING for a, b in ends],
        "chance": rows["control"].map(percent),
    }
    return Listing("Accuracy on each suite", pd.DataFrame(cells))


def methods(results: Tables) -> Iterator[str]:
    if not (about := _about(results)) or (rows := results.last_rows(SUITES)).empty:
        return
    start = f"what the vocabulary spells {about.start!r}" if about.start else "no start token"
    yield (
        f"We scored {counted(rows['items'].sum(), 'item')} of {counted(len(rows), 'test suite')}, "
        "each as right if all of its suite's predictions held of the regions' summed surprisals "
        f"(Hu et al., 2020). Each sentence was read after {start}. Chance was the mean accuracy of "
        "models that give each token a random surprisal."
    )
    if (skipped := rows["skipped"].sum()) or about.with_unknown_words:
        yield (
            f"We skipped {counted(skipped, 'item')} in which an unknown word was scored or told "
            f"conditions apart; {count(about.with_unknown_words)} others had one as context."
        )


SECTIONS = [
    Section(
        "Test suites",
        [suite_accuracy, suites_over_training, suite_regions],
        findings,
        [accuracies],
        question=_QUESTION,
        methods=methods,
        references=[
            "Hu, Gauthier, Qian, Wilcox and Levy (2020). A Systematic Assessment of Syntactic "
            "Generalization in Neural Language Models. ACL."
        ],
        courses=courses,
        kinds=("training", "analysis"),
    )
]


def _last_accuracy(results: Tables) -> float:
    return last_value(_overall(results)["accuracy"])


def _last_accuracies(comparison: Comparison) -> Iterator[Finding]:
    name = "the last snapshot's accuracy on the test suites"
    return for_each_pool(comparison.pools, "suite_accuracy", name, _last_accuracy, percent)


def _basis(results: Tables) -> tuple[object, ...] | None:
    about = _about(results)
    return (about.digest, *results.last_rows(SUITES)["items"]) if about else None


_DIFFER = "were scored on different items: their accuracies on test suites"
COMPARED = [
    Compared(
        "Test suites", findings=_last_accuracies, question=_QUESTION, must_agree={_DIFFER: _basis}
    )
]
