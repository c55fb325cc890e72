"""The page that compares several folders."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lm_dynamics.analyses.timescales import side_by_side
from lm_dynamics.core.errors import StorageError
from lm_dynamics.core.findings import findings_table
from lm_dynamics.core.outputs import FINDINGS, SUMMARY
from lm_dynamics.core.tables import write_tables
from lm_dynamics.report.contents import Contents
from lm_dynamics.report.page import Frame
from lm_dynamics.report.privacy import with_short_paths
from lm_dynamics.report.writing import write_contents
from lm_dynamics.study import compared, questions_report, report
from lm_dynamics.study.comparison import claim_tables, read_comparison, runs_of

SECTIONS = [
    side_by_side.SECTION,
    compared.RUNS,
    compared.TRAINING,
    compared.ANALYSES,
    report.SECTION,
    questions_report.SECTION,
]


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
    contents = Contents([("comparison", s) for s in SECTIONS], comparison, comparison)
    write_tables(out, comparison.tables | {FINDINGS.file: findings_table(contents.findings)})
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
    )
    return write_contents(out, frame, contents)
