"""Whether accuracy on minimal pairs is clearly above its control. Every finding asks here."""

import pandas as pd

from lm_dynamics.analyses.pairs.tables import PAIR_ACCURACY, PAIR_CONTROLS, PAIRS
from lm_dynamics.core.results import Tables
from lm_dynamics.text.pairs import NO_CONDITION


def pair_curves(run: Tables, column: str = "accuracy") -> pd.DataFrame:
    """A column of pairs.csv as steps by groups, or else what the live probe recorded of it."""
    if (rows := run.rows(PAIRS, "accuracy")).empty:
        groups, control = run.metric_groups(PAIR_ACCURACY), PAIR_CONTROLS[column]
        curves = {group: run.curve(PAIR_ACCURACY, group=group, control=control) for group in groups}
        return pd.DataFrame({group: curve for group, curve in curves.items() if len(curve)})
    return pd.DataFrame({step: pair_groups(at, column) for step, at in rows.groupby("step")}).T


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


def pair_groups(rows: pd.DataFrame, column: str = "accuracy") -> dict[str, float]:
    """One step of pairs.csv as the groups of `pair_accuracy`: `all`, TASK and TASK/CONDITION.

    A task's conditions count equally, and so do the tasks. Only tasks have a threshold.
    """
    rows = rows.dropna(subset="accuracy")
    tasks = rows.groupby("task", sort=False)[column].mean()
    groups = {str(task): value for task, value in tasks.items()}
    if column == "threshold":
        return groups
    for row in rows[rows["condition"] != NO_CONDITION].to_dict("records"):
        groups[f"{row['task']}/{row['condition']}"] = row[column]
    return groups | {"all": tasks.mean()}
