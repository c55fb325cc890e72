"""Accuracy on minimal pairs."""

from lm_dynamics.analyses.pairs import tables
from lm_dynamics.analyses.pairs.settings import PairProbeSettings, PairSettings
from lm_dynamics.pipeline.analysis import Analysis, LiveProbe

ANALYSIS = Analysis(
    "pairs",
    stages=f"{__name__}.stage:stages",
    sections=f"{__name__}.report:SECTIONS",
    logged=f"{__name__}.report:LOGGED",
    probe=LiveProbe(
        "pairs",
        f"{__name__}.stage:prepare",
        {"pairs": [tables.PAIR_ACCURACY]},
        place=0,  # so that a bad file is reported before the taggers train
        controls=list(tables.PAIR_CONTROLS.values()),
    ),
    tables=[tables.PAIRS],
    records=[tables.PairSummary, tables.ProbedPairs],
    settings=[PairSettings, PairProbeSettings],
    is_function=True,
    claims=f"{__name__}.claims:PARTS",
)
