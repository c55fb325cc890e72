"""How text is drawn from a model. The command checks this before it imports PyTorch."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from lm_dynamics.settings import Settings

GateActivation = Literal["sigmoid", "hard_sigmoid_keras2", "hard_sigmoid_keras3"]


class Sampling(Settings):
    tokens: Annotated[int, Field(ge=0, le=100_000)] = 50
    """How many tokens to add to the prompt."""
    temperature: NonNegativeFloat = 1.0
    """Divides the logits. At 0, the likeliest token is always taken."""
    seed: NonNegativeInt = 0
    """The same seed gives the same text."""
