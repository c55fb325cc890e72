"""The settings of minimal pairs."""

from typing import ClassVar

from lm_dynamics.core.settings import Settings


class PairSettings(Settings):
    pairs: str | None = None
    """Minimal pairs: a file, a folder of them, or the name `blimp`. By default, English agreement
    pairs made from the model's vocabulary."""


class PairProbeSettings(Settings):
    section: ClassVar[str] = "probes"

    pairs: str | None = None
    """Minimal pairs to score at each probed step: a file, a folder of them, `blimp`, or `agreement`
    for the built-in English ones."""
