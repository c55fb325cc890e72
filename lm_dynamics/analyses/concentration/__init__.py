"""How few units carry a word's gradient and activations, after Saphra & Lopez (2018)."""

from lm_dynamics.pipeline.analysis import Analysis

ANALYSIS = Analysis(
    "concentration",
    sections=f"{__name__}.report:SECTIONS",
)
