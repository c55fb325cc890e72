"""The large matrix products, which are most of the time that training and analysis take."""

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, on the faster of PyTorch's two CPU back ends.

    Float32 products normally go to MKL, which keeps its widest instructions for Intel's CPUs.
    oneDNN, which already runs the LSTM, uses them wherever they exist, but has no autograd.
    """
    suits = x.is_cpu and x.dtype == torch.float32 and x.numel() and not torch.is_grad_enabled()
    if suits and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def chunks(tokens: int, vocabulary_size: int, device: torch.device) -> int:
    """Into how many parts to cut a tokens-by-vocabulary matrix, so that a CPU's cache holds one."""
    logits = 5_000_000 if device.type == "cpu" else 2**27
    return max(1, -(-tokens // max(128, logits // vocabulary_size)))
