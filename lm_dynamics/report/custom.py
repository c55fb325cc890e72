"""What users' own code measured: the metrics of their probes, and the tables of their stages."""

from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.core.metrics import CUSTOM, family_of
from lm_dynamics.core.results import CurveKey, Tables
from lm_dynamics.core.schema import Table
from lm_dynamics.core.sections import Listing, Section, plot
from lm_dynamics.core.settings import flattened
from lm_dynamics.core.tables import custom_tables, plain
from lm_dynamics.report import look
from lm_dynamics.report.drawing import at_step, draw_curve, step_axis
from lm_dynamics.report.wording import MISSING, capitalised, count, counted, figures, layer_name

_MOST_QUOTED = 6
_MOST_ROWS = 50
_LONGEST_CELL = 200


def own_curves(results: Tables) -> dict[str, list[CurveKey]]:
    """The curves of each metric that is not built in."""
    curves: dict[str, list[CurveKey]] = {}
    for key in results.metric_curves:
        if family_of(key[0]) == CUSTOM:
            curves.setdefault(key[0], []).append(key)
    return curves


def curve_name(key: CurveKey) -> str:
    _, layer, group, control = key
    parts = ["" if layer is None else layer_name(layer), group, control and f"control: {control}"]
    return ", ".join(part for part in parts if part)


@plot(
    "Your metrics over training",
    "One panel for each metric. Broken lines are the probe's own controls.",
)
def own_probes(results: Tables) -> Figure | None:
    if not (metrics := own_curves(results)):
        return None
    # One legend serves all panels, so a layer and group keep their colour throughout.
    series = list(dict.fromkeys(key[1:3] for keys in metrics.values() for key in keys))
    figure, axes = look.panels(len(metrics), size=(4.6 if len(metrics) == 1 else 2.6, 1.6))
    for ax, (metric, keys) in zip(axes, metrics.items(), strict=True):
        for key in keys:
            shade = look.colour(series.index(key[1:3]))
            draw_curve(ax, results.metric_curves[key], shade, key[3], label=curve_name(key))
        ax.set(title=metric, ylabel="Value")
        ax.yaxis.set_major_formatter(look.short)
        step_axis(ax, results)
    return look.with_legend(figure)


def findings(results: Tables) -> list[str]:
    sentences = []
    for metric, keys in own_curves(results).items():
        step = max(results.metric_curves[key].index[-1] for key in keys)
        values = [
            figures(results.metric_curves[key][step])
            + (f" ({name})" if (name := curve_name(key)) else "")
            for key in keys
            if step in results.metric_curves[key]
        ]
        more = f" and {len(values) - _MOST_QUOTED} more" if len(values) > _MOST_QUOTED else ""
        sentences.append(
            f"{capitalised(at_step(results, step))}, {metric} is "
            f"{', '.join(values[:_MOST_QUOTED])}{more}."
        )
    return sentences


PROBES = Section("Your probes", [own_probes], findings, kinds=("training", "analysis"))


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
    tables = [table for table in custom_tables(results.fact() or {}) if table in results]
    return Section(
        "Your tables",
        findings=lambda _: [f"{table.file}: {table.about}" for table in tables],
        listings=[partial(_listing, table=table) for table in tables],
    )
