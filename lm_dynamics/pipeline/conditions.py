"""The conditions: ways of cutting a text into contexts and shared segments, and their trials."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from lm_dynamics.core.errors import warn
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.pipeline.passages import Text
from lm_dynamics.pipeline.plan import Plan
from lm_dynamics.pipeline.trials import (
    FULL_STOPS,
    Cut,
    Selector,
    TooFewTrialsError,
    Trial,
    TrialSet,
)
from lm_dynamics.text.documents import Sentence
from lm_dynamics.text.stimuli import Stimulus, read_stimuli
from lm_dynamics.text.tokenizer import Tokenizer

Select = Callable[[str], TrialSet]  # one text's trials, given their condition
SECOND_TEXT = "second_text"
_COMMAS = frozenset(",，、،")
_NO_SPACE_BEFORE = _COMMAS | FULL_STOPS | frozenset(";:!?)]")


@dataclass(frozen=True)
class Conditions:
    name: str  # of the main condition
    main: TrialSet
    others: list[tuple[Text, dict[str, list[Trial]]]]  # by text, then by name


def choose_conditions(
    model: LanguageModel, text: Text, second: Text | None, plan: Plan, encoding: str | None
) -> Conditions:
    settings, selector = plan.settings, Selector(model, plan, text.warmup)
    stimuli = None if settings.stimuli is None else _stimuli(selector, settings.stimuli, encoding)
    select = partial(_select, selector, text, "the text", settings.trials)
    name, main = _main(select, settings.condition, stimuli)
    further = _further(select, name, main, plan)
    if stimuli is not None and name != "stimuli":
        further["stimuli"] = stimuli.trials
    others = [(text, further)]
    if second is not None:
        count = settings.compare_trials or settings.trials
        select = partial(_select, selector, second, "the second text", count)
        cut = "conjunction" if name == "stimuli" else name
        again = select(cut)
        further = _further(select, cut, again, plan)
        named = {f"{SECOND_TEXT}_{each}": trials for each, trials in further.items()}
        others.append((second, {SECOND_TEXT: again.trials, **named}))
    return Conditions(name, main, others)


def shuffled_trials(trials: list[Trial], plan: Plan) -> list[Trial]:
    """The same trials, with permutations of the true context in place of other contexts."""
    rng, count = plan.rng("shuffled"), plan.random_contexts
    orders = ([tuple(rng.permutation(t.context).tolist()) for _ in range(count)] for t in trials)
    return [Trial(t.context, t.shared, tuple(o)) for t, o in zip(trials, orders, strict=True)]


def _stimuli(selector: Selector, path: str, encoding: str | None) -> TrialSet:
    pairs = cut_stimuli(read_stimuli(path, encoding), selector.model.tokenizer)
    chosen = selector.select("stimuli", pairs, {"pairs": len(pairs)}, None, path)
    selector.plan.expect("set of stimuli", chosen.trials)
    if lost := len(pairs) - len(chosen.trials):
        counts = "; ".join(f"{left} {step}" for step, left in chosen.filters.items())
        warn(f"{lost} of the pairs in {path} were left out: {counts}.")
    unknown, tokens = chosen.count_unknown(selector.model)
    if unknown:
        warn(f"{unknown:,} of the {tokens:,} tokens of the pairs in {path} are read as unknown.")
    return chosen


def _main(select: Select, name: str, stimuli: TrialSet | None) -> tuple[str, TrialSet]:
    if stimuli is not None and name == "stimuli":
        return name, stimuli
    try:
        return name, select(name)
    except TooFewTrialsError:
        if stimuli is None:
            raise
        warn(
            f"The text has too few sentences for the {name} condition, so your "
            "stimuli are the main condition. To ask for that, set analysis.condition=stimuli."
        )
        return "stimuli", stimuli


def _further(select: Select, condition: str, main: TrialSet, plan: Plan) -> dict[str, list[Trial]]:
    further: dict[str, list[Trial]] = {}
    for name in plan.settings.conditions:
        if name == "shuffled":
            further[name] = shuffled_trials(main.trials, plan)
        elif name != condition:
            try:
                further[name] = select(name).trials
            except TooFewTrialsError as error:
                warn(f"A condition was skipped: {error}")
    return further


def _select(selector: Selector, text: Text, where: str, count: int | None, name: str) -> TrialSet:
    plan, settings = selector.plan, selector.plan.settings
    sentences = [sentence for document in text.documents for sentence in document.sentences]
    if name == "conjunction":
        words = selector.model.tokenizer.sentence(settings.conjunction.lstrip(", ")).words
        pairs = [pair for s in sentences if (pair := _at_conjunction(s, words))]
        cut = f'with ", {" ".join(words)}" (analysis.conjunction)'
    elif name == "position":
        pairs = [pair for s in sentences if (pair := _at_position(s, settings.split_after))]
        cut = f"that can be split after word {settings.split_after} (analysis.split_after)"
    else:
        following = (two for document in text.documents for two in pairwise(document.sentences))
        pairs = [_at_full_stop(a, b) for a, b in following if FULL_STOPS.intersection(a.words[-1:])]
        cut = "that end in a full stop and have another after them"
    filters = {"sentences": len(sentences), cut: len(pairs)}
    chosen = selector.select(name, pairs, filters, count, where)
    if count is not None and len(chosen.trials) < count:
        plan.note(f"Only {len(chosen.trials)} {name} trials of {count} were found in {where}.")
    if (fewest := min(len(t.random_contexts) for t in chosen.trials)) < plan.random_contexts:
        plan.note(f"The {name} trials of {where} have as few as {fewest} random contexts.")
    return chosen


def cut_stimuli(stimuli: Sequence[Stimulus], tokenizer: Tokenizer) -> list[Cut]:
    cut = tokenizer.sentence
    return [Cut(cut(s.context), cut(s.shared), tuple(map(cut, s.random_contexts))) for s in stimuli]


def _split(sentence: Sentence, index: int) -> Cut:
    return Cut(sentence.slice(0, index), replace(sentence.slice(index), ends_paragraph=False))


def _at_conjunction(sentence: Sentence, conjunction: tuple[str, ...]) -> Cut | None:
    words = sentence.words
    for index, word in enumerate(words):
        if word in _COMMAS and words[index + 1 : index + 1 + len(conjunction)] == conjunction:
            return _split(sentence, index)
    return None


def _at_position(sentence: Sentence, index: int) -> Cut | None:
    """None inside a written word such as "do|n't", whose end would fit no other context."""
    if len(sentence.words) <= index:
        return None
    between_words = sentence.spaces[index - 1] or sentence.words[index] in _NO_SPACE_BEFORE
    return _split(sentence, index) if between_words else None


def _at_full_stop(first: Sentence, second: Sentence) -> Cut:
    stop = first.words[-1]
    # No space follows a paragraph's last stop, but the next sentence needs one in most scripts.
    space = first.spaces[-1] or stop != "。"
    shared = Sentence((stop, *second.words), (space, *second.spaces), tokenized=second.tokenized)
    return Cut(first.slice(0, len(first.words) - 1), shared)
