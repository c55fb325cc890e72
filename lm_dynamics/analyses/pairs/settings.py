"""The settings of minimal pairs."""

from lm_dynamics.core.settings import Settings


class PairSettings(Settings):
    pairs: str | None = None
    """Minimal pairs: a file, a folder of them, or the name `blimp`. By default, English agreement
    pairs made from the model's vocabulary."""
