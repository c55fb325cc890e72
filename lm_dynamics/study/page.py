"""The page that compares several folders, joined from the study's sections and the analyses'."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import nan
from operator import attrgetter, methodcaller
from pathlib import Path

import pandas as pd

from lm_dynamics.analyses import ANALYSES
from lm_dynamics.core.errors import StorageError
from lm_dynamics.core.outputs import FINDINGS, SUMMARY
from lm_dynamics.core.sections import Finding, Lead, Listing, Section, findings_table
from lm_dynamics.core.tables import write_tables
from lm_dynamics.pipeline.analysis import imported, metric_families
from lm_dynamics.pipeline.probes.summary import ProbeSummary
from lm_dynamics.report.custom import curve_name, own_curves
from lm_dynamics.report.methods import software
from lm_dynamics.report.overlays import Panel, overlay_plot, overlay_rows
from lm_dynamics.report.page import Contents, Frame
from lm_dynamics.report.pools import (
    ANALYSED,
    BEYOND,
    TRAINING,
    Compared,
    Comparison,
    Pool,
    Reading,
    ahead,
    for_each_pool,
    last_value,
    runs_of,
)
from lm_dynamics.report.privacy import with_short_paths
from lm_dynamics.report.training import AXIS_LABELS
from lm_dynamics.report.wording import MISSING, count, figures, listed
from lm_dynamics.report.writing import contents_of, write_contents
from lm_dynamics.study import STUDY, report
from lm_dynamics.study.comparison import (
    KINDS,
    Labels,
    claim_tables,
    conflicting,
    grouped,
    read_comparison,
)
from lm_dynamics.study.timeline import timeline_section


def _learning_rows(comparison: Comparison) -> pd.DataFrame | None:
    panels = [Panel("", y, methodcaller("top_curve", m)) for m, y in AXIS_LABELS.items()]
    return overlay_rows(comparison.of("training"), panels)


def _probe_rows(comparison: Comparison) -> pd.DataFrame | None:
    pools, built_in = comparison.probed(), metric_families(ANALYSES)
    metrics = (each for run in runs_of(pools) for each in own_curves(run, built_in).values())
    keys = dict.fromkeys(key for each in metrics for key in each)
    panels = [Panel(curve_name(*key[1:]), key[0], methodcaller("curve", *key)) for key in keys]
    return overlay_rows(pools, panels)


def _perplexities(comparison: Comparison) -> Iterator[Finding]:
    """Models that share their tokens are ranked by perplexity, and others by bits per byte."""
    pools, name = comparison.of("training"), "validation perplexity"
    if len({run.about.data_hash for run in runs_of(pools)}) > 1:
        name = "validation bits per byte"
    read, _ = _HEADLINES[name]
    values = {pool.name: [-value for value in pool.values(read)] for pool in pools}
    if len(values) > 1 and all(values.values()):
        leader, is_enough = ahead(values) or ("", False)
        sentence = f"No model has the lowest {name} in every seed."
        if leader:
            doubt = "" if is_enough else ", though there are too few seeds to rule out chance"
            sentence = f"{leader} has the lowest {name}{doubt}."
        best = -sum(values[leader]) / len(values[leader]) if leader else nan
        yield Finding(sentence, "best_predictor", best, clear=is_enough, lead=Lead.NEEDED)
    for shown in dict.fromkeys([name, "validation perplexity"]):
        measure = shown.replace("validation", "valid").replace(" ", "_")
        yield from for_each_pool(pools, measure, shown, *_HEADLINES[shown])


def _models(comparison: Comparison) -> list[str]:
    """A line for each, with its size."""
    lines: dict[str, str] = {}
    for pool in comparison.pools:
        about = pool.first.about
        size = f"{count(about.parameters)} parameters" if about.parameters else ""
        shape = re.sub(r", [^,]* parameters$", "", about.architecture or "")
        parts = ", ".join(filter(None, [shape, size]))
        lines.setdefault(pool.name, f"{pool.label}: {parts}" if parts else pool.label)
    return list(lines.values())


def _methods(comparison: Comparison) -> tuple[str, list[str]]:
    """What holds for every model is said once, and the rest under the model's name."""
    told, references = [], set[str]()
    for pool in comparison.pools:
        own = contents_of(pool.first.tables, [*ANALYSES, STUDY]).sentences()
        seeds = sorted({run.config["seed"] for run in pool.runs.values() if "seed" in run.config})
        repeated = [f"This was done with each of the seeds {listed(seeds)}."] if seeds[1:] else []
        told.append([*own[0], *repeated])
        references.update(own[1])
    common = [each for each in told[0] if len(told) > 1 and all(each in own for own in told)]
    paragraphs = [
        " ".join([f"{pool.name}:", *(each for each in own if each not in common)])
        for pool, own in zip(comparison.pools, told, strict=True)
    ]
    pooling = (
        "Folders that differ only in seed were pooled, as their mean and range. A model was called "
        "ahead only if each of its seeds beat every seed of the others."
    )
    closing = ["For all of them:", *common] * bool(common)
    closing += [pooling, software(runs_of(comparison.pools))]
    return "\n".join([*paragraphs, " ".join(closing).strip()]), sorted(references)


def _differences(comparison: Comparison, kind: str) -> Listing:
    pools = comparison.of(kind)
    rows = [["folders", *(", ".join(pool.runs) for pool in pools)]] if pools else []
    for key in conflicting([pool.settings for pool in pools]):
        rows.append([key, *(pool.settings.get(key, MISSING) for pool in pools)])
    columns = ["setting", *(pool.label for pool in pools)]
    return Listing(f"{kind.capitalize()} settings", pd.DataFrame(rows, columns=columns))


def _unlabelled(comparison: Comparison) -> Iterator[Finding]:
    """The settings that differ but that no label names."""
    for kind, noun in KINDS.items():
        pools = comparison.of(kind)
        named = {"model.cell", "model.family", "model.level", "checkpoint", "folder"}
        named.update(key for pool in pools for key in pool.settings if f" {key}=" in pool.label)
        if others := [k for k in conflicting([p.settings for p in pools]) if k not in named]:
            sentence = f"Beyond what their names say, the {noun} differ in {listed(others)}."
            yield Finding(sentence, "other_differences", len(others))


def _about(entry: str) -> Reading:
    return attrgetter(f"about.{entry}")


def _probed(entry: str) -> Reading:
    return lambda run: getattr(run.record(ProbeSummary), entry, None)


_HEADLINES = {
    "validation perplexity": (_about("valid_perplexity"), figures),
    "validation bits per byte": (last_value("valid_bits_per_byte", ""), figures),
    "test perplexity": (_about("test_perplexity"), figures),
    "parameters": (_about("parameters"), figures),
    "steps": (_about("steps"), figures),
    "tokens trained on": (_about("tokens"), figures),
}
_MUST_AGREE = {
    "were trained on different text or vocabularies: their perplexities": _about("data_hash"),
    "were measured on different probe text: their probes": _probed("fingerprint"),
    "took their POS labels from different sources: their POS curves": _probed("pos_source"),
    "differ in level (words, characters or subwords): their numbers in tokens": _about("level"),
}
_LEARNING = Compared(
    TRAINING,
    [overlay_plot("compared_learning", "Loss and perplexity", _learning_rows, linear_steps=True)],
    _perplexities,
    question="How well did each model learn?",
    headlines=_HEADLINES,
    must_agree=_MUST_AGREE,
)
_PROBES = overlay_plot("compared_own_probes", "Your probes", _probe_rows)
_DIFFERENCES = Compared(
    "What differs",
    findings=_unlabelled,
    listings=[partial(_differences, kind=kind) for kind in KINDS],
    question="What else differs between them?",
)

# Each with the name of its analysis.
_PARTS: list[tuple[str, Section[Comparison]]] = [
    ("training", _LEARNING),
    (STUDY.name, report.ANSWERS),
    *((each.name, section) for each in ANALYSES for section in imported(each.compared)),
    ("custom", Section(TRAINING, [_PROBES])),
    (STUDY.name, report.SECTION),
    ("comparison", _DIFFERENCES),
]
_COMPARED = [part for _, part in _PARTS if isinstance(part, Compared)]
_LAST = (TRAINING, ANALYSED, report.SECTION.title, BEYOND, _DIFFERENCES.title)


def write_comparison(folders: Sequence[Path], out: Path, labels: Labels | None = None) -> Path:
    """Draw several folders together: seeds are pooled, and the rest overlaid."""
    if (out / SUMMARY.file).exists():
        raise StorageError(
            f"{out} holds a run, whose own report a comparison would replace.\n"
            "Choose another folder: out=DIR"
        )
    comparison = read_comparison(folders, labels)
    comparison = replace(comparison, tables=claim_tables(comparison))
    contents = compared_contents(comparison)
    write_tables(out, comparison.tables | {FINDINGS.file: findings_table(contents.findings)})
    runs = runs_of(comparison.pools)
    *named, target = with_short_paths([*map(str, folders), str(out)])
    (paragraph, references), names = _methods(comparison), {p.name: 0 for p in comparison.pools}
    frame = Frame(
        title=f"Comparison of {listed(names) if 1 < len(names) <= 4 else f'{len(runs)} folders'}",
        subtitle="\n".join(_models(comparison)),
        methods=paragraph,
        references=references,
        warnings=[*incomparable(comparison), *_folders_warnings(comparison.pools)],
        commands=[
            *(command for run in runs if (command := run.about.command)),
            shlex.join(["lm-report", *named, f"out={target}"]),
        ],
    )
    return write_contents(out, frame, contents)


def compared_contents(comparison: Comparison) -> Contents[Comparison]:
    """A section that an analysis has to itself comes first. A figure is given only its table."""
    parts = [("timeline", timeline_section(comparison))]
    parts += [(name, replace(part, findings=partial(_leading, part))) for name, part in _PARTS]
    parts += [
        ("", Section(title, listings=[partial(_headlines, title, kind)]))
        for title, kind in ((TRAINING, "training"), (ANALYSED, "analysis"))
    ]
    parts.sort(key=lambda part: _LAST.index(title) if (title := part[1].title) in _LAST else -1)
    return Contents(parts, comparison, Comparison([]))


def _leading(part: Section[Comparison], comparison: Comparison) -> Iterator[Finding]:
    """One leads for each pool, so that none is passed over, beside those that compare them."""
    places = iter([Lead.USUAL] * len(comparison.pools))
    for finding in filter(None, part.findings(comparison)):
        yield replace(finding, lead=next(places, None)) if finding.lead is None else finding


def _headlines(title: str, kind: str, comparison: Comparison) -> Listing:
    pools = comparison.of(kind)
    rows = [
        [name, *cells]
        for part in _COMPARED
        for name, headline in part.headlines.items()
        if part.title == title and set(cells := [p.spread(*headline) for p in pools]) - {MISSING}
    ]
    columns = ["measure", *(pool.label for pool in pools)]
    return Listing("The mean over seeds, and their range", pd.DataFrame(rows, columns=columns))


def incomparable(comparison: Comparison) -> Iterator[str]:
    """A warning for each thing that the folders must share, and do not."""
    for kind, noun in KINDS.items():
        runs = {name: run for pool in comparison.of(kind) for name, run in pool.runs.items()}
        for problem, read in (each for part in _COMPARED for each in part.must_agree.items()):
            if len(groups := grouped({name: read(run) for name, run in runs.items()})) > 1:
                named = " | ".join(", ".join(group) for group in groups)
                yield f"The {noun} {problem} are not directly comparable ({named})."


def _folders_warnings(pools: list[Pool]) -> list[str]:
    folders: dict[str, list[str]] = {}
    for name, run in (each for pool in pools for each in pool.runs.items()):
        is_unfinished = run.kind == "training" and not run.training_finished
        for message in run.about.warnings + [f"not finished ({run.about.status})."] * is_unfinished:
            folders.setdefault(message, []).append(name)
    return [f"{listed(names)}: {message}" for message, names in folders.items()]
