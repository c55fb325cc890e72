"""Accuracy on minimal pairs."""

from lm_dynamics.report.page import Section
from lm_dynamics.store.results import Results

SECTION: Section[Results] = Section("Minimal pairs")
