"""What the checkpoints of well-known projects need beyond what their shapes tell."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lm_dynamics.checkpoints.foreign_rnn.inventory import Inventory
from lm_dynamics.core.errors import CheckpointError, warn

_AWD_SPLIT_SOFTMAX = ("1.tail_vectors", "1.tail_bias")
_FASTAI_EMBEDDING_COPY = re.compile(r"encoder_(dp\.emb|with_dropout\.embed)\.weight$")


@dataclass(frozen=True)
class Project:
    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    """Defaults for `LoadSettings`, which the user's own override."""
    by_id: Callable[[list[str]], list[str]] = list
    """Turns the tokens in the project's vocabulary file into the model's tokens, by id."""


def project_of(inventory: Inventory) -> Project:
    """The project that saved this checkpoint. One whose model we cannot read is refused."""
    if inventory.modules.get("1", "").endswith("SplitCrossEntropyLoss"):
        return Project("awd-lstm-lm", _awd_lstm(inventory))
    if copies := tuple(filter(_FASTAI_EMBEDDING_COPY.search, inventory.tensors)):
        # Embedding dropout holds the embedding again, which would pass for a tied decoder in a file
        # of the encoder alone. Line breaks are ordinary tokens in fastai's text.
        return Project("fastai", {"ignore": copies, "eos": "none"})
    if inventory.named("is_forward_lm"):
        return Project("flair", _flair(inventory))
    if {"char_embeddings.weight", "output.weight"} <= inventory.tensors.keys():
        # Hahn and Baroni's code reserves three ids, and keeps the 50,000 commonest words.
        reserved = ["<bos>", "<pad>", "<unk>"]
        return Project("tabula-rasa-rnns", by_id=lambda tokens: reserved + tokens[:50_000])
    if "pytorch-lightning_version" in inventory.values:
        # Its hyper-parameters and callbacks may hold weights that are not the model's.
        return Project("Lightning", {"weights": "state_dict"})
    return Project("PyTorch")


def _awd_lstm(inventory: Inventory) -> dict[str, Any]:
    """With a large vocabulary, awd-lstm-lm keeps part of the decoder in its criterion."""
    if _AWD_SPLIT_SOFTMAX[0] not in inventory.tensors:
        return {}
    warn(
        "this model's softmax is split by word frequency (tail_vectors), which we do not compute, "
        "so it is read without its decoder."
    )
    return {"decoder": "none", "ignore": _AWD_SPLIT_SOFTMAX}


def _flair(inventory: Inventory) -> dict[str, Any]:
    if not all(inventory.named("is_forward_lm")):
        raise CheckpointError(
            "it is a backward model (is_forward_lm is false), which reads text reversed.\n"
            "Use the forward model of the pair."
        )
    settings: dict[str, Any] = {"level": "char"}
    if decoders := [name for name in inventory.tensors if name.endswith("decoder.weight")]:
        settings["decoder"] = decoders[0]  # `proj` feeds it with no activation between them
    else:
        settings |= {"decoder": "none", "ignore": ("proj.*", "*.proj.*")}
    # A line break is the default end token anyway, and not every dictionary has one.
    if delimiters := [text for text in inventory.named("document_delimiter") if text != "\n"]:
        settings["eos_token"] = str(delimiters[0])
    return settings
