"""What the checkpoints of well-known projects need beyond what their shapes tell."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lm_dynamics.checkpoints.foreign_rnn.inventory import Inventory
from lm_dynamics.core.errors import CheckpointError, warn

_AWD_SPLIT_SOFTMAX = ("1.tail_vectors", "1.tail_bias")
_FASTAI_EMBEDDING_COPY = re.compile(r"encoder_(dp\.emb|with_dropout\.embed)\.weight$")


@dataclass(frozen=True)
class Project:
    name: str
    recognises: Callable[[Inventory], bool]
    settings: Callable[[Inventory], dict[str, Any]] = lambda _found: {}
    """Defaults for `LoadSettings`, which the user's own override. It may refuse the checkpoint."""
    by_id: Callable[[list[str]], list[str]] = list
    """Turns the tokens in the project's vocabulary file into the model's tokens, by id."""


def _awd_lstm(inventory: Inventory) -> dict[str, Any]:
    """With a large vocabulary, awd-lstm-lm keeps part of the decoder in its criterion."""
    if _AWD_SPLIT_SOFTMAX[0] not in inventory.tensors:
        return {}
    warn(
        "this model's softmax is split by word frequency (tail_vectors), which we do not compute, "
        "so it is read without its decoder."
    )
    return {"decoder": "none", "ignore": _AWD_SPLIT_SOFTMAX}


def _fastai(inventory: Inventory) -> dict[str, Any]:
    # Embedding dropout holds the embedding again, which would pass for a tied decoder in a file
    # of the encoder alone. Line breaks are ordinary tokens in fastai's text.
    return {
        "ignore": tuple(filter(_FASTAI_EMBEDDING_COPY.search, inventory.tensors)),
        "eos": "none",
    }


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


KERAS = Project("Keras", lambda _found: False)  # known by its files, and not by its weights' names
PROJECTS = (
    Project(
        "awd-lstm-lm",
        lambda found: found.modules.get("1", "").endswith("SplitCrossEntropyLoss"),
        _awd_lstm,
    ),
    Project(
        "fastai", lambda found: any(map(_FASTAI_EMBEDDING_COPY.search, found.tensors)), _fastai
    ),
    Project("flair", lambda found: bool(found.named("is_forward_lm")), _flair),
    # Hahn and Baroni's code reserves three ids, and keeps the 50,000 commonest words.
    Project(
        "tabula-rasa-rnns",
        lambda found: {"char_embeddings.weight", "output.weight"} <= found.tensors.keys(),
        by_id=lambda tokens: ["<bos>", "<pad>", "<unk>", *tokens[:50_000]],
    ),
    # Lightning's hyper-parameters and callbacks may hold weights that are not the model's.
    Project(
        "Lightning",
        lambda found: "pytorch-lightning_version" in found.values,
        lambda _found: {"weights": "state_dict"},
    ),
    Project("PyTorch", lambda _found: True),
)


def project_of(inventory: Inventory) -> Project:
    """The first project that recognises the checkpoint."""
    return next(project for project in PROJECTS if project.recognises(inventory))
