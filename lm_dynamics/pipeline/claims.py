"""A part of a claim: one number from each run, and the rule that judges those numbers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf, nan
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from lm_dynamics.core.results import Tables
from lm_dynamics.measures.statistics import Estimate

SUPPORTED, NOT_SUPPORTED = "supported", "not supported"
INCONCLUSIVE, NOT_MEASURED = "inconclusive", "not measured"
NOT_TESTABLE = "not testable at this size"
MOST_SEEDS = 100
Floats = NDArray[np.float64]
Ranges = list[tuple[Floats, Floats]]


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

    def undecided(self, margin: Floats) -> Ranges:
        """The means that give no verdict, if their intervals reach this far to each side."""
        return [(self.least - margin, np.maximum(self.chance + margin, self.least))]

    def __str__(self) -> str:
        return f"above {self.chance:g}" + f", mean ≥ {self.least:g}" * (self.least != self.chance)


@dataclass(frozen=True)
class Below:
    """The interval must lie below `chance`, and the mean be at most `most`."""

    chance: float
    most: float

    def __call__(self, seeds: Estimate) -> str:
        return Above(-self.chance, -self.most)(Estimate(-seeds.mean, -seeds.high, -seeds.low))

    def undecided(self, margin: Floats) -> Ranges:
        return [(np.minimum(self.chance - margin, self.most), self.most + margin)]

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

    def undecided(self, margin: Floats) -> Ranges:
        return _on_both_sides(self.bound - margin, self.bound + margin)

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

    def undecided(self, margin: Floats) -> Ranges:
        return _on_both_sides(self.least - margin, np.maximum(margin, self.least))

    def __str__(self) -> str:
        return f"off 0, mean beyond ±{self.least:g}"


Rule = Above | Below | Within | Sign


def _on_both_sides(low: Floats, high: Floats) -> Ranges:
    return [(low.clip(0), high), (-high, -low.clip(0))]


def seeds_to_settle(rule: Rule, mean: float, deviations: Sequence[float], fewest: int) -> float:
    """The least number of seeds with which a new study would reach a verdict four times in five.

    It takes the observed mean and deviation over seeds for the true ones. A difference between two
    models has a deviation for each, and each needs that many seeds. Infinite beyond `MOST_SEEDS`.
    """
    variances, seeds = np.square(deviations), np.arange(fewest, MOST_SEEDS + 1)[:, None]
    if not variances.sum() > 0:
        return nan
    freedom = (seeds - 1) * variances.sum() ** 2 / (variances @ variances)  # Welch's
    error = np.sqrt(variances.sum() / seeds)
    # The new study's deviation is uncertain too, so its margin is taken at evenly spaced quantiles.
    spreads = np.sqrt(special.chdtri(freedom, (np.arange(20) + 0.5) / 20) / freedom)
    ranges = rule.undecided(special.stdtrit(freedom, 0.975) * error * spreads)
    below = [special.ndtr((np.array(ends) - mean) / error) for ends in ranges]
    is_enough = np.diff(below, axis=1).sum((0, 1)).mean(1) <= 0.2
    return float(seeds[is_enough].min()) if is_enough.any() else inf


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
TRAINED_HERE, PRETRAINED = "not recurrent, trained here", "not recurrent"
"""The kinds of a transformer or a state-space model. A pretrained one has no training seed."""


def kind_of(run: Tables) -> str:
    if not run.is_recurrent:
        return TRAINED_HERE if "seed" in run.training_config else PRETRAINED
    cell = run.about.cell or run.config.get("model", {}).get("cell")
    return " ".join(filter(None, [run.about.level, cell]))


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
    gate: str = ""
    """The name of the gate without which it was not learned, and its onset means nothing."""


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
    """The part whose number is subtracted, in a plain LSTM that is otherwise the same."""
    profile: Callable[[Tables], pd.Series | None] | None = None
    """In place of `measure`, a number for each of many items, to correlate with that LSTM's."""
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


def over_plain_lstm(name: str, statistic: str, measure: Statistic, least: float) -> ClaimPart:
    """A part of Q8, which sets an LSTM whose timescales were set against one whose were not."""
    return ClaimPart(
        name,
        f"{statistic}, less the control",
        measure,
        Sign(least, "they help", "they hurt", "they make no difference"),
        "an LSTM that is otherwise the same",
        kinds=LSTMS,
        against_lstm=name,
    )
