"""Linear read-outs of part of speech, topic and other labels."""

from lm_dynamics.analyses.readouts.tables import FAMILIES, ReadoutSummary
from lm_dynamics.pipeline.analysis import Analysis, LiveProbe

ANALYSIS = Analysis(
    "readouts",
    sections=f"{__name__}.report:SECTIONS",
    probe=LiveProbe(
        "readout", f"{__name__}.probe:prepare", FAMILIES, place=3, follows="similarity"
    ),
    records=[ReadoutSummary],
    claims=f"{__name__}.report:PARTS",
)
