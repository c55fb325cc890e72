"""Accuracy on minimal pairs, by condition and over training: in the report, and in W&B."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lm_dynamics.analyses.pairs.claims import (
    against_control,
    clear_tasks,
    pair_curves,
    pair_metrics,
)
from lm_dynamics.analyses.pairs.tables import PAIR_ACCURACY, PAIRS, PairSummary, ProbedPairs
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Course, Finding, Lead, Listing, Section, plot
from lm_dynamics.measures.statistics import holds_since
from lm_dynamics.pipeline.analysis import Logged
from lm_dynamics.report import look
from lm_dynamics.report.dashboard import metric_key
from lm_dynamics.report.drawing import draw_curve, facets, step_axis
from lm_dynamics.report.gains import Gain
from lm_dynamics.report.wording import MISSING, count, counted, listed, percent
from lm_dynamics.text.pairs import NO_CONDITION

_COLOURS = [shade for shade in look.PALETTE if shade != look.INK]
_MOST_PANELS = 6
_MOST_ROWS = 80
_MOST_NAMED = 3
_LEAST_RISE = 0.1  # what a lead that was clear from the start must gain, to be given a step


def _about(results: Tables) -> PairSummary | None:
    """The pairs of the analysis, or else those of the live probe."""
    return results.record(PairSummary) or results.record(ProbedPairs)


def _scored(about: PairSummary) -> str:
    return counted(about.pairs, "built-in agreement pair" if about.built_in else "minimal pair")


def cell_name(row: dict[Any, Any]) -> str:
    """A task and its condition."""
    return row["task"] + f", {row['condition']}" * (row["condition"] != NO_CONDITION)


def shortened(name: str, most: int = 48) -> str:
    return name if len(name) <= most else f"{name[: most // 2 - 1]}…{name[-most // 2 :]}"


def accuracy_axis(ax: Axes, label: str = "Accuracy") -> None:
    ax.set(ylim=(-0.03, 1.03), ylabel=label, yticks=np.linspace(0, 1, 5))
    ax.yaxis.set_major_formatter(PercentFormatter(1))


def _rise_step(rows: pd.DataFrame) -> int | None:
    """The step by which the lead over the control made nine tenths of a clear rise."""
    lead = rows["accuracy"] - rows["control"]
    has_risen = not rows["clear"].iloc[0] or lead.iloc[-1] - lead.iloc[0] >= _LEAST_RISE
    return Gain(lead, bool(rows["clear"].iloc[-1] and has_risen)).step


def courses(results: Tables) -> Iterator[Course]:
    if len(rows := against_control(results)):
        control = "context-free", rows["control"].iloc[-1]
        yield Course("minimal pairs", rows["accuracy"], _rise_step(rows), percent, control)


def _tasks(curves: pd.DataFrame) -> dict[str, list[str]]:
    """Each task's group, with those of its conditions."""
    groups = [group for group in curves.columns if group != "all"]
    inner = {task: [g for g in groups if g.startswith(f"{task}/")] for task in groups}
    conditions = set().union(*inner.values())
    return {task: inner[task] for task in groups if task not in conditions}


def _drawn(results: Tables) -> pd.DataFrame:
    return results.last_rows(PAIRS, "accuracy").head(_MOST_ROWS).drop(columns="threshold")


@plot(
    _drawn,
    "Accuracy by task and condition",
    "The share of pairs in which the good sentence is the likelier, with its 95% interval. The "
    "control is what the model's own preference between the differing words scores without "
    "context.",
    remark=lambda results: (
        f"Only the first {_MOST_ROWS} are drawn."
        * (len(results.last_rows(PAIRS, "accuracy")) > _MOST_ROWS)
    ),
)
def pair_accuracy(rows: pd.DataFrame, labels: Tables) -> Figure:
    names = [shortened(cell_name(row)) for row in rows.to_dict("records")]
    room = 0.066 * max(map(len, names))  # inches
    figure, (ax,) = look.panels(size=(2.6 + room, 0.3 + 0.16 * len(rows)))
    figure.subplots_adjust(left=(0.45 + room) / figure.get_figwidth())
    y = np.arange(len(rows))
    ax.axvline(0.5, color=look.GREY, linewidth=0.8, linestyle="--", label="chance")
    ax.hlines(y, rows["ci_low"], rows["ci_high"], color=look.BLUE, linewidth=1)
    ax.plot(rows["control"], y, "|", color=look.INK, ms=6, label="control")
    ax.plot(rows["accuracy"], y, "o", color=look.BLUE, ms=3.5, label="accuracy")
    ax.set_yticks(y, names)
    ax.set(xlim=(-0.03, 1.06), ylim=(len(rows) - 0.4, -0.6), xlabel="Accuracy", ylabel="Pairs")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return look.with_legend(figure)


def _by_step(results: Tables) -> pd.DataFrame | None:
    """The curves of each task and its conditions, or of `all` and its tasks if those are many."""
    if len(curves := pair_curves(results)) < 2:
        return None
    tasks = _tasks(curves)
    if len(tasks) > _MOST_PANELS or not any(tasks.values()):
        tasks = {"all": list(tasks)}
    groups = [(task, group) for task in tasks for group in (*tasks[task], task)]
    controls = pair_curves(results, "control").reindex_like(curves)
    rows = pd.DataFrame({"accuracy": curves.unstack(), "control": controls.unstack()})
    rows = rows.rename_axis(["group", "step"]).reset_index()
    return pd.DataFrame(groups, columns=["task", "group"]).merge(rows)


@plot(
    _by_step,
    "Minimal pairs over training",
    "The black line is the mean of the coloured or thin ones. Its control is what the model's own "
    "preference between the differing words scores without context.",
)
def pairs_over_training(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, "task", size=(4.2 if rows["task"].nunique() == 1 else 1.9, 1.6))
    shades: dict[str, str] = {}
    for ax, task, part in panels:
        curves = dict(list(part.set_index("step").groupby("group", sort=False)))
        mean = curves.pop(task)
        ax.plot(mean["control"], color=look.GREY, linewidth=0.8, linestyle="--", label="control")
        for group, curve in curves.items():
            if len(curves) > _MOST_PANELS:
                ax.plot(curve["accuracy"], color=look.GREY, linewidth=0.5, alpha=0.6)
            else:
                name = str(group).removeprefix(f"{task}/")
                shade = shades.setdefault(name, _COLOURS[len(shades) % len(_COLOURS)])
                draw_curve(ax, curve["accuracy"], shade, label=shortened(name))
        draw_curve(ax, mean["accuracy"], look.INK, label="mean")
        ax.set_title("All tasks" if task == "all" else shortened(task, 28))
        accuracy_axis(ax)
        step_axis(ax, labels)
    return look.with_legend(figure)


def findings(results: Tables) -> Iterator[Finding]:
    if (rows := against_control(results)).empty:
        return
    about, since = _about(results), holds_since(rows.index, rows["clear"])
    accuracy, control = rows[["accuracy", "control"]].iloc[-1]
    sentence = (
        f"Accuracy on {_scored(about) if about else 'the minimal pairs'} is {percent(accuracy)}, "
        f"against {percent(control)} for the model's own preference without context"
    )
    if len(rows) > 1:
        sentence += f" and {percent(rows['accuracy'].iloc[0])} at step {count(rows.index[0])}"
    if (step := _rise_step(rows)) is not None:
        sentence += f"; nine tenths of its rise over that control came by step {count(step)}"
    sentence += ", so the model is not shown to choose by context." if since is None else "."
    lead = Lead.SPARE if PAIRS in results and about and about.built_in else Lead.NEEDED
    said = partial(Finding, lead=lead if results.kind == "analysis" else Lead.USUAL)
    said = partial(said, clear=since is not None, sample=about.pairs if about else np.nan)
    yield said(sentence, "pair_accuracy", accuracy, control=control, step=step)
    if since is None:
        return
    is_clear, since = clear_tasks(results).iloc[-1], since if len(rows) > 1 else None
    yield said(_where_clear(is_clear, since), "clear_tasks", is_clear.sum(), step=since)
    curves = pair_curves(results)
    cells = curves.iloc[-1][[g for task, inner in _tasks(curves).items() for g in inner or [task]]]
    if cells.min() < cells.max():
        sentence = (
            f"It is highest on {cells.idxmax()} ({percent(cells.max())}) and lowest on "
            f"{cells.idxmin()} ({percent(cells.min())}). Conditions count equally within a task, "
            "and so do tasks."
        )
        yield Finding(sentence, "range_of_accuracy", cells.max() - cells.min())


def _where_clear(is_clear: pd.Series, since: int | None) -> str:
    sentence, are_several = "It is clearly above the control", len(is_clear) > 1
    if len(others := is_clear.index[~is_clear]):
        sentence += f" in {count(is_clear.sum())} of the {counted(len(is_clear), 'task')}"
        sentence += f" (not in {listed(others)})" * (len(others) <= _MOST_NAMED)
    elif are_several:
        sentence += " in every task"
    if since is not None:
        sentence += f", and has been{' in some task' * are_several} since step {count(since)}"
    return f"{sentence}."


def methods(results: Tables) -> Iterator[str]:
    if about := _about(results):
        yield (
            f"We scored {_scored(about)}, each as right if its good sentence was "
            "the likelier (Linzen et al., 2016). The control was what the model's own preference "
            "between the differing words scores without their context. A task counted as above it "
            "if it led by five points and by a one-sided test at 2.5%, corrected for the number of "
            "tasks, whose standard error allows for pairs that share words."
        )
        if about.skipped:
            reasons = "; ".join(f"{why}: {count(n)}" for why, n in about.skipped_for.items())
            yield (
                f"Of {count(about.pairs + about.skipped)} pairs, {count(about.skipped)} could not "
                f"be scored{f' ({reasons})' * bool(reasons)}."
            )
        if unknown := about.with_unknown_words:
            yield f"In {counted(unknown, 'scored pair')}, both sentences had an unknown word."


def pairs_table(results: Tables) -> Listing:
    is_clear, rows = clear_tasks(results).tail(1).any(), results.last_rows(PAIRS)
    low, high = (rows[end].map(percent).astype(str) for end in ("ci_low", "ci_high"))
    verdicts = ["clearly" if is_clear.get(task) else "not shown" for task in rows["task"]]
    cells: dict[str, Any] = {
        "scored": rows["pairs"].map(count),
        "skipped": rows["skipped"].map(count),
        "accuracy": rows["accuracy"].map(percent),
        "95% interval": (low + " to " + high).where(rows["accuracy"].notna(), MISSING),
        "control": rows["control"].map(percent),
        "task above its control": verdicts,
    }
    return Listing("Accuracy in each condition", rows[["task", "condition"]].assign(**cells))


SECTIONS = [
    Section(
        "Minimal pairs",
        [pair_accuracy, pairs_over_training],
        findings,
        [pairs_table],
        question="Does it prefer grammatical sentences?",
        methods=methods,
        references=[
            "Linzen, Dupoux and Goldberg (2016). Assessing the Ability of LSTMs to Learn "
            "Syntax-Sensitive Dependencies. TACL 4, 521–535."
        ],
        courses=courses,
        kinds=("training", "analysis"),
    )
]


def _series(results: Tables) -> Iterator[tuple[int, str, float]]:
    """If the run's probe scored pairs too, these are the ones that were asked for."""
    for step in results.distinct(PAIRS, "step", "accuracy"):
        for row in pair_metrics(results.rows(PAIRS, step=step)):
            yield step, metric_key("pairs", row.metric, None, row.group, row.control), row.value


_CURVES = {
    "Accuracy by task": f"pairs/{PAIR_ACCURACY}/[^/]+(/control_context_free)?",
    "Accuracy by condition": f"pairs/{PAIR_ACCURACY}/[^/]+/(?!control_)[^/]+",
}
LOGGED = Logged([PAIRS], series=_series, curves={"Minimal pairs": _CURVES})
