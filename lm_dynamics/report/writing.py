"""Which sections each report has, and the writing of report.html and figures/."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from lm_dynamics.claims.verdicts import judge_alone
from lm_dynamics.errors import StorageError
from lm_dynamics.report.answers import answers, comparison_answers
from lm_dynamics.report.comparison import claim_tables, read_comparison, runs_of
from lm_dynamics.report.explorer import explorer_data
from lm_dynamics.report.layers import is_deep
from lm_dynamics.report.methods import methods, references
from lm_dynamics.report.page import (
    Frame,
    Section,
    Subject,
    draw_sections,
    each_figure,
    find_in_sections,
    render_page,
)
from lm_dynamics.report.privacy import with_short_paths, without_paths
from lm_dynamics.report.saving import save, save_figures
from lm_dynamics.report.topics import (
    ablation,
    claims,
    compared,
    concentration,
    conditions,
    connectivity,
    context,
    custom,
    depth,
    effects,
    features,
    learning,
    over_training,
    pairs,
    questions,
    readouts,
    side_by_side,
    slow_units,
    taggers,
    timeline,
    timescales,
    two_models,
)
from lm_dynamics.report.wording import figures, known, percent
from lm_dynamics.settings import flattened
from lm_dynamics.store.outputs import METRICS, SUMMARY
from lm_dynamics.store.results import Results
from lm_dynamics.store.tables import Tables, read_tables, write_tables

REPORT = "report.html"
FIGURES = "figures"

_PROBES = [concentration.SECTION, readouts.SECTION, taggers.SECTION]
_TRAINING = [
    learning.SECTION,
    timeline.SECTION,
    *_PROBES,
    pairs.SECTION,
    custom.PROBES,
    claims.SECTION,
]
_ANALYSIS = [
    depth.SECTION,
    timescales.SECTION,
    slow_units.SECTION,
    features.SECTION,
    context.SECTION,
    pairs.SECTION,
    effects.SECTION,
    connectivity.SECTION,
    ablation.SECTION,
    conditions.SECTION,
    timeline.SECTION,
    over_training.SECTION,
    two_models.SETTLING,
    two_models.SECTION,
    # Only a series of checkpoints is probed, so an analysis without probes lacks nothing.
    *(replace(section, absent="", headlines=0) for section in _PROBES),
    custom.PROBES,
]
COMPARISON = [
    side_by_side.SECTION,
    compared.RUNS,
    compared.TRAINING,
    compared.ANALYSES,
    claims.SECTION,
    questions.SECTION,
]
_AT_ONE_STEP = [
    concentration.concentration_by_depth,
    concentration.frequency_correlation_by_tag,
    concentration.concentration_by_word,
    taggers.similarity_by_depth,
]
_NO_CONNECTIVITY = "Connectivity is left out: it needs recurrent weights, and this model has none."


def sections_of(results: Results) -> list[Section[Results]]:
    if results.kind != "analysis":
        return _TRAINING
    left_out = results.fact("left_out") or {}
    if "connectivity" in left_out and not results.is_recurrent:
        left_out = left_out | {"connectivity": _NO_CONNECTIVITY}
    sections = [replace(each, absent=left_out.get(each.stage, each.absent)) for each in _ANALYSIS]
    needless = []
    if is_deep(results) and len(results.distinct(METRICS, "step")) == 1:
        # The figures by depth hold all that these would show as single dots.
        needless += [plot for each in _PROBES for plot in each.plots if plot not in _AT_ONE_STEP]
    if not results.is_recurrent:
        needless.append(over_training.core_over_training)
    sections = [replace(s, plots=[p for p in s.plots if p not in needless]) for s in sections]
    return [*sections, custom.tables_section(results), claims.SECTION]


def draw_figures(tables: Tables) -> dict[str, Figure]:
    """The figures of a training run or an analysis, by name. Nothing is written."""
    results = Results(without_paths([tables])[0])
    return draw_sections(sections_of(results), results)


def findings(tables: Tables) -> list[str]:
    """The findings of a training run or an analysis, with the headlines first."""
    results = Results(without_paths([tables])[0])
    return find_in_sections(sections_of(results), results, answers(results))


def write_report(folder: Path, out: Path | None = None) -> Path:
    """Judge the claims on a folder's tables and draw its report, in that folder or in `out`."""
    tables = read_tables(folder)
    claims = judge_alone(tables)
    write_tables(out or folder, claims)
    return draw_report(tables | claims, folder, out)


def draw_report(tables: Tables, folder: Path, out: Path | None = None) -> Path:
    """Write the report of `folder`, whose `tables` include those of the claims."""
    results = Results(without_paths([tables])[0])
    return _write(out or folder, _frame(results, folder), sections_of(results), results)


def write_comparison(
    folders: Sequence[Path], out: Path, labels: Mapping[Path, str] | None = None
) -> Path:
    """Draw several folders together: seeds are pooled, and the rest overlaid."""
    if (out / SUMMARY.file).exists():
        raise StorageError(
            f"{out} holds a run, whose own report a comparison would replace.\n"
            "Choose another folder: out=DIR"
        )
    comparison = read_comparison(folders, labels)
    comparison = replace(comparison, tables=claim_tables(comparison))
    write_tables(out, comparison.tables)
    runs = runs_of(comparison.pools)
    *named, target = with_short_paths([*map(str, folders), str(out)])
    frame = Frame(
        title=f"Comparison of {len(runs)} folders",
        subtitle="; ".join(dict.fromkeys(pool.label for pool in comparison.pools)),
        warnings=comparison.warnings(),
        commands=[
            *(command for run in runs if (command := run.fact("command"))),
            shlex.join(["lm-report", *named, f"out={target}"]),
        ],
        answers=comparison_answers(comparison),
    )
    return _write(out, frame, COMPARISON, comparison)


def _write(out: Path, frame: Frame, sections: Sequence[Section[Subject]], subject: Subject) -> Path:
    saved = save_figures(each_figure(sections, subject), out / FIGURES)
    # A figure from an earlier drawing would show numbers that the tables no longer hold.
    for name in {plot.name for section in sections for plot in section.plots}.difference(saved):
        for suffix in ("png", "pdf"):
            (out / FIGURES / f"{name}.{suffix}").unlink(missing_ok=True)
    tables = sorted(path.name for path in out.glob("[!.]*.csv"))
    page = render_page(replace(frame, files=tables), sections, subject, saved)
    save(out / REPORT, page.encode("utf-8", "backslashreplace"))  # a path may not be Unicode
    return out / REPORT


def _frame(results: Results, folder: Path) -> Frame:
    warnings = results.fact("warnings") or []
    skipped = (results.fact("probes", "skipped") or {}).values()
    notes = [*(results.fact("notes") or []), *skipped]
    if not results.is_recurrent:  # its section says so
        notes = [note for note in notes if note != results.fact("left_out", "connectivity")]
    machine = {name: results.fact(name) for name in ("device", "precision", "data_hash")}
    seconds = flattened(results.fact("seconds") or {})
    return Frame(
        title=f"{results.kind.capitalize()}: {folder.resolve().name}",
        subtitle=_about_model(results),
        warnings=warnings,
        commands=[command] if (command := results.fact("command")) else [],
        notes=[note for note in notes if not any(note in warning for warning in warnings)],
        records={
            "Settings": flattened(results.config),
            "Versions and hardware": {
                **(results.fact("versions") or {}),
                **{name: value for name, value in machine.items() if value is not None},
            },
            "Seconds by phase": {phase: figures(value) for phase, value in seconds.items()},
        },
        explorer=explorer_data(results),
        answers=answers(results),
        methods=(paragraph := methods(results)),
        references=references(paragraph),
    )


def _about_model(results: Results) -> str:
    model = results.fact("model") or {}
    about = [results.fact("architecture") or model.get("architecture")]
    if results.kind == "analysis":
        about += [
            f"{key}={value}" for key in ("checkpoint", "text") if (value := results.config.get(key))
        ]
    if known(real := model.get("perplexity"), shuffled := model.get("shuffled_perplexity")):
        about.append(f"perplexity {figures(real)} on the text ({figures(shuffled)} shuffled)")
    if known(unknown := model.get("unknown_rate")):
        about.append(f"{percent(unknown)} unknown tokens")
    return " · ".join(part for part in about if part)
