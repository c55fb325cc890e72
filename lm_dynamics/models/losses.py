"""The training loss: exact cross-entropy in chunks, or the same over a sample of the vocabulary."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_dynamics.models.arithmetic import chunks, linear


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Forms its gradients in the forward pass, while each chunk of logits is still in the cache."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        device, count = x.device, len(x)
        mixed = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if mixed else weight.dtype
        total, by_x = weight.new_zeros(()), []
        by_weight, by_bias = weight.new_zeros(weight.T.shape), torch.zeros_like(bias)
        weight, bias = weight.to(dtype), bias.to(dtype)
        parts = chunks(count, len(weight), device)
        with torch.autocast(device.type, enabled=False):
            for rows, target in zip(x.to(dtype).chunk(parts), targets.chunk(parts), strict=True):
                logits = linear(rows, weight, bias).to(total.dtype)  # (rows, vocabulary)
                log_p = torch.log_softmax(logits, 1, out=logits)
                at_target = log_p.gather(1, target[:, None])
                total -= at_target.sum()
                error = log_p.exp_().scatter_(1, target[:, None], at_target.expm1())  # p - onehot
                by_bias += error.sum(0)
                error = error.to(dtype)
                by_x.append(linear(error, weight.T))
                by_weight += linear(rows.T, error.T)
        ctx.gradients, ctx.count = (torch.cat(by_x).to(x.dtype), by_weight.T, by_bias), count
        return total / count

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        scale = upstream / ctx.count
        return (*(torch.mul(g, scale, out=g.new_empty(g.shape)) for g in ctx.gradients), None)


def exact_loss(features: Tensor, decoder: nn.Linear, targets: Tensor) -> Tensor:
    """Mean cross-entropy under the full softmax. (tokens, width), (tokens,) -> ()."""
    return _ChunkedCrossEntropy.apply(features, decoder.weight, decoder.bias, targets)


def sampled_loss(
    features: Tensor,
    decoder: nn.Linear,
    targets: Tensor,
    candidates: tuple[Tensor, Tensor],
    sparse: bool = False,
) -> Tensor:
    """Mean cross-entropy with the softmax's sum estimated from some of the words.

    `candidates` are those words' ids and the log-probability that each had of being included;
    `targets` index into them. Dividing a term by that probability makes the sum unbiased.
    """
    ids, log_inclusion = candidates
    weight = F.embedding(ids, decoder.weight, sparse=sparse)
    return _ChunkedCrossEntropy.apply(features, weight, decoder.bias[ids] - log_inclusion, targets)
