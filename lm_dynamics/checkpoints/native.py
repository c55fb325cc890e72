"""Our own checkpoints: self-contained, and readable with `torch.load(weights_only=True)`."""

import re
import zipfile
from collections.abc import Mapping
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch

from lm_dynamics.checkpoints.pickles import verify_checksums
from lm_dynamics.core.errors import CheckpointError
from lm_dynamics.core.folders import atomic_write
from lm_dynamics.models.families import family_named
from lm_dynamics.models.language_model import LanguageModel, Origin
from lm_dynamics.models.trainable import Trainable
from lm_dynamics.text.subwords import SubwordTokenizer
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary

FORMAT = "lm-dynamics"
FORMAT_VERSION = 3
SIGNATURE = re.compile(rb"format.{7}lm-dynamics", re.DOTALL)
"""The first entry that `save` pickles, as it appears near the start of the file."""


def to_content(model: LanguageModel) -> dict[str, Any]:
    network = model.network
    assert isinstance(network, Trainable)
    on_cpu = cache(lambda weight: weight.detach().cpu())  # so that tied weights stay one tensor
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "family": network.family,
        "architecture": asdict(network.architecture),
        "state_dict": {k: on_cpu(v) for k, v in network.state_dict(keep_vars=True).items()},
        "vocabulary": list(model.vocabulary.tokens),
        "unknown": model.vocabulary.unknown,
        "tokenizer": model.tokenizer.stored(),
        "start": model.tokenizer.start_choice,
        "step": model.origin.step,
        "tokens": model.origin.tokens,
        "data_hash": model.origin.data_hash,
        "seed": model.origin.seed,
        "data": model.origin.data,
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


def upgrade(content: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint of any earlier format, as this release would have written it."""
    content = dict(content)
    if content["format_version"] >= 3:
        return content
    if resume := content.get("resume"):
        progress, layers = resume["progress"], len(content["architecture"]["widths"])
        if "plateau_loss" not in progress:  # only validations at the fixed interval counted as best
            best, latest = progress["best_loss"], progress["valid_loss"]
            progress["plateau_loss"] = best
            ended = progress["step"] == progress["max_steps"] and latest is not None
            if ended and (best is None or latest < best):
                progress |= {"best_loss": latest, "best_step": progress["step"]}
        for rank in resume["state"]["ranks"] if resume["state"] else ():
            states = rank.pop("states")  # each layer's, for one batch after another
            batches = (states[first : first + layers] for first in range(0, len(states), layers))
            rank["carried"] = [[x for state in batch for x in state] for batch in batches]
    return content | {"format_version": 3, "family": "recurrent"}


def opened(content: Mapping[str, Any], path: Path) -> tuple[LanguageModel, dict[str, Any] | None]:
    """The model, and in a last.ckpt what its run resumes from."""
    try:
        content = upgrade(content)
        if content["format_version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} is in checkpoint format {content['format_version']}, and this release "
                f"reads up to {FORMAT_VERSION}.\nIt comes from a newer lm-dynamics: upgrade."
            )
        if (family := family_named(content["family"])) is None:
            raise CheckpointError(
                f"{path} holds a model of the family {content['family']!r}, which this release "
                "lacks.\nUpgrade lm-dynamics."
            )
        architecture = family.config_class(**content["architecture"])
        if (kind := architecture.settings()["cell"]) and kind not in architecture.kinds():
            raise CheckpointError(
                f"{path} has cells of the kind {kind!r}, which is not built in.\n"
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
        tokenizer = tokenizer.starting_with(content.get("start"))
        network = family.from_weights(architecture, content["state_dict"])
        origin = Origin(path, FORMAT, *progress, seed=content.get("seed"), data=content.get("data"))
        return LanguageModel(network, vocabulary, tokenizer, origin), content.get("resume")
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{path} is damaged ({type(error).__name__}: {error}).\n"
            "Use another checkpoint of that run."
        ) from error
