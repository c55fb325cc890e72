"""The update rules, and clipping."""

from collections.abc import Iterable

import torch
from torch import nn

from lm_dynamics.training.settings import OptimizerSettings

_BETAS = (0.9, 0.99)


def make_optimizer(network: nn.Module, settings: OptimizerSettings) -> torch.optim.Optimizer:
    """Its rate is set before every step."""
    weights = list(network.parameters())
    groups = [
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [w for w in weights if w.ndim == 1], "weight_decay": 0.0},
    ]
    if settings.algorithm == "sgd":
        return torch.optim.SGD(groups, fused=True)
    return torch.optim.AdamW(groups, betas=_BETAS, fused=True)


def clip_gradients(weights: Iterable[nn.Parameter], largest_norm: float) -> None:
    nn.utils.clip_grad_norm_(weights, largest_norm, foreach=True)
