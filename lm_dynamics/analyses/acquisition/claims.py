"""Q5d and Q5e: are words learned in one order? And Q8a: do set timescales help on rare ones?"""

from functools import partial
from math import log
from zlib import crc32

import numpy as np
import pandas as pd

from lm_dynamics.analyses.acquisition import ACQUISITION
from lm_dynamics.analyses.acquisition.report import words_gain
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline import claims
from lm_dynamics.pipeline.claims import ClaimPart, Followed, Gate, Measured, Sign

_KEPT_WORDS, _FEWEST_WORDS = 300, 30


def _learned(run: Tables) -> Measured | None:
    words = run.rows(ACQUISITION)
    if not (run.training_finished and 0 in words_gain(run).curve):
        return None
    return Measured(words["learned_at"].notna().mean(), 0.0)


WORDS = Gate(
    "gate-words",
    "a quarter of the measured words learned in training",
    _learned,
    lambda _, share: share.value >= 0.25,
)


def _steps(run: Tables, beyond_frequency: bool = False) -> pd.Series | None:
    """Log steps, by a checksum of the word. The least checksums give every run the same words."""
    words = run.rows(ACQUISITION)
    if not _learned(run):
        return None
    steps: pd.Series = words["learned_at"].astype(float).map(np.log1p)
    if (is_dated := steps.notna()).sum() < _FEWEST_WORDS:
        steps *= np.nan
    elif beyond_frequency:  # a straight line would leave a curve that all models share
        x = np.column_stack([np.vander(np.log(words["frequency"]), 4), words["length"]])
        steps -= x @ np.linalg.lstsq(x[is_dated], steps[is_dated])[0]
    steps.index = [f"w{crc32(word.encode('utf-8', 'replace')):08x}" for word in words["word"]]
    return steps[~steps.index.duplicated()].sort_index().head(_KEPT_WORDS).round(4)


def _order(name: str, what: str, least: float, beyond_frequency: bool) -> ClaimPart:
    return ClaimPart(
        name,
        f"ρ with an LSTM of {what}",
        lambda _: None,
        Sign(least, "the same order", "the reverse order", "another order"),
        "two seeds of that LSTM",
        against_lstm=name,
        profile=partial(_steps, beyond_frequency=beyond_frequency),
        gates=(WORDS.name,),
        undefined="too few shared words",
    )


def _on_rare_words(run: Tables, less_common: bool = False) -> Measured | None:
    if len(words := run.rows(ACQUISITION, "last")) < _FEWEST_WORDS:
        return None
    nats = -log(2) * words.sort_values(["frequency", "word"])["last"]
    rare, common = nats.head(len(nats) // 4).mean(), nats.tail(len(nats) // 4).mean()
    return Measured(rare - common * less_common)


_RARE = "log-probability in nats of the rarest quarter of the measured words"
PARTS = [
    WORDS,
    Followed(
        "words",
        lambda run: words_gain(run).curve,
        lambda run: words_gain(run).reached(0.5),
        WORDS.name,
    ),
    _order("Q5d", "the steps at which words are learned", 0.5, False),
    _order("Q5e", "those steps, less what frequency and length predict", 0.2, True),
    claims.over_plain_lstm("Q8a", _RARE, _on_rare_words, 0.02),
    claims.over_plain_lstm(
        "Q8-rare",
        f"{_RARE} beyond the commonest quarter's",
        partial(_on_rare_words, less_common=True),
        0.02,
    ),
]
