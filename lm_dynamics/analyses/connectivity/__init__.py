"""Strong projections, controllers and integrators, after Chien, Zhang & Honey (2021)."""

from lm_dynamics.analyses.connectivity.settings import ConnectivitySettings
from lm_dynamics.analyses.connectivity.tables import TABLES, ConnectivitySummary
from lm_dynamics.pipeline.analysis import Analysis, Logged

ANALYSIS = Analysis(
    "connectivity",
    stages=f"{__name__}.stage:stages",
    sections=f"{__name__}.report:SECTIONS",
    explorer=f"{__name__}.explorer:VIEW",
    logged=Logged(panels=["figures/mds_map"]),
    tables=TABLES,
    records=[ConnectivitySummary],
    settings=[ConnectivitySettings],
    claims=f"{__name__}.claims:PARTS",
    compared=f"{__name__}.claims:COMPARED",
)
