"""Hahn and Baroni's tabula-rasa-rnns: the character model that Chien et al. studied."""

from lm_dynamics.checkpoints.inventory import Inventory
from lm_dynamics.checkpoints.project import Project

RESERVED = ["<bos>", "<pad>", "<unk>"]  # 0 starts a stream, and 1 is never used
WORDS_KEPT = 50_000


def _recognises(found: Inventory) -> bool:
    return {"char_embeddings.weight", "output.weight"} <= found.tensors.keys()


def _by_id(tokens: list[str]) -> list[str]:
    return [*RESERVED, *tokens[:WORDS_KEPT]]


PROJECT = Project("tabula-rasa-rnns", _recognises, by_id=_by_id)
