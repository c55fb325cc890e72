"""Which n-gram model of the training text a model's predictions are like, and when."""

from lm_dynamics.analyses.ngrams.tables import FAMILIES, NgramSettings, NgramSummary
from lm_dynamics.pipeline.analysis import Analysis, LiveProbe

ANALYSIS = Analysis(
    "ngrams",
    stages=f"{__name__}.probe:stages",
    sections=f"{__name__}.report:SECTIONS",
    claims=f"{__name__}.claims:PARTS",
    logged=f"{__name__}.report:LOGGED",
    probe=LiveProbe("n-gram", f"{__name__}.probe:prepare", FAMILIES),
    records=[NgramSummary],
    settings=[NgramSettings],
    compared=f"{__name__}.report:COMPARED",
)
