"""Writing the report of a folder, with its claims and findings."""

from collections.abc import Sequence
from pathlib import Path

from lm_dynamics.api.results import REPORTED, TABLES, Results
from lm_dynamics.core.outputs import CUSTOM_SECTIONS, FINDINGS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import findings_table
from lm_dynamics.core.tables import Files, read_tables, write_tables
from lm_dynamics.pipeline.analysis import Analysis, imported
from lm_dynamics.report.custom import run_sections
from lm_dynamics.report.page import Contents
from lm_dynamics.report.saving import second_process
from lm_dynamics.report.writing import contents_of, write_page
from lm_dynamics.study.verdicts import judge_alone


def judged(tables: Files, users: Sequence[Analysis] = ()) -> Files:
    """The tables that follow from the others: the analyses' own, the claims' and the findings."""
    return _judged(tables, users)[0]


def _judged(tables: Files, users: Sequence[Analysis] = ()) -> tuple[Files, Contents[Tables]]:
    derived: Files = {}
    for analysis in REPORTED:
        derived |= imported(analysis.derived)(Results(tables))
    claims = judge_alone(tables := tables | derived)
    if users:
        taken = [plot.name for plot in contents_of(tables, REPORTED).plots]
        claims[CUSTOM_SECTIONS.file] = run_sections(users, Results(tables), taken)
    contents = contents_of(tables | claims, REPORTED)
    return derived | claims | {FINDINGS.file: findings_table(contents.findings)}, contents


@second_process()
def write_report(folder: Path, out: Path | None = None) -> Path:
    """Judge a folder's tables and draw its report, in that folder or in `out`."""
    judgements, contents = _judged(read_tables(folder, TABLES))
    write_tables(out or folder, judgements)
    return draw_report(folder, out, contents)


def draw_report(
    folder: Path, out: Path | None = None, contents: Contents[Tables] | None = None
) -> Path:
    """Write the report of `folder`, whose tables include the judged ones."""
    contents = contents or contents_of(read_tables(folder, TABLES), REPORTED)
    return write_page(contents, REPORTED, folder, out)
