"""The heads of attention and of state-space scans: finding them, and reaching their values.

Attention is known by what it computes. A scan has no module of its own, so it is known by the name
of the function that `transformers` calls for it. No other file uses those names. Nothing here could
tell if the meaning of their arguments changed, so that library is held to one minor version.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_SCANS = {1: "mamba2_scan_forward", 2: "mamba_scan_forward"}  # by the dimensions of `A_log`
_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
_PRODUCTS = (torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__, Tensor.bmm)
_wrapping = Lock()

Visit = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Mixer:
    """Some heads of one block. Modules are given by name."""

    projection: str
    """The linear map that takes the heads back to the block's width."""
    count: int
    size: int
    scan: str | None = None
    """The module that runs the scan, or None for attention."""


class Attending(TorchFunctionMode):
    """Keeps the latest attention that was computed, by a fused kernel or step by step."""

    def __init__(self) -> None:
        super().__init__()
        self.output: Tensor | None = None  # (..., heads, tokens, size)
        self.pattern: Callable[[], Tensor]  # (..., heads, tokens, tokens)
        self._follows_softmax = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is F.scaled_dot_product_attention:
            self.output, self.pattern = result, partial(_fused_pattern, *args, **kwargs or {})
        elif func in _SOFTMAXES:
            self._follows_softmax = True
        elif func in _PRODUCTS and self._follows_softmax:
            self._follows_softmax = False
            if args[0].ndim > 2 and args[0].shape[-1] == args[0].shape[-2]:
                self.output, self.pattern = result, lambda: args[0]
        return result


def _fused_pattern(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The kernel never shows its weights, but they are what it makes of one-hot values."""
    one_hot = torch.eye(key.shape[-2], device=key.device).expand(*value.shape[:-1], -1)
    return F.scaled_dot_product_attention(query, key, one_hot, *args, **kwargs)


def is_map(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def find_mixers(block: nn.Module, run: Callable[[], Any], names: dict[Any, str]) -> list[Mixer]:
    """In the order in which they work when `run` has the block read one row."""
    mixers, attending = [], Attending()

    def before_map(module: nn.Module, args: Any) -> None:
        output, attending.output = attending.output, None
        if output is None or not args or args[0].numel() != output.numel():
            return
        by_token = output.reshape(-1, *output.shape[-2:]).transpose(0, 1)
        # The map must read the heads side by side. A gate between them keeps every sign.
        if (args[0].reshape(by_token.shape) * by_token >= 0).all():
            mixers.append(Mixer(names[module], *by_token.shape[1:]))

    def after_scan(module: Any, output: Tensor) -> Tensor:
        count = len(module.A_log)
        mixers.append(
            Mixer(names[module.out_proj], count, output.shape[-1] // count, names[module])
        )
        return output

    with ExitStack() as stack, attending:
        for module in block.modules():
            if is_map(module):
                stack.enter_context(module.register_forward_pre_hook(before_map))
            elif _scan_function(module):
                stack.enter_context(_scanning(module, partial(after_scan, module)))
        run()
    return mixers


def numbered(mixers: Sequence[Mixer]) -> dict[Mixer, slice]:
    """Which of a block's heads are each mixer's. Attention comes first."""
    places, first = {}, 0
    for mixer in sorted(mixers, key=lambda mixer: mixer.scan is not None):
        places[mixer], first = slice(first, first + mixer.count), first + mixer.count
    return places


@contextmanager
def hooked_heads(model: Any, mixers: Sequence[Mixer], hold: Visit, read: Visit) -> Iterator[None]:
    """`hold` replaces the values of a block's heads, and then `read` sees them.

    Of several mixers, the narrower heads are padded with zeros. `hold` is called as each one runs,
    with zeros in the place of the others.
    """
    places, size, parts = numbered(mixers), max(mixer.size for mixer in mixers), {}
    count = sum(mixer.count for mixer in mixers)

    def visit(mixer: Mixer, x: Tensor) -> Tensor:
        if len(mixers) == 1:
            return read(hold(x))
        place, own = places[mixer], x.unflatten(-1, (mixer.count, mixer.size))
        whole = F.pad(own, (0, size - mixer.size, place.start, count - place.stop))
        parts[mixer] = hold(whole.flatten(-2)).view_as(whole)[..., place, :]
        if mixer == mixers[-1]:
            read(torch.cat([parts[each] for each in places], -2).flatten(-2))
        return parts[mixer][..., : mixer.size].flatten(-2)

    with ExitStack() as stack:
        for mixer in mixers:
            module, visitor = (
                model.get_submodule(mixer.scan or mixer.projection),
                partial(visit, mixer),
            )
            stack.enter_context((_scanning if mixer.scan else hooked_input)(module, visitor))
        yield


def hooked_input(module: nn.Module, visit: Visit) -> Any:
    return module.register_forward_pre_hook(lambda _, args: (visit(args[0]), *args[1:]))


def hooked_gate(model: Any, mixers: Sequence[Mixer], read: Visit) -> Any:
    """`read` sees the share of its state that each head keeps. It is NaN for attention."""
    *_, (mixer, place) = numbered(mixers).items()

    def read_gate(kept: Tensor) -> Tensor:
        return read(F.pad(kept, (place.start, 0), value=torch.nan))

    return _scanning(model.get_submodule(mixer.scan), lambda output: output, read_gate)


def outgoing_norms(model: Any, mixer: Mixer) -> Tensor:
    """The Frobenius norm of each head's columns of the projection, after any norm's gains."""
    projection = model.get_submodule(mixer.projection)
    columns = (
        projection.weight.detach().double().norm(dim=int(type(projection).__name__ == "Conv1D"))
    )
    if mixer.scan:
        columns *= model.get_submodule(mixer.scan).state_dict().get("norm.weight", 1)
    return columns.view(mixer.count, mixer.size).norm(dim=1)


def _scan_function(module: Any) -> tuple[Any, str] | None:
    """The Python module and the name of the function that runs this one's scan, if it has any."""
    if not (hasattr(module, "A_log") and hasattr(module, "out_proj")):
        return None
    source, name = sys.modules[type(module).forward.__module__], _SCANS.get(module.A_log.ndim, "")
    return (source, name) if hasattr(source, name) else None


@contextmanager
def _scanning(module: Any, visit: Visit, read_gate: Visit | None = None) -> Iterator[None]:
    """In the block, `visit` replaces the output of the module's scan: (rows, tokens, width)."""
    by_channel = module.A_log.ndim == 2

    def watch(args: Any, output: Tensor) -> Tensor:
        if read_gate and by_channel:  # Mamba-1, which puts tokens last. The slowest state counts.
            steps = F.softplus(args[1].mT + module.dt_proj.bias)
            read_gate(torch.exp(-steps * module.A_log.amin(1).exp()))
        elif read_gate:
            steps = F.softplus(args[3] + module.dt_bias).clamp(*module.time_step_limit)
            read_gate(torch.exp(-steps * module.A_log.exp()))
        return visit(output.mT).mT if by_channel else visit(output)

    source, name = _scan_function(module) or (None, "")
    with _wrapping:
        if not isinstance(scan := getattr(source, name), _WatchedScan):
            setattr(source, name, scan := _WatchedScan(scan))
        scan.watchers += ((module, watch),)
    try:
        yield
    finally:
        with _wrapping:
            scan.watchers = tuple(each for each in scan.watchers if each[1] is not watch)
            if not scan.watchers:
                setattr(source, name, scan.plain)


@dataclass
class _WatchedScan:
    """It stands in for the library's function while any thread watches a module that calls it."""

    plain: Callable[..., Tensor]
    watchers: tuple[tuple[nn.Module, Callable[[Any, Tensor], Tensor]], ...] = ()

    def __call__(self, caller: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        output = self.plain(caller, *args, **kwargs)
        for module, watch in self.watchers:
            output = watch(args, output) if module is caller else output
        return output
