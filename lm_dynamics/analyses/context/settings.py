"""The settings of context use."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt, model_validator

from lm_dynamics.core.settings import Settings, Several

_DISTANCES = (1, 2, 5, 10, 20, 50, 100, 200)


class ContextSettings(Settings):
    section: ClassVar[str] = "analysis"

    context_distances: Annotated[tuple[PositiveInt, ...], Several, Field(min_length=1)] = _DISTANCES
    """The distances, in the model's tokens, beyond which context is cut, shuffled or replaced."""
    context_passages: Annotated[int, Field(ge=8)] | None = None
    """The most passages on which context use is measured, each with 16 targets. null means 96, or
    24 for a model of over 5 million parameters."""
    context_over_training: Literal["cut", "all"] = "cut"
    """What is done to the context at the earlier snapshots of a series: `cut` replaces it only as a
    control. The last gets all three. `function=all` makes `all` the default."""
    head_passages: Literal[0] | Annotated[int, Field(ge=4)] = 32
    """Passages on which the heads with the largest shares of the gain from distant context are
    measured. All heads are first screened on as many others, or down to an eighth in a large model.
    0 skips this."""

    @model_validator(mode="before")
    @classmethod
    def _all_of_function_is_all_at_every_snapshot(cls, values: dict[str, Any]) -> dict[str, Any]:
        is_all = values.get("function") == "all"
        return {"context_over_training": "all"} | values if is_all else values
