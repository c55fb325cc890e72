"""Probes in someone else's Lightning Trainer."""

from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from math import ceil, isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from lm_dynamics.api.recorder import Recorder, log_to, status_after
from lm_dynamics.core.errors import LMDynamicsError
from lm_dynamics.pipeline.probes.interface import Probe

# Lightning is published under two names, and each Trainer accepts only its own kind of callback.
if TYPE_CHECKING or find_spec("lightning") is None:
    _EitherCallback = pl.Callback
else:
    import lightning.pytorch

    class _EitherCallback(pl.Callback, lightning.pytorch.Callback):
        pass


class ProbeCallback(_EitherCallback):
    """A `Recorder` for any LightningModule that `load` can read; the arguments are the same.

    It works under `pytorch_lightning` and `lightning.pytorch`, and also logs to the Trainer's
    loggers, under `lm_dynamics/`.

    >>> probes = lm_dynamics.ProbeCallback("corpus/", words, "runs/mine", taggers=["topic"])
    >>> trainer = pl.Trainer(max_steps=5000, callbacks=[probes])
    >>> trainer.fit(module, loader)  # doctest: +SKIP
    """

    def __init__(
        self,
        data: str | Path | dict[str, Any],
        vocab: Any,
        out: str | Path,
        *,
        custom_probes: Sequence[Probe] = (),
        **settings: Any,
    ) -> None:
        self._inputs = data, vocab, out
        self._settings: dict[str, Any] = {"custom_probes": custom_probes, **settings}
        self._recorder: Recorder | None = None
        self._step, self._begun = 0, False
        self._rate: float | None = None
        self._losses: list[Tensor] = []  # of the batches since the last update

    def setup(self, trainer: Any, pl_module: pl.LightningModule, stage: str) -> None:
        """Move behind the callbacks that may set weights. Those that save stay last."""
        savers, self._begun = trainer.checkpoint_callbacks, False
        trainer.callbacks = sorted(trainer.callbacks, key=lambda c: (c in savers, c is self))

    def _begin(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._step, self._losses, refusal = trainer.global_step, [], None
        config = _recipe(trainer, pl_module) | (self._settings.get("config") or {})
        try:
            if trainer.is_global_zero:
                self._recorder = Recorder(
                    pl_module,
                    *self._inputs,
                    first_step=self._step,
                    _mirror=partial(log_to, trainer.loggers, prefix="lm_dynamics/"),
                    **{"max_steps": _planned_steps(trainer), **self._settings, "config": config},
                )
        except LMDynamicsError as error:
            refusal = error
        # Every process refuses, or the others would wait for the first.
        if refusal := trainer.strategy.broadcast(refusal):
            raise refusal

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any, **__: Any
    ) -> None:
        if not self._begun:  # the module's own hooks, too, have set the first weights by now
            self._begun = True
            self._begin(trainer, pl_module)
        # By the end of the batch, a scheduler has already set the rate of the next update.
        rate = trainer.optimizers[0].param_groups[0].get("lr") if trainer.optimizers else None
        self._rate = None if rate is None else float(rate)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if self._recorder is None:
            return
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):  # Lightning has divided it by the batches accumulated
            self._losses.append(loss.detach().float().mean() * trainer.accumulate_grad_batches)
        # A batch takes no step while gradients accumulate, and one for each optimiser otherwise.
        while self._step < trainer.global_step:
            losses = torch.stack(self._losses) if self._losses else None
            self._step, self._losses = self._step + 1, []
            self._recorder.step(losses, learning_rate=self._rate)

    def on_save_checkpoint(self, *_: Any, **__: Any) -> None:
        if self._recorder:
            self._recorder.flush()

    def on_train_end(self, *_: Any) -> None:
        self._close(None)

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._close(type(exception))

    def _close(self, error: type[BaseException] | None) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder:
            recorder.close(status_after(error))


def _recipe(trainer: pl.Trainer, module: pl.LightningModule) -> dict[str, Any]:
    """The numbers that the module and its optimiser were made with. Strings are often paths."""
    recipe: dict[str, Any] = {"accumulate_grad_batches": trainer.accumulate_grad_batches}
    recipe["batch_size"] = getattr(trainer.train_dataloader, "batch_size", None)
    recipe |= {"gradient_clip_val": trainer.gradient_clip_val, **module.hparams}
    named = {}
    for optimizer in trainer.optimizers[:1]:
        recipe, named = optimizer.defaults | recipe, {"optimizer": type(optimizer).__name__}
    numbers = {k: v for k, v in recipe.items() if type(v) in (int, float, bool)}
    return named | {k: v for k, v in numbers.items() if "seed" not in k.lower()}


def _planned_steps(trainer: pl.Trainer) -> int | None:
    """Reading Lightning's `estimated_stepping_batches` would drop a resumed loader's state."""
    limits = [trainer.max_steps] if trainer.max_steps >= 0 else []
    epochs, batches = trainer.max_epochs or -1, trainer.num_training_batches
    if epochs > 0 and isfinite(batches):
        limits.append(epochs * ceil(batches / trainer.accumulate_grad_batches))
    return min(limits, default=None)
