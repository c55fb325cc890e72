"""Accuracy on minimal pairs."""

from lm_dynamics.analyses.pairs.settings import PairSettings
from lm_dynamics.analyses.pairs.tables import TABLES, PairSummary
from lm_dynamics.pipeline.analysis import Analysis

ANALYSIS = Analysis(
    "pairs",
    stages=f"{__name__}.stage:stages",
    sections=f"{__name__}.report:SECTIONS",
    tables=TABLES,
    records=[PairSummary],
    settings=[PairSettings],
    is_function=True,
)
