"""Trials: a shared segment, its true context and random contexts. And how they are chosen."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import cycle, islice
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from lm_dynamics.core.cache import fingerprint
from lm_dynamics.core.errors import DataError, warn
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.protocol import Ids
from lm_dynamics.pipeline.plan import Plan
from lm_dynamics.pipeline.settings import FEWEST_TRIALS
from lm_dynamics.text.documents import Sentence
from lm_dynamics.text.subwords import SubwordTokenizer

Tokens = tuple[int, ...]
Filters = dict[str, int]
"""Each step of choosing trials, in order, and how many candidates it left."""

FULL_STOPS = frozenset(".。।")
_UNKNOWN = -1  # stands for the unknown token's id until a trial is made, since there may be none


class Cut(NamedTuple):
    """A trial as words."""

    context: Sentence
    shared: Sentence
    random_contexts: tuple[Sentence, ...] = ()


class Trial(NamedTuple):
    context: Tokens
    shared: Tokens
    random_contexts: tuple[Tokens, ...]

    def parts(self) -> tuple[Tokens, ...]:
        return (self.context, self.shared, *self.random_contexts)


@dataclass(frozen=True)
class TrialSet:
    trials: list[Trial]
    pairs: list[Cut]
    filters: Filters

    def raw_text(self) -> list[list[str]]:
        return [[s.text for s in (p.context, p.shared, *p.random_contexts)] for p in self.pairs]

    def count_unknown(self, model: LanguageModel) -> tuple[int, int]:
        """How many tokens of the intact sentences are unknown, and how many there are."""
        intact = [token for trial in self.trials for token in trial.context + trial.shared]
        return sum(token == model.vocabulary.unknown_id for token in intact), len(intact)

    def tokens_per_word(self, model: LanguageModel) -> float:
        """In the shared segments, where a punctuation mark is a word."""
        segments = (model.tokenizer.spell(p.shared, p.context.spaces[-1]) for p in self.pairs)
        return fmean(len(word) for words in segments for word in words)

    def summary(self, model: LanguageModel, plan: Plan) -> dict[str, Any]:
        unknown, tokens = self.count_unknown(model)
        return {
            "count": len(self.trials),
            "random_contexts": max(len(trial.random_contexts) for trial in self.trials),
            "fingerprint": fingerprint([self.raw_text(), plan.onset, plan.shared]),
            "unknown_rate": unknown / tokens,
            "filters": list(self.filters.items()),
        }


class TooFewTrialsError(DataError):
    """Fatal for a condition that was asked for by name; any other is skipped."""


class _Candidate(NamedTuple):
    pair: Cut
    context: Tokens
    shared: Tokens

    @property
    def tokens(self) -> Tokens:
        return self.context + self.shared


@dataclass(frozen=True)
class Selector:
    """Applies the lengths and filters of `plan`. A user's own pairs need only fill the window.

    For a subword model every random choice is made before tokens are counted, so that models with
    different tokenisers get the same sentences, apart from any that do not fit one of them.
    """

    model: LanguageModel
    plan: Plan
    warmup: Ids

    def select(
        self, condition: str, pairs: list[Cut], filters: Filters, count: int | None, where: str
    ) -> TrialSet:
        """Up to `count` trials: fewest unknown words first, then in seeded order."""
        by_user, rng = condition == "stimuli", self.plan.rng(condition)
        contexts = (p.context for p in pairs if self._is_context(p.context, by_user))
        pool = list({self._ids(context): context for context in contexts}.items())
        kept = self._filtered(pairs, by_user, filters)
        kept = [c for c in kept if len(pool) > 1 or self._users_contexts(c.pair)]
        filters["for which there is a different context"] = len(kept)
        left = sum(map(self._fits, kept))
        if self.model.codec.by_subword or self.plan.longest_row:
            filters["whose tokens fill the window and fit the model's context"] = left
        if left < FEWEST_TRIALS:
            counts = "".join(f"\n{n:>9,} {step}" for step, n in filters.items())
            cure = "Add pairs" if by_user else "Use a longer text"
            raise TooFewTrialsError(
                f"{where} gives {left} trials for the {condition} condition, which needs "
                f"{FEWEST_TRIALS}. Each filter left:{counts}\n"
                f"{cure}, or change the setting named where the count falls."
            )
        if not by_user:
            seeded = [kept[n] for n in rng.permutation(len(kept))]
            kept = sorted(seeded, key=lambda c: c.tokens.count(_UNKNOWN))
        drawn = ((c, self._with_random_contexts(c, pool, rng)) for c in kept)
        chosen = list(islice((two for two in drawn if self._fits(two[0])), count))
        self._warn_of_unused_contexts([candidate.pair for candidate, _ in chosen], where)
        pairs = [pair for _, pair in chosen]
        return TrialSet([self._trial(pair) for pair in pairs], pairs, filters)

    def _filtered(self, pairs: list[Cut], by_user: bool, filters: Filters) -> list[_Candidate]:
        settings, plan = self.plan.settings, self.plan
        words = (0, 0) if by_user else (settings.context_words, settings.shared_words)
        # Most sentences have too few words, which is known without the cost of spelling them.
        pairs = [p for p in pairs if len(p.context.words) >= words[0]]
        shared = (self._shared_ids(p) if len(p.shared.words) >= words[1] else () for p in pairs)
        kept = [_Candidate(p, self._ids(p.context), s) for p, s in zip(pairs, shared, strict=True)]
        in_context, in_shared = (1, 1) if self.model.codec.by_subword else (plan.onset, plan.shared)
        length = partial(self._length, by_user=by_user)

        def keep(description: str, test: Callable[[_Candidate], bool]) -> None:
            kept[:] = filter(test, kept)
            filters[description] = len(kept)

        keep(f"with a context of {length('context')}", lambda c: len(c.context) >= in_context)
        keep(f"and a shared segment of {length('shared')}", lambda c: len(c.shared) >= in_shared)
        if self._known_only(by_user):
            keep("with no unknown word (analysis.known_words_only)", lambda c: min(c.tokens) >= 0)
        if by_user:
            return kept
        kept[:] = {c.tokens: c for c in kept}.values()
        filters["that are not repeats"] = len(kept)
        if settings.max_perplexity and self.model.network.readout is None:
            plan.note("The model has no decoder, so no sentence was left out for perplexity.")
        elif limit := settings.max_perplexity:
            scores = self._perplexities([c.tokens for c in kept if self._fits(c)])
            under = f"with perplexity under {limit:g} (analysis.max_perplexity)"
            keep(under, lambda c: scores.get(c.tokens, limit) < limit)
        return kept

    def _fits(self, candidate: _Candidate) -> bool:
        plan, length = self.plan, len(candidate.tokens)
        fills = len(candidate.context) >= plan.onset and len(candidate.shared) == plan.shared
        return fills and length <= (plan.longest_row or length)

    def _length(self, part: str, by_user: bool) -> str:
        if by_user and self.model.codec.by_subword:
            return "a word or more"
        units = ["words", "characters"] if self.model.codec.by_character else ["words"]
        names = {unit: f"{part}_{unit}" for unit in (units[-1:] if by_user else units)}
        return " and ".join(
            f"{getattr(self.plan.settings, name)}+ {unit} (analysis.{name})"
            for unit, name in names.items()
        )

    def _known_only(self, by_user: bool) -> bool:
        asked = self.plan.settings.known_words_only and not by_user
        has_no_unknown = self.model.vocabulary.unknown_id is None
        return asked or (has_no_unknown and not self.model.codec.by_subword)

    def _is_context(self, context: Sentence, by_user: bool) -> bool:
        if not by_user and len(context.words) < self.plan.settings.context_words:
            return False
        ids = self._ids(_ending_in_space(context, False))
        fewest = 1 if self.model.network.has_positions else self.plan.onset
        return len(ids) >= fewest and not (self._known_only(by_user) and _UNKNOWN in ids)

    def _users_contexts(self, pair: Cut) -> list[Sentence]:
        return [context for context in pair.random_contexts if self._is_context(context, True)]

    def _warn_of_unused_contexts(self, pairs: list[Cut], where: str) -> None:
        if lost := sum(len(p.random_contexts) - len(self._users_contexts(p)) for p in pairs):
            known = " and no unknown word" if self._known_only(by_user=True) else ""
            warn(
                f"{lost:,} of the random contexts in {where} were left out: each needs "
                f"{self._length('context', by_user=True)}{known}. A pair that is left with none "
                "gets other pairs' contexts."
            )

    def _with_random_contexts(
        self, candidate: _Candidate, pool: list[tuple[Tokens, Sentence]], rng: np.random.Generator
    ) -> Cut:
        pair, wanted = candidate.pair, self.plan.random_contexts
        if not (others := self._users_contexts(pair)):
            drawn = rng.choice(len(pool), min(wanted + 1, len(pool)), replace=False)
            others = [pool[n][1] for n in drawn if pool[n][0] != candidate.context][:wanted]
        # Each must join the shared segment as the true context does.
        joining = (_ending_in_space(context, pair.context.spaces[-1]) for context in others)
        return pair._replace(random_contexts=tuple(joining))

    def _trial(self, pair: Cut) -> Trial:
        true, others = self._ids(pair.context), list(map(self._ids, pair.random_contexts))
        if self.model.network.has_positions:
            inner = [self._spelled(context, True) for context in pair.random_contexts]
            others = [
                ids[-len(true) :] if len(ids) >= len(true) else joined(inner, number, len(true))
                for number, ids in enumerate(others)
            ]
        context, shared, *fed = map(self._fed, (true, self._shared_ids(pair), *others))
        return Trial(context, shared, tuple(fed))

    def _fed(self, ids: Tokens) -> Tokens:
        unknown = self.model.vocabulary.unknown_id
        return ids if unknown is None else tuple(unknown if i == _UNKNOWN else i for i in ids)

    def _ids(self, fragment: Sentence) -> Tokens:
        return self._spelled(fragment, self._follows_text)

    @cached_property
    def _spelled(self) -> Callable[[Sentence, bool], Tokens]:
        """A context serves many trials, and is spelled once."""
        return cache(lambda *fragment: self._look_up(self.model.tokenizer.spell(*fragment)))

    @cached_property
    def _follows_text(self) -> bool:
        """Whether a context starts with a space: after a sentence, unless that ends a line."""
        if not isinstance(tokenizer := self.model.tokenizer, SubwordTokenizer):
            return False
        read = self.model.vocabulary.decode(self.warmup[len(tokenizer.start()) :])
        if not read:
            return tokenizer.spaced_after(None)
        return not tokenizer.detokenize(read).endswith("\n")

    def _shared_ids(self, pair: Cut) -> Tokens:
        tokenizer, shared = self.model.tokenizer, pair.shared
        if self.model.codec.by_subword:
            spelled = tokenizer.spell(shared, any(pair.context.spaces[-1:]))
            return self._look_up(spelled)[: self.plan.shared]
        words = tokenizer.spell(shared if tokenizer.filters else shared.slice(0, self.plan.shared))
        if FULL_STOPS.intersection(shared.words[:1]):
            words[0] += tokenizer.ending(replace(shared, ends_paragraph=False))
        return self._look_up(words)[: self.plan.shared]

    def _look_up(self, words: list[list[str]]) -> Tokens:
        vocabulary = self.model.vocabulary
        ids = vocabulary.find(token for word in words for token in word)
        return tuple(np.where(ids == vocabulary.unknown_id, _UNKNOWN, ids).tolist())

    def _perplexities(self, sentences: list[Tokens]) -> dict[Tokens, float]:
        """Each is read after the warm-up, from which its first token is predicted."""
        if not (rows := [self._fed(sentence) for sentence in sentences]):
            return {}
        scores = self.model.network.score(rows, [range(len(row)) for row in rows], self.warmup)
        return dict(zip(sentences, scores.nanmean(1).neg().exp().tolist(), strict=True))


def joined(contexts: list[Tokens], last: int, length: int) -> Tokens:
    """The final `length` tokens of the contexts up to number `last`, going round if need be."""
    earlier = [*contexts[last + 1 :], *contexts[: last + 1]]
    backwards = cycle(token for context in reversed(earlier) for token in reversed(context))
    return tuple(islice(backwards, length))[::-1]


def _ending_in_space(fragment: Sentence, space: bool) -> Sentence:
    return replace(fragment, spaces=(*fragment.spaces[:-1], space)[: len(fragment.words)])
