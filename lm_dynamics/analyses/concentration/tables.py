"""The metrics of concentration, and its part of the summary."""

from typing import ClassVar

from lm_dynamics.pipeline.probes.summary import ProbeRecord

CORRELATION = "gradient_frequency_correlation"
SOURCES = {
    "gradient": "Gradient, word predicted",
    "input_gradient": "Gradient, word read",
    "activation": "Activations",
}
CLASSES = {"all": "all words", "open": "open class", "closed": "closed class"}
FAMILIES = {
    "concentration": [f"{source}_concentration" for source in SOURCES],
    "frequency": [
        f"{source}_frequency_correlation{part}"
        for source in SOURCES
        for part in ("", "_pearson", "_types")
    ],
    "words": ["word_surprisal"],
}


class ConcentrationSummary(ProbeRecord):
    key: ClassVar[str] = "probes.concentration"

    tokens: int
    """The held-out tokens that were read."""
    types: int
    """The word types that were measured."""
    occurrences: int
    """Their measured occurrences, in all."""
