"""How much of its context a model uses, after Khandelwal et al. (2018)."""

from lm_dynamics.analyses.context.settings import ContextSettings
from lm_dynamics.analyses.context.tables import TABLES, ContextSummary, HeadGainSummary
from lm_dynamics.pipeline.analysis import Analysis

ANALYSIS = Analysis(
    "context",
    stages=f"{__name__}.stage:stages",
    sections=f"{__name__}.report:SECTIONS",
    compared=f"{__name__}.compared:SECTIONS",
    explorer=f"{__name__}.heads_report:VIEW",
    tables=TABLES,
    records=[ContextSummary, HeadGainSummary],
    settings=[ContextSettings],
    is_function=True,
)
