"""Choosing a model's vocabulary, and inferring from it how the training text was tokenised."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lm_dynamics.checkpoints.foreign_rnn.projects import Project
from lm_dynamics.checkpoints.foreign_rnn.subwords import is_subword_tokenizer, subword_conventions
from lm_dynamics.checkpoints.foreign_rnn.vocabulary_files import (
    USUAL_NAMES,
    TokenList,
    find_stored,
    read_vocabularies,
)
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.core.downloads import resolve
from lm_dynamics.core.errors import CheckpointError, SettingError, warn
from lm_dynamics.text.cutting import Style
from lm_dynamics.text.tokenizer import NUMBER_MARKS, Ending, Tokenizer
from lm_dynamics.text.vocabulary import EOS, SPACE_NAMES, Vocabulary

log = logging.getLogger(__name__)

VocabularySource = str | Path | Sequence[str] | Mapping[str, int] | Mapping[int, str] | Vocabulary
_CURE = "Pass the vocabulary this model was trained with: vocab=PATH"

UNKNOWN_NAMES = ("<unk>", "xxunk", "[unk]", "_unk_", "<oov>", "<unknown>", "@@unknown@@", "_unk")
EOS_NAMES = (EOS, "</s>", "[eos]", "<end>", "\n")
KERAS_FILTERS = '!"#$%&()*+,-./:;<=>?@[\\]^_`{|}~\t\n'
SUBWORD_MARKS = (("▁", "Ġ", "##"), ("@@", "</w>"))  # at the start, at the end


def find_conventions(
    model_name: str,
    size: int,
    project: Project,
    settings: LoadSettings,
    *,
    source: VocabularySource | None,
    content: Any,
    path: Path | None,
) -> tuple[Vocabulary, Tokenizer]:
    """The vocabulary of `size` tokens, either given or saved with the model, and its tokeniser."""
    if isinstance(source, Vocabulary) and len(source) == size:
        _refuse_subwords(source.tokens)
        return source, _infer_tokenizer(source, TokenList([]), settings)
    if is_subword_tokenizer(source):
        return subword_conventions(source, size, settings)
    matcher = _Matcher(model_name, size, project, settings.vocab_encoding)
    try:
        listing = matcher.saved(content, path) if source is None else matcher.given(source)
        _refuse_subwords(listing.tokens)
    except CheckpointError:
        if source is not None or path is None or not is_subword_tokenizer(path.parent):
            raise
        log.info("Using the tokenizer.json beside the checkpoint.")
        return subword_conventions(path.with_name("tokenizer.json"), size, settings)
    if listing.assumption:
        warn(listing.assumption)
    vocabulary = _make_vocabulary(listing, settings)
    return vocabulary, _infer_tokenizer(vocabulary, listing, settings)


@dataclass(frozen=True)
class _Matcher:
    """Finds the list that has exactly as many tokens as the model embeds."""

    model_name: str
    size: int
    project: Project
    encoding: str | None

    def given(self, source: VocabularySource) -> TokenList:
        name = str(source) if isinstance(source, str | Path) else "the vocabulary"
        others = []
        for listing in self._lists(source):
            if fitting := self._fitting(listing):
                return fitting
            others.append(listing)
        if resized := [new for listing in others if (new := listing.resized(self.size))]:
            return resized[0]
        if not (sizes := [len(listing.tokens) for listing in others if not listing.assumption]):
            raise CheckpointError(
                f"{name} holds no list of tokens, and no map between tokens and consecutive ids "
                f"(counts do not give the order).\n{_CURE}"
            )
        nearest = min(sizes, key=lambda size: abs(size - self.size))
        reserved = len(self.project.by_id([]))
        besides = f" ({reserved} of them reserved by {self.project.name})" if reserved else ""
        raise CheckpointError(
            f"{name} has {nearest:,} entries, but {self.model_name} embeds {self.size:,} tokens"
            f"{besides}.\n{_CURE}"
        )

    def saved(self, content: Any, path: Path | None) -> TokenList:
        """The list inside the checkpoint, or else one with a usual name in the same folder."""
        lists = list(find_stored(content))
        stored = _distinct(map(self._fitting, lists))
        if len(stored) > 1:
            raise CheckpointError(
                f"{self.model_name} holds {len(stored)} different lists of {self.size:,} tokens."
                f"\n{_CURE}"
            )
        if stored:
            return stored[0]
        for beside in [path.with_name(name) for name in USUAL_NAMES] if path else []:
            if beside.is_file():
                log.info("Using the vocabulary beside the checkpoint: %s", beside)
                return self.given(beside)
        if len(resized := _distinct(listing.resized(self.size) for listing in lists)) == 1:
            return resized[0]
        raise CheckpointError(
            f"{self.model_name} embeds {self.size:,} tokens, but does not say which.\n{_CURE} "
            "(a file, or the corpus folder for a model from pytorch/examples or awd-lstm-lm)"
        )

    def _lists(self, source: VocabularySource) -> Iterable[TokenList]:
        if isinstance(source, str | Path):
            return read_vocabularies(resolve(source, "vocab"), self.encoding)
        if isinstance(source, Vocabulary):
            return [TokenList(list(source.tokens))]
        return find_stored(source.tolist() if hasattr(source, "tolist") else source)

    def _fitting(self, listing: TokenList) -> TokenList | None:
        forms = (listing.tokens, self.project.by_id(listing.tokens))
        return next(
            (replace(listing, tokens=form) for form in forms if len(form) == self.size), None
        )


def check_padding(vocabulary: Vocabulary) -> None:
    """For a model that skips the token with id 0, which ours would read."""
    if not re.search("pad|mask|unused|^$", first := vocabulary.tokens[0], re.IGNORECASE):
        raise CheckpointError(
            f"the model skips the token with id 0 (mask_zero), and we do not. That is {first!r} in "
            f"this vocabulary, which does not look like padding.\n{_CURE}"
        )


def _distinct(lists: Iterable[TokenList | None]) -> list[TokenList]:
    return list({tuple(listing.tokens): listing for listing in lists if listing}.values())


def _make_vocabulary(listing: TokenList, settings: LoadSettings) -> Vocabulary:
    """The vocabulary with its tokens spelled as our text readers spell them."""
    tokens = listing.tokens
    known = set(tokens)
    space = _named(tokens, settings.space_token, SPACE_NAMES, "space_token")
    spelled = []
    for token in tokens:
        usual = " " if token == space else unicodedata.normalize("NFC", token)
        spelled.append(token if usual in known else usual)
    unknown = _named(
        spelled, settings.unknown_token or listing.unknown, UNKNOWN_NAMES, "unknown_token"
    )
    # A bare UNK marks unknown words, though "unk" and "Unk" may be words.
    unknown = unknown or ("UNK" if "UNK" in known else None)
    return Vocabulary(_without_repeats(spelled), unknown)


def _infer_tokenizer(
    vocabulary: Vocabulary, listing: TokenList, settings: LoadSettings
) -> Tokenizer:
    """The settings that are given, and for the rest what the vocabulary suggests."""
    ordinary = [
        token
        for i, token in enumerate(vocabulary.tokens)
        if i not in vocabulary.special_ids and not (len(token) > 2 and token[0] in "<[")
    ]
    is_char = sum(len(token) == 1 for token in ordinary) >= 0.9 * len(ordinary)
    level = settings.level or ("char" if is_char else "word")
    cased = [token for token in ordinary if token != token.lower() and token not in NUMBER_MARKS]
    lowercase = not cased and any(token != token.upper() for token in ordinary)
    style = settings.style or (_style(vocabulary) if level == "word" else "plain")
    eos_token = _named(vocabulary.tokens, settings.eos_token, EOS_NAMES, "eos_token")
    eos: Ending = "sentence" if style == "gulordava" else "paragraph"
    if eos_token is None and settings.eos not in (None, "none"):
        raise SettingError(
            f"load.eos={settings.eos} needs an end token, and the vocabulary has none of "
            f"{', '.join(map(repr, EOS_NAMES))}.\nName it: load.eos_token=TOKEN"
        )
    spaceless = level == "char" and " " not in vocabulary
    return Tokenizer(
        level=level,
        lowercase=lowercase if settings.lowercase is None else settings.lowercase,
        spaces=settings.spaces or ("none" if spaceless else "original"),
        eos=settings.eos or ("none" if eos_token is None else eos),
        eos_token=eos_token or EOS,
        style=style,
        filters=_filters(vocabulary, ordinary, listing, settings) if level == "word" else "",
    )


def _filters(
    vocabulary: Vocabulary, words: list[str], listing: TokenList, settings: LoadSettings
) -> str:
    """The characters that were removed from the training text, as Keras's tokenizer does."""
    if settings.punctuation is not None:
        return "" if settings.punctuation else listing.filters or KERAS_FILTERS
    if listing.filters is not None:
        return listing.filters
    if (
        listing.is_keras
        and not vocabulary.unknown
        and set(KERAS_FILTERS).isdisjoint("".join(words))
    ):
        warn(
            "the vocabulary has no punctuation and no unknown token, so punctuation is dropped "
            "from the text, as Keras's tokenizer does. Confirm that with load.punctuation=false."
        )
        return KERAS_FILTERS
    return ""


def _style(vocabulary: Vocabulary) -> Style:
    if "xxunk" in vocabulary and "xxmaj" in vocabulary:
        return "fastai"
    if "@-@" in vocabulary:
        return "wikitext"
    # Treebank tokens ("do", "n't") come from corpora with one sentence a line.
    return "gulordava" if "n't" in vocabulary else "plain"


def _named(tokens: Sequence[str], chosen: str | None, usual: Sequence[str], key: str) -> str | None:
    """The chosen token, or the first of the usual names that the vocabulary has, in any case."""
    if chosen is not None:
        if chosen not in tokens:
            raise SettingError(
                f"load.{key}={chosen} is not in the vocabulary.\nCheck its spelling."
            )
        return chosen
    matches = [token for token in tokens if token.lower() in usual]
    return min(matches, key=lambda t: (usual.index(t.lower()), t not in usual), default=None)


def _without_repeats(tokens: list[str]) -> list[str]:
    """A repeated token keeps its last id, as it does in `{token: i for i, token in ...}`."""
    last = {token: i for i, token in enumerate(tokens)}
    repeats = [token for i, token in enumerate(tokens) if last[token] != i and token != "xxfake"]
    if repeats:
        warn(
            f"the vocabulary repeats {len(repeats):,} of its tokens, such as {repeats[0]!r}. "
            "Each was given its last id."
        )
    return [token if last[token] == i else f"<unused {i}>" for i, token in enumerate(tokens)]


def _refuse_subwords(tokens: Sequence[str]) -> None:
    starts, ends = SUBWORD_MARKS
    pieces = [t for t in tokens if len(t) > 2 and (t.startswith(starts) or t.endswith(ends))]
    if len(pieces) > 0.05 * len(tokens):
        raise CheckpointError(
            f"its vocabulary is of subword pieces, such as {pieces[len(pieces) // 2]!r}.\n"
            "A list does not say how to cut text into them. Pass that: vocab=tokenizer.json"
        )
