"""The single units that minimal pairs depend on, after Lakretz et al. (2019)."""

from lm_dynamics.analyses.effects.settings import EffectSettings
from lm_dynamics.analyses.effects.tables import TABLES, UNIT_EFFECTS, EffectSummary
from lm_dynamics.pipeline.analysis import Analysis, Logged

ANALYSIS = Analysis(
    "effects",
    stages=f"{__name__}.stage:stages",
    sections=f"{__name__}.report:SECTIONS",
    explorer=f"{__name__}.explorer:VIEW",
    logged=Logged([UNIT_EFFECTS], only={"chosen": True}),
    tables=TABLES,
    records=[EffectSummary],
    settings=[EffectSettings],
    is_function=True,
    claims=f"{__name__}.claims:PARTS",
    compared=f"{__name__}.claims:SECTIONS",
    of_units=True,
)
