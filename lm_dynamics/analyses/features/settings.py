"""The settings of unit features."""

from typing import Annotated, ClassVar

from pydantic import Field

from lm_dynamics.core.settings import Settings


class FeatureSettings(Settings):
    section: ClassVar[str] = "analysis"

    feature_words: Annotated[int, Field(ge=1024, le=10**6)] = 12_288
    """The most words that unit features read, in 64 passages: of the text, and of each treebank
    or label file."""
