"""When slow units and controllers appear: each snapshot's map beside the last one's."""

from lm_dynamics.analyses.over_training.tables import TABLES, SeriesSummary
from lm_dynamics.pipeline.analysis import Analysis

ANALYSIS = Analysis(
    "over_training",
    stages=f"{__name__}.stage:stages",
    sections=f"{__name__}.report:SECTIONS",
    explorer=f"{__name__}.explorer:VIEW",
    logged=f"{__name__}.explorer:LOGGED",
    tables=TABLES,
    records=[SeriesSummary],
    compared=f"{__name__}.report:COMPARED",
    of_units=True,
)
