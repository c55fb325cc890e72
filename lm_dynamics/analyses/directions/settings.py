"""The settings of slow directions."""

from typing import Annotated, ClassVar

from pydantic import Field

from lm_dynamics.core.settings import Settings


class DirectionSettings(Settings):
    section: ClassVar[str] = "analysis"

    directions: Annotated[int, Field(ge=0, le=100)] = 0
    """How many of each layer's slowest directions are reported, and as many of its fastest. 0 looks
    for none; `analysis=directions` and `analysis=full` take 5."""
    direction_passages: Annotated[int, Field(ge=0, le=1000)] = 16
    """Passages of 128 tokens on which the slow directions of `layer` are held; 0 holds none."""
