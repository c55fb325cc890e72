"""From the `model.` settings to a configuration of `transformers`, with no list of families."""

import json
from collections.abc import Collection
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import cached_property
from typing import Any, Self

import torch
import transformers

from lm_dynamics.core.errors import SettingError
from lm_dynamics.models.huggingface.plain import explained
from lm_dynamics.models.settings import ModelSettings
from lm_dynamics.models.trainable import Config

_DEFAULT_HEADS = 4
_HEADS = ("num_attention_heads", "num_heads")
_POSITIONS = ("max_position_embeddings", "max_seq_len")
# A family's defaults are those of a large model. These keep their ratio to its width.
_WIDTHS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "d_ff", "d_ssm", "_per_layer_input")
# These are bounded. Without a GPU's kernels, the cost of a scan grows with its chunks and states.
_SMALL = {"chunk_size": 16, "state_size": 16, "d_state": 16, "n_groups": 1}
CURE = "Change model.family or model.config, or the model's size."


@dataclass(frozen=True)
class Shape(Config):
    definition: str
    """The text of its config.json."""
    context: int

    @staticmethod
    def kinds() -> Collection[str]:
        return ()

    @classmethod
    def of(cls, settings: ModelSettings, vocabulary_size: int) -> Self:
        assert settings.family and settings.context
        kind = _config_class(settings.family)
        name = f"model.family={settings.family}"
        with explained(f"{name} cannot be built with these settings", CURE, SettingError):
            decided = _decided(kind, settings, vocabulary_size)
            asked = {kind.attribute_map.get(k, k): v for k, v in settings.config.items()}
            floats = {key for key, default in _defaults(kind).items() if type(default) is float}
            asked |= {k: float(v) for k, v in asked.items() if k in floats and type(v) is int}
            values = _to_scale(kind, settings) | {key: v for key, (v, _) in decided.items()}
            for key in asked.keys() & decided.keys():
                raise SettingError(
                    f"model.config cannot set {key}, which follows from {decided[key][1]}.\n"
                    "Leave it out of model.config."
                )
            config = kind(**values | asked)
            _refuse_unknown(config, asked, name)
            is_masked = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
            if config.is_encoder_decoder or (is_masked and not getattr(config, "is_decoder", 0)):
                raise _not_causal(settings.family)
            shape = cls(json.dumps(config.to_dict()), settings.context)
            shape.parameters  # noqa: B018  (the layers check what the configuration does not)
        return shape

    @classmethod
    def of_model(cls, model: Any, context: int) -> Self:
        """That of someone else's model, less its dropout, which `model.dropout` replaces."""
        values = model.config.to_dict()
        return cls(json.dumps(values | _no_dropout(values)), context)

    @cached_property
    def config(self) -> Any:
        return self._new_config()

    def build(self) -> Any:
        """A model with fresh weights. A checkpoint cannot have it fetch a kernel."""
        own = {"attn_implementation": "eager", "experts_implementation": None}
        return transformers.AutoModelForCausalLM.from_config(
            self._new_config(), dtype=torch.float32, trust_remote_code=False, **own
        )

    def _new_config(self) -> Any:
        values = json.loads(self.definition)
        values = {k: v for k, v in values.items() if "_implementation" not in k and k != "auto_map"}
        return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)

    def settings(self) -> dict[str, Any]:
        config = self.config.get_text_config()
        return {
            "cell": None,
            "family": self.config.model_type,
            "hidden_size": config.hidden_size,
            "num_layers": config.num_hidden_layers,
            "heads": next((getattr(config, key) for key in _HEADS if hasattr(config, key)), None),
            "context": self.context,
            "embedding_size": None,
            "tied": bool(getattr(config, "tie_word_embeddings", False)),
        }

    def describe(self) -> str:
        config = self.config.get_text_config()
        return (
            f"{config.num_hidden_layers} x {config.hidden_size} {self.config.model_type}, "
            f"{config.vocab_size:,} tokens, {self.parameters / 1e6:,.3g} million parameters"
        )

    @cached_property
    def parameters(self) -> int:
        with torch.device("meta"), explained("the model cannot be built", CURE, SettingError):
            return sum(weight.numel() for weight in self.build().parameters())

    @property
    def kept_per_token(self) -> int:
        config = self.config.get_text_config()
        return 8 * config.num_hidden_layers * config.hidden_size


def _config_class(family: str) -> Any:
    if family not in transformers.CONFIG_MAPPING:
        causal = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        close = get_close_matches(family.lower(), causal) or ["llama", "gpt2", "mamba2"]
        raise SettingError(
            f"model.family={family} is no model_type of transformers {transformers.__version__}.\n"
            f"Choose one such as {', '.join(close)}. For a recurrent model, set model.cell."
        )
    kind = transformers.CONFIG_MAPPING[family]
    if kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise _not_causal(family)
    if text := kind.sub_configs.get("text_config"):
        raise SettingError(
            f"model.family={family} reads more than text.\n"
            f"Choose its text model, {getattr(text, 'model_type', 'whichever that is')}."
        )
    return kind


def _not_causal(family: str) -> SettingError:
    return SettingError(
        f"model.family={family} is no causal language model: a masked model or an encoder-decoder "
        "reads later tokens.\nChoose a causal family, such as llama, gpt2 or mamba2."
    )


def _defaults(kind: Any) -> dict[str, Any]:
    return {field.name: field.default for field in fields(kind)}


def _own_names(kind: Any, *names: str) -> list[str]:
    """Those of the usual names that this family has, as it spells them."""
    return [own for name in names if (own := kind.attribute_map.get(name, name)) in _defaults(kind)]


def _decided(kind: Any, settings: ModelSettings, tokens: int) -> dict[str, tuple[Any, str]]:
    """By key, the value that a user's config cannot change, and what it follows from."""
    heads, width = settings.heads or _DEFAULT_HEADS, settings.widths[0]
    if not _own_names(kind, *_HEADS):
        if settings.heads:
            raise SettingError(f"a {settings.family} has no heads.\nLeave out model.heads.")
    elif width % heads:
        raise SettingError(
            f"model.hidden_size={width} cannot be shared among model.heads={heads} heads.\n"
            "Choose a width that is a multiple of the number of heads."
        )
    usual: dict[str, tuple[Any, str]] = {
        "vocab_size": (tokens, "the vocabulary"),
        "hidden_size": (width, "model.hidden_size"),
        "num_hidden_layers": (settings.num_layers, "model.num_layers"),
    }
    if missing := [name for name in usual if not _own_names(kind, name)]:
        raise SettingError(f"a {settings.family} has no {missing[0]} to set.\n{CURE}")
    usual |= dict.fromkeys(_HEADS, (heads, "model.heads"))
    usual |= dict.fromkeys(_POSITIONS, (settings.context, "model.context"))
    usual["tie_word_embeddings"] = settings.tied, "model.tied"
    # A padding token's row would never be trained. `save_pretrained` names the other two.
    usual |= {f"{name}_token_id": (None, "the vocabulary") for name in ("pad", "bos", "eos")}
    return {own: value for name, value in usual.items() for own in _own_names(kind, name)}


def _to_scale(kind: Any, settings: ModelSettings) -> dict[str, Any]:
    """The family's other defaults, made to suit this width and these heads."""
    defaults, width, heads = _defaults(kind), settings.widths[0], settings.heads or _DEFAULT_HEADS
    ratio = width / defaults[_own_names(kind, "hidden_size")[0]]
    head = width * (defaults | settings.config).get("expand", 1) // heads
    sized = {"num_key_value_heads": heads, "head_dim": head, "query_pre_attn_scalar": head}
    sized["mamba_n_heads"] = heads
    values = _no_dropout(defaults)
    for key, default in defaults.items():
        if type(default) is not int or default <= 0:
            continue  # the family works it out
        if key.endswith(_WIDTHS):
            values[key] = 8 * max(1, round(default * ratio / 8))
        elif key in sized:
            values[key] = sized[key]
        elif key == "rotary_dim":
            values[key] = 2 * max(1, head // 8)
        elif (small := key.removeprefix("mamba_")) in _SMALL:
            values[key] = min(default, _SMALL[small])
    return values


def _no_dropout(values: dict[str, Any]) -> dict[str, float]:
    rates = (key for key, value in values.items() if isinstance(value, float))
    return {key: 0.0 for key in rates if "drop" in key}


def _refuse_unknown(config: Any, asked: Collection[str], name: str) -> None:
    """A configuration keeps any key. It takes away an old name that it has translated."""
    known = _defaults(type(config)).keys() - _defaults(transformers.PreTrainedConfig).keys()
    for key in asked:
        if key not in known and (hasattr(config, key) or "_implementation" in key):
            close = get_close_matches(key, known, n=1)
            cure = f"Did you mean {close[0]}?" if close else f"It has: {', '.join(sorted(known))}."
            raise SettingError(f"model.config sets {key}, which {name} does not have.\n{cure}")
