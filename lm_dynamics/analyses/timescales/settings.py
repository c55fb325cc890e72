"""The settings of the map of timescales."""

from typing import Annotated, ClassVar

from pydantic import Field

from lm_dynamics.core.settings import Settings


class TimescaleSettings(Settings):
    section: ClassVar[str] = "analysis"

    untrained: bool = True
    """Also map an untrained model of the same shape, as a null."""
    resamples: Annotated[int, Field(ge=0, le=10**6)] = 200
    """Refits behind each unit's interval; 0 gives no intervals and no reliability."""
    long_from: Annotated[int, Field(ge=3)] | None = None
    """The shortest timescale that counts as long; null means 7 words or 11 characters."""
    count_slower_than_window: bool = True
    """Count an excluded unit that is slower than the window as long, and as the slowest."""
    find_counters: bool = True
    """Check long units on contexts of equal length. Those that fail are counters, and not long."""
