"""What users' own code gave: their probes' metrics, their stages' tables and their sections.

A user's sections are run once, as the analysis ends, and what they give is stored. Every report is
made from that, so opening a folder never runs anyone's code.
"""

from base64 import b64decode, b64encode
from collections.abc import Container, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.core.errors import LMDynamicsError, described
from lm_dynamics.core.outputs import SUMMARY
from lm_dynamics.core.results import CurveKey, Tables
from lm_dynamics.core.schema import Table
from lm_dynamics.core.sections import Finding, Lead, Listing, Plot, Section, findings_table
from lm_dynamics.core.settings import flattened
from lm_dynamics.core.tables import custom_tables, plain
from lm_dynamics.pipeline.analysis import Analysis, imported
from lm_dynamics.report import drawing, look, wording
from lm_dynamics.report.page import Contents
from lm_dynamics.report.saving import StoredFigure
from lm_dynamics.report.wording import MISSING, capitalised, count, counted, figures, layer_name

_MOST_QUOTED, _MOST_LEADING = 6, 2
_MOST_ROWS = 50


def own_curves(results: Tables, built_in: Container[str]) -> dict[str, list[CurveKey]]:
    """The curves of each metric that is not built in."""
    curves: dict[str, list[CurveKey]] = {}
    for key in results.metric_curves:
        if key[0] not in built_in:
            curves.setdefault(key[0], []).append(key)
    return curves


def curve_name(layer: Any, group: str, control: str = "") -> str:
    parts = ["" if pd.isna(layer) else layer_name(layer), group, control and f"control: {control}"]
    return ", ".join(filter(None, parts))


def _draw(rows: pd.DataFrame, labels: Tables) -> Figure:
    rows = rows.assign(curve=list(map(curve_name, rows["layer"], rows["group"])))
    # One legend serves all panels, so a layer and group keep their colour throughout.
    colours = {name: look.colour(n) for n, name in enumerate(rows["curve"].unique())}
    width = 4.6 if rows["metric"].nunique() == 1 else 2.6
    figure, panels = drawing.facets(rows, "metric", size=(width, 1.6))
    for ax, metric, curves in panels:
        drawing.draw_curves(ax, curves, "curve", colours.__getitem__)
        drawing.control_keys(ax, [control for control in curves["control"].unique() if control])
        ax.set(title=metric, ylabel="Value")
        ax.yaxis.set_major_formatter(look.short)
        drawing.step_axis(ax, labels)
    return look.with_legend(figure)


def _findings(metrics: dict[str, list[CurveKey]], results: Tables) -> Iterator[Finding]:
    for number, (metric, keys) in enumerate(metrics.items()):
        step = max(results.metric_curves[key].index[-1] for key in keys)
        curves = {curve_name(*key[1:]): results.metric_curves[key] for key in keys}
        last = {name: curve[step] for name, curve in curves.items() if step in curve}
        values = [figures(value) + f" ({name})" * bool(name) for name, value in last.items()]
        more = f" and {len(values) - _MOST_QUOTED} more" if len(values) > _MOST_QUOTED else ""
        when, quoted = capitalised(drawing.at_step(results, step)), ", ".join(values[:_MOST_QUOTED])
        lead = Lead.SPARE if number < _MOST_LEADING else None
        first = next(iter(last.values()))
        yield Finding(f"{when}, {metric} is {quoted}{more}.", metric, first, step=step, lead=lead)


def probes_section(results: Tables, built_in: Container[str]) -> Section[Tables]:
    """On the metrics that are not among the `built_in` ones."""
    metrics = own_curves(results, built_in)
    rows = drawing.metric_rows(results, *metrics)
    reading, title = "One panel for each metric.", "Your metrics over training"
    marks = {"Broken lines are the probe's own controls.": "control != ''"}
    return Section(
        "Your probes",
        [Plot("own_probes", title, reading, lambda _: rows, _draw, marks=marks)],
        partial(_findings, metrics),
        question="What did your probes find?",
        kinds=("training", "analysis"),
    )


def _cell(value: Any) -> str:
    if value is None:
        return MISSING
    if isinstance(value, float):
        return count(value) if value.is_integer() else figures(value)
    return wording.shortened(str(value))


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
    caption = [f"{table.about} {size}", *(f"{each.name}: {each.meaning}" for each in table.columns)]
    return Listing(table.file, pd.DataFrame(cells, columns=shown.columns), caption)


def tables_section(results: Tables) -> Section[Tables]:
    """It is drawn from the declarations in summary.json, so no user's code is imported."""
    tables = [table for table in custom_tables(results.get(SUMMARY, {})) if table in results]
    return Section("Your tables", listings=[partial(_listing, table=table) for table in tables])


def run_sections(analyses: Sequence[Analysis], results: Tables, taken: list[str]) -> list[Any]:
    """The lines of custom_sections.jsonl. `taken` has the names of the other figures."""
    lines = []
    for analysis in analyses:
        try:
            for section in imported(analysis.sections):
                lines.append(_line(analysis.name, section, results, taken))
        except Exception as error:  # not a SettingError, after which the stages would be lost
            raise LMDynamicsError(
                f"a section of the analysis {analysis.name} failed with {described(error)}.\n"
                "Correct it, and go on with resume=true."
            ) from error
    return lines


def _line(name: str, section: Section[Tables], results: Tables, taken: list[str]) -> Any:
    contents, plots = Contents([(name, section)], results, results.labels()), []
    findings_table(contents.findings)  # which checks that their numbers are numbers
    for plot, rows, figure in contents.figures():
        if plot.name in taken:
            raise ValueError(f"there is already another figure named {plot.name}")
        taken.append(plot.name)
        plots.append(
            {"name": plot.name, "title": plot.title, "rows": rows.to_dict("list")}
            | {"reading": plot.caption(rows, results)}
            | {kind: b64encode(look.rendered(figure, kind)).decode() for kind in ("png", "pdf")}
        )
    methods, references = contents.methods()
    findings = [asdict(finding) for finding in contents.findings]
    about = {"analysis": name, "title": section.title, "methods": methods, "references": references}
    return plain(about | {"findings": findings, "plots": plots})


def stored_section(line: dict[str, Any]) -> Section[Tables]:
    findings = [
        Finding(**{key: value for key, value in fields.items() if value is not None})
        for fields in line["findings"]
    ]
    # The user asked for it, so its first finding opens the page.
    findings[:1] = [replace(first, lead=Lead.NEEDED) for first in findings[:1]]
    return Section(
        line["title"],
        [_plot(**plot) for plot in line["plots"]],
        lambda _: findings,
        question=line["title"],
        methods=lambda _: filter(None, [line["methods"]]),
        references=line["references"],
    )


def _plot(name: str, title: str, reading: str, rows: Any, png: str, pdf: str) -> Plot[Tables]:
    stored = partial(StoredFigure, b64decode(png), b64decode(pdf))
    return Plot(name, title, reading, lambda _: pd.DataFrame(rows), lambda *_: stored())
