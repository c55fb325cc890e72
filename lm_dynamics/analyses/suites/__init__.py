"""Accuracy on test suites in SyntaxGym's format."""

from lm_dynamics.analyses.suites import tables
from lm_dynamics.analyses.suites.settings import SuiteFileSettings, SuiteProbeSettings
from lm_dynamics.pipeline.analysis import Analysis, LiveProbe, Logged

ANALYSIS = Analysis(
    "suites",
    stages=f"{__name__}.stage:stages",
    sections=f"{__name__}.report:SECTIONS",
    compared=f"{__name__}.report:COMPARED",
    logged=Logged(
        [tables.SUITES],
        curves={"Test suites": {"Accuracy by suite": f"suites/{tables.SUITE_ACCURACY}/.*"}},
    ),
    probe=LiveProbe(
        "suites",
        f"{__name__}.stage:prepare",
        {"suites": [tables.SUITE_ACCURACY]},
        place=0,  # so that a bad file is reported before the taggers train
        tables=tables.TABLES,
        has_stage=True,
    ),
    tables=tables.TABLES,
    records=[tables.SuitesSummary, tables.ProbedSuites],
    settings=[SuiteFileSettings, SuiteProbeSettings],
)
