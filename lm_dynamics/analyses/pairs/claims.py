"""Whether accuracy on minimal pairs is clearly above its control. Findings and gates ask here."""

from collections import defaultdict
from collections.abc import Iterable
from math import nan
from statistics import fmean
from typing import Any

import pandas as pd

from lm_dynamics.analyses.pairs.tables import PAIR_ACCURACY, PAIR_CONTROLS, PAIRS
from lm_dynamics.core.metrics import Row
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline.claims import Followed, Gate, Measured
from lm_dynamics.report.gains import rise
from lm_dynamics.text.pairs import NO_CONDITION

_LEARNED = 0.6  # accuracy, where chance is a half
DISTRACTED_TASK = "attractor"
_KEY = ("task", "condition")


def pair_curves(run: Tables, column: str = "accuracy") -> pd.DataFrame:
    """A column of pairs.csv as steps by groups, or else what the live probe recorded of it."""
    if (rows := run.rows(PAIRS, "accuracy")).empty:
        groups, control = run.metric_groups(PAIR_ACCURACY), PAIR_CONTROLS[column]
        curves = {group: run.curve(PAIR_ACCURACY, group=group, control=control) for group in groups}
        return pd.DataFrame({group: curve for group, curve in curves.items() if len(curve)})
    by_step = defaultdict(list)
    for step, *row in zip(*(rows[name] for name in ("step", *_KEY, column)), strict=True):
        by_step[step].append(row)
    return pd.DataFrame({step: _groups(by_step[step], column) for step in sorted(by_step)}).T


def clear_tasks(run: Tables) -> pd.DataFrame:
    """Steps by tasks: whether the task's accuracy is over its threshold."""
    thresholds = pair_curves(run, "threshold")
    return pair_curves(run).reindex_like(thresholds) > thresholds


def against_control(run: Tables, group: str = "all") -> pd.DataFrame:
    """By step, the `accuracy` of a task or of all, its `control`, and whether its lead is `clear`.

    That of all is clear if it is positive, and some task's is clear.
    """
    nothing, tasks = pd.Series(dtype=float), clear_tasks(run)
    rows = pd.DataFrame(
        {name: pair_curves(run, name).get(group, nothing) for name in ("accuracy", "control")}
    )
    clear = (tasks if group == "all" else tasks.filter([group])).any(axis=1)
    leads = rows["accuracy"] > rows["control"]
    return rows.assign(clear=clear.reindex(rows.index, fill_value=False) & leads)


def pair_metrics(rows: pd.DataFrame) -> list[Row]:
    """One step of pairs.csv as rows of metrics.csv."""
    return [
        Row(PAIR_ACCURACY, value, group=group, control=control)
        for column, control in PAIR_CONTROLS.items()
        for group, value in pair_groups(rows, column).items()
    ]


def pair_groups(rows: pd.DataFrame, column: str = "accuracy") -> dict[str, float]:
    """One step of pairs.csv as the groups of `pair_accuracy`: `all`, TASK and TASK/CONDITION.

    A task's conditions count equally, and so do the tasks. Only tasks have a threshold.
    """
    return _groups(rows.dropna(subset="accuracy")[[*_KEY, column]].to_numpy().tolist(), column)


def _groups(rows: list[list[Any]], column: str) -> dict[str, float]:
    def mean(values: Iterable[float]) -> float:
        return fmean([value for value in values if pd.notna(value)] or [nan])

    by_task = defaultdict(list)
    for task, _, value in rows:
        by_task[str(task)].append(value)
    tasks = {task: mean(values) for task, values in by_task.items()}
    if column == "threshold":
        return tasks
    named = {f"{task}/{name}": value for task, name, value in rows if name != NO_CONDITION}
    return tasks | named | {"all": mean(tasks.values())}


def _agreement(name: str, where: str, task: str, *conditions: str) -> tuple[Gate, Followed]:
    """On a task of the built-in pairs. Both numbers count alike, so a preference scores a half."""

    def accuracy(run: Tables) -> pd.Series:
        rows = run.rows(PAIRS, "accuracy", task=task)
        by_step = rows[rows["condition"].isin(conditions)].groupby("step")["accuracy"]
        return by_step.mean()[by_step.count() == len(conditions)]

    def measure(run: Tables) -> Measured | None:
        return Measured(curve.iloc[-1], 0.5) if len(curve := accuracy(run)) else None

    def is_met(run: Tables, last: Measured) -> bool:
        return bool(last.value >= _LEARNED and against_control(run, task)["clear"].iloc[-1])

    gate = Gate(name, f"agreement {where} at {_LEARNED:.0%} or more", measure, is_met)
    followed = Followed(
        f"agreement {where}", accuracy, lambda r: rise(accuracy(r)).reached(0.5), name
    )
    return gate, followed


SIMPLE, _simple = _agreement(
    "gate-simple", "with an adjacent subject", "simple", "singular", "plural"
)
DISTRACTED, _distracted = _agreement(
    "gate-distractor", "across a distractor", DISTRACTED_TASK, "singular_plural", "plural_singular"
)
PARTS = [SIMPLE, DISTRACTED, _simple, _distracted]
