"""The settings of connectivity."""

from typing import Annotated, ClassVar

from pydantic import Field

from lm_dynamics.core.settings import Settings


class ConnectivitySettings(Settings):
    section: ClassVar[str] = "analysis"

    connectivity: bool = True
    """Find strong projections, controllers and integrators, and draw the MDS map."""
    z: Annotated[float, Field(gt=0, le=10**12)] | None = None
    """A projection is strong beyond this z; null takes the highest of 5, 4 and 3 that gives one
    for every four units."""
    join_gates: bool = False
    """z-score a unit's weights to all gates together, instead of each gate on its own."""
