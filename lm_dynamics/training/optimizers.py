"""The update rules, the learning rate schedules and gradient clipping."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.adamw import adamw
from torch.optim.lr_scheduler import LRScheduler

from lm_dynamics.core.errors import SettingError
from lm_dynamics.models.protocol import readout_of
from lm_dynamics.models.trainable import Trainable
from lm_dynamics.pipeline.user_code import build
from lm_dynamics.training.resume import Progress
from lm_dynamics.training.settings import OptimizerSettings


class RowAdamW(torch.optim.AdamW):
    """AdamW that, given a sparse gradient, takes Adam's step only for the rows that it names.

    A step uses a few thousand of a vocabulary's rows, and on a CPU updating all the others takes
    a third of its time. Every row still decays: rare words' rows are the ones that overfit.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for table in group["params"]:
                if table.grad is not None and table.grad.is_sparse:
                    self._step_rows(table, table.grad.coalesce(), group)
                    table.grad = None  # so that the dense step skips it
        super().step()
        return loss

    @torch.no_grad()
    def _step_rows(
        self, table: nn.Parameter, gradient: torch.Tensor, group: dict[str, Any]
    ) -> None:
        state = self.state[table]
        if not state:
            state["step"] = table.new_zeros(())
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(table), torch.zeros_like(table)
        if group["weight_decay"]:
            table.mul_(1 - group["lr"] * group["weight_decay"])
        used, wholes = gradient.indices()[0], (table, state["exp_avg"], state["exp_avg_sq"])
        rows, mean, square = parts = [whole.index_select(0, used) for whole in wholes]
        adamw(
            [rows],
            [gradient.values()],
            [mean],
            [square],
            [],
            [state["step"]],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=0.0,
            **{key: group[key] for key in ("lr", "eps", "amsgrad", "maximize")},
            fused=True,
        )
        for whole, part in zip(wholes, parts, strict=True):
            whole.index_copy_(0, used, part)


def make_optimizer(
    network: Trainable, settings: OptimizerSettings, fused: bool = True
) -> torch.optim.Optimizer:
    """Each group's learning rate is the schedule's rate times the group's `scale`."""
    tables = {layer.weight for layer in (network.embedding, readout_of(network).decoder) if layer}
    weights, decay = list(network.parameters()), settings.weight_decay
    kinds = [
        ([w for w in weights if w in tables], settings.embedding_rate, decay),
        ([w for w in weights if w not in tables and w.ndim > 1], 1.0, decay),
        ([w for w in weights if w.ndim <= 1], 1.0, 0.0),
    ]
    groups = [{"params": ws, "scale": scale, "weight_decay": d} for ws, scale, d in kinds]
    rate: dict[str, Any] = {"lr": settings.learning_rate} if settings.learning_rate else {}
    optimizer: torch.optim.Optimizer
    if settings.arguments:
        entry, kind = settings.arguments | rate, torch.optim.Optimizer
        optimizer = build(entry, "optimizer", kind, groups, betas=settings.betas)
    elif settings.algorithm == "sgd":
        optimizer = torch.optim.SGD(groups, **rate, fused=fused)
    else:
        optimizer = RowAdamW(groups, **rate, betas=settings.betas, fused=fused)
    set_rate(optimizer, optimizer.defaults["lr"])
    return optimizer


def make_scheduler(optimizer: torch.optim.Optimizer, entry: dict[str, Any]) -> LRScheduler | None:
    if entry.get("interval", "step") not in ("step", "epoch"):
        raise SettingError(
            f"scheduler.interval={entry['interval']} cannot be used.\nChoose from: step, epoch."
        )
    arguments = {name: value for name, value in entry.items() if name != "interval"}
    return build(arguments, "scheduler", LRScheduler, optimizer) if entry else None


def set_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["scale"]


def clip_gradients(weights: Iterable[nn.Parameter], limit: float, by_value: bool = False) -> None:
    """PyTorch's own functions for this take no sparse gradient."""
    gradients = []
    for weight in weights:
        if weight.grad is not None:  # a callback may have frozen some weights
            if weight.grad.is_sparse:
                weight.grad = weight.grad.coalesce()
            gradients.append(weight.grad.values() if weight.grad.is_sparse else weight.grad)
    if by_value:
        for gradient in gradients:
            gradient.clamp_(-limit, limit)
    else:
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        torch._foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1.0))


def rate_share(settings: OptimizerSettings, progress: Progress) -> float:
    """The share of the highest rate that the next update takes."""
    if settings.schedule == "plateau":
        return settings.plateau_factor**-progress.cuts
    if settings.schedule == "constant":
        return 1.0
    done, length = progress.step - progress.phase_start, progress.max_steps - progress.phase_start
    rising = (done + 1) / max(1, settings.warmup * length)
    falling = (length - done) / max(1, settings.decay * length)
    return min(1.0, rising, falling)
