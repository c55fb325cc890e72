"""Flair's character language models, which carry their dictionary with them."""

from typing import Any

from lm_dynamics.checkpoints.inventory import Inventory
from lm_dynamics.checkpoints.project import Project
from lm_dynamics.errors import CheckpointError


def _settings(found: Inventory) -> dict[str, Any]:
    if not all(found.named("is_forward_lm")):
        raise CheckpointError(
            "it is a backward model (is_forward_lm is false), which reads text reversed.\n"
            "Use its forward twin."
        )
    settings: dict[str, Any] = {"level": "char"}
    if decoders := [name for name in found.tensors if name.endswith("decoder.weight")]:
        settings["decoder"] = decoders[0]  # `proj` feeds it directly
    else:
        settings |= {"decoder": "none", "ignore": ("proj.*", "*.proj.*")}
    # A line break is found without help, and not every dictionary has one.
    if delimiters := [text for text in found.named("document_delimiter") if text != "\n"]:
        settings["eos_token"] = str(delimiters[0])
    return settings


PROJECT = Project("flair", lambda found: bool(found.named("is_forward_lm")), _settings)
