"""The report's sections on timescales."""

from lm_dynamics.analyses.timescales import conditions, depth, report, slow_units

SECTIONS = [depth.SECTION, report.SECTION, slow_units.SECTION, conditions.SECTION]
