"""How much of its context the model uses."""

from lm_dynamics.report.page import Section
from lm_dynamics.store.results import Results

SECTION: Section[Results] = Section("Context use")
