"""Which of the things in a checkpoint make up the one model to be read."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from lm_dynamics.checkpoints.inventory import Inventory, is_under, listed, parent, unwrapped
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.errors import CheckpointError

log = logging.getLogger(__name__)

_AVERAGED = re.compile(r"(^|[._])(ema|swa|shadow|averaged?|averaging)([._]|$)", re.IGNORECASE)
_SCORES = re.compile(
    r"(^|[._])(crit(erion)?|loss(es)?|ce|nll|xent|cross_entropy|metrics?|perplexity|ppl"
    r"|optim(izer)?|scheduler|scaler)([._]|$)",
    re.IGNORECASE,
)
_RUNNING_TOTALS = ("mean_value", "sum_value", "total_log_probs")  # of torchmetrics' metrics


def select_model(found: Inventory, settings: LoadSettings) -> Inventory:
    """`found` without other models, running averages, scores and what the user ignores."""
    found = _keep(found, lambda name: not _is_ignored(name, settings))
    if settings.weights is not None:
        prefix = unwrapped(settings.weights)
        if not any(is_under(name, prefix) for name in found.tensors):
            keys = dict.fromkeys(name.partition(".")[0] for name in found.tensors)
            raise CheckpointError(
                f"it has no weights under load.weights={settings.weights}.\n"
                f"Its weights are under: {listed(keys, 8)}"
            )
        found = _keep(found, lambda name: is_under(name, prefix))
    if not found.tensors:
        raise CheckpointError("it holds no weights.\nPass a saved model or its state dict.")
    # A loss's class weights and running totals are vectors. A matrix there takes part in the model.
    scores = {name for name, t in found.tensors.items() if t.ndim < 2 and _is_score(name, found)}
    return _one_model(_without_averages(_keep(found, lambda name: name not in scores)))


def same_values(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)


def _keep(found: Inventory, wanted: Callable[[str], bool]) -> Inventory:
    return replace(
        found,
        tensors={name: tensor for name, tensor in found.tensors.items() if wanted(name)},
        modules={name: kind for name, kind in found.modules.items() if wanted(name)},
    )


def _is_ignored(name: str, settings: LoadSettings) -> bool:
    return any(is_under(name, pattern) or fnmatchcase(name, pattern) for pattern in settings.ignore)


def _is_score(name: str, found: Inventory) -> bool:
    """By its own name or its module's, since a whole model may be saved under `best_loss`."""
    if name.endswith("bias") or "bias_" in name:
        return False
    if parent(name) and any(f"{parent(name)}.{key}" in found.tensors for key in _RUNNING_TOTALS):
        return True
    own = ".".join(name.split(".")[-2:])
    return bool(_SCORES.search(own)) or found.modules.get(parent(name), "").endswith("Loss")


def _without_averages(found: Inventory) -> Inventory:
    averaged = [name for name in found.tensors if _AVERAGED.search(name)]
    trained = _keep(found, lambda name: not _AVERAGED.search(name))
    if not averaged or not any(tensor.ndim == 2 for tensor in trained.tensors.values()):
        return found
    if not found.modules:
        log.info("Using the trained weights; load.weights= picks the average (%s).", averaged[0])
    return trained


def _one_model(found: Inventory) -> Inventory:
    """Refuse to choose between whole models of one shape, unless their weights are the same."""
    groups: dict[tuple[tuple[str, torch.Size], ...], list[str]] = {}
    subtrees = _subtrees(found)
    for prefix, members in subtrees.items():
        if _is_whole_model(members):
            shapes = tuple(sorted((name, tensor.shape) for name, tensor in members.items()))
            groups.setdefault(shapes, []).append(prefix)
    # Repeated blocks of one model leave its embedding outside.
    matrices = sum(tensor.ndim == 2 for tensor in found.tensors.values())
    rivals = next(
        (
            prefixes
            for shapes, prefixes in groups.items()
            if len(prefixes) * sum(len(shape) == 2 for _, shape in shapes) == matrices
        ),
        [],
    )
    if len(rivals) < 2:
        return found
    first, *others = rivals
    for name, tensor in subtrees[first].items():
        if not all(same_values(tensor, subtrees[other][name]) for other in others):
            raise CheckpointError(
                f"it holds {len(rivals)} different models: {listed(rivals)}.\n"
                f"Choose one: load.weights={first}"
            )
    return _keep(found, lambda name: not any(is_under(name, other) for other in others))


def _subtrees(found: Inventory) -> dict[str, dict[str, Tensor]]:
    subtrees: dict[str, dict[str, Tensor]] = {}
    for name, tensor in found.tensors.items():
        prefix = name
        while prefix := parent(prefix):
            subtrees.setdefault(prefix, {})[name.removeprefix(prefix)] = tensor
    return subtrees


def _is_whole_model(members: dict[str, Tensor]) -> bool:
    """More than recurrent layers: it has matrices of several heights, in several modules."""
    matrices = {name: tensor for name, tensor in members.items() if tensor.ndim == 2}
    return len({len(m) for m in matrices.values()}) > 1 and len(set(map(parent, matrices))) > 1
