"""What users' own code measured: the metrics of their probes, and the tables of their stages."""

from collections.abc import Container, Iterator
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.core.findings import Finding, Lead
from lm_dynamics.core.outputs import SUMMARY
from lm_dynamics.core.results import CurveKey, Tables
from lm_dynamics.core.schema import Table
from lm_dynamics.core.sections import Listing, Plot, Section
from lm_dynamics.core.settings import flattened
from lm_dynamics.core.tables import custom_tables, plain
from lm_dynamics.report import look
from lm_dynamics.report.drawing import (
    at_step,
    control_keys,
    draw_curves,
    facets,
    metric_rows,
    step_axis,
)
from lm_dynamics.report.wording import MISSING, capitalised, count, counted, figures, layer_name

_MOST_QUOTED, _MOST_LEADING = 6, 2
_MOST_ROWS = 50
_LONGEST_CELL = 200


def own_curves(results: Tables, built_in: Container[str]) -> dict[str, list[CurveKey]]:
    """The curves of each metric that is not built in."""
    curves: dict[str, list[CurveKey]] = {}
    for key in results.metric_curves:
        if key[0] not in built_in:
            curves.setdefault(key[0], []).append(key)
    return curves


def curve_name(key: CurveKey) -> str:
    _, layer, group, control = key
    parts = ["" if layer is None else layer_name(layer), group, control and f"control: {control}"]
    return ", ".join(part for part in parts if part)


def _rows(built_in: Container[str], results: Tables) -> pd.DataFrame:
    return metric_rows(results, *own_curves(results, built_in))


def _draw(rows: pd.DataFrame, labels: Tables) -> Figure:
    keys = [
        ("", None if pd.isna(n) else n, group, "")
        for n, group in zip(rows["layer"], rows["group"], strict=True)
    ]
    rows = rows.assign(curve=list(map(curve_name, keys)))
    # One legend serves all panels, so a layer and group keep their colour throughout.
    colours = {name: look.colour(n) for n, name in enumerate(rows["curve"].unique())}
    figure, panels = facets(
        rows, "metric", size=(4.6 if rows["metric"].nunique() == 1 else 2.6, 1.6)
    )
    for ax, metric, curves in panels:
        draw_curves(ax, curves, "curve", colours.__getitem__)
        control_keys(ax, [control for control in curves["control"].unique() if control])
        ax.set(title=metric, ylabel="Value")
        ax.yaxis.set_major_formatter(look.short)
        step_axis(ax, labels)
    return look.with_legend(figure)


def _findings(built_in: Container[str], results: Tables) -> Iterator[Finding]:
    for number, (metric, keys) in enumerate(own_curves(results, built_in).items()):
        step = max(results.metric_curves[key].index[-1] for key in keys)
        curves = {curve_name(key): results.metric_curves[key] for key in keys}
        last = {name: curve[step] for name, curve in curves.items() if step in curve}
        values = [figures(value) + f" ({name})" * bool(name) for name, value in last.items()]
        more = f" and {len(values) - _MOST_QUOTED} more" if len(values) > _MOST_QUOTED else ""
        when, quoted = capitalised(at_step(results, step)), ", ".join(values[:_MOST_QUOTED])
        lead = Lead.SPARE if number < _MOST_LEADING else None
        first = next(iter(last.values()))
        yield Finding(f"{when}, {metric} is {quoted}{more}.", metric, first, step=step, lead=lead)


def probes_section(built_in: Container[str]) -> Section[Tables]:
    """On the metrics that are not among the `built_in` ones."""
    reading = "One panel for each metric. Broken lines are the probe's own controls."
    return Section(
        "Your probes",
        [
            Plot(
                "own_probes", "Your metrics over training", reading, partial(_rows, built_in), _draw
            )
        ],
        partial(_findings, built_in),
        question="What did your probes find?",
        kinds=("training", "analysis"),
    )


def _cell(value: Any) -> str:
    if value is None:
        return MISSING
    if isinstance(value, float):
        return count(value) if value.is_integer() else figures(value)
    text = str(value)
    return text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "…"


def _as_rows(table: Table, content: Any) -> pd.DataFrame:
    """Any kind of table as rows. An array is described by its shape."""
    if isinstance(content, pd.DataFrame):
        return content
    if table.file.endswith(".npz"):
        content = {name: f"an array of shape {array.shape}" for name, array in content.items()}
    if isinstance(content, dict):
        return pd.DataFrame(flattened(content).items(), columns=["name", "value"], dtype=object)
    return pd.DataFrame({"value": pd.Series(content, dtype=object)})


def _listing(results: Tables, table: Table) -> Listing:
    rows = _as_rows(table, results[table])
    size = f"It has {counted(len(rows), 'row')}"
    size += f", and the first {_MOST_ROWS} are shown." if len(rows) > _MOST_ROWS else "."
    shown = rows.head(_MOST_ROWS)
    cells = [[_cell(value) for value in row] for row in plain(shown.to_numpy(object))]
    meanings = [f"{column.name}: {column.meaning}" for column in table.columns]
    return Listing(
        table.file, pd.DataFrame(cells, columns=shown.columns), [f"{table.about} {size}", *meanings]
    )


def tables_section(results: Tables) -> Section[Tables]:
    """It is drawn from the declarations in summary.json, so no user's code is imported."""
    tables = [table for table in custom_tables(results.get(SUMMARY, {})) if table in results]
    return Section(
        "Your tables",
        listings=[partial(_listing, table=table) for table in tables],
    )
