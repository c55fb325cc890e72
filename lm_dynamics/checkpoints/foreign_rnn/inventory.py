"""Listing what a checkpoint or a live module holds, and selecting one model's part of it."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from lm_dynamics.checkpoints.pickles import Inert
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.core.errors import CheckpointError
from lm_dynamics.text.files import listed

MAX_DEPTH = 32
MAX_NAMES = 100_000
WRAPPERS = ("module", "_orig_mod")  # what DataParallel, weight dropout and torch.compile add
_WEIGHT_NAME = re.compile(r"(^|\.)((weight|bias)(_\w+)?|[WU]_?[a-z]{1,2})$")
_OLD_PARAMETERS = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")

log = logging.getLogger(__name__)

_AVERAGED = re.compile(r"(^|[._])(ema|swa|shadow|averaged?|averaging)([._]|$)", re.IGNORECASE)
_SCORES = re.compile(
    r"(^|[._])(crit(erion)?|loss(es)?|ce|nll|xent|cross_entropy|metrics?|perplexity|ppl"
    r"|optim(izer)?|scheduler|scaler)([._]|$)",
    re.IGNORECASE,
)
_RUNNING_TOTALS = ("mean_value", "sum_value", "total_log_probs")  # of torchmetrics' metrics


@dataclass
class Inventory:
    """Everything is keyed by its dotted path, without wrappers, in the order it was saved."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    buffers: set[str] = field(default_factory=set)  # the tensors known not to be trained
    modules: dict[str, str] = field(default_factory=dict)  # class names; empty for a state dict
    values: dict[str, str | int | float] = field(default_factory=dict)

    def named(self, key: str) -> list[str | int | float]:
        """The plain values stored under this key, at any depth."""
        return [value for name, value in self.values.items() if leaf(name) == key]

    def owner(self, tensor: str) -> str:
        """The class of the module that holds this tensor, or empty if that is not known."""
        return self.modules.get(parent(tensor), "")


def take_inventory(content: Any) -> Inventory:
    walk = _Walk()
    walk.visit(content, "", ())
    tensors = walk.inventory.tensors
    # Weight dropout keeps the real matrix as `_raw`, beside an old copy with some weights zeroed.
    for name in [name for name in tensors if name.endswith("_raw")]:
        tensors[name.removesuffix("_raw")] = tensors.pop(name)
    return walk.inventory


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def is_under(name: str, prefix: str) -> bool:
    return not prefix or name == prefix or name.startswith(f"{prefix}.")


def unwrapped(name: str) -> str:
    return join(*(part for part in name.split(".") if part not in WRAPPERS))


def fields_of(value: Any) -> Mapping[Any, Any]:
    """A mapping's entries, or the attributes of a module or a pickled object."""
    if isinstance(value, nn.Module):
        return vars(value)
    if isinstance(value, Inert):
        # With `__slots__`, the state is a pair of mappings.
        states = value.state if isinstance(value.state, tuple) else (value.state,)
        return next((s for s in (value.entries, *states[:2]) if isinstance(s, dict) and s), {})
    return value if isinstance(value, Mapping) else {}


def _is_module(value: Any) -> bool:
    return isinstance(value, nn.Module | Inert) and "_modules" in fields_of(value)


@dataclass
class _Walk:
    inventory: Inventory = field(default_factory=Inventory)
    seen: set[int] = field(default_factory=set)
    names: int = 0

    def visit(self, value: Any, path: str, ancestors: tuple[int, ...]) -> None:
        if id(value) in ancestors or len(ancestors) > MAX_DEPTH:
            return
        ancestors = (*ancestors, id(value))
        # A module is listed under each of its names, since it may serve as several layers.
        if _is_module(value):
            self.visit_module(value, path, ancestors)
            return
        is_sequence = isinstance(value, list | tuple)
        held = value if is_sequence else fields_of(value)
        if not held or id(held) in self.seen:
            return
        self.seen.add(id(held))
        fields = dict(enumerate(value)) if is_sequence else fields_of(value)
        # Tensors outside a state dict are bookkeeping: optimiser moments, losses, a carried state.
        names = (key for key, item in fields.items() if isinstance(item, Tensor | Inert))
        if any(isinstance(name, str) and _WEIGHT_NAME.search(name) for name in names):
            self.add_tensors(fields, path)
        self.add_values(fields, path)
        for key, item in fields.items():
            if isinstance(key, str | int) and isinstance(item, dict | Inert | list | tuple):
                self.visit(item, join(path, unwrapped(str(key)[:200])), ancestors)

    def visit_module(self, module: Any, path: str, ancestors: tuple[int, ...]) -> None:
        fields = fields_of(module)
        self.count(len(fields))
        live_kind = f"{type(module).__module__}.{type(module).__name__}"
        self.inventory.modules[path] = module.kind if isinstance(module, Inert) else live_kind
        self.add_values(fields, path)
        self.add_tensors(fields_of(fields.get("_parameters")), path)
        self.inventory.buffers.update(self.add_tensors(fields_of(fields.get("_buffers")), path))
        children = list(fields_of(fields["_modules"]).items())
        for key, item in fields.items():  # layers kept in a plain list, unknown to PyTorch
            if isinstance(item, list) and item and _is_module(item[0]):
                children += [(self.name(key, str(i)), child) for i, child in enumerate(item)]
        for key, child in children:
            name = self.name(path, key)
            if _is_module(child):
                self.visit(child, name, ancestors)

    def add_tensors(self, fields: Mapping[Any, Any], path: str) -> list[str]:
        added = []
        for key, item in fields.items():
            name = self.name(path, key)
            tensor = _as_tensor(item, name)
            if tensor is not None and tensor.is_floating_point() and tensor.numel():
                self.inventory.tensors[name] = tensor.detach()
                added.append(name)
        return added

    def add_values(self, fields: Mapping[Any, Any], path: str) -> None:
        # A mapping this large is a vocabulary or a log, and holds no hyper-parameters.
        if len(fields) > 500 or len(self.inventory.values) > MAX_NAMES:
            return
        for key, item in fields.items():
            if isinstance(key, str) and isinstance(item, str | int | float):
                self.inventory.values[join(path, key[:200])] = item

    def count(self, names: int) -> None:
        """Limit the walk, since nested modules that share parts have exponentially many names."""
        self.names += names
        if self.names > MAX_NAMES:
            raise CheckpointError(
                f"it has more than {MAX_NAMES:,} parts, which no recurrent language model does.\n"
                "Save the language model's state dict alone."
            )

    def name(self, path: Any, key: Any) -> str:
        self.count(1)
        parts = [str(part)[:1000] if isinstance(part, str | int) else "?" for part in (path, key)]
        return unwrapped(join(*parts))


def _as_tensor(value: Any, name: str) -> Tensor | None:
    if isinstance(value, Inert) and value.kind in _OLD_PARAMETERS:
        # Torch 0.4 passed the data to the constructor; 0.3 put it first in the state.
        held = value.args or (value.state if isinstance(value.state, tuple) else ())
        value = held[0] if held else None
    if isinstance(value, Inert) and value.kind.startswith("torch._utils._rebuild"):
        raise CheckpointError(
            f"{name} is not an ordinary tensor (it is sparse, quantised or without data).\n"
            "Save the model with dense floating-point weights."
        )
    if isinstance(value, Tensor) and (value.is_meta or nn.parameter.is_lazy(value)):
        raise CheckpointError(
            f"{name} has no values yet.\nInitialise the module's weights before loading it."
        )
    return value if isinstance(value, Tensor) else None


def select_model(inventory: Inventory, settings: LoadSettings) -> Inventory:
    """`inventory` without other models, running averages, scores and what the user ignores."""

    def is_wanted(name: str) -> bool:
        return not any(is_under(name, each) or fnmatchcase(name, each) for each in settings.ignore)

    inventory = _keep(inventory, is_wanted)
    if settings.weights is not None:
        prefix = unwrapped(settings.weights)
        if not any(is_under(name, prefix) for name in inventory.tensors):
            keys = dict.fromkeys(name.partition(".")[0] for name in inventory.tensors)
            raise CheckpointError(
                f"it has no weights under load.weights={settings.weights}.\n"
                f"Its weights are under: {listed(keys, 8)}"
            )
        inventory = _keep(inventory, lambda name: is_under(name, prefix))
    if not inventory.tensors:
        raise CheckpointError("it holds no weights.\nPass a saved model or its state dict.")
    # A loss's class weights and running totals are vectors. A matrix there takes part in the model.
    scores = {n for n, t in inventory.tensors.items() if t.ndim < 2 and _is_score(n, inventory)}
    return _one_model(_without_averages(_keep(inventory, lambda name: name not in scores)))


def same_values(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)


def _keep(inventory: Inventory, wanted: Callable[[str], bool]) -> Inventory:
    return replace(
        inventory,
        tensors={name: tensor for name, tensor in inventory.tensors.items() if wanted(name)},
        modules={name: kind for name, kind in inventory.modules.items() if wanted(name)},
    )


def _is_score(name: str, inventory: Inventory) -> bool:
    """Whether this belongs to a loss or a metric. A parent named `best_loss` does not count."""
    if name.endswith("bias") or "bias_" in name:
        return False
    has_totals = any(f"{parent(name)}.{key}" in inventory.tensors for key in _RUNNING_TOTALS)
    is_named = bool(_SCORES.search(".".join(name.split(".")[-2:])))
    return has_totals or is_named or inventory.owner(name).endswith("Loss")


def _without_averages(inventory: Inventory) -> Inventory:
    averaged = [name for name in inventory.tensors if _AVERAGED.search(name)]
    trained = _keep(inventory, lambda name: not _AVERAGED.search(name))
    if not averaged or not any(tensor.ndim == 2 for tensor in trained.tensors.values()):
        return inventory
    if not inventory.modules:
        log.info("Using the trained weights; load.weights= picks the average (%s).", averaged[0])
    return trained


def _one_model(inventory: Inventory) -> Inventory:
    """Refuse to choose between whole models of one shape, unless their weights are the same."""
    subtrees: dict[str, dict[str, Tensor]] = {}
    for name, tensor in inventory.tensors.items():
        prefix = name
        while prefix := parent(prefix):
            subtrees.setdefault(prefix, {})[name.removeprefix(prefix)] = tensor
    groups: dict[tuple[tuple[str, torch.Size], ...], list[str]] = {}
    for prefix, members in subtrees.items():
        # Unlike a recurrent layer, a model has matrices of several heights in several modules.
        heights = {name: len(tensor) for name, tensor in members.items() if tensor.ndim == 2}
        if len(set(heights.values())) > 1 and len(set(map(parent, heights))) > 1:
            shapes = tuple(sorted((name, tensor.shape) for name, tensor in members.items()))
            groups.setdefault(shapes, []).append(prefix)
    # Whole models account for every matrix. Repeated blocks of one model leave out its embedding.
    matrices = sum(tensor.ndim == 2 for tensor in inventory.tensors.values())
    sizes = {shapes: sum(len(shape) == 2 for _, shape in shapes) for shapes in groups}
    models = next((group for s, group in groups.items() if len(group) * sizes[s] == matrices), [])
    if len(models) < 2:
        return inventory
    first, *others = models
    for name, tensor in subtrees[first].items():
        if not all(same_values(tensor, subtrees[other][name]) for other in others):
            raise CheckpointError(
                f"it holds {len(models)} different models: {listed(models)}.\n"
                f"Choose one: load.weights={first}"
            )
    return _keep(inventory, lambda name: not any(is_under(name, other) for other in others))
