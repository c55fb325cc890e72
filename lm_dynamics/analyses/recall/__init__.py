"""Whether a model recalls what it has just read, and the attention heads with which it does."""

from lm_dynamics.analyses.recall.tables import FAMILIES, HEADS, RecallSettings, RecallSummary
from lm_dynamics.pipeline.analysis import Analysis, LiveProbe

ANALYSIS = Analysis(
    "recall",
    stages=f"{__name__}.probe:stages",
    sections=f"{__name__}.report:SECTIONS",
    claims=f"{__name__}.claims:PARTS",
    logged=f"{__name__}.report:LOGGED",
    probe=LiveProbe(
        "recall", f"{__name__}.probe:prepare", FAMILIES, tables=[HEADS], has_tables=False
    ),
    tables=[HEADS],
    records=[RecallSummary],
    settings=[RecallSettings],
    compared=f"{__name__}.report:COMPARED",
)
