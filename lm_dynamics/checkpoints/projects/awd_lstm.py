"""Salesforce's awd-lstm-lm, whose criterion holds part of the model for large vocabularies."""

from typing import Any

from lm_dynamics.checkpoints.inventory import Inventory
from lm_dynamics.checkpoints.project import Project
from lm_dynamics.errors import warn

_SPLIT_SOFTMAX = ("1.tail_vectors", "1.tail_bias")


def _settings(found: Inventory) -> dict[str, Any]:
    if _SPLIT_SOFTMAX[0] not in found.tensors:
        return {}
    warn(
        "this model's softmax is split by word frequency (tail_vectors), which we do not compute, "
        "so it is read without its decoder."
    )
    return {"decoder": "none", "ignore": _SPLIT_SOFTMAX}


def _recognises(found: Inventory) -> bool:
    return found.modules.get("1", "").endswith("SplitCrossEntropyLoss")


PROJECT = Project("awd-lstm-lm", _recognises, _settings)
