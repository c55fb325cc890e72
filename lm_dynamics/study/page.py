"""The page that compares several folders, joined from the study's sections and the analyses'."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from lm_dynamics.analyses import ANALYSES
from lm_dynamics.core.errors import StorageError
from lm_dynamics.core.findings import Finding, Lead, findings_table
from lm_dynamics.core.outputs import FINDINGS, SUMMARY
from lm_dynamics.core.sections import Listing, Section
from lm_dynamics.core.tables import write_tables
from lm_dynamics.pipeline.analysis import imported
from lm_dynamics.report.contents import Contents
from lm_dynamics.report.page import Frame
from lm_dynamics.report.pools import ANALYSED, BEYOND, TRAINING, Compared, Comparison, Pool, runs_of
from lm_dynamics.report.privacy import with_short_paths
from lm_dynamics.report.wording import MISSING, listed
from lm_dynamics.report.writing import write_contents
from lm_dynamics.study import compared, questions_report, report
from lm_dynamics.study.comparison import KINDS, claim_tables, grouped, read_comparison

_PARTS: list[Section[Comparison]] = [
    compared.LEARNING,
    questions_report.SECTION,
    *(section for analysis in ANALYSES for section in imported(analysis.compared)),
    compared.PROBES,
    report.SECTION,
    compared.DIFFERENCES,
]
_KIND_OF = {TRAINING: "training", ANALYSED: "analysis"}
_LAST = (TRAINING, ANALYSED, report.SECTION.title, BEYOND, compared.DIFFERENCES.title)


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
    contents = compared_contents(comparison)
    write_tables(out, comparison.tables | {FINDINGS.file: findings_table(contents.findings)})
    runs = runs_of(comparison.pools)
    *named, target = with_short_paths([*map(str, folders), str(out)])
    frame = Frame(
        title=f"Comparison of {len(runs)} folders",
        subtitle="; ".join(dict.fromkeys(pool.label for pool in comparison.pools)),
        warnings=[*incomparable(comparison), *_folders_warnings(comparison.pools)],
        commands=[
            *(command for run in runs if (command := run.about.command)),
            shlex.join(["lm-report", *named, f"out={target}"]),
        ],
    )
    return write_contents(out, frame, contents)


def compared_contents(comparison: Comparison) -> Contents[Comparison]:
    """A section that an analysis has to itself comes first. A figure is given only its table."""
    titles = dict.fromkeys([*(part.title for part in _PARTS if part.title not in _LAST), *_LAST])
    return Contents([("comparison", _joined(t)) for t in titles], comparison, Comparison([]))


def _joined(title: str) -> Section[Comparison]:
    parts = [part for part in _PARTS if part.title == title]
    listings = [listing for part in parts for listing in part.listings]
    listings += [partial(_headlines, parts, _KIND_OF[title])] if title in _KIND_OF else []
    plots = [plot for part in parts for plot in part.plots]
    return Section(title, plots, partial(_findings, parts), listings)


def _findings(parts: list[Section[Comparison]], comparison: Comparison) -> Iterator[Finding]:
    """As many lead as there are pools, so that none is passed over."""
    for part in parts:
        for n, finding in enumerate(filter(None, part.findings(comparison))):
            lead = Lead.USUAL if n < len(comparison.pools) else None
            yield replace(finding, question=finding.question or part.question, lead=lead)


def _headlines(parts: list[Section[Comparison]], kind: str, comparison: Comparison) -> Listing:
    pools = comparison.of(kind)
    rows = [
        [name, *cells]
        for part in parts
        if isinstance(part, Compared)
        for name, headline in part.headlines.items()
        if set(cells := [pool.spread(*headline) for pool in pools]) - {MISSING}
    ]
    columns = ["measure", *(pool.label for pool in pools)]
    return Listing("The mean over seeds, and their range", pd.DataFrame(rows, columns=columns))


def incomparable(comparison: Comparison) -> Iterator[str]:
    """A warning for each thing that the folders must share, and do not."""
    shared = [each for p in _PARTS if isinstance(p, Compared) for each in p.must_agree.items()]
    for kind, noun in KINDS.items():
        runs = {name: run for pool in comparison.of(kind) for name, run in pool.runs.items()}
        for problem, read in shared:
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
