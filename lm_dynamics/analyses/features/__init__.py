"""What each unit tracks."""

from lm_dynamics.analyses.features.settings import FeatureSettings
from lm_dynamics.analyses.features.tables import TABLES, FeatureSummary
from lm_dynamics.pipeline.analysis import Analysis

ANALYSIS = Analysis(
    "features",
    stages=f"{__name__}.stage:stages",
    sections=f"{__name__}.report:SECTIONS",
    explorer=f"{__name__}.explorer:VIEW",
    tables=TABLES,
    records=[FeatureSummary],
    settings=[FeatureSettings],
    is_function=True,
    of_units=True,
)
