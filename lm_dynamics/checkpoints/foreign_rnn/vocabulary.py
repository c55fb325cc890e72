"""Choosing a model's vocabulary, and inferring from it how the training text was tokenised."""

import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lm_dynamics.checkpoints.foreign_rnn.projects import Project
from lm_dynamics.checkpoints.foreign_rnn.vocabulary_files import (
    USUAL_NAMES,
    TokenList,
    find_stored,
    read_vocabularies,
)
from lm_dynamics.checkpoints.huggingface import on_hub, subword_tokenizer
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.core.downloads import resolve
from lm_dynamics.core.errors import CheckpointError, SettingError, warn
from lm_dynamics.text.cutting import Style
from lm_dynamics.text.subwords import SubwordTokenizer
from lm_dynamics.text.tokenizer import NUMBER_MARKS, Ending, Tokenizer
from lm_dynamics.text.vocabulary import EOS, SPACE_NAMES, Vocabulary

log = logging.getLogger(__name__)

VocabularySource = str | Path | Sequence[str] | Mapping[str, int] | Mapping[int, str] | Vocabulary
_CURE = "Pass the vocabulary this model was trained with: vocab=PATH"

UNKNOWN_NAMES = ("<unk>", "xxunk", "[unk]", "_unk_", "<oov>", "<unknown>", "@@unknown@@", "_unk")
EOS_NAMES = (EOS, "</s>", "[eos]", "<end>", "\n")
KERAS_FILTERS = '!"#$%&()*+,-./:;<=>?@[\\]^_`{|}~\t\n'
_SUBWORD_EOS_NAMES = (EOS, "</s>", "[EOS]")
_FOR_WORDS = "level lowercase punctuation spaces unknown_token space_token style"


@dataclass(frozen=True)
class Matcher:
    """Finds the vocabulary that has exactly as many tokens as a model embeds."""

    model_name: str
    size: int
    project: Project
    settings: LoadSettings

    def conventions(
        self, source: VocabularySource | None, content: Any, path: Path | None
    ) -> tuple[Vocabulary, Tokenizer]:
        """The vocabulary in `source`, or else that saved with the model, and its tokeniser."""
        if isinstance(source, Vocabulary) and len(source) == self.size:
            _refuse_subwords(source.tokens)
            return source, _infer_tokenizer(source, TokenList([]), self.settings)
        if (subwords := _as_subwords(source)) is not None:
            return _subword_conventions(subwords, self.size, self.settings)
        try:
            listing = self._saved(content, path) if source is None else self._listed_in(source)
            _refuse_subwords(listing.tokens)
        except CheckpointError:
            if source is not None or path is None or not (beside := _as_subwords(path.parent)):
                raise
            log.info("Using the tokenizer.json beside the checkpoint.")
            return _subword_conventions(beside, self.size, self.settings)
        if listing.assumption:
            warn(listing.assumption)
        vocabulary = _make_vocabulary(listing, self.settings)
        return vocabulary, _infer_tokenizer(vocabulary, listing, self.settings)

    def _listed_in(self, source: VocabularySource) -> TokenList:
        name, others = "the vocabulary", []
        if isinstance(source, str | Path):
            name, path = str(source), resolve(source, "vocab")
            lists = read_vocabularies(path, self.settings.vocab_encoding)
        else:
            held = source.tokens if isinstance(source, Vocabulary) else source
            lists = find_stored(held.tolist() if hasattr(held, "tolist") else held)
        for listing in lists:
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

    def _saved(self, content: Any, path: Path | None) -> TokenList:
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
                return self._listed_in(beside)
        if len(resized := _distinct(listing.resized(self.size) for listing in lists)) == 1:
            return resized[0]
        raise CheckpointError(
            f"{self.model_name} embeds {self.size:,} tokens, but does not say which.\n{_CURE} "
            "(a file, or the corpus folder for a model from pytorch/examples or awd-lstm-lm)"
        )

    def _fitting(self, listing: TokenList) -> TokenList | None:
        forms = (listing.tokens, self.project.by_id(listing.tokens))
        return next((replace(listing, tokens=f) for f in forms if len(f) == self.size), None)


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
    chosen = settings.unknown_token or listing.unknown
    unknown = _named(spelled, chosen, UNKNOWN_NAMES, "unknown_token")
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
    is_stripped = set(KERAS_FILTERS).isdisjoint("".join(words))
    if listing.is_keras and not vocabulary.unknown and is_stripped:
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
    if chosen in tokens:
        return chosen
    if chosen is not None:
        raise SettingError(f"load.{key}={chosen} is not in the vocabulary.\nCheck its spelling.")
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
    starts, ends = ("▁", "Ġ", "##"), ("@@", "</w>")
    pieces = [t for t in tokens if len(t) > 2 and (t.startswith(starts) or t.endswith(ends))]
    if len(pieces) > 0.05 * len(tokens):
        raise CheckpointError(
            f"its vocabulary is of subword pieces, such as {pieces[len(pieces) // 2]!r}.\n"
            "A list does not say how to cut text into them. Pass that: vocab=tokenizer.json"
        )


def _as_subwords(source: Any) -> Any:
    """The hub name, live tokenizer or tokenizer.json that this is, if it is of subwords."""
    if not isinstance(source, str | Path):
        is_live = hasattr(source, "backend_tokenizer") or hasattr(source, "to_str")
        return source if is_live or isinstance(source, SubwordTokenizer) else None
    try:
        path = Path(source).expanduser()
        file = path / "tokenizer.json" if path.is_dir() else path
        content = json.loads(file.read_bytes())
        is_subwords = "added_tokens" in content and content["model"].get("type") != "WordLevel"
        return file if is_subwords else None
    except (OSError, ValueError, RuntimeError, LookupError, TypeError, AttributeError):
        return source if on_hub(source) else None


def _subword_conventions(
    source: Any, size: int, settings: LoadSettings
) -> tuple[Vocabulary, SubwordTokenizer]:
    """The vocabulary and subword tokeniser of a model that embeds `size` tokens."""
    tokenizer = subword_tokenizer(source)
    vocabulary = tokenizer.vocabulary(size)
    if spare := sum(token.startswith("<unused ") for token in vocabulary.tokens):
        warn(
            f"the model embeds {size:,} tokens, and the tokenizer has {spare:,} fewer. Unless the "
            "embedding was padded to a round size, pass the model's own tokenizer: vocab=PATH"
        )
    if for_words := [key for key in _FOR_WORDS.split() if getattr(settings, key) is not None]:
        warn(f"load.{for_words[0]} was not used: a subword tokenizer decides that. Leave it out.")

    end = settings.eos_token or tokenizer.end_token
    reads_newlines = "\n" in tokenizer.detokenize(tokenizer.spell_word("a\nb"))
    if end is None and settings.eos != "none" and (settings.eos or not reads_newlines):
        end = next((name for name in _SUBWORD_EOS_NAMES if name in vocabulary), None)
        if end and settings.eos is None:
            warn(
                f"{end} is read after each paragraph, as the tokenizer has no newline. Confirm or "
                "change that with load.eos=paragraph, sentence or none."
            )
    if end is None and settings.eos == "sentence":
        raise SettingError("load.eos=sentence needs an end token.\nName it: load.eos_token=TOKEN")
    if end is not None and end not in vocabulary:
        error = SettingError if settings.eos_token else CheckpointError
        raise error(f"the model does not embed the token {end}.\nName another: load.eos_token=")
    return vocabulary, replace(tokenizer, end_token=end, eos=settings.eos or tokenizer.eos)
