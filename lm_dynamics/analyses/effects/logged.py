"""W&B gets the effects of the chosen units alone."""

from lm_dynamics.analyses.effects.tables import UNIT_EFFECTS
from lm_dynamics.report.dashboard import Logged

LOGGED = Logged([UNIT_EFFECTS], only={"chosen": True})
