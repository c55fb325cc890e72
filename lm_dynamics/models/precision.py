"""Strict float32 for measuring, whatever the training around it uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lm_dynamics.models.matmul import constant_weights


@contextmanager
def strict_float32(device: torch.device) -> Iterator[None]:
    """No autocast, and no TF32 or bfloat16 behind float32's back (cuDNN uses TF32 by default)."""
    backends: Any = torch.backends
    switches = [
        backends.cuda.matmul,
        backends.cudnn.rnn,
        backends.mkldnn.matmul,
        backends.mkldnn.rnn,
    ]
    reduced = {s: s.fp32_precision for s in switches if s.fp32_precision not in ("none", "ieee")}
    try:
        for switch in reduced:
            switch.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for switch, precision in reduced.items():
            switch.fp32_precision = precision


@contextmanager
def measuring(network: nn.Module) -> Iterator[None]:
    """Evaluation mode, no gradients and strict float32; all is put back afterwards."""
    was_training = network.training
    network.eval()
    try:
        with torch.no_grad(), constant_weights(), strict_float32(next(network.parameters()).device):
            yield
    finally:
        network.train(was_training)
