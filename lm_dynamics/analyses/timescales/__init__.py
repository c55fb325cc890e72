"""How long each unit remembers, after Chien, Zhang & Honey (2021)."""

from lm_dynamics.analyses.timescales.settings import TimescaleSettings
from lm_dynamics.analyses.timescales.tables import TABLES, MapSummary
from lm_dynamics.pipeline.analysis import Analysis

ANALYSIS = Analysis(
    "timescales",
    stages=f"{__name__}.stage:stages",
    sections=f"{__name__}.report:SECTIONS",
    explorer=f"{__name__}.explorer:VIEW",
    logged=f"{__name__}.explorer:LOGGED",
    tables=TABLES,
    records=[MapSummary],
    settings=[TimescaleSettings],
    claims=f"{__name__}.claims:PARTS",
    compared=f"{__name__}.compared:SECTIONS",
    of_units=True,
)
