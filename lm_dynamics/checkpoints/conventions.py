"""What a vocabulary tells of the text that a model was trained on."""

import unicodedata
from collections.abc import Sequence

from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.errors import CheckpointError, SettingError, warn
from lm_dynamics.text.cutting import Style
from lm_dynamics.text.tokenizer import NUMBER_MARKS, Ending, Tokenizer
from lm_dynamics.text.vocabulary import EOS, SPACE_NAMES, Vocabulary

UNKNOWN_NAMES = ("<unk>", "xxunk", "[unk]", "_unk_", "<oov>", "<unknown>", "@@unknown@@", "_unk")
EOS_NAMES = (EOS, "</s>", "[eos]", "<end>", "\n")
SUBWORD_MARKS = (("▁", "Ġ", "##"), ("@@", "</w>"))  # at the start, at the end


def make_vocabulary(tokens: Sequence[str], settings: LoadSettings) -> Vocabulary:
    """The vocabulary with its tokens spelled as our text readers spell them."""
    _refuse_subwords(tokens)
    known = set(tokens)
    space = _named(tokens, settings.space_token, SPACE_NAMES, "space_token")
    spelled = []
    for token in tokens:
        usual = " " if token == space else unicodedata.normalize("NFC", token)
        spelled.append(token if usual in known else usual)
    unknown = _named(spelled, settings.unknown_token, UNKNOWN_NAMES, "unknown_token")
    # A bare UNK marks unknown words, though "unk" and "Unk" may be words.
    unknown = unknown or ("UNK" if "UNK" in known else None)
    return Vocabulary(_without_repeats(spelled), unknown)


def infer_tokenizer(vocabulary: Vocabulary, settings: LoadSettings) -> Tokenizer:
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
    )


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
    found = [token for token in tokens if token.lower() in usual]
    return min(found, key=lambda t: (usual.index(t.lower()), t not in usual), default=None)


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
            "Only word and character models can be analysed."
        )
