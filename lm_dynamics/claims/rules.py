"""From a statistic's interval over seeds to a verdict."""

from collections.abc import Iterable
from dataclasses import dataclass

from lm_dynamics.measures.statistics import Estimate

SUPPORTED, NOT_SUPPORTED = "supported", "not supported"
INCONCLUSIVE, NOT_MEASURED = "inconclusive", "not measured"


@dataclass(frozen=True)
class Above:
    """The interval must lie above `chance`, and the mean reach `least`.

    `least` is the smallest effect that would count. Without one, an effect of exactly nothing
    would stay inconclusive for ever.
    """

    chance: float
    least: float

    def __call__(self, found: Estimate) -> str:
        if found.low > self.chance and found.mean >= self.least:
            return SUPPORTED
        return NOT_SUPPORTED if found.high < self.least else INCONCLUSIVE

    def __str__(self) -> str:
        return f"above {self.chance:g}" + f", mean ≥ {self.least:g}" * (self.least != self.chance)


@dataclass(frozen=True)
class Below:
    """`Above`, in a mirror."""

    chance: float
    most: float

    def __call__(self, found: Estimate) -> str:
        return Above(-self.chance, -self.most)(Estimate(-found.mean, -found.high, -found.low))

    def __str__(self) -> str:
        return f"below {self.chance:g}" + f", mean ≤ {self.most:g}" * (self.most != self.chance)


@dataclass(frozen=True)
class Within:
    """The interval must lie this near to zero."""

    bound: float

    def __call__(self, found: Estimate) -> str:
        if -self.bound < found.low and found.high < self.bound:
            return SUPPORTED
        outside = found.low > self.bound or found.high < -self.bound
        return NOT_SUPPORTED if outside else INCONCLUSIVE

    def __str__(self) -> str:
        return f"within ±{self.bound:g}"


Rule = Above | Below | Within


def jointly(verdicts: Iterable[str]) -> str:
    """The verdict on several things that must all hold."""
    found = set(verdicts)
    if NOT_SUPPORTED in found:
        return NOT_SUPPORTED
    return INCONCLUSIVE if len(found) > 1 else next(iter(found), NOT_MEASURED)
