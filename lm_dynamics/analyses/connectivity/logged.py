"""The dashboard's panel on connectivity."""

from lm_dynamics.report.dashboard import Logged

LOGGED = Logged(panels=["figures/mds_map"])
