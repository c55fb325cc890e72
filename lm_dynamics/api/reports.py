"""Writing the report of a folder, with its claims and findings."""

from pathlib import Path

from lm_dynamics.api.results import REPORTED, TABLES
from lm_dynamics.core.findings import findings_table
from lm_dynamics.core.outputs import FINDINGS
from lm_dynamics.core.tables import Files, read_tables, write_tables
from lm_dynamics.report.writing import contents_of, write_page
from lm_dynamics.study.verdicts import judge_alone


def judged(tables: Files) -> Files:
    """The tables that follow from the others: the claims' statistics, and the findings."""
    claims = judge_alone(tables)
    findings = contents_of(tables | claims, REPORTED).findings
    return claims | {FINDINGS.file: findings_table(findings)}


def write_report(folder: Path, out: Path | None = None) -> Path:
    """Judge a folder's tables and draw its report, in that folder or in `out`."""
    tables = read_tables(folder, TABLES)
    write_tables(out or folder, judgements := judged(tables))
    return draw_report(tables | judgements, folder, out)


def draw_report(tables: Files, folder: Path, out: Path | None = None) -> Path:
    """Write the report of `folder`, whose `tables` include the judged ones."""
    return write_page(tables, REPORTED, folder, out)
