"""The papers' claims and our questions, across runs and seeds. docs/study.md gives the rules."""

from lm_dynamics.pipeline.analysis import Analysis
from lm_dynamics.study.tables import TABLES

STUDY = Analysis("claims", sections=f"{__name__}.report:SECTIONS", tables=TABLES)
