"""Stretches of running text: for the warm-up, for each unit's scale, and for ablation."""

from dataclasses import dataclass
from math import ceil

import numpy as np
from numpy.typing import NDArray

from lm_dynamics.analysis.plan import Plan
from lm_dynamics.text.encoded import EncodedText

Ids = NDArray[np.int64]

_SAMPLE_PASSAGE = 1000
_FEWEST_PASSAGES = 10  # a short text gives shorter passages sooner than fewer than this
_SHORTEST_PASSAGE = 50


@dataclass(frozen=True)
class Sample:
    """What a model reads of a text to be calibrated on it."""

    warmup: Ids  # (time,)
    passages: Ids  # (passages, time)


def draw_sample(text: EncodedText, plan: Plan) -> Sample:
    wanted = plan.settings.normalisation_tokens
    count = ceil(wanted / _SAMPLE_PASSAGE)
    passages = draw_passages(text, count, wanted // count, plan.rng("normalisation"))
    return Sample(_warmup(text, plan.settings.warmup, plan.rng("warmup")), passages)


def draw_passages(text: EncodedText, count: int, length: int, rng: np.random.Generator) -> Ids:
    """Up to `count` passages in random order. Each starts a sentence, and none overlap."""
    length = min(length, len(text.ids))
    starts = _tile(text, length)
    while len(starts) < min(count, _FEWEST_PASSAGES) and length // 2 >= _SHORTEST_PASSAGE:
        length //= 2
        starts = _tile(text, length)
    chosen = rng.permutation(starts)[:count]
    return np.asarray(text.ids[chosen[:, None] + np.arange(length)], dtype=np.int64)


def _tile(text: EncodedText, length: int) -> list[int]:
    starts: list[int] = []
    for start in text.sentence_offsets.tolist():
        if start + length <= len(text.ids) and (not starts or start >= starts[-1] + length):
            starts.append(start)
    return starts


def _warmup(text: EncodedText, length: int, rng: np.random.Generator) -> Ids:
    """It ends a sentence, because whatever is read next starts one."""
    length = min(length, len(text.ids))
    end = rng.choice(text.sentence_offsets[text.sentence_offsets >= length])
    return np.asarray(text.ids[end - length : end], dtype=np.int64)
