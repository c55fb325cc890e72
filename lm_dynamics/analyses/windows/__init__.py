"""How far a swapped token reaches in each unit, after Skrill & Norman-Haignere (2023)."""

from lm_dynamics.analyses.windows.tables import TABLES, WindowSummary
from lm_dynamics.pipeline.analysis import Analysis

ANALYSIS = Analysis(
    "windows",
    stages=f"{__name__}.stage:stages",
    sections=f"{__name__}.report:SECTIONS",
    claims=f"{__name__}.claims:PARTS",
    compared=f"{__name__}.compared:SECTIONS",
    explorer=f"{__name__}.explorer:VIEW",
    logged=f"{__name__}.explorer:LOGGED",
    tables=TABLES,
    records=[WindowSummary],
    is_function=True,
)
