"""What silencing a group of units costs, after Chien, Zhang & Honey (2021)."""

from lm_dynamics.analyses.ablation.settings import AblationSettings
from lm_dynamics.analyses.ablation.tables import ABLATION, TABLES, AblationSummary
from lm_dynamics.pipeline.analysis import Analysis, Logged

ANALYSIS = Analysis(
    "ablation",
    stages=f"{__name__}.stage:stages",
    sections=f"{__name__}.report:SECTIONS",
    logged=Logged([ABLATION], panels=["figures/ablation_matched", "tables/ablation"]),
    tables=TABLES,
    records=[AblationSummary],
    settings=[AblationSettings],
    claims=f"{__name__}.claims:PARTS",
    compared=f"{__name__}.claims:COMPARED",
    of_units=True,
)
