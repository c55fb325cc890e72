"""What each unit tracks."""

from lm_dynamics.report.page import Section
from lm_dynamics.store.results import Results

SECTION: Section[Results] = Section("What units track")
