"""The settings of unit features and of context use."""

from lm_dynamics.settings import Settings


class FeatureSettings(Settings):
    """A part of `AnalysisSettings`."""
