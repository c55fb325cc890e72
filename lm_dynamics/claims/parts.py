"""A part of a claim: one number from each run, and the rule that judges those numbers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import nan
from typing import NamedTuple

from lm_dynamics.claims.rules import Rule
from lm_dynamics.store.results import Results

WORD_LSTM, CHAR_LSTM, WORD_GRU, CHAR_GRU = "word lstm", "char lstm", "word gru", "char gru"
LSTMS, GRUS = (WORD_LSTM, CHAR_LSTM), (WORD_GRU, CHAR_GRU)


class Measured(NamedTuple):
    """NaN if the run was measured but has no such number, as when it has no controllers."""

    value: float = nan
    control: float = nan


Statistic = Callable[[Results], Measured | None]
"""None if the folder lacks what it needs."""


def less_control(statistic: Statistic) -> Statistic:
    def measure(run: Results) -> Measured | None:
        found = statistic(run)
        return found and Measured(found.value - found.control, found.control)

    return measure


@dataclass(frozen=True)
class Part:
    name: str
    """Its claim and a letter, such as `S1a`. A check of ours has a word instead: `S1-peak`."""
    statistic: str
    measure: Statistic
    rule: Rule
    control: str = ""
    """What the control is."""
    published: str | Mapping[str, str] = field(default_factory=dict)
    """For every kind of model, or by kind."""
    kinds: tuple[str, ...] = ()
    """The kinds of model that it is about; all, if empty."""
    given: tuple[str, ...] = ()
    """Parts that must hold for this one to mean what it says."""
    needs_z: bool = False
    against_lstm: bool = False
    """Whether the number is compared with that of an LSTM that is otherwise the same."""

    @property
    def claim(self) -> str:
        return self.name[:2]

    @property
    def is_check(self) -> bool:
        return "-" in self.name

    def is_about(self, kind: str) -> bool:
        return not self.kinds or kind in self.kinds

    def published_for(self, kind: str) -> str:
        return self.published if isinstance(self.published, str) else self.published.get(kind, "")


def kind_of(run: Results) -> str:
    """Such as `word lstm`, as far as the folder says."""
    cell = run.fact("cell") or run.config.get("model", {}).get("cell")
    return " ".join(filter(None, [run.fact("level"), cell]))
