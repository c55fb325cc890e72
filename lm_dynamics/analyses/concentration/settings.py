"""The settings of the sample of words whose concentration is measured."""

from typing import ClassVar, Self

from pydantic import PositiveInt, model_validator

from lm_dynamics.core.settings import Settings


class ConcentrationSettings(Settings):
    section: ClassVar[str] = "probes"

    concentration_tokens: PositiveInt = 100_000
    """The most held-out tokens read to find the words whose concentration is measured."""
    types: PositiveInt = 1500
    """The most word types whose concentration is measured."""
    min_occurrences: PositiveInt = 5
    """A type seen less often in that text is not measured."""
    max_occurrences: PositiveInt = 8
    """The most occurrences of a type that are measured."""

    @model_validator(mode="after")
    def _occurrences_agree(self) -> Self:
        if self.min_occurrences > self.max_occurrences:
            raise ValueError("probes.min_occurrences must not exceed probes.max_occurrences")
        return self
