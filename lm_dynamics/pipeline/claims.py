"""A part of a claim: one number from each run, and the rule that judges those numbers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from math import nan
from typing import NamedTuple

import pandas as pd

from lm_dynamics.core.results import Tables
from lm_dynamics.measures.statistics import Estimate

SUPPORTED, NOT_SUPPORTED = "supported", "not supported"
INCONCLUSIVE, NOT_MEASURED = "inconclusive", "not measured"
NOT_TESTABLE = "not testable at this size"


@dataclass(frozen=True)
class Above:
    """The interval must lie above `chance`, and the mean reach `least`.

    `least` is the smallest effect that would count. Without one, an effect of exactly nothing
    would stay inconclusive for ever.
    """

    chance: float
    least: float

    def __call__(self, seeds: Estimate) -> str:
        if seeds.low > self.chance and seeds.mean >= self.least:
            return SUPPORTED
        return NOT_SUPPORTED if seeds.high < self.least else INCONCLUSIVE

    def __str__(self) -> str:
        return f"above {self.chance:g}" + f", mean ≥ {self.least:g}" * (self.least != self.chance)


@dataclass(frozen=True)
class Below:
    """The interval must lie below `chance`, and the mean be at most `most`."""

    chance: float
    most: float

    def __call__(self, seeds: Estimate) -> str:
        return Above(-self.chance, -self.most)(Estimate(-seeds.mean, -seeds.high, -seeds.low))

    def __str__(self) -> str:
        return f"below {self.chance:g}" + f", mean ≤ {self.most:g}" * (self.most != self.chance)


@dataclass(frozen=True)
class Within:
    """The interval must lie this near to zero."""

    bound: float

    def __call__(self, seeds: Estimate) -> str:
        if -self.bound < seeds.low and seeds.high < self.bound:
            return SUPPORTED
        outside = seeds.low > self.bound or seeds.high < -self.bound
        return NOT_SUPPORTED if outside else INCONCLUSIVE

    def __str__(self) -> str:
        return f"within ±{self.bound:g}"


@dataclass(frozen=True)
class Sign:
    """A question's rule, which favours neither direction. It gives one of three answers."""

    least: float
    positive: str
    negative: str
    neither: str

    def __call__(self, seeds: Estimate) -> str:
        rules: list[Rule] = [Above(0, self.least), Below(0, -self.least), Within(self.least)]
        answers = zip((self.positive, self.negative, self.neither), rules, strict=True)
        return next((answer for answer, rule in answers if rule(seeds) == SUPPORTED), INCONCLUSIVE)

    def __str__(self) -> str:
        return f"off 0, mean beyond ±{self.least:g}"


Rule = Above | Below | Within | Sign


def jointly(verdicts: Iterable[str]) -> str:
    """The verdict on several things that must all hold."""
    kinds = set(verdicts)
    if NOT_SUPPORTED in kinds:
        return NOT_SUPPORTED
    if kinds == {SUPPORTED, NOT_TESTABLE}:
        return NOT_TESTABLE
    return INCONCLUSIVE if len(kinds) > 1 else next(iter(kinds), NOT_MEASURED)


WORD_LSTM, CHAR_LSTM = LSTMS = "word lstm", "char lstm"
GRUS = "word gru", "char gru"
NOT_RECURRENT = "not recurrent"
"""The kind of a transformer or a state-space model."""


class Measured(NamedTuple):
    """NaN if the run was measured but has no such number, as when it has no controllers."""

    value: float = nan
    control: float = nan


Statistic = Callable[[Tables], Measured | None]
"""None if the folder lacks what it needs."""


def less_control(statistic: Statistic) -> Statistic:
    def measure(run: Tables) -> Measured | None:
        pair = statistic(run)
        return pair and Measured(pair.value - pair.control, pair.control)

    return measure


@dataclass(frozen=True)
class Gate:
    """Something that a model must reach. It is left open if a folder cannot speak to it."""

    name: str
    asks: str
    measure: Statistic
    is_met: Callable[[Tables, Measured], bool]


@dataclass(frozen=True)
class Followed:
    """A measure that a question follows over training."""

    name: str
    curve: Callable[[Tables], pd.Series]
    """By step. It is empty if the folder lacks it."""
    onset: Callable[[Tables], float]
    """The step from which it keeps half of its gain, or NaN if that gain is not clear."""


def _against_ngram(run: Tables) -> Measured | None:
    scores = run.about.trained_to or run.about
    if not (run.training_finished and scores.ngram):
        return None
    return Measured(scores.test_perplexity or nan, scores.ngram.test_perplexity or nan)


NGRAM = Gate(
    "gate-ngram",
    "a test perplexity under an n-gram model's",
    _against_ngram,
    lambda _, perplexity: perplexity.value < perplexity.control,
)


@dataclass(frozen=True)
class ClaimPart:
    name: str
    """Its claim and a letter, such as `S1a`. A check of ours has a word instead: `S1-peak`."""
    statistic: str
    measure: Statistic
    rule: Rule
    control: str = ""
    """What the control is."""
    published: str | Mapping[str, str] = ""
    """For every kind of model, or by kind."""
    kinds: tuple[str, ...] = ()
    """The kinds of model that it is about; all, if empty."""
    rests_on: tuple[str, ...] = ()
    """Parts that must hold for this one to mean what it says."""
    z: Callable[[Tables], float | None] = lambda _: None
    """A threshold that the number depends on. Seeds that differ in it give no verdict."""
    against_lstm: str = ""
    """The part whose number is subtracted, in an LSTM that is otherwise the same."""
    gates: tuple[str, ...] = ()
    """The names of the gates that it needs besides `NGRAM`, which all but the checks need."""
    undefined: str = "undefined"
    """What it means that a run has no value."""

    @property
    def claim(self) -> str:
        return self.name[:2]

    @property
    def is_check(self) -> bool:
        return "-" in self.name

    def is_about(self, kind: str) -> bool:
        return not self.kinds or kind in self.kinds
