"""English subject-verb agreement pairs, made from templates and the words that a model knows."""

import random
from collections.abc import Iterator
from itertools import product

from lm_dynamics.text.codec import Codec, WordReader
from lm_dynamics.text.pairs import Pair, is_nested

# The singular and the plural, with the commoner words first. The singular of a verb ends in -s.
_NOUNS = """man/men woman/women child/children player student king friend soldier author officer
leader writer artist boy girl member worker teacher doctor scientist brother sister father mother
farmer dog cat horse bird driver owner director actor singer lawyer manager poet priest servant
neighbor pilot sailor merchant painter hunter baker visitor guest athlete uncle aunt"""
_VERBS = """is/are was/were has/have does/do says/say makes/make takes/take uses/use goes/go
becomes/become gives/give finds/find knows/know seems/seem comes/come appears/appear gets/get
wants/want sees/see tells/tell believes/believe thinks/think writes/write speaks/speak begins/begin
asks/ask meets/meet eats/eat sings/sing sits/sit likes/like runs/run walks/walk sleeps/sleep"""
_PLACES = """house car tree building school city/cities river road table door window wall bridge
church/churches village station hill garden gate tower boat field market cabinet chair"""
_ADVERBS = "also often usually never always still now probably sometimes rarely certainly"
_PREPOSITIONS = "near behind in at from by beside"

_NUMBERS = ("singular", "plural")
_MOST_WORDS = 20  # of each class
_ENOUGH_WHOLE = 4  # with so many words of one token, a subword model gets no others
_FRAMES = 80  # of each task. A frame gives a pair in each condition.

Forms = tuple[str, ...]


def agreement_pairs(codec: Codec) -> list[Pair]:
    """They depend on the vocabulary alone. There are none if it lacks the words."""
    read = WordReader(codec)

    def spelled(word: str) -> list[str] | None:
        phrase = read(f"the {word}", spaced=True)
        pieces = [token for token, n in zip(phrase.tokens, phrase.owners, strict=True) if n == 1]
        return None if phrase.unknown.any() or not pieces else pieces

    def known(words: list[Forms], are_compared: bool = False) -> list[Forms]:
        usable, whole = [], []
        for forms in words:
            tokens = [pieces for pieces in map(spelled, forms) if pieces]
            if len(tokens) == len(forms) and not (are_compared and is_nested(*tokens)):
                usable.append(forms)
                whole += [forms] * all(len(pieces) == 1 for pieces in tokens)
        return (whole if len(whole) >= _ENOUGH_WHOLE else usable)[:_MOST_WORDS]

    nouns, places = known(_forms(_NOUNS)), known(_forms(_PLACES))
    verbs = known(_forms(_VERBS), are_compared=True)
    adverbs, prepositions = (
        [word for (word,) in known([(word,) for word in words.split()])]
        for words in (_ADVERBS, _PREPOSITIONS)
    )
    if len(nouns) < 2:
        return []
    the = "the" if read("The").unknown.any() else "The"
    # What comes between subject and verb, in each of its conditions.
    middles = {
        "simple": [{"": ""}],
        "adverb": [{"": f" {adverb}"} for adverb in adverbs],
        "attractor": [
            {f"_{n}": f" {preposition} the {form}" for n, form in zip(_NUMBERS, noun, strict=True)}
            for preposition, noun in product(prepositions, places or nouns)
        ],
    }
    return [
        pair for task, some in middles.items() for pair in _filled(task, the, nouns, some, verbs)
    ]


def _forms(words: str) -> list[Forms]:
    return [tuple(w.split("/")) if "/" in w else (w, f"{w}s") for w in words.split()]


def _filled(
    task: str, the: str, nouns: list[Forms], middles: list[dict[str, str]], verbs: list[Forms]
) -> Iterator[Pair]:
    """Each frame in every condition, so that a preference for one form of a verb scores 50%."""
    frames = list(product(nouns, middles, verbs))
    for frame, (noun, middle, verb) in enumerate(
        random.Random(0).sample(frames, min(_FRAMES, len(frames)))
    ):
        for number, (suffix, between) in product((0, 1), middle.items()):
            start = f"{the} {noun[number]}{between}"
            good, bad = f"{start} {verb[number]}", f"{start} {verb[1 - number]}"
            yield Pair(task, _NUMBERS[number] + suffix, str(frame), good, bad)
