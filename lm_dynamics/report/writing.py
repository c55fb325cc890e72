"""A folder's report: its sections, and the writing of its files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from lm_dynamics.core.folders import atomic_write
from lm_dynamics.core.outputs import CUSTOM_SECTIONS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Section
from lm_dynamics.core.settings import flattened
from lm_dynamics.core.tables import Files, write_table
from lm_dynamics.pipeline.analysis import Analysis, imported, metric_families
from lm_dynamics.pipeline.probes.summary import ProbeSummary
from lm_dynamics.report import custom, methods, training
from lm_dynamics.report.explorer import explorer_data
from lm_dynamics.report.naming import of_heads, says_head
from lm_dynamics.report.page import Contents, Frame, render_page
from lm_dynamics.report.privacy import without_paths
from lm_dynamics.report.saving import save_figures
from lm_dynamics.report.timeline import timeline_section
from lm_dynamics.report.wording import figures, known, percent

REPORT = "report.html"
FIGURES = "figures"


def contents_of(tables: Files, analyses: Sequence[Analysis]) -> Contents[Tables]:
    """The sections of a folder's report: the report's own, and those of the analyses."""
    results = Tables(without_paths([tables])[0])
    is_of_heads = says_head(results)
    left_out, stored = dict(results.about.left_out), results.get(CUSTOM_SECTIONS, ())
    sections = [
        # If an analysis was left out, its first section says why.
        (each.name, replace(section, absent=left_out.pop(each.name, section.absent)))
        for each in analyses
        for written in sections_of(each, results)
        for section in [of_heads(written) if is_of_heads and each.of_units else written]
    ]
    sections = [
        ("training", methods.SECTION),
        ("training", training.SECTION),
        ("timeline", timeline_section([training.SECTION, *(s for _, s in sections)], results)),
        *sections,
        *((line["analysis"], custom.stored_section(line)) for line in stored),
        ("custom", custom.probes_section(results, metric_families(analyses))),
        ("custom", custom.tables_section(results)),
    ]
    shown = [
        (name, section if results.kind == section.kinds[0] else replace(section, absent=""))
        for name, section in sections
        if results.kind in section.kinds
    ]
    return Contents(shown, results, results.labels())


def sections_of(analysis: Analysis, results: Tables) -> Sequence[Section[Tables]]:
    """If it left nothing in the folder they keep only their names, and search no empty tables."""
    sections, probe = imported(analysis.sections), analysis.probe
    traces = [table in results for table in (*analysis.tables, *(probe.tables if probe else ()))]
    traces += [results.record(kind) is not None for kind in analysis.records]
    traces += [bool(results.metric_groups(metric)) for metric in (probe.metrics if probe else ())]
    if any(traces) or not analysis.records:  # without a record, it may have run and left nothing
        return sections
    return [
        Section(each.title, plots, kinds=each.kinds, absent=each.absent)
        for each in sections
        for plots in [[replace(plot, table=lambda _: None) for plot in each.plots]]
    ]


def write_page(
    contents: Contents[Tables], analyses: Sequence[Analysis], folder: Path, out: Path | None = None
) -> Path:
    """The report of `folder`, in that folder or in `out`."""
    return write_contents(out or folder, _frame(contents, analyses, folder), contents)


def write_contents(out: Path, frame: Frame, contents: Contents[Any]) -> Path:
    captions = {}

    def figures() -> Iterator[tuple[str, Figure]]:
        for plot, rows, figure in contents.figures():
            write_table(out / FIGURES / f"{plot.name}.csv", rows)
            captions[plot.name] = plot.caption(rows, contents.subject)
            yield plot.name, figure

    pictures = save_figures(figures(), out / FIGURES)
    saved = {name: replace(each, caption=captions[name]) for name, each in pictures.items()}
    # A figure from an earlier drawing would show numbers that the tables no longer hold.
    for name in {plot.name for plot in contents.plots}.difference(saved):
        for suffix in ("png", "pdf", "csv"):
            (out / FIGURES / f"{name}.{suffix}").unlink(missing_ok=True)
    tables = sorted(path.name for path in out.glob("[!.]*.csv"))
    page = render_page(replace(frame, files=tables), contents, saved)
    with atomic_write(out / REPORT) as file:
        file.write_bytes(page.encode("utf-8", "backslashreplace"))  # a path may not be Unicode
    return out / REPORT


def _frame(contents: Contents[Tables], analyses: Sequence[Analysis], folder: Path) -> Frame:
    results, (sentences, references) = contents.subject, contents.sentences()
    about = results.about
    skipped = (results.record(ProbeSummary) or ProbeSummary()).skipped.values()
    said = [*about.warnings, *(section.absent for _, section in contents.sections)]
    machine = about.model_dump(include={"device", "precision", "data_hash"}, exclude_none=True)
    return Frame(
        title=f"{results.kind.capitalize()}: {folder.resolve().name}",
        subtitle=_about_model(results),
        warnings=about.warnings,
        commands=[about.command] if about.command else [],
        notes=[note for note in (*about.notes, *skipped) if not any(note in each for each in said)],
        records={
            "Settings": flattened(results.config),
            "Versions and hardware": about.versions | machine,
            "Seconds by phase": {phase: figures(value) for phase, value in about.seconds.items()},
        },
        explorer=explorer_data(results, analyses),
        methods=" ".join([*sentences, methods.software([results])]).strip(),
        references=references,
    )


def _about_model(results: Tables) -> str:
    parts = [results.about.architecture]
    if model := results.about.model:
        config = results.config
        parts += [f"{key}={config[key]}" for key in ("checkpoint", "text") if config.get(key)]
        if known(real := model.perplexity, shuffled := model.shuffled_perplexity):
            parts.append(f"perplexity {figures(real)} on the text ({figures(shuffled)} shuffled)")
        if known(model.unknown_rate):
            parts.append(f"{percent(model.unknown_rate)} unknown tokens")
    return " · ".join(filter(None, parts))
