"""The large matrix products, which are most of the time that training and analysis take."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_TYPICAL_ROWS = 512
_packed: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("packed", default=None)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, on the faster of PyTorch's two CPU back ends.

    Float32 products normally go to MKL, which keeps its widest instructions for Intel's CPUs.
    oneDNN, which already runs the LSTM, uses them wherever they exist, but has no autograd.
    """
    suits = x.is_cpu and x.dtype == torch.float32 and x.numel() and not torch.is_grad_enabled()
    if not (suits and torch.backends.mkldnn.is_available()):
        return F.linear(x, weight, bias)
    packed = _packed.get()
    if packed is not None and isinstance(weight, nn.Parameter):
        if weight not in packed:
            packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        weight = packed[weight]
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@contextmanager
def constant_weights() -> Iterator[None]:
    """No parameter changes in this block, so oneDNN lays each out once, not for every product."""
    token = _packed.set({})
    try:
        yield
    finally:
        _packed.reset(token)


def chunks(tokens: int, vocabulary_size: int, device: torch.device) -> int:
    """Into how many parts to cut a tokens-by-vocabulary matrix, so that a CPU's cache holds one."""
    logits = 5_000_000 if device.type == "cpu" else 2**27
    return max(1, -(-tokens // max(128, logits // vocabulary_size)))
