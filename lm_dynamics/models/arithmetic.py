"""Where and how a model computes: its device, and strict float32 on the fastest back end."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lm_dynamics.core.errors import SettingError, warn
from lm_dynamics.models.cores import cores, is_on_one_thread, stop_if_unwanted

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")

_TYPICAL_ROWS = 512
_LARGE = 10**7  # parameters
_FEWEST_WEIGHTS = 2**13  # with fewer, MKL has finished before oneDNN has set the product up
_TRITON = "TRITON_F32_DEFAULT"  # unset, the kernels of `mamba_ssm` and `fla` multiply in TF32
_MANY_ROWS, _LONG_ROW = 100, 256  # from which OpenBLAS is the fastest
_CAPABILITY = torch.backends.cpu.get_cpu_capability()
_HAS_AVX512 = _CAPABILITY == "AVX512"
_packed: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("packed", default=None)
_rerouted: ContextVar[bool] = ContextVar("rerouted", default=True)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, on the fastest of the CPU's three back ends.

    Float32 products normally go to MKL, which keeps its widest instructions for Intel's CPUs.
    oneDNN, which already runs the LSTM, uses them wherever they exist, but has no autograd. With
    AVX2 alone, NumPy's OpenBLAS is a quarter faster than either on large matrices.
    """
    stop_if_unwanted()
    suits = x.is_cpu and x.dtype == torch.float32 and x.numel() and not torch.is_grad_enabled()
    if suits and _suits_openblas(x, weight):
        product = _openblas_product(x.flatten(0, -2), weight.T).view(*x.shape[:-1], -1)
        return product if bias is None else product.add_(bias)
    if not (suits and weight.numel() >= _FEWEST_WEIGHTS and _has_onednn()):
        return F.linear(x, weight, bias)
    packed = _packed.get()
    if packed is not None and isinstance(weight, nn.Parameter):
        if weight not in packed:
            packed.setdefault(weight, _pack(weight))
        weight = packed[weight]
    return _onednn_linear(x, weight, bias)


def plus_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """`total + a @ b`, in the place of `total` and in at least float32. None stands for zero."""
    if a.dtype.itemsize >= 4 and not (a.is_cpu and _HAS_AVX512):  # the others would gain nothing
        return a @ b if total is None else total.addmm_(a, b)
    product = linear(b.T, a).T
    wide = torch.promote_types(a.dtype, torch.float32)
    return product.to(wide) if total is None else total.add_(product)


def add_rows(total: Tensor, places: Tensor, rows: Tensor) -> None:
    """`total[places] += rows`, where places recur, in an order that is the same in every run."""
    if total.is_cuda:  # there, `index_add_` adds in whatever order its threads arrive
        total.index_put_((places,), rows, accumulate=True)
    else:
        total.index_add_(0, places, rows)


def _suits_openblas(x: Tensor, weight: Tensor) -> bool:
    is_large = x.shape[-1] >= _LONG_ROW and x.numel() >= _MANY_ROWS * x.shape[-1]
    is_plain = x.is_cpu and x.dtype == weight.dtype == torch.float32
    return _CAPABILITY == "AVX2" and is_large and is_plain and is_on_one_thread()


def _openblas_product(a: Tensor, b: Tensor) -> Tensor:
    product = a.new_empty(len(a), b.shape[1])
    with np.errstate(all="ignore"):
        np.matmul(a.detach().numpy(), b.detach().numpy(), out=product.numpy())
    return product


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@cache
def _has_onednn() -> bool:
    """Those two operators are private, so they are used only if they give a known answer."""
    x = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3)
    try:
        products = [_onednn_linear(x, weight, x[:, 1].clone()) for weight in (x, _pack(x))]
    except (AttributeError, RuntimeError, TypeError):
        return False
    return all(each.tolist() == [[6, 18], [15, 54]] for each in products)


class FastProducts(TorchFunctionMode):
    """Sends the linear maps of someone else's modules through `linear`.

    Their weights are not packed, since a second copy of a large model would double its memory.
    Unpacked and without AVX-512, oneDNN gains only on many rows, and on few is slower than MKL.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = func is F.linear or func is torch.addmm
        if is_product and _rerouted.get() and not kwargs and not torch.is_grad_enabled():
            x, weight, *bias = args if func is F.linear else (args[1], args[2].T, args[0])
            is_plain = weight.ndim == 2 and all(each is None or each.ndim == 1 for each in bias)
            is_batch = func is F.linear and x.shape[:-1].numel() >= _TYPICAL_ROWS
            if is_plain and (_HAS_AVX512 or is_batch or _suits_openblas(x, weight)):
                return linear(x, weight.detach(), *bias)
        return func(*args, **kwargs or {})


@contextmanager
def own_products() -> Iterator[None]:
    """Turn `FastProducts` off, so that a module's results are rounded as in its own library."""
    token = _rerouted.set(False)
    try:
        yield
    finally:
        _rerouted.reset(token)


def chunks(tokens: int, vocabulary_size: int, device: torch.device) -> int:
    """Into how many parts to cut a tokens-by-vocabulary matrix, so that a CPU's cache holds one."""
    logits = 5_000_000 if device.type == "cpu" else 2**27
    return max(1, -(-tokens // max(128, logits // vocabulary_size)))


@contextmanager
def strict_float32(device: torch.device) -> Iterator[None]:
    """Turn off autocast, and the TF32 and bfloat16 kernels that may stand in for float32."""
    backend: Any = torch.backends
    switches = [backend.cuda.matmul, backend.cudnn.conv, backend.cudnn.rnn]
    switches += [backend.mkldnn.matmul, backend.mkldnn.conv, backend.mkldnn.rnn]
    reduced = {s: s.fp32_precision for s in switches if s.fp32_precision not in ("none", "ieee")}
    tells_triton = device.type == "cuda" and _TRITON not in os.environ
    try:
        if tells_triton:
            os.environ[_TRITON] = "ieee"
        for switch in reduced:
            switch.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if tells_triton:
            os.environ.pop(_TRITON, None)
        for switch, precision in reduced.items():
            switch.fp32_precision = precision


@contextmanager
def packing(packed: dict[Tensor, Tensor] | None = None) -> Iterator[None]:
    """The weights must not change in the block: `linear` lays each out once, and keeps it."""
    enclosing = _packed.get()
    token = _packed.set(next(each for each in (enclosing, packed, {}) if each is not None))
    try:
        yield
    finally:
        _packed.reset(token)


@contextmanager
def measuring(network: nn.Module, packed: dict[Tensor, Tensor] | None = None) -> Iterator[None]:
    """Evaluation mode, no gradients, strict float32 and `packing`. All is put back afterwards."""
    was_training = network.training
    if has_to_switch := any(module.training for module in network.modules()):
        network.eval()
    try:
        with torch.no_grad(), strict_float32(next(network.parameters()).device), packing(packed):
            yield
    finally:
        if has_to_switch:
            network.train(was_training)


def measured(method: Callable[Arguments, Iterator[Item]]) -> Callable[Arguments, Iterator[Item]]:
    """Run a network's generator method under `measuring`, but not the code that consumes it."""

    @wraps(method)
    def items(*args: Any, **kwargs: Any) -> Iterator[Item]:
        remaining = method(*args, **kwargs)
        packed: dict[Tensor, Tensor] = {}
        while True:
            with measuring(args[0], packed):
                item = next(remaining, None)
            if item is None:
                return
            yield item

    return items


def release_memory(network: nn.Module) -> None:
    """Have glibc give back what a large network's work has freed, which it would otherwise keep."""
    is_large = sum(weight.numel() for weight in network.parameters()) > _LARGE
    if is_large and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def choose_device(accelerator: str = "auto", card: int = 0, fall_back: bool = True) -> torch.device:
    """`card` is the GPU to try. If it cannot compute, `auto` may `fall_back` on the CPU."""
    if accelerator == "cuda" and not torch.cuda.is_available():
        raise SettingError(
            "CUDA was asked for, and PyTorch finds no GPU.\n"
            "Check the driver and that PyTorch is a CUDA build, or leave the choice at auto."
        )
    if accelerator == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        # is_available() is also true of a card that this build has no kernels for.
        torch.ones(2, device=f"cuda:{card}").sum().item()
    except Exception as error:  # CUDA's start-up raises several kinds
        reason = str(error).strip().partition("\n")[0]
        fault = f"PyTorch {torch.__version__} finds a GPU but cannot compute on it ({reason})"
        cure = (
            "Unless the card is busy or full, install a PyTorch build whose CUDA version supports "
            "it (https://pytorch.org/get-started/locally/)"
        )
        if accelerator == "cuda" or not fall_back:
            raise SettingError(f"{fault}.\n{cure}, or set the accelerator to cpu.") from error
        warn(f"{fault}, so the CPU is used. {cure}.")
        return torch.device("cpu")
    return torch.device("cuda")


def has_bfloat16(device: torch.device) -> bool:
    """By the hardware's flags, never by a timing. Emulating it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    flags = torch.cpu.get_capabilities()
    return bool(flags.get("avx512_bf16") or flags.get("amx_bf16"))


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    name = torch.cpu.get_capabilities().get("cpu_name") or "CPU"
    return f"{name}, threads: {cores()}"
