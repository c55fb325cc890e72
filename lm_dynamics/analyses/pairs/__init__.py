"""Accuracy on minimal pairs."""

from lm_dynamics.analyses.pairs.settings import PairProbeSettings, PairSettings
from lm_dynamics.analyses.pairs.tables import (
    PAIR_ACCURACY,
    PAIR_CONTROLS,
    TABLES,
    PairSummary,
    ProbedPairs,
)
from lm_dynamics.pipeline.analysis import Analysis, LiveProbe

ANALYSIS = Analysis(
    "pairs",
    stages=f"{__name__}.stage:stages",
    sections=f"{__name__}.report:SECTIONS",
    logged=f"{__name__}.logged:LOGGED",
    probe=LiveProbe(
        "pairs",
        f"{__name__}.probe:prepare",
        {"pairs": [PAIR_ACCURACY]},
        place=0,  # so that a bad file is reported before the taggers train
        controls=list(PAIR_CONTROLS.values()),
    ),
    tables=TABLES,
    records=[PairSummary, ProbedPairs],
    settings=[PairSettings, PairProbeSettings],
    is_function=True,
    claims=f"{__name__}.claims:PARTS",
)
