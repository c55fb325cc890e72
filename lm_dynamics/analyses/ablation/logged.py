"""What W&B gets of the ablation."""

from lm_dynamics.analyses.ablation.tables import ABLATION
from lm_dynamics.report.dashboard import Logged

LOGGED = Logged([ABLATION], panels=["figures/ablation_matched", "tables/ablation"])
