"""Part-of-speech tags for English text that has no treebank, from the HanTa tagger."""

import json
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from importlib.metadata import version
from importlib.resources import files
from itertools import islice
from pathlib import Path

import regex
from HanTa.HanoverTagger import HanoverTagger

from lm_dynamics.core.cache import cached_folder, fingerprint
from lm_dynamics.core.errors import StorageError
from lm_dynamics.text.cutting import JOINT_MARKS, normalise
from lm_dynamics.text.documents import Document, Sentence
from lm_dynamics.text.vocabulary import UNKNOWN

# These are rare in related languages, unlike "a", "in", "is" and "was".
_FUNCTION_WORDS = regex.compile(
    "the|and|of|to|that|with|it|from|by|this|you|she|his|they|were|have|not|which|are|be|but|at",
    regex.IGNORECASE,
)
_ENGLISH_SHARE = 0.1
_SAMPLE_WORDS = 50_000

_C5_TAGS = {
    "ADJ": "AJ0 AJC AJS ORD",
    "ADP": "PRF PRP AVP",
    "ADV": "AV0 AVQ",
    "AUX": "VBB VBD VBG VBI VBN VBZ VDB VDD VDZ VHB VHD VHZ VM0",
    "CCONJ": "CJC",
    "DET": "AT0 DT0",
    "INTJ": "ITJ",
    "NOUN": "NN0 NN1 NN2 ZZ0",
    "NUM": "CRD",
    "PART": "POS TO0 XX0",
    "PRON": "DPS DTQ EX0 PNI PNP PNQ PNX",
    "PROPN": "NP0",
    "PUNCT": "PUL PUN PUQ PUR",
    "SCONJ": "CJS CJT",
    "VERB": "VDG VDI VDN VHG VHI VHN VVB VVD VVG VVI VVN VVZ",
}
_UNIVERSAL = {c5: universal for universal, tags in _C5_TAGS.items() for c5 in tags.split()}
WORD_CLASSES = {
    **dict.fromkeys(("ADJ", "ADV", "INTJ", "NOUN", "PROPN", "VERB"), "open"),
    **dict.fromkeys(("ADP", "AUX", "CCONJ", "DET", "PART", "PRON", "SCONJ"), "closed"),
}
_SYMBOL = regex.compile(r"[\p{Sc}%+§°±×]")
_MARKS = regex.compile(r"(?!&$)[\p{P}\p{S}]+")
_LONGEST_WORD = 40
"""Longer words are shortened, since HanTa's time grows with the square of a word's length."""


def is_english(documents: Iterable[Document]) -> bool:
    """Whether English function words are as common in the text as they are in English."""
    words = (w for d in documents for s in d.sentences for w in s.words if w.isalpha())
    sample = list(islice(words, _SAMPLE_WORDS))
    function_words = sum(bool(_FUNCTION_WORDS.fullmatch(word)) for word in sample)
    return function_words > _ENGLISH_SHARE * len(sample)


def tag(sentences: Iterable[Sentence]) -> list[tuple[str, ...]]:
    """The Universal tag of each word. A word that the corpus has replaced by `<unk>` gets X."""
    known = (_as_hanta_knows_them(sentence.words) for sentence in sentences)
    return [tuple(map(_universal, words, _tagger().tag_sent(words, taglevel=0))) for words in known]


def cached_tags(sentences: Sequence[Sentence]) -> Sequence[Sequence[str]]:
    """As `tag`, but kept in the shared cache. If that cannot be used, the text is tagged again."""

    def build(folder: Path) -> None:
        (folder / "tags.json").write_text(json.dumps(tag(sentences)))

    text = fingerprint([sentence.words for sentence in sentences])
    key = {"text": text, "HanTa": version("HanTa"), "tags": _C5_TAGS}
    try:
        return json.loads((cached_folder("tags", key, build) / "tags.json").read_bytes())
    except (StorageError, OSError, ValueError):
        return tag(sentences)


@cache
def _tagger() -> HanoverTagger:
    # Given a bare name, HanTa would unpickle a file of that name in the working directory.
    tagger = HanoverTagger(str(files("HanTa") / "morphmodel_en.pgz"))
    # Half of its time goes to analysing rare words, which it would do again at each occurrence.
    tagger.analyze_forward = lru_cache(20_000)(tagger.analyze_forward)
    return tagger


def _as_hanta_knows_them(words: Sequence[str]) -> list[str]:
    known = [JOINT_MARKS.get(word) or (normalise(word) or word)[-_LONGEST_WORD:] for word in words]
    for i in range(1, len(known)):
        if known[i] == "'t" and len(known[i - 1]) > 1 and known[i - 1].endswith("n"):
            known[i - 1 : i + 1] = known[i - 1][:-1], "n't"  # WikiText's "don 't"
    return known


def _universal(word: str, c5: str) -> str:
    if word == UNKNOWN:
        return "X"
    if _SYMBOL.fullmatch(word):
        return "SYM"
    if c5 != "POS" and _MARKS.fullmatch(word):
        return "PUNCT"
    return _UNIVERSAL.get(c5, "X")
