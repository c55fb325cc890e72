"""The metrics of the n-gram probe, its setting and its part of the summary."""

from typing import ClassVar

from pydantic import NonNegativeInt

from lm_dynamics.core.settings import Settings
from lm_dynamics.pipeline.probes.summary import ProbeRecord

ORDERS = (1, 2, 3, 5)
CORRELATION, LEAD = "ngram_correlation", "ngram_lead"
FAMILIES = {"ngrams": [CORRELATION, LEAD]}
UNIFORM = "0"
"""The group of `LEAD` in which the other model is a uniform guess."""
PERMUTATIONS = 99


def control_of(order: int) -> str:
    return "permuted" if order == 1 else "unigram"


class NgramSettings(Settings):
    section: ClassVar[str] = "probes"

    ngram_tokens: NonNegativeInt = 4000
    """About how many held-out tokens the model and the n-gram models are compared on. 0 skips it."""


class NgramSummary(ProbeRecord):
    key: ClassVar[str] = "probes.ngrams"

    tokens: int
    """The held-out tokens that were scored."""
    window: int
    """The length of the stretches that they lie in, of which the first quarter is not scored."""
    training_tokens: int
    """Those that the n-grams were counted in."""
