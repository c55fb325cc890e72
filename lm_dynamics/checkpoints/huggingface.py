"""Opening models of the `transformers` library: saved folders, hub names and live modules."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from fnmatch import filter as matching
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lm_dynamics.checkpoints.files import json_object
from lm_dynamics.core.errors import (
    CheckpointError,
    LMDynamicsError,
    SettingError,
    missing_extra,
    warn,
)
from lm_dynamics.core.randomness import random_streams_kept
from lm_dynamics.models.huggingface.export import CONVENTIONS, START
from lm_dynamics.models.huggingface.plain import (
    CHECK,
    MERGE_CURE,
    explained,
    float_copy,
    imported,
    make_plain,
)
from lm_dynamics.models.language_model import LanguageModel, Origin
from lm_dynamics.text.subwords import SubwordTokenizer
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary

FORMAT = "transformers"
HUB = "hf:"

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_WEIGHTS_FILES = (*_WEIGHTS, *(f"{name}.index.json" for name in _WEIGHTS))
_ADAPTER = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
_BETWEEN_DOCUMENTS = ("<|endoftext|>", "<|end_of_text|>")
_CAUSAL = "Use a causal language model, such as GPT-2."


class UnknownArchitectureError(CheckpointError):
    """`transformers` cannot open it. Its weights may still be those of a recurrent model."""


def on_hub(source: object) -> bool:
    return isinstance(source, str | Path) and str(source).startswith(HUB)


def saved_folder(path: Path) -> Path | None:
    """The folder that `save_pretrained` wrote, given itself, its configuration or its weights."""
    is_part = path.name in ("config.json", _ADAPTER, *_WEIGHTS_FILES, *_ADAPTER_WEIGHTS)
    folder = path.parent if is_part else path
    is_whole = weights_file(folder) and "model_type" in json_object(folder / "config.json")
    is_adapter = any((folder / name).is_file() for name in _ADAPTER_WEIGHTS)
    return folder if is_whole or is_adapter else None


def weights_file(folder: Path) -> Path | None:
    """The weights in a saved folder, or the index of their shards."""
    return next((folder / name for name in _WEIGHTS_FILES if (folder / name).is_file()), None)


def revisions(source: str) -> dict[Path, Path]:
    """For `hf:ORG/NAME@A,B` or `hf:ORG/NAME@step*`, each revision and its own source."""
    name, _, listed = source.partition("@")
    asked = [revision.strip() for revision in listed.split(",")]
    if any("*" in revision for revision in asked):
        _transformers()
        from huggingface_hub import list_repo_refs

        with explained(f"the revisions of {name} cannot be listed"):
            refs = list_repo_refs(name.removeprefix(HUB))
        names = [ref.name for ref in (*refs.branches, *refs.tags)]
        if not (asked := [each for pattern in asked for each in matching(names, pattern)]):
            raise CheckpointError(f"no revision of {name} matches {listed}.\nCheck the pattern.")
    return {Path(each): Path(f"{name}@{each}" if each else name) for each in asked}


def inside(module: nn.Module) -> Any:
    """The outermost `transformers` model in a live module, which may be that module; or None."""
    for each in module.modules():
        bases = {(base.__module__, base.__name__) for base in type(each).__mro__}
        if ("transformers.modeling_utils", "PreTrainedModel") in bases:
            # A recurrent model may subclass it only to be saved by `save_pretrained`.
            recurrent = any(isinstance(m, nn.RNNBase | nn.RNNCellBase) for m in each.modules())
            return None if recurrent else each
    return None


def from_module(module: nn.Module, vocab: Any) -> LanguageModel:
    """A copy of the `transformers` model in a live module. `vocab` is its tokenizer."""
    model = inside(module)
    _refuse_unsuitable(model.config.to_dict())
    if vocab is None:
        raise CheckpointError("it needs its tokenizer.\nPass that too: vocab=tokenizer")
    if any(hasattr(each, "prompt_encoder") for each in module.modules()):
        raise CheckpointError(f"its adapter is a learned prompt.\n{MERGE_CURE}")
    weights = set(model.parameters())
    if outside := [name for name, weight in module.named_parameters() if weight not in weights]:
        warn(
            f"Only the {type(model).__name__} in {type(module).__name__} is measured. The weights "
            f"outside it, such as {outside[0]}, take no part."
        )
    return _assembled(float_copy(model), vocab, Origin(format=FORMAT))


def from_saved(source: Path, vocab: Any) -> LanguageModel:
    """The model or PEFT adapter in a folder or on the hub. No code that comes with it is run."""
    adapter = _adapter_of(source)
    base = source if adapter is None else _base_of(adapter, source)
    model = _pretrained(base)
    state = json_object(source / "trainer_state.json")
    # A snapshot of ours that still has `rescale_every` holds an RWKV's rescaled weights.
    if "data_hash" in state and getattr(model.config, "rescale_every", False):
        model.base_model.layers_are_rescaled = True
    if adapter is not None:
        from peft import PeftModel

        attach = partial(PeftModel.from_pretrained, model, config=adapter)
        cure = "Point base_model_name_or_path to the model as it was tuned, with any added tokens."
        with explained("its adapter does not fit its base model", cure), random_streams_kept():
            _read(attach, source, strict_adapter_check="error", torch_device="cpu")
    progress = state.get("global_step"), state.get("num_input_tokens_seen") or None
    origin = Origin(source, FORMAT, *progress, state.get("data_hash"))
    if vocab is not None:
        return _assembled(model, vocab, origin)
    place = _saved_tokenizer(source, base)
    opened = _assembled(model, place, origin)
    conventions = json_object(place / "tokenizer_config.json").get(CONVENTIONS)
    return _with_conventions(opened, conventions) if conventions else opened


def _with_conventions(model: LanguageModel, conventions: Any) -> LanguageModel:
    """A model that was saved here reads text as it did before, at its own level."""
    with explained(f"{CONVENTIONS} in its tokenizer_config.json cannot be read", "Remove it."):
        if conventions["level"] == "subword":
            return replace(model, tokenizer=replace(model.tokenizer, **conventions))
        vocabulary = Vocabulary(model.vocabulary.tokens, model.vocabulary.unknown)
        return replace(model, vocabulary=vocabulary, tokenizer=Tokenizer(**conventions))


def _pretrained(source: Path) -> Any:
    library = _transformers()
    with explained("its configuration cannot be read"):
        stored = _read(library.PreTrainedConfig.get_config_dict, source)[0]
        kind = _model_class(library, stored)
    with explained("its weights cannot be read"):
        # Unless the attention is named, config.json could name a kernel to be fetched and run.
        plain = partial(kind.from_pretrained, dtype=torch.float32, attn_implementation="eager")
        model, report = _read(plain, source, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(
            f"it lacks {len(missing):,} of the weights of a {kind.__name__}, such as "
            f"{missing[0]}.\nSave the whole language model, with its output layer."
        )
    unused = sorted(report["unexpected_keys"])
    stacks = tuple(f"{n}." for n, part in model.named_modules() if isinstance(part, nn.ModuleList))
    lost = [key for key in unused if key.startswith(stacks) and key.endswith(".weight")]
    if lost and not stored.get("num_nextn_predict_layers"):  # whose blocks predict later tokens
        raise CheckpointError(
            f"its blocks hold weights that its config.json has no place for, such as {lost[0]}.\n"
            "Use the config.json that was saved with these weights."
        )
    if unused:
        warn(f"{source} has weights that a {kind.__name__} does not use, such as {unused[0]}.")
    return model


def _has_adapter(source: Path) -> bool:
    find = _transformers().utils.find_adapter_config_file
    with explained("its configuration cannot be read"):
        return bool(_read(find, source))


def _adapter_of(source: Path) -> Any:
    """The configuration of the PEFT adapter that is saved there, if one is."""
    if not _has_adapter(source):
        if on_hub(source) or weights_file(source):
            return None
        raise CheckpointError(f"it has no {_ADAPTER}.\nCopy the adapter's whole folder.")
    with explained(f"its {_ADAPTER} cannot be read"):
        with missing_extra("hf", "An adapter"):
            from peft import PeftConfig
        adapter = _read(PeftConfig.from_pretrained, source)
    if adapter.is_prompt_learning or adapter.peft_type == "XLORA":
        raise CheckpointError(f"its adapter does more than change its weights.\n{MERGE_CURE}")
    adapter.megatron_config = None  # with it, PEFT would import a module that the file names
    return adapter


def _base_of(adapter: Any, source: Path) -> Path:
    """The model that an adapter was trained on. A folder's base is never downloaded."""
    from huggingface_hub import try_to_load_from_cache

    name, revision = adapter.base_model_name_or_path or "", adapter.revision
    if on_hub(source):
        base = Path(f"{HUB}{name}@{revision or ''}")
    elif name and (Path(name) / "config.json").is_file():
        base = Path(name)
    else:
        cached = None
        with suppress(ValueError):  # it is a path, and no name on the hub
            cached = try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(cached, str):
            raise CheckpointError(
                f"it is an adapter for {name!r}, which is neither a model's folder nor in Hugging "
                f"Face's cache.\nFetch that with `hf download ORG/NAME`, or write its folder as "
                f"base_model_name_or_path in {source / _ADAPTER}."
            )
        base = Path(cached).parent
    if _has_adapter(base):
        raise CheckpointError(
            f"its base model, {name}, holds an adapter too.\n"
            "Keep the base model in a folder of its own, with any earlier adapter merged into it."
        )
    return base


def subword_tokenizer(source: Any, model_start: int | None = None) -> SubwordTokenizer:
    """From a tokenizer.json, a folder, a hub name, or a live tokenizer of either library.

    It starts as its model's plain text does: with what the tokenizer itself puts first, or else
    with its BOS or EOS token, for which the id `model_start` stands in if it names neither.
    """
    if isinstance(source, SubwordTokenizer):
        return source
    if isinstance(source, str | Path):
        source = _read_tokenizer(source)
    backend = getattr(source, "backend_tokenizer", source)
    if not hasattr(backend, "to_str"):
        raise CheckpointError(
            f"a {type(source).__name__} cannot say where each token lies in the text.\n"
            "Pass the model's tokenizer.json, or its fast tokenizer: vocab=PATH"
        )
    start = getattr(source, "bos_token", None) or getattr(source, "eos_token", None)
    if start is None and isinstance(model_start, int) and model_start >= 0:
        start = backend.id_to_token(model_start)
    tokenizer = SubwordTokenizer.from_json(backend.to_str(), None)
    chat_template = str(getattr(source, "chat_template", ""))
    # A template that only ends a text does not put its token first in "a".
    if (first := tokenizer.tokenize("a")[:1]) and first == tokenizer.tokenize("")[:1]:
        start = first[0]
    elif start and (start in chat_template or start.startswith("<|im_")):
        # Tuning for chat may rename BOS or EOS to a turn's mark, which never preceded plain text.
        start = next((t for t in _BETWEEN_DOCUMENTS if t in tokenizer.tokenize(t)), start)
    tokenizer = replace(tokenizer, start_token=start)
    return tokenizer.starting_with(getattr(source, "init_kwargs", {}).get(START))


def published_tokenizer(source: str) -> SubwordTokenizer:
    """What `data.tokenizer` names, with its own end token."""
    try:
        stored = _read_tokenizer(source)
        tokenizer = subword_tokenizer(stored)
    except UnknownArchitectureError:
        raise
    except CheckpointError as error:
        cause = str(error).partition("\n")[0]
        raise SettingError(
            f"data.tokenizer cannot be used: {cause}\n"
            "Name hf:ORG/NAME, a folder that holds a tokenizer, or a tokenizer.json."
        ) from error
    if json.loads(tokenizer.definition)["model"].get("type") == "WordLevel":
        raise SettingError(
            f"{source} is a vocabulary of whole words, but model.level is subword.\n"
            "Leave out data.tokenizer, and choose model.level=word."
        )
    end = getattr(stored, "eos_token", None) or getattr(stored, "sep_token", None)
    return replace(tokenizer, end_token=end)


def _assembled(model: Any, vocab: Any, origin: Origin) -> LanguageModel:
    from lm_dynamics.models.huggingface.network import HuggingFaceNetwork

    config = model.config.get_text_config()
    starts = [getattr(config, f"{name}_token_id", None) for name in ("bos", "eos")]
    tokenizer = subword_tokenizer(vocab, next((i for i in starts if i is not None), None))
    with explained("it cannot be run on token ids"):
        make_plain(model)
        network = HuggingFaceNetwork(model)
    return LanguageModel(network, tokenizer.vocabulary(network.vocabulary_size), tokenizer, origin)


def _model_class(library: Any, stored: dict[str, Any]) -> Any:
    """The class that `transformers` itself has for this configuration."""
    kind, saved_as = stored.get("model_type"), stored.get("architectures") or []
    is_known = kind in library.CONFIG_MAPPING
    if "auto_map" in stored and not (is_known and all(hasattr(library, n) for n in saved_as)):
        raise UnknownArchitectureError(
            "it needs code that comes with it (`auto_map` in its config.json), and such code is "
            "never run.\nIf you trust it, load it yourself and pass it in: "
            "lm_dynamics.analyze(model, text, vocab=tokenizer)"
        )
    if not is_known:
        raise UnknownArchitectureError(
            f"transformers {library.__version__} has no architecture named {kind!r}.\n"
            "Check its config.json, or upgrade: pip install --upgrade transformers"
        )
    config = library.CONFIG_MAPPING[kind].from_dict(stored)
    _refuse_unsuitable(config.to_dict() | stored)
    if type(config) not in library.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CheckpointError(f"a {kind} model does not predict the next token.\n{_CAUSAL}")
    return library.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _refuse_unsuitable(config: dict[str, Any]) -> None:
    if config.get("is_encoder_decoder"):
        raise CheckpointError(f"it is an encoder-decoder model.\n{_CAUSAL}")
    if any(name.endswith("ForMaskedLM") for name in config.get("architectures") or ()):
        raise CheckpointError(f"it is a masked language model, which reads both ways.\n{_CAUSAL}")
    if config.get("quantization_config"):
        raise CheckpointError(
            "it is quantised, so its units are not those of the trained model.\n"
            "Use its weights in float32, float16 or bfloat16."
        )


def _saved_tokenizer(source: Path, base: Path) -> Path:
    """The saved tokenizer, which may lie beside `checkpoint-N` folders or with the `base`."""
    beside = [source.parent] * source.name.startswith("checkpoint-")
    for place in (source, *beside, base):
        if (on_hub(place) and place == base) or _has_tokenizer(place):
            return place
    raise CheckpointError(
        "no tokenizer is saved with it.\n"
        "Name the one that it was trained with: vocab=FOLDER, tokenizer.json or hf:ORG/NAME"
    )


def _has_tokenizer(folder: Path) -> bool:
    if on_hub(folder):
        with suppress(OSError):
            find = _transformers().utils.cached_file
            return bool(_read(find, folder, filename="tokenizer_config.json"))
    return any((folder / name).is_file() for name in _TOKENIZER_FILES)


def _read_tokenizer(source: str | Path) -> Any:
    path = Path(source).expanduser()
    if path.name == "tokenizer.json" and (path.parent / "tokenizer_config.json").is_file():
        path = path.parent  # which also names its BOS and EOS
    failure = f"the tokenizer {source} cannot be read"
    if not on_hub(source) and not _has_tokenizer(path):
        with missing_extra("hf", "A subword tokenizer"):
            from tokenizers import Tokenizer  # which imports far faster than `transformers`
        try:
            return Tokenizer.from_str(json.dumps(json.loads(path.read_bytes())))
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{failure}: {error}\n{CHECK}") from error
    automatic = _transformers().AutoTokenizer
    with explained(failure):
        pretrained = _read(automatic.from_pretrained, path, trust_remote_code=False)
    if len(pretrained) <= len(pretrained.all_special_tokens):  # made up from config.json alone
        raise CheckpointError(f"{source} has no tokenizer.\nName one: vocab=FOLDER or hf:ORG/NAME")
    return pretrained


def _read(reader: Callable[..., Any], source: Path, **options: Any) -> Any:
    """Call a reader such as `from_pretrained`. Only a hub name may reach the network."""
    if not on_hub(source):
        return reader(str(source), local_files_only=True, **options)
    name, _, revision = source.as_posix().removeprefix(HUB).partition("@")
    return reader(name, revision=revision or None, **options)


def _transformers() -> Any:
    try:
        return imported("A Hugging Face model")
    except LMDynamicsError as error:
        raise UnknownArchitectureError(str(error)) from error
