"""Accuracy on minimal pairs: by condition, and over training."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lm_dynamics.analyses.pairs.control import (
    against_control,
    clear_since,
    clear_tasks,
    pair_curves,
)
from lm_dynamics.analyses.pairs.tables import PAIRS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Listing, Section, plot
from lm_dynamics.report import look
from lm_dynamics.report.drawing import draw_curve, step_axis
from lm_dynamics.report.gains import Gain
from lm_dynamics.report.wording import MISSING, count, counted, known, listed, percent
from lm_dynamics.text.pairs import NO_CONDITION

_COLOURS = [shade for shade in look.PALETTE if shade != look.INK]
_MOST_PANELS = 6
_MOST_ROWS = 80
_LONGEST_NAME = 48
_MOST_NAMED = 3
LEARNED = 0.1  # what a lead that was clear from the start must gain, to be given a step


def cell_name(row: dict[Any, Any]) -> str:
    """A task and its condition."""
    return row["task"] + f", {row['condition']}" * (row["condition"] != NO_CONDITION)


def shortened(name: str, most: int = _LONGEST_NAME) -> str:
    return name if len(name) <= most else f"{name[: most // 2 - 1]}…{name[-most // 2 :]}"


def accuracy_axis(ax: Axes, label: str = "Accuracy") -> None:
    ax.set(ylim=(-0.03, 1.03), ylabel=label, yticks=np.linspace(0, 1, 5))
    ax.yaxis.set_major_formatter(PercentFormatter(1))


def _last(results: Tables, *filled: str) -> pd.DataFrame:
    return results.rows(PAIRS, *filled, step=max(results.distinct(PAIRS, "step"), default=0))


def rise_step(results: Tables) -> int | None:
    """The step by which the lead over the control made nine tenths of a clear rise."""
    if (rows := against_control(results)).empty:
        return None
    lead = rows["accuracy"] - rows["control"]
    has_risen = not rows["clear"].iloc[0] or lead.iloc[-1] - lead.iloc[0] >= LEARNED
    return Gain(lead, bool(rows["clear"].iloc[-1] and has_risen)).step


def _tasks(curves: pd.DataFrame) -> dict[str, list[str]]:
    """Each task's group, with those of its conditions."""
    groups = [group for group in curves.columns if group != "all"]
    inner = {task: [g for g in groups if g.startswith(f"{task}/")] for task in groups}
    conditions = {group for own in inner.values() for group in own}
    return {task: own for task, own in inner.items() if task not in conditions}


@plot(
    "Accuracy by task and condition",
    "The share of pairs in which the good sentence is the likelier, with its 95% interval. The "
    "control is what the model's own preference between the differing words scores without "
    "context.",
    remark=lambda results: (
        f"Only the first {_MOST_ROWS} are drawn." * (len(_last(results, "accuracy")) > _MOST_ROWS)
    ),
)
def pair_accuracy(results: Tables) -> Figure | None:
    if (rows := _last(results, "accuracy").head(_MOST_ROWS)).empty:
        return None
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
    ax.set(xlim=(-0.03, 1.06), ylim=(len(rows) - 0.4, -0.6), xlabel="Accuracy")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set_ylabel("Pairs")
    return look.with_legend(figure)


@plot(
    "Minimal pairs over training",
    "The black line is the mean of the coloured or thin ones. Its control is what the model's own "
    "preference between the differing words scores without context.",
)
def pairs_over_training(results: Tables) -> Figure | None:
    if len(curves := pair_curves(results)) < 2:
        return None
    tasks = _tasks(curves)
    if len(tasks) > _MOST_PANELS or not any(tasks.values()):
        tasks = {"all": list(tasks)}
    figure, axes = look.panels(len(tasks), size=(4.2 if len(tasks) == 1 else 1.9, 1.6))
    shades: dict[str, str] = {}
    for ax, (task, groups) in zip(axes, tasks.items(), strict=True):
        control = against_control(results, task)["control"]
        ax.plot(control, color=look.GREY, linewidth=0.8, linestyle="--", label="control")
        for group in groups:
            if len(groups) > _MOST_PANELS:
                ax.plot(curves[group], color=look.GREY, linewidth=0.5, alpha=0.6)
            else:
                name = group.removeprefix(f"{task}/")
                shade = shades.setdefault(name, _COLOURS[len(shades) % len(_COLOURS)])
                draw_curve(ax, curves[group], shade, label=shortened(name))
        draw_curve(ax, curves[task], look.INK, label="mean")
        ax.set_title("All tasks" if task == "all" else shortened(task, 28))
        accuracy_axis(ax)
        step_axis(ax, results)
    return look.with_legend(figure)


def findings(results: Tables) -> list[str]:
    if (curves := pair_curves(results)).empty:
        return []
    about = results.fact("pairs") or results.fact("probes", "pairs") or {}
    kind = "built-in agreement pair" if about.get("built_in") else "minimal pair"
    which = counted(about["pairs"], kind) if "pairs" in about else f"the {kind}s"
    rows, last = against_control(results), curves.iloc[-1]
    sentence = (
        f"Accuracy on {which} is {percent(last['all'])}, against "
        f"{percent(rows['control'].iloc[-1])} for the model's own preference without context"
    )
    if len(rows) > 1:
        sentence += f" and {percent(rows['accuracy'].iloc[0])} at step {count(rows.index[0])}"
    if (since := clear_since(results)) is None:
        return [f"{sentence}, so the model is not shown to choose by context."]
    if (step := rise_step(results)) is not None:
        sentence += f"; nine tenths of its rise over that control came by step {count(step)}"
    sentences = [f"{sentence}.", _where_clear(results, since if len(rows) > 1 else None)]
    cells = last[[group for task, own in _tasks(curves).items() for group in own or [task]]]
    if len(cells) > 1 and cells.min() < cells.max():
        sentences.append(
            f"It is highest on {cells.idxmax()} ({percent(cells.max())}) and lowest on "
            f"{cells.idxmin()} ({percent(cells.min())}). Conditions count equally within a task, "
            "and so do tasks."
        )
    return sentences


def _where_clear(results: Tables, since: int | None) -> str:
    is_clear, sentence = clear_tasks(results).iloc[-1], "It is clearly above the control"
    if is_clear.all():
        sentence += " in every task" * (len(is_clear) > 1)
    else:
        sentence += f" in {count(is_clear.sum())} of the {counted(len(is_clear), 'task')}"
        if len(others := is_clear.index[~is_clear]) <= _MOST_NAMED:
            sentence += f" (not in {listed(list(others))})"
    if since is not None:
        sentence += (
            f", and has been{' in some task' * (len(is_clear) > 1)} since step {count(since)}"
        )
    return f"{sentence}."


def pairs_table(results: Tables) -> Listing:
    is_clear = clear_tasks(results).tail(1).any()
    rows = [
        {
            "task": row["task"],
            "condition": row["condition"],
            "scored": count(row["pairs"]),
            "skipped": count(row["skipped"]),
            "accuracy": percent(row["accuracy"]),
            "95% interval": f"{percent(row['ci_low'])} to {percent(row['ci_high'])}"
            if known(row["accuracy"])
            else MISSING,
            "control": percent(row["control"]),
            "task above its control": "clearly" if is_clear.get(row["task"]) else "not shown",
        }
        for row in _last(results).to_dict("records")
    ]
    return Listing("Accuracy in each condition", pd.DataFrame(rows))


SECTION = Section(
    "Minimal pairs",
    [pair_accuracy, pairs_over_training],
    findings,
    [pairs_table],
    kinds=("training", "analysis"),
)
SECTIONS = [SECTION]
