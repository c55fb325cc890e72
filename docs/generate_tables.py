"""Writes docs/tables.md from the declared tables and records. A test checks that it is current."""

from pathlib import Path
from typing import get_args

from pydantic import BaseModel

from lm_dynamics.api.results import REPORTED, TABLES
from lm_dynamics.core.outputs import SUMMARY
from lm_dynamics.core.summary import AnalysisFacts, ModelFacts, Provenance, RunFacts
from lm_dynamics.pipeline.analysis import imported
from lm_dynamics.pipeline.probes.summary import ProbeSummary
from lm_dynamics.report import training

PAGE = Path(__file__).with_name("tables.md")
OPENING = """# Every file, column and figure

<!-- Written by generate_tables.py from the declarations in the source. -->

`lm_dynamics.Results.read(FOLDER)` opens each of these files under its name without the suffix,
which only an `.npz` beside a `.csv` of the same name keeps.
[outputs.md](outputs.md) and [analysis-outputs.md](analysis-outputs.md) say which command writes
which. Layers and units count from 0. An empty cell, or `null` in
JSON, means that there is no such value.
"""
FIGURES = """
## Figures

A figure that has nothing to show is not drawn. Besides these there are `timeline` and `own_probes`,
and in a comparison `claim_verdicts` and those that start with `compared_` or `side_by_side_`.

| name | title |
|---|---|
"""
RECORDS = {
    "In every folder": [Provenance, ModelFacts],
    "In a training run": [RunFacts],
    "In an analysis": [AnalysisFacts],
    "From the probes": [ProbeSummary],
    **{f"From `{each.name}`": each.records for each in REPORTED if each.records},
}


def models_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for part in get_args(annotation) for model in models_in(part)]


def key_rows(model, above, described):
    """A row for each key, and then for those within it. `described` says where each model is."""
    for name, field in model.model_fields.items():
        key, meaning = ".".join(filter(None, [above, name])), (field.description or "").split()
        inner = next(iter(models_in(field.annotation)), None)
        if inner in described:
            meaning.append(f"Its keys are those of `{described[inner]}`.")
        yield f"| `{key}` | " + " ".join(meaning).replace("|", r"\|") + " |"
        if inner and inner not in described:
            described[inner] = key
            yield from key_rows(inner, key, described)


def summary_keys():
    lines = ["", "A key `a.b` is `b` within `a`, or within each item of `a`."]
    for heading, records in RECORDS.items():
        lines += ["", f"### {heading}", "", "| key | meaning |", "|---|---|"]
        lines += [row for record in records for row in key_rows(record, record.key, {})]
    return lines


def section(table):
    lines = ["", f"## {table.file}", "", table.about]
    if table is SUMMARY:
        lines += summary_keys()
    if table.columns:
        lines += ["", "| column | type | meaning |", "|---|---|---|"]
    for column in table.columns:
        name = f"`{column.name}_L`, for each layer L" if column.by_layer else f"`{column.name}`"
        kind = column.type.__name__ + ", optional" * column.optional
        lines.append(f"| {name} | {kind} | {column.meaning} |")
    return "\n".join(lines) + "\n"


def figures():
    sections = [training.SECTION, *(s for each in REPORTED for s in imported(each.sections))]
    titles = {plot.name: plot.title for each in sections for plot in each.plots}
    return FIGURES + "".join(f"| `{name}` | {title} |\n" for name, title in titles.items())


def page():
    return OPENING + "".join(map(section, TABLES)) + figures()


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
