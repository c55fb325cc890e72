"""Linear read-outs of part of speech, topic and other labels."""

from lm_dynamics.pipeline.analysis import Analysis

ANALYSIS = Analysis(
    "readouts",
    sections=f"{__name__}.report:SECTIONS",
)
