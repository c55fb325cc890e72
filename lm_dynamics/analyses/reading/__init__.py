"""How well surprisal predicts human reading times."""

from lm_dynamics.analyses.reading import tables
from lm_dynamics.analyses.reading.settings import ReadingProbeSettings, ReadingSettings
from lm_dynamics.pipeline.analysis import Analysis, LiveProbe, Logged

ANALYSIS = Analysis(
    "reading",
    stages=f"{__name__}.stage:stages",
    sections=f"{__name__}.report:SECTIONS",
    claims=f"{__name__}.claims:PARTS",
    compared=f"{__name__}.report:COMPARED",
    logged=Logged(
        [tables.READING],
        curves={"Reading times": {"Gain in log-likelihood": f"reading/{tables.READING_GAIN}.*"}},
    ),
    probe=LiveProbe(
        "reading",
        f"{__name__}.stage:prepare",
        {"reading": [tables.READING_GAIN]},
        place=0,  # so that a bad file is reported before the taggers train
        tables=tables.TABLES,
        has_stage=True,
    ),
    tables=tables.TABLES,
    records=[tables.ReadingSummary, tables.ProbedReading],
    settings=[ReadingSettings, ReadingProbeSettings],
)
