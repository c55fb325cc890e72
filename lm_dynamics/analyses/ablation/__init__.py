"""What silencing a group of units costs, after Chien, Zhang & Honey (2021)."""

from lm_dynamics.analyses.ablation.settings import AblationSettings
from lm_dynamics.analyses.ablation.tables import TABLES, AblationSummary
from lm_dynamics.pipeline.analysis import Analysis

ANALYSIS = Analysis(
    "ablation",
    stages=f"{__name__}.stage:stages",
    sections=f"{__name__}.report:SECTIONS",
    logged=f"{__name__}.logged:LOGGED",
    tables=TABLES,
    records=[AblationSummary],
    settings=[AblationSettings],
    claims=f"{__name__}.claims:PARTS",
)
