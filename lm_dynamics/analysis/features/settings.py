"""The settings of unit features and of context use."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt, field_validator

from lm_dynamics.settings import Settings


class FeatureSettings(Settings):
    """A part of `AnalysisSettings`."""

    feature_words: Annotated[int, Field(ge=1024, le=10**6)] = 12_288
    """The most words that unit features read, in 64 passages: of the text, and of each treebank
    or label file."""
    context_distances: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (
        *(1, 2, 5, 10),
        *(20, 50, 100, 200),
    )
    """The distances, in the model's tokens, beyond which context is cut, shuffled or replaced."""
    context_passages: Annotated[int, Field(ge=8)] | None = None
    """The most passages on which context use is measured, each with 16 targets. null means 96, or
    24 for a model of over 5 million parameters."""
    context_over_training: Literal["cut", "all"] = "cut"
    """What is done to the context at the earlier snapshots of a series: `cut` replaces it only as a
    control. The last gets all three."""

    @field_validator("context_distances", mode="before")
    @classmethod
    def _one_distance_is_a_list_of_one(cls, value: object) -> object:
        return (value,) if isinstance(value, int) else value
