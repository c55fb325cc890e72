"""Writing a model and its tokeniser as a folder that plain `transformers` opens."""

import json
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lm_dynamics.core.errors import CheckpointError, StorageError, warn
from lm_dynamics.models.huggingface.plain import explained
from lm_dynamics.models.protocol import Network
from lm_dynamics.text.bpe import cutting_steps, library
from lm_dynamics.text.codec import Codec
from lm_dynamics.text.subwords import SubwordTokenizer
from lm_dynamics.text.vocabulary import UNKNOWN

START, CONVENTIONS = "lm_dynamics_start", "lm_dynamics_conventions"  # in tokenizer_config.json
_TRIAL = "The well-known author didn't say 1,000 words.\n"


def save_pretrained(network: Network, codec: Codec, folder: Path, state: dict[str, Any]) -> None:
    """The folder appears when it is whole. `state` is its trainer_state.json."""
    if (model := getattr(network, "model", None)) is None:
        raise CheckpointError(
            f"transformers has no class for a {network.describe()}.\n"
            "Open its checkpoint with lm_dynamics.load, or train model=transformer or model=mamba."
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise StorageError(
            f"{folder} is a file or is not empty, and nothing is ever overwritten.\n"
            "Choose another folder."
        )
    tokenizer, names = codec.tokenizer, _special_tokens(codec, model.config)
    ids = {f"{name}_id": int(codec.vocabulary.encode([token])[0]) for name, token in names.items()}
    unset = {key: i for key, i in ids.items() if getattr(model.config, key, 0) is None}
    is_ordinary = not codec.vocabulary.special_ids.issuperset(ids.values())
    files = {
        "tokenizer.json": json.loads(_definition(codec)),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **names,
            "split_special_tokens": is_ordinary,  # or its name would be looked for in any text
            "model_max_length": network.max_context,
            START: tokenizer.start_choice,
            CONVENTIONS: {k: v for k, v in asdict(tokenizer).items() if k != "definition"},
        },
        "trainer_state.json": state,
    }
    cure = "Check that the disk has room, and that you can write there."
    with explained(f"{folder} could not be written", cure, StorageError):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".saving-", dir=folder.parent) as hidden:
            model.save_pretrained(unfinished := Path(hidden, "model"))
            for path in unfinished.glob("*config.json"):
                files[path.name] = json.loads(path.read_bytes()) | unset
            for name, content in files.items():
                (unfinished / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
            unfinished.replace(folder)


def _special_tokens(codec: Codec, config: Any) -> dict[str, str]:
    """A model that was trained here starts a text after the token that ends a paragraph."""
    tokenizer, vocabulary = codec.tokenizer, codec.vocabulary
    end = tokenizer.end_token if isinstance(tokenizer, SubwordTokenizer) else tokenizer.eos_token
    # An ordinary token that the user chose to start with is no BOS.
    start = tokenizer.start_token if set(codec.start) <= vocabulary.special_ids else None
    if (
        isinstance(own := getattr(config, "eos_token_id", None), int)
        and own in vocabulary.special_ids
    ):
        names = {"bos_token": start, "eos_token": vocabulary.tokens[own]}
    else:
        names = {"bos_token": start or end, "eos_token": end}
    if not codec.by_subword:
        names["unk_token"] = vocabulary.unknown
    return {name: token for name, token in names.items() if token and token in vocabulary}


def _definition(codec: Codec) -> str:
    """Its tokenizer.json. For a word or character model, that reads a line as a paragraph."""
    if isinstance(codec.tokenizer, SubwordTokenizer):
        return codec.tokenizer.definition
    lib, tokenizer, vocabulary = library(), codec.tokenizer, codec.vocabulary
    ids = {token: i for i, token in enumerate(vocabulary.tokens)}
    backend = lib.Tokenizer(lib.models.WordLevel(ids, vocabulary.unknown))
    end = " " if tokenizer.eos == "none" else tokenizer.eos_token
    if codec.by_character:
        normalizer, _ = cutting_steps("plain", tokenizer.lowercase)
        # A fragment is encoded after a lone newline, which must leave it its first space.
        spaces = {r"(?<=\S)\s*\n\s*|\s*\n": end}
        spaces[r"[^\S\n]+"] = "" if tokenizer.spaces == "none" else " "
        characters = lib.Regex(rf"{tokenizer.eos_token}|{UNKNOWN}|[\s\S]")
        backend.pre_tokenizer = lib.pre_tokenizers.Split(characters, "isolated")
        backend.decoder = lib.decoders.Fuse()
    else:
        normalizer, backend.pre_tokenizer = cutting_steps(tokenizer.style, tokenizer.lowercase)
        spaces = {r"\n" if tokenizer.style == "wikitext" else r"\s*\n": f" {end} "}
    steps = [lib.normalizers.Replace(lib.Regex(old), new) for old, new in spaces.items()]
    backend.normalizer = lib.normalizers.Sequence([normalizer, *steps])
    if not codec.by_character:  # a tokenised corpus has words that raw text would be cut within
        cut = [
            t for t, each in zip(ids, backend.encode_batch([*ids]), strict=True) if len(each) > 1
        ]
        backend.add_tokens([lib.AddedToken(t, single_word=True, normalized=False) for t in cut])
    if backend.encode(_TRIAL).ids != vocabulary.encode(tokenizer.tokenize(_TRIAL)).tolist():
        warn(
            "The saved tokenizer cuts some raw text otherwise than this model does. Give it text "
            "that is spaced as the training corpus was, or ids from model.tokenize."
        )
    return str(backend.to_str())
