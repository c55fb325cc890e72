"""The settings of test suites."""

from typing import ClassVar

from lm_dynamics.core.settings import Settings


class SuiteFileSettings(Settings):
    suites: str | None = None
    """Test suites to score: a file in SyntaxGym's JSON format, or a folder of them."""


class SuiteProbeSettings(SuiteFileSettings):
    section: ClassVar[str] = "probes"
