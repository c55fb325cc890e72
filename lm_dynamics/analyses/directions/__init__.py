"""Slow directions: memory that is spread over a layer's dimensions, and shows in none of them."""

from lm_dynamics.analyses.directions.settings import DirectionSettings
from lm_dynamics.analyses.directions.tables import (
    COSTS,
    DIRECTIONS,
    GROUPS,
    TABLES,
    DirectionSummary,
)
from lm_dynamics.pipeline.analysis import Analysis, Logged

ANALYSIS = Analysis(
    "directions",
    stages=f"{__name__}.stage:stages",
    sections=f"{__name__}.report:SECTIONS",
    explorer=f"{__name__}.explorer:VIEW",
    logged=Logged([DIRECTIONS, GROUPS, COSTS]),
    tables=TABLES,
    records=[DirectionSummary],
    settings=[DirectionSettings],
)
