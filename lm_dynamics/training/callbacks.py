"""What a run does between its steps: snapshots, probes, checkpoints and showing its progress."""

import io
import math
import pickle
from collections.abc import Collection
from dataclasses import asdict
from time import monotonic, perf_counter
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities.exceptions import SIGTERMException

from lm_dynamics.core.errors import SettingError, warn
from lm_dynamics.core.metrics import TRAINING_METRICS, Row
from lm_dynamics.core.progress import progress_bar
from lm_dynamics.core.tables import plain
from lm_dynamics.training.module import LanguageModelling
from lm_dynamics.training.perplexity import loss_measures, split_loss
from lm_dynamics.training.signals import StopRequest


class BetweenSteps(pl.Callback):
    """Completes each step with its snapshot and last.ckpt. Every process takes part.

    It is the first callback, and acts as the next step begins or training ends. By then the step's
    validation and all other callbacks have run, so last.ckpt never holds a step that is half done.
    """

    def __init__(
        self,
        module: LanguageModelling,
        probe_steps: Collection[int],
        stop: StopRequest,
        saved_state: dict[str, Any] | None,
        init_ids: NDArray[np.integer] | None,
    ) -> None:
        self.module, self.progress, self.record = module, module.progress, module.record
        self.probe_steps, self.stop = probe_steps, stop
        self.completed = self.progress.step
        self._saved_state, self._init_ids = saved_state, init_ids
        self._saved_at, self._clock = monotonic(), 0.0

    def complete_step_zero(self) -> None:
        if self.progress.finished or self.module.settings.init:
            self.module.validate_now()
        self._snapshot()
        self._save(None)

    def on_fit_start(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        saved = (self._saved_state or {}).get("callbacks", {})
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if callback.state_key in saved:
                callback.load_state_dict(saved[callback.state_key])

    def on_train_start(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        self.stop.listen()  # Lightning has just installed a handler that exits with status 0
        if saved := self._saved_state:
            self.module.restore(saved["ranks"][trainer.global_rank])
            for name, part in self.module.shared_state().items():
                if name in saved:
                    part.load_state_dict(saved[name])
        self._saved_state, self._clock = None, self._untimed_seconds()
        self.module.begin_step()

    def on_train_epoch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        self._complete_step(trainer)

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self._complete_step(trainer)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if self.progress.finished:
            trainer.should_stop = True  # Lightning then validates once more

    def on_validation_start(self, *_: Any) -> None:
        self._validation_began = perf_counter()

    def on_validation_end(self, *_: Any) -> None:
        if self.record:
            self.record.watch.add("validation", perf_counter() - self._validation_began)

    def on_train_end(self, trainer: pl.Trainer, *_: Any) -> None:
        progress = self.progress
        if self.module.settings.trainer.fast_dev_run:
            progress.stopped = True
            return
        if not progress.finished:
            progress.stopped = True
            warn(f"The run was stopped early, at step {progress.step:,} of {progress.max_steps:,}.")
        if self.module.validated_step != progress.step:
            self.module.validate_now()
        self.completed = -1
        self._complete_step(trainer)

    def _complete_step(self, trainer: pl.Trainer) -> None:
        progress, settings = self.progress, self.module.settings
        if progress.step != trainer.global_step:
            raise SettingError(
                "the optimiser or a callback changed how many batches make one update, so the run "
                "could not be resumed exactly.\n"
                "Leave it out, or use trainer.accumulate_grad_batches."
            )
        if progress.step == self.completed:
            return
        self.completed = progress.step
        if self.record:
            self.record.watch.add("train", self._untimed_seconds() - self._clock)
        self._snapshot()
        stopping, overdue = self._stopping_or_overdue(trainer)
        intervals = (settings.checkpoint.every_n_steps, settings.trainer.validate_every)
        planned = any(every and progress.step % every == 0 for every in intervals)
        if stopping or overdue or planned or progress.finished:
            self._save(self._state(trainer))
        if stopping and not progress.finished:
            raise SIGTERMException  # Lightning's way to leave its loop without a further validation
        self.module.begin_step()

    def _snapshot(self) -> None:
        """At the planned steps and, unless the user chose those, at each cut and at the end."""
        module, progress = self.module, self.progress
        notable = progress.step == progress.cut_step or progress.stopped
        if progress.step in self.probe_steps or (notable and module.settings.probes.steps is None):
            module.check_weights()
            if self.record and self._init_ids is not None:
                with self.record.watch("probes"):
                    loss = split_loss(module.network, self._init_ids)
                module.write(loss_measures("init_corpus", loss, module.settings.model.level))
            if self.record:
                self.record.snapshot(module.model)

    def _stopping_or_overdue(self, trainer: pl.Trainer) -> tuple[bool, bool]:
        """Signals and clocks differ between processes, so they vote, though not at every step."""
        settings = self.module.settings
        stopping = self.stop.signal is not None
        overdue = monotonic() - self._saved_at > 60 * settings.checkpoint.every_minutes
        if trainer.world_size == 1:
            return stopping, overdue
        if self.progress.step % settings.trainer.log_every:
            return False, False
        anyone = trainer.strategy.reduce_boolean_decision
        return anyone(stopping, all=False), anyone(overdue, all=False)

    def _state(self, trainer: pl.Trainer) -> dict[str, Any]:
        """All that the next step depends on besides the weights. Every process must call it."""
        local = self.module.own_state()
        ranks = [local] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(ranks, local)
        state = {name: part.state_dict() for name, part in self.module.shared_state().items()}
        if "scheduler" in state and not _is_plain("the scheduler", state["scheduler"]):
            del state["scheduler"]
        callbacks = {
            callback.state_key: kept
            for callback in trainer.callbacks  # type: ignore[attr-defined]
            if (kept := callback.state_dict()) and _is_plain(callback.state_key, kept)
        }
        return state | {"ranks": ranks, "callbacks": callbacks}

    def _save(self, state: dict[str, Any] | None) -> None:
        self.module.check_weights()
        if self.record:
            self.record.flush()
            resume = {
                "settings": self.module.settings.model_dump(mode="json"),
                "progress": asdict(self.progress),
                "summary": plain(self.record.about.entries()),
                "state": state,
            }
            self.record.save(self.module.model, "last.ckpt", resume)
            self.save_best()
        self._saved_at = monotonic()

    def save_best(self) -> None:
        """Called after last.ckpt is written, so that best.ckpt is never of a later step."""
        if self.record and self.progress.best_step == self.progress.step:
            self.record.save(self.module.model, "best.ckpt")

    def _untimed_seconds(self) -> float:
        """A clock that stands still during validation, probes and the other timed phases."""
        return perf_counter() - sum(self.record.watch.seconds.values() if self.record else ())


def _is_plain(owner: str, state: dict[str, Any]) -> bool:
    """last.ckpt is read without running code, so it can hold only tensors and plain values."""
    file = io.BytesIO()
    try:
        torch.save(state, file)
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        warn(
            f"The state of {owner} holds more than tensors and plain values, so it is not saved. "
            "A resumed run starts it afresh, and may differ from an unbroken one."
        )
        return False
    return True


class StartingWeights(pl.Callback):
    """Placed last, it settles the weights that training starts from, which a callback may set.

    A new run's step 0 holds the weights that its first batch meets. A resumed run gets its saved
    weights back, since they already hold what the callbacks did at the start.
    """

    def __init__(self, between: BetweenSteps, resumed: bool, has_callbacks: bool) -> None:
        self._between, self._network = between, between.module.network
        self.step_zero_is_due = not (resumed or between.module.settings.trainer.fast_dev_run)
        weights = self._network.state_dict() if resumed and has_callbacks else {}
        self._saved = {name: weight.to("cpu", copy=True) for name, weight in weights.items()}

    def on_train_start(self, *_: Any) -> None:
        if self._between.progress.step:
            self._put_back()

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self._put_back()
        if self.step_zero_is_due:
            self.step_zero_is_due = False
            for weight in self._network.state_dict().values() if trainer.world_size > 1 else ():
                dist.broadcast(weight, 0)  # each process's callback may have drawn other weights
            self._between.complete_step_zero()
            if self._between.progress.finished:
                raise SIGTERMException

    def _put_back(self) -> None:
        saved, self._saved = self._saved, {}
        if not all(self._network.state_dict()[name].cpu().equal(x) for name, x in saved.items()):
            self._network.load_state_dict(saved)
            warn(
                "A callback set the weights as the run resumed, and the saved ones were put back. "
                "To train on from changed weights, start a new run with init=."
            )


class FolderLogger(Logger):
    """Adds what the user's callbacks log to metrics.csv, from where the report and W&B get it."""

    name = version = ""

    def __init__(self, between: BetweenSteps, start: StartingWeights) -> None:
        super().__init__()
        self._between, self._start, self._step, self._taken = between, start, -1, set[str]()
        self._rows: list[Row] = []

    @property
    def save_dir(self) -> str | None:
        return str(self._between.record.folder) if self._between.record else None

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """config.yaml holds them."""

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        between = self._between
        # The step under way, so that resuming from the one before removes these rows.
        step = between.progress.step if between.progress.finished else between.completed + 1
        if step != self._step:  # a step of several batches keeps the first value of each name
            self._step, self._taken = step, {*TRAINING_METRICS, "valid_loss", "epoch"}
        self._rows += [Row(k, float(x)) for k, x in metrics.items() if k not in self._taken]
        self._taken |= metrics.keys()
        if not self._start.step_zero_is_due:  # step 0's rows come first
            rows, self._rows = self._rows, []
            if rows and between.record:
                between.record.log(rows, step, step * between.module.streams.tokens_per_step)


class WholeUpdates(pl.Callback):
    """Placed last, it delays a stop that a callback asks for while gradients are accumulating."""

    _waiting = False

    def on_train_batch_end(
        self, trainer: pl.Trainer, _: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        asked = self._waiting or trainer.should_stop
        self._waiting = asked and batch.part < trainer.accumulate_grad_batches - 1
        trainer.should_stop = asked and not self._waiting


class ProgressLine(pl.Callback):
    """A bar in a terminal, and a line now and then in a log file."""

    def __init__(self, module: LanguageModelling) -> None:
        self._module = module
        self._bar: Any = None

    def on_train_start(self, *_: Any) -> None:
        progress = self._module.progress
        self._bar = progress_bar(progress.max_steps, "Training", initial=progress.step, unit="step")

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        module, parts = self._module, []
        if module.latest_loss is not None:
            parts.append(f"loss {module.latest_loss:.2f}")
        if (loss := module.progress.valid_loss) is not None:
            by_character = module.settings.model.level == "char"
            bits, perplexity = f"bpc {loss / math.log(2):.3f}", f"ppl {math.exp(loss):.1f}"
            parts.append(f"valid {bits if by_character else perplexity}")
        self._bar.set_postfix_str(", ".join(parts), refresh=False)
        self._bar.update(module.progress.step - self._bar.n)

    def on_train_end(self, *_: Any) -> None:
        self.on_train_batch_end()
        self.on_exception()

    def on_exception(self, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.close()
