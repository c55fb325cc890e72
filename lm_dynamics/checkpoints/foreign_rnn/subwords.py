"""Giving a recurrent model the subword tokenizer that it was trained with."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from lm_dynamics.checkpoints.huggingface import on_hub, subword_tokenizer
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.checkpoints.start_tokens import starting_plain_text
from lm_dynamics.core.errors import CheckpointError, SettingError, warn
from lm_dynamics.text.subwords import SubwordTokenizer
from lm_dynamics.text.vocabulary import EOS, Vocabulary

_END_NAMES = (EOS, "</s>", "[EOS]")
_FOR_WORDS = "level lowercase punctuation spaces unknown_token space_token style"


def is_subword_tokenizer(source: Any) -> bool:
    """A hub name, a live tokenizer, or a tokenizer.json or its folder, unless that is of words."""
    if not isinstance(source, str | Path):
        is_live = hasattr(source, "backend_tokenizer") or hasattr(source, "to_str")
        return is_live or isinstance(source, SubwordTokenizer)
    try:
        path = Path(source).expanduser()
        content = json.loads((path / "tokenizer.json" if path.is_dir() else path).read_bytes())
        return "added_tokens" in content and content["model"].get("type") != "WordLevel"
    except (OSError, ValueError, RuntimeError, LookupError, TypeError, AttributeError):
        return on_hub(source)


def _read(source: Any) -> SubwordTokenizer:
    """A file alone needs only the `tokenizers` library, which imports far faster."""
    if isinstance(source, str | Path) and not on_hub(source):
        path = Path(source).expanduser()
        file = path / "tokenizer.json" if path.is_dir() else path
        if file.name != "tokenizer.json" or not file.with_name("tokenizer_config.json").is_file():
            definition = json.dumps(json.loads(file.read_bytes()))
            return starting_plain_text(SubwordTokenizer.from_json(definition, None))
    return subword_tokenizer(source)


def subword_conventions(
    source: Any, size: int, settings: LoadSettings
) -> tuple[Vocabulary, SubwordTokenizer]:
    """The vocabulary and subword tokeniser of a model that embeds `size` tokens."""
    tokenizer = _read(source)
    vocabulary = tokenizer.vocabulary(size)
    if spare := sum(token.startswith("<unused ") for token in vocabulary.tokens):
        warn(
            f"the model embeds {size:,} tokens, and the tokenizer has {spare:,} fewer. Unless the "
            "embedding was padded to a round size, pass the model's own tokenizer: vocab=PATH"
        )
    if for_words := [key for key in _FOR_WORDS.split() if getattr(settings, key) is not None]:
        warn(
            f"load.{for_words[0]} was not used, as a subword tokenizer decides that. Leave it out."
        )

    start = None if settings.start_token else tokenizer.start_token
    end = settings.eos_token or tokenizer.end_token
    reads_newlines = "\n" in tokenizer.detokenize(tokenizer.spell_word("a\nb"))
    if end is None and settings.eos != "none" and (settings.eos or not reads_newlines):
        end = next((name for name in _END_NAMES if name in vocabulary), None)
        if end and settings.eos is None:
            warn(
                f"{end} is read after each paragraph, as the tokenizer has no newline. Confirm or "
                "change that with load.eos=paragraph, sentence or none."
            )
    if end is None and settings.eos == "sentence":
        raise SettingError("load.eos=sentence needs an end token.\nName it: load.eos_token=TOKEN")
    for key, token in (("start_token", start), ("eos_token", end)):
        if token is not None and token not in vocabulary:
            error = SettingError if getattr(settings, key) else CheckpointError
            raise error(f"the model does not embed the token {token}.\nName another: load.{key}=")
    eos = settings.eos or tokenizer.eos
    return vocabulary, replace(tokenizer, start_token=start, end_token=end, eos=eos)
