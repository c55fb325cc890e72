"""The conditions, as ways of cutting text into a context and a shared segment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from lm_dynamics.pipeline.settings import PipelineSettings
from lm_dynamics.text.documents import Document, Sentence
from lm_dynamics.text.stimuli import Stimulus
from lm_dynamics.text.tokenizer import Tokenizer

_COMMAS = frozenset(",，、،")
FULL_STOPS = frozenset(".。।")
_NO_SPACE_BEFORE = _COMMAS | FULL_STOPS | frozenset(";:!?)]")


class Cut(NamedTuple):
    context: Sentence
    shared: Sentence
    random_contexts: tuple[Sentence, ...] = ()  # only if the user gave them


class Filter(NamedTuple):
    """One step of choosing trials, and how many candidates it left."""

    description: str
    left: int


@dataclass(frozen=True)
class Candidates:
    condition: str
    pairs: list[Cut]
    contexts: list[Sentence]  # what random contexts are drawn from
    filters: list[Filter]


def cut_text(
    condition: str, documents: Sequence[Document], tokenizer: Tokenizer, settings: PipelineSettings
) -> Candidates:
    sentences = [sentence for document in documents for sentence in document.sentences]
    if condition == "conjunction":
        words = tokenizer.sentence(settings.conjunction.lstrip(", ")).words
        pairs = [pair for s in sentences if (pair := _at_conjunction(s, words))]
        cut = f'with ", {" ".join(words)}" (analysis.conjunction)'
    elif condition == "position":
        pairs = [pair for s in sentences if (pair := _at_position(s, settings.split_after))]
        cut = f"that can be split after word {settings.split_after} (analysis.split_after)"
    else:
        following = (two for document in documents for two in pairwise(document.sentences))
        pairs = [_at_full_stop(a, b) for a, b in following if FULL_STOPS.intersection(a.words[-1:])]
        cut = "that end in a full stop and have another after them"
    filters = [Filter("sentences", len(sentences)), Filter(cut, len(pairs))]
    return Candidates(condition, pairs, [pair.context for pair in pairs], filters)


def cut_stimuli(stimuli: Sequence[Stimulus], tokenizer: Tokenizer) -> Candidates:
    cut = tokenizer.sentence
    pairs = [
        Cut(cut(s.context), cut(s.shared), tuple(map(cut, s.random_contexts))) for s in stimuli
    ]
    contexts = [pair.context for pair in pairs]
    return Candidates("stimuli", pairs, contexts, [Filter("pairs", len(pairs))])


def ending_in_space(fragment: Sentence, space: bool) -> Sentence:
    return replace(fragment, spaces=(*fragment.spaces[:-1], space)[: len(fragment.words)])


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
