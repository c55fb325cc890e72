"""How few units carry a word's gradient and activations, after Saphra & Lopez (2018)."""

from lm_dynamics.analyses.concentration.settings import ConcentrationSettings
from lm_dynamics.analyses.concentration.tables import FAMILIES, ConcentrationSummary
from lm_dynamics.core.outputs import WORDS
from lm_dynamics.pipeline.analysis import Analysis, LiveProbe

ANALYSIS = Analysis(
    "concentration",
    sections=f"{__name__}.report:SECTIONS",
    logged=f"{__name__}.report:LOGGED",
    probe=LiveProbe(
        "concentration", f"{__name__}.probe:prepare", FAMILIES, place=1, tables=[WORDS]
    ),
    records=[ConcentrationSummary],
    settings=[ConcentrationSettings],
    claims=f"{__name__}.claims:PARTS",
    compared=f"{__name__}.report:COMPARED",
)
