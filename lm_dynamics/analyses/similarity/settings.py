"""The settings of the measures of similarity."""

from typing import Annotated, ClassVar

from pydantic import Field, PositiveInt

from lm_dynamics.core.settings import Settings


class SimilaritySettings(Settings):
    section: ClassVar[str] = "probes"

    variance: Annotated[float, Field(gt=0, le=1)] = 0.99
    """The share of each view's variance that SVCCA keeps."""
    rank: PositiveInt = 32
    """The directions of each view that fixed-rank CCA keeps."""
