"""Our own checkpoints: self-contained, and readable with `torch.load(weights_only=True)`."""

import re
import zipfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from lm_dynamics.checkpoints.pickles import verify_checksums
from lm_dynamics.errors import CheckpointError
from lm_dynamics.models.language_model import LanguageModel, Origin
from lm_dynamics.models.recurrent.cells import CELLS
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from lm_dynamics.store.folders import atomic_write
from lm_dynamics.text.subwords import SubwordTokenizer
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary

FORMAT = "lm-dynamics"
FORMAT_VERSION = 2  # added variants of cells and subword tokenizers, which version 1 never has
SIGNATURE = re.compile(rb"format.{7}lm-dynamics", re.DOTALL)
"""The first entry that `save` pickles, as it appears near the start of the file."""


def to_content(model: LanguageModel) -> dict[str, Any]:
    network = model.network
    assert isinstance(network, RecurrentNetwork)
    weights = {name: weight.cpu() for name, weight in network.state_dict().items()}
    if network.architecture.tied:  # moving them off a GPU made two copies
        weights["decoder.weight"] = weights["embedding.weight"]
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "architecture": asdict(network.architecture),
        "state_dict": weights,
        "vocabulary": list(model.vocabulary.tokens),
        "unknown": model.vocabulary.unknown,
        "tokenizer": model.tokenizer.stored(),
        "step": model.origin.step,
        "tokens": model.origin.tokens,
        "data_hash": model.origin.data_hash,
        "seed": model.origin.seed,
    }


def save(model: LanguageModel, path: Path, extra: Mapping[str, Any] | None = None) -> None:
    """Write `model` atomically, with any `extra` plain values and tensors beside it."""
    content = {**to_content(model), **(extra or {})}
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # how its zip writer reports a full disk
            raise OSError(error.__context__ or error) from error


def read(path: Path) -> Any:
    """What `save` wrote. `torch.load` does not verify checksums, so that is done first."""
    with zipfile.ZipFile(path) as archive:
        verify_checksums(archive)
    return torch.load(path, map_location="cpu", weights_only=True)


def is_native(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(f := content.get("format"), str) and f == FORMAT


def from_content(content: Mapping[str, Any], path: Path) -> LanguageModel:
    try:
        if content["format_version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} is in checkpoint format {content['format_version']}, and this release "
                f"reads up to {FORMAT_VERSION}.\nIt comes from a newer lm-dynamics: upgrade."
            )
        shape = content["architecture"]
        architecture = Architecture(**{**shape, "widths": tuple(shape["widths"])})
        if architecture.cell not in CELLS:
            raise CheckpointError(
                f"{path} has cells of the kind {architecture.cell!r}, which is not built in.\n"
                "Import the module that defines that cell before you load it."
            )
        if architecture.parameters > sum(map(torch.numel, dict(content["state_dict"]).values())):
            raise ValueError("it describes a larger model than it holds")
        progress = content["step"], content["tokens"], content["data_hash"]
        tokenizer: Tokenizer
        if content["tokenizer"]["level"] == "subword":  # which also knows the special tokens
            tokenizer = SubwordTokenizer(**content["tokenizer"])
            vocabulary = tokenizer.vocabulary(len(content["vocabulary"]))
        else:
            tokenizer = Tokenizer(**content["tokenizer"])
            vocabulary = Vocabulary(content["vocabulary"], content["unknown"])
        return LanguageModel(
            RecurrentNetwork.from_weights(architecture, content["state_dict"]),
            vocabulary,
            tokenizer,
            Origin(path, FORMAT, *progress, seed=content.get("seed")),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{path} is damaged ({type(error).__name__}: {error}).\n"
            "Use another checkpoint of that run."
        ) from error
