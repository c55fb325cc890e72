"""Writes docs/tables.md from the declared tables and records. A test checks that it is current."""

from pathlib import Path
from typing import get_args

from pydantic import BaseModel

from lm_dynamics.api.results import REPORTED, TABLES
from lm_dynamics.core.outputs import SUMMARY
from lm_dynamics.core.summary import AnalysisFacts, ModelFacts, Provenance, RunFacts
from lm_dynamics.pipeline.probes.summary import ProbeSummary

PAGE = Path(__file__).with_name("tables.md")
OPENING = """# Every file and column

<!-- Written by generate_tables.py from the declarations in the source. -->

`lm_dynamics.Results.read(FOLDER)` opens each of these files under its name without the suffix.
[outputs.md](outputs.md) and [analysis-outputs.md](analysis-outputs.md) say which command writes
which. Layers and units count from 0. An empty cell, or `null` in
JSON, means that there is no such value.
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


def page():
    return OPENING + "".join(map(section, TABLES))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
