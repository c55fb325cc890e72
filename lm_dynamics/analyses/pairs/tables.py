"""The tables on minimal pairs."""

import pandas as pd

from lm_dynamics.core.columns import STEP, interval
from lm_dynamics.core.schema import Column, Table

NO_CONDITION = "all"
PAIR_ACCURACY = "pair_accuracy"
PAIR_CONTROLS = {"accuracy": "", "control": "context_free", "threshold": "threshold"}
"""Columns of pairs.csv, each with its `control` in that metric's rows of metrics.csv."""

_CELL = [
    Column("task", str, "what the pairs test; by default, the name of their file"),
    Column("condition", str, f"a kind of pair within the task, or `{NO_CONDITION}`"),
]
PAIRS = Table(
    "pairs.csv",
    "Accuracy on minimal pairs, for each snapshot, task and condition. Intervals are Wilson's.",
    [
        STEP,
        *_CELL,
        Column("pairs", int, "how many pairs were scored"),
        Column("skipped", int, "how many others were not, as when a differing word is unknown"),
        Column(
            "accuracy", float, "the share in which the good sentence is likelier; a tie is wrong"
        ),
        *interval("accuracy", "ci_"),
        Column(
            "control",
            float,
            "the accuracy of the model's own preference between the differing words, without their context",
        ),
        Column(
            "threshold",
            float,
            "what the task's accuracy, the mean over its conditions, must exceed to be clearly above its control",
        ),
    ],
)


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


TABLES = [PAIRS]
