from lm_dynamics.pipeline.analysis import Analysis

ANALYSIS = Analysis("recall")
