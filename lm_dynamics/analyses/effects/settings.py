"""The settings of single units' effects on minimal pairs."""

from typing import Annotated, ClassVar

from pydantic import Field, PositiveFloat

from lm_dynamics.core.settings import Settings


class EffectSettings(Settings):
    section: ClassVar[str] = "analysis"

    effect_pairs: Annotated[int, Field(ge=2)] = 600
    """The most pairs of each condition on which every unit is silenced in turn."""
    effect_budget: PositiveFloat | None = 15
    """About how many trillion operations that sweep may take; 15 are a few minutes on two cores.
    A larger sweep takes fewer pairs, and then fewer units. null means no limit."""
    effect_drop: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    """A unit is chosen only if silencing it lowers a condition's accuracy by this much, in a task
    on which the intact model is this much above chance, and clearly above its control."""
