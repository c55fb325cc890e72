"""A trial: one shared segment, its true context, and the random contexts that replace it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from lm_dynamics.analysis.pairs import Filter, Pair
from lm_dynamics.analysis.plan import Plan
from lm_dynamics.store.cache import fingerprint
from lm_dynamics.store.tables import Tables
from lm_dynamics.text.vocabulary import Vocabulary

Tokens = tuple[int, ...]


class Trial(NamedTuple):
    context: Tokens
    shared: Tokens
    random_contexts: tuple[Tokens, ...]

    def parts(self) -> tuple[Tokens, ...]:
        return (self.context, self.shared, *self.random_contexts)


@dataclass(frozen=True)
class TrialSet:
    trials: list[Trial]
    pairs: list[Pair]  # the same trials as words
    filters: list[Filter]

    def tables(self, vocabulary: Vocabulary) -> Tables:
        fed = [[vocabulary.decode(part) for part in trial.parts()] for trial in self.trials]
        return {"trials.jsonl": _table(fed), "stimuli.jsonl": _table(self._raw_text())}

    def summary(self, vocabulary: Vocabulary, plan: Plan) -> dict[str, Any]:
        intact = [token for trial in self.trials for token in trial.context + trial.shared]
        return {
            "count": len(self.trials),
            "random_contexts": max(len(trial.random_contexts) for trial in self.trials),
            "fingerprint": fingerprint([self._raw_text(), plan.onset, plan.shared]),
            "unknown_rate": sum(token == vocabulary.unknown_id for token in intact) / len(intact),
            "filters": [list(step) for step in self.filters],
        }

    def _raw_text(self) -> list[list[str]]:
        return [[s.text for s in (p.context, p.shared, *p.random_contexts)] for p in self.pairs]


def shuffled_trials(trials: Sequence[Trial], plan: Plan) -> list[Trial]:
    """The same trials, with permutations of the true context in place of other contexts."""
    rng, count = plan.rng("shuffled"), plan.random_contexts
    return [
        t._replace(
            random_contexts=tuple(tuple(rng.permutation(t.context).tolist()) for _ in range(count))
        )
        for t in trials
    ]


def _table(trials: Sequence[Sequence[Any]]) -> pd.DataFrame:
    rows = [(context, shared, others) for context, shared, *others in trials]
    return pd.DataFrame(rows, columns=list(Trial._fields))
