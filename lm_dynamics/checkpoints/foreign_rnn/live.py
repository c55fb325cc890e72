"""Confirming that we compute what a live module does, without touching the module.

Weights do not show a residual connection, a scaled embedding or an activation in `forward`. So a
copy of the module is run on a few tokens. It gets large random weights, because a freshly
initialised model is so close to linear that such differences would not show until it had trained.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum, auto
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from lm_dynamics.checkpoints.foreign_rnn.gates import UndecidedError
from lm_dynamics.checkpoints.foreign_rnn.inventory import take_inventory
from lm_dynamics.checkpoints.foreign_rnn.structure import find_structure
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.core.errors import CheckpointError
from lm_dynamics.core.randomness import random_streams_kept
from lm_dynamics.models.arithmetic import measuring
from lm_dynamics.models.recurrent.network import RecurrentNetwork

STEPS = 5
TOLERANCE = 2e-3
_WRAPPERS = {"OptimizedModule": "_orig_mod", "DataParallel": "module"}


class Agreement(Enum):
    SAME = auto()
    SAME_STATES = auto()  # `forward` stops before the decoder
    DIFFERENT = auto()
    UNKNOWN = auto()  # we cannot call the module, or read what it returns


def compare(module: nn.Module, settings: LoadSettings) -> Agreement:
    """Whether the module's output is that of the network we read from its weights."""
    with random_streams_kept(), torch.inference_mode(False):
        clone = _Copier().of(module)
        structure = find_structure(take_inventory(clone), settings)
        network = structure.network()
        ids = _symmetric_ids(structure.architecture.vocabulary_size)
        device = next(iter(structure.sources.values())).device
        with measuring(network), measuring(clone):
            calls = [call for part in _holders(clone, structure.sources) for call in _calls(part)]
            for call in calls:
                output = _try(call, ids.to(device), clone)
                agreement = (
                    Agreement.UNKNOWN if output is None else _compare_output(output, network, ids)
                )
                if agreement is not Agreement.UNKNOWN:
                    return agreement
    return Agreement.UNKNOWN


def decided(module: nn.Module, settings: LoadSettings) -> LoadSettings:
    """The settings, with the choices that the weights leave open made by running the module."""
    try:
        find_structure(take_inventory(module), settings)
    except UndecidedError as error:
        for values in product([False, True], repeat=len(error.keys)):
            tried = settings.model_copy(update=dict(zip(error.keys, values, strict=True)))
            with suppress(CheckpointError):
                if compare(module, tried) in (Agreement.SAME, Agreement.SAME_STATES):
                    return tried
        raise CheckpointError(
            "it has a matrix for each gate, and calling it on token ids did not give the output of "
            "any plain LSTM or GRU with those weights.\nIf it is one, describe it with "
            f"{', '.join(f'load.{key}' for key in error.keys)} and pass load.verify=false."
        ) from error
    return settings


class _Copier:
    """Copies a module in eval mode, without its hooks and with new random weights."""

    def __init__(self) -> None:
        self.made: dict[int, Any] = {}
        self.generator = torch.Generator().manual_seed(0)

    def of(self, value: Any, depth: int = 0) -> Any:
        if id(value) in self.made:
            return self.made[id(value)]
        if isinstance(value, nn.Module):
            return self.module(value)
        if isinstance(value, Tensor):
            return self.made.setdefault(id(value), self.tensor(value))
        if depth == 0 and type(value) in (list, tuple):
            return type(value)(self.of(item, 1) for item in value)
        if (
            depth == 0
            and isinstance(value, dict)
            and type(value).__name__.endswith(("dict", "Dict"))
        ):
            copied = copy.copy(value)
            copied.update({key: self.of(item, 1) for key, item in value.items()})
            return copied
        return value

    def tensor(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.clone()
        if not isinstance(tensor, nn.Parameter):
            return tensor.detach().to(torch.float32, copy=True)
        scale = 1.5 / tensor.shape[-1] ** 0.5 if tensor.ndim > 1 else 0.5
        values = torch.randn(
            tensor.shape, generator=self.generator, dtype=torch.float32, device="cpu"
        )
        return nn.Parameter((values * scale).to(tensor.device), requires_grad=False)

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
    needed = {tensor.data_ptr() for tensor in sources.values()}
    return [
        part
        for part in module.modules()
        if needed <= {tensor.data_ptr() for tensor in (*part.parameters(), *part.buffers())}
    ]


def _calls(module: Any) -> list[Callable[[Tensor], Any]]:
    return [
        module,
        lambda ids: module(ids, module.init_hidden(STEPS)),
        lambda ids: module(ids, None),
    ]


def _try(call: Callable[[Tensor], Any], ids: Tensor, clone: nn.Module) -> Tensor | None:
    """The call's first output, with every built-in recurrent layer started from zero."""
    recurrent = [m for m in clone.modules() if isinstance(m, nn.RNNBase | nn.RNNCellBase)]
    started: set[nn.Module] = set()

    def from_zero(layer: nn.Module, args: Any, kwargs: Any) -> Any:
        is_first = layer not in started
        started.add(layer)
        return (args[:1], {k: v for k, v in kwargs.items() if k != "hx"}) if is_first else None

    hooks = [layer.register_forward_pre_hook(from_zero, with_kwargs=True) for layer in recurrent]
    try:
        output = call(ids)
    except Exception:  # not how this module is called
        return None
    finally:
        for hook in hooks:
            hook.remove()
    if isinstance(output, Mapping):
        output = output.get("logits")
    if isinstance(output, tuple | list) and output:
        output = output[0]
    return output.float().cpu() if isinstance(output, Tensor) else None


def _compare_output(output: Tensor, network: RecurrentNetwork, ids: Tensor) -> Agreement:
    """Try their output as logits, log-probabilities, probabilities and the decoder's input."""
    top, _ = network(ids)
    features = network.features(top)
    top = network.cells[-1].passed_on(top)
    states = [*_alignments(output, top), *_alignments(output, features)]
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
