"""How much each layer resembles a tagger, a second model, or its own final self."""

from lm_dynamics.analyses.similarity.settings import SimilaritySettings
from lm_dynamics.analyses.similarity.tables import FAMILIES, TABLES
from lm_dynamics.pipeline.analysis import Analysis, LiveProbe

ANALYSIS = Analysis(
    "similarity",
    stages=f"{__name__}.probe:stages",
    sections=f"{__name__}.report:SECTIONS",
    logged=f"{__name__}.report:LOGGED",
    probe=LiveProbe("similarity", f"{__name__}.probe:prepare", FAMILIES, place=2),
    tables=TABLES,
    settings=[SimilaritySettings],
    claims=f"{__name__}.claims:PARTS",
    compared=f"{__name__}.report:COMPARED",
)
