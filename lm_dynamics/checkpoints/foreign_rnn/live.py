"""Confirming that we compute what a live module does, without touching the module.

Weights do not show a residual connection, a scaled embedding or an activation in `forward`. So a
copy of the module is run on a few tokens. It gets large random weights, because a freshly
initialised model is so close to linear that such differences would not show until it had trained.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from enum import Enum, auto
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from lm_dynamics.checkpoints.foreign_rnn.gates import UndecidedError
from lm_dynamics.checkpoints.foreign_rnn.inventory import Inventory, take_inventory
from lm_dynamics.checkpoints.foreign_rnn.structure import Structure, find_structure
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.core.errors import CheckpointError
from lm_dynamics.core.randomness import random_streams_kept
from lm_dynamics.models.arithmetic import measuring
from lm_dynamics.models.recurrent.network import RecurrentNetwork

STEPS = 5
TOLERANCE = 2e-3
_WRAPPERS = {"OptimizedModule": "_orig_mod", "DataParallel": "module"}
_CALLS = (
    lambda module, ids: module(ids),
    lambda module, ids: module(ids, module.init_hidden(STEPS)),
    lambda module, ids: module(ids, None),
)


class Agreement(Enum):
    SAME = auto()
    SAME_STATES = auto()  # `forward` stops before the decoder
    DIFFERENT = auto()
    UNKNOWN = auto()  # we cannot call the module, or read what it returns


def confirmed_structure(
    module: nn.Module, inventory: Inventory, settings: LoadSettings
) -> Structure:
    """Read the module and run it, and drop the doubts and assumptions that its output settles."""
    try:
        structure = find_structure(inventory, settings)
    except UndecidedError as error:
        settings = _decided(module, settings, error.keys)
        structure = find_structure(inventory, settings)
    shape, agreement = structure.architecture, _compare(module, settings)
    # `F.linear(h, self.embedding.weight)` is a decoder that leaves no trace in the weights.
    may_be_tied = not shape.decoder and shape.embedding_size == shape.feature_size
    if may_be_tied and settings.decoder is None and agreement is not Agreement.SAME_STATES:
        tied = settings.model_copy(update={"decoder": "tied"})
        tied_agreement = _compare(module, tied)
        if tied_agreement is not Agreement.UNKNOWN:
            structure, agreement = find_structure(inventory, tied), tied_agreement
    if agreement is Agreement.DIFFERENT:
        notes = [*structure.assumptions, *(f"it also has {name}." for name in structure.doubts[:4])]
        raise CheckpointError(
            f"its weights read as a {shape.describe()}, but its forward pass gives other values, "
            "as a residual connection, a scaled embedding or an added activation would.\n"
            + "".join(f"Note that {note}\n" for note in notes)
            + "Only a plain stack can be analysed. If it is one, and the difference lies in how "
            "it was called, pass load.verify=false."
        )
    if agreement is Agreement.UNKNOWN:
        unconfirmed = (
            f"{type(module).__name__} could not be called on a batch of token ids, so its weights "
            f"alone say that it is a {shape.describe()}. Whatever else its forward pass does is "
            "not computed. If it does nothing else, confirm that with load.verify=false."
        )
        return replace(structure, assumptions=[*structure.assumptions, unconfirmed])
    is_whole = agreement is Agreement.SAME or not shape.decoder
    return replace(structure, assumptions=[], doubts=[]) if is_whole else structure


def _compare(module: nn.Module, settings: LoadSettings) -> Agreement:
    """Whether the module's output is that of the network we read from its weights."""
    with random_streams_kept(), torch.inference_mode(False):
        clone = _Copier().of(module)
        structure = find_structure(take_inventory(clone), settings)
        network = structure.network()
        ids = _symmetric_ids(structure.architecture.vocabulary_size)
        device = next(iter(structure.sources.values())).device
        with measuring(network), measuring(clone):
            for part, call in product(_holders(clone, structure.sources), _CALLS):
                if (output := _try(call, part, ids.to(device), clone)) is not None:
                    agreement = _compare_output(output, network, ids)
                    if agreement is not Agreement.UNKNOWN:
                        return agreement
    return Agreement.UNKNOWN


def _decided(module: nn.Module, settings: LoadSettings, keys: tuple[str, ...]) -> LoadSettings:
    """The settings, with the choices that the weights leave open made by running the module."""
    for values in product([False, True], repeat=len(keys)):
        tried = settings.model_copy(update=dict(zip(keys, values, strict=True)))
        with suppress(CheckpointError):
            if _compare(module, tried) in (Agreement.SAME, Agreement.SAME_STATES):
                return tried
    raise CheckpointError(
        "it has a matrix for each gate, and calling it on token ids did not give the output of "
        "any plain LSTM or GRU with those weights.\nIf it is one, describe it with "
        f"{', '.join(f'load.{key}' for key in keys)} and pass load.verify=false."
    )


class _Copier:
    """Copies a module in eval mode, without its hooks and with new random weights."""

    def __init__(self) -> None:
        self.made: dict[int, Any] = {}
        self.generator = torch.Generator().manual_seed(0)

    def of(self, value: Any, is_nested: bool = False) -> Any:
        if id(value) in self.made:
            return self.made[id(value)]
        if isinstance(value, nn.Module):
            return self.module(value)
        if isinstance(value, Tensor):
            return self.made.setdefault(id(value), self.tensor(value))
        if is_nested:
            return value
        if type(value) in (list, tuple):
            return type(value)(self.of(item, True) for item in value)
        if isinstance(value, dict) and type(value).__name__.endswith(("dict", "Dict")):
            copied = copy.copy(value)
            copied.update({key: self.of(item, True) for key, item in value.items()})
            return copied
        return value

    def tensor(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.clone()
        if not isinstance(tensor, nn.Parameter):
            return tensor.detach().to(torch.float32, copy=True)
        scale = 1.5 / tensor.shape[-1] ** 0.5 if tensor.ndim > 1 else 0.5
        values = torch.empty(tensor.shape, dtype=torch.float32, device="cpu")
        values.normal_(std=scale, generator=self.generator)
        return nn.Parameter(values.to(tensor.device), requires_grad=False)

    def module(self, module: nn.Module) -> nn.Module:
        for suffix, inner in _WRAPPERS.items():
            if type(module).__name__.endswith(suffix):
                return self.of(getattr(module, inner))
        clone = self.made[id(module)] = object.__new__(type(module))
        blank = vars(nn.Module())
        for key, value in vars(module).items():
            # A compiled or patched method is bound to the original.
            if not (callable(value) and hasattr(type(module), key)):
                vars(clone)[key] = blank[key] if "hook" in key and key in blank else self.of(value)
        vars(clone).update(training=False, _trainer=None)
        return clone


def _symmetric_ids(size: int) -> Tensor:
    """The same batch whether time is the first axis or the second. Low ids are often padding."""
    steps = torch.arange(STEPS, device="cpu")
    return size - 1 - (steps[:, None] * steps + steps[:, None] + steps) % max(size - 2, 1)


def _holders(module: nn.Module, sources: Mapping[str, Tensor]) -> list[nn.Module]:
    """The modules that hold the whole model, outermost first. A wrapper may have no `forward`."""
    needed = set(map(Tensor.data_ptr, sources.values()))
    held = {m: map(Tensor.data_ptr, (*m.parameters(), *m.buffers())) for m in module.modules()}
    return [part for part, places in held.items() if needed.issubset(places)]


def _try(call: Callable[..., Any], part: nn.Module, ids: Tensor, clone: nn.Module) -> Tensor | None:
    """The call's first output, with every built-in recurrent layer started from zero."""
    started: set[nn.Module] = set()

    def from_zero(layer: nn.Module, args: Any, kwargs: Any) -> Any:
        is_first = layer not in started
        started.add(layer)
        return (args[:1], {k: v for k, v in kwargs.items() if k != "hx"}) if is_first else None

    output = None
    with ExitStack() as hooks, suppress(Exception):  # which shows that it is not called this way
        for layer in clone.modules():
            if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
                hooks.enter_context(layer.register_forward_pre_hook(from_zero, with_kwargs=True))
        output = call(part, ids)
    if isinstance(output, Mapping):
        output = output.get("logits")
    if isinstance(output, tuple | list) and output:
        output = output[0]
    return output.float().cpu() if isinstance(output, Tensor) else None


def _compare_output(output: Tensor, network: RecurrentNetwork, ids: Tensor) -> Agreement:
    """Try their output as logits, log-probabilities, probabilities and the decoder's input."""
    top, _ = network(ids)
    features, passed_on = network.features(top), network.cells[-1].passed_on(top)
    states = [*_alignments(output, passed_on), *_alignments(output, features)]
    scores = []
    if network.decoder is not None:
        for theirs, ours in _alignments(output, network.decoder(features).log_softmax(-1)):
            scores += [(theirs.log_softmax(-1), ours), (theirs.log(), ours)]
    for agreement, pairs in ((Agreement.SAME, scores), (Agreement.SAME_STATES, states)):
        if any(torch.allclose(theirs, ours, atol=TOLERANCE) for theirs, ours in pairs):
            return agreement
    return Agreement.DIFFERENT if scores or states else Agreement.UNKNOWN


def _alignments(output: Tensor, ours: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    size = ours.shape[-1]
    if output.shape == (STEPS, size):  # the last step alone
        yield output, ours[-1]
    if output.shape == (STEPS, size, STEPS):  # classes second, as the loss wants them
        yield from ((output.transpose(1, 2), x) for x in (ours, ours.transpose(0, 1)))
    if output.shape in ((STEPS, STEPS, size), (STEPS * STEPS, size)):
        yield from ((output.reshape(ours.shape), x) for x in (ours, ours.transpose(0, 1)))
