"""How much each layer resembles a tagger, a second model, or its own final self."""

from lm_dynamics.analyses.similarity.tables import TABLES
from lm_dynamics.pipeline.analysis import Analysis

ANALYSIS = Analysis(
    "similarity",
    stages=f"{__name__}.stage:stages",
    sections=f"{__name__}.report:SECTIONS",
    tables=TABLES,
)
