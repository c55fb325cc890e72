"""What happens between steps, in this order. Every process takes part; only one has a record."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import asdict
from time import monotonic, perf_counter
from typing import Any

import numpy as np
import pytorch_lightning as pl
from numpy.typing import NDArray

from lm_dynamics.store.metrics import Row
from lm_dynamics.store.tables import plain
from lm_dynamics.training.module import LanguageModelling
from lm_dynamics.training.optimizers import rate_share
from lm_dynamics.training.perplexity import loss_measures, split_loss
from lm_dynamics.training.record import RunRecord
from lm_dynamics.training.signals import StopRequest


class StepCallback(pl.Callback, ABC):
    def __init__(self, module: LanguageModelling, record: RunRecord | None) -> None:
        self.module, self.progress, self.record = module, module.progress, record

    @abstractmethod
    def after_step(self) -> None:
        """Called after every update, and once before the first, when `progress.step` is 0."""

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.after_step()

    def _every(self, steps: int | None) -> bool:
        return steps is not None and self.progress.step > 0 and self.progress.step % steps == 0

    @property
    def _at_end(self) -> bool:
        return self.progress.step == self.progress.max_steps

    def _write(self, values: dict[str, float]) -> None:
        if self.record:
            rows = [Row(metric, value) for metric, value in values.items()]
            self.record.log(rows, self.progress.step, self.module.tokens)


class LossLog(StepCallback):
    """The mean loss since the last row. Reading it waits for a GPU, so not every step does."""

    latest: float | None = None

    def after_step(self) -> None:
        if self.progress.phase > 1 and self.progress.step == self.progress.phase_start + 1:
            self._write({"phase": self.progress.phase})
        due = self._every(self.module.settings.trainer.log_every) or self._at_end
        if due and self.progress.step > 0:
            self.latest = self.module.check_loss(float(self.module.recent_loss.compute()))
            self.module.recent_loss.reset()
            self._write({"train_loss": self.latest, "learning_rate": self.module.rate})


class Validation(StepCallback):
    """Any validation can give best.ckpt, but only those at the fixed interval cut the rate.

    The one at the last step must not, or an extended run would differ from an unbroken one.
    """

    def __init__(
        self, module: LanguageModelling, record: RunRecord | None, ids: NDArray[np.integer]
    ) -> None:
        super().__init__(module, record)
        self.ids = ids

    def after_step(self) -> None:
        module, progress, optimizer = self.module, self.progress, self.module.settings.optimizer
        regular = self._every(module.settings.trainer.validate_every)
        if not (regular or self._at_end):
            return
        module.check_weights()
        start = perf_counter()
        loss = module.check_loss(split_loss(module.network, self.ids, True))
        progress.note_validation(loss)
        self._write(loss_measures("valid", loss, module.settings.model.level))
        if self.record:
            self.record.watch.add("validation", perf_counter() - start)
        if not regular:
            return
        if progress.plateau_loss is None or loss < progress.plateau_loss:
            progress.plateau_loss = loss
        elif optimizer.schedule == "plateau":
            progress.cuts, progress.cut_step = progress.cuts + 1, progress.step
            self._write(
                {"rate_cut": module.settings.learning_rate * rate_share(optimizer, progress)}
            )


class Probing(StepCallback):
    """A snapshot and the probes, at the planned steps and at each cut of the rate."""

    def __init__(
        self, module: LanguageModelling, record: RunRecord | None, steps: Collection[int]
    ) -> None:
        super().__init__(module, record)
        self.steps = steps

    def after_step(self) -> None:
        at_cut = self.progress.step == self.progress.cut_step
        if self.progress.step in self.steps or (
            at_cut and self.module.settings.probes.steps is None
        ):
            self.module.check_weights()
            if self.record:
                self.record.snapshot(self.module.model)


class Saving(StepCallback):
    """last.ckpt and best.ckpt. It comes last, so last.ckpt stands for a step that is all done."""

    def __init__(
        self, module: LanguageModelling, record: RunRecord | None, stop: StopRequest
    ) -> None:
        super().__init__(module, record)
        self.stop = stop
        self._saved_at = monotonic()

    def on_train_start(self, *_: Any) -> None:
        self.stop.listen()  # again: Lightning has just put in a handler that exits with status 0

    def after_step(self) -> None:
        settings = self.module.settings
        stopping, overdue = self._agreed()
        planned = self._every(settings.checkpoint.every_n_steps) or self._at_end
        validated = self._every(settings.trainer.validate_every)
        if stopping or overdue or planned or validated or self.progress.step == 0:
            self.save()
        if stopping:
            self.module.trainer.should_stop = True

    def _agreed(self) -> tuple[bool, bool]:
        """Whether to stop, and whether a save is overdue: signals and clocks differ by process."""
        settings = self.module.settings
        if self.progress.step == 0:
            return False, False
        stopping = self.stop.signal is not None
        overdue = monotonic() - self._saved_at > 60 * settings.checkpoint.every_minutes
        if settings.trainer.world_size == 1:
            return stopping, overdue
        if not self._every(settings.trainer.log_every):
            return False, False
        anyone = self.module.trainer.strategy.reduce_boolean_decision
        return anyone(stopping, all=False), anyone(overdue, all=False)

    def save(self) -> None:
        self.module.check_weights()
        state = self.module.resumable_state()
        if self.record:
            self.record.flush()
            resume = {
                "settings": self.module.settings.model_dump(mode="json", exclude={"logger"}),
                "progress": asdict(self.progress),
                "summary": plain(self.record.summary),
                "state": state,
            }
            self.record.save(self.module.model, "last.ckpt", resume)
            self.save_best()
        self._saved_at = monotonic()

    def save_best(self) -> None:
        """After last.ckpt, so never ahead of it."""
        if self.record and self.progress.best_step == self.progress.step:
            self.record.save(self.module.model, "best.ckpt")


class TrainingClock(pl.Callback):
    """`seconds.train`: the loop's time, less what the other phases took within it."""

    def __init__(self, record: RunRecord) -> None:
        self.watch = record.watch
        self._untimed = 0.0

    def on_train_start(self, *_: Any) -> None:
        self._untimed = perf_counter() - sum(self.watch.seconds.values())

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.watch.add("train", perf_counter() - sum(self.watch.seconds.values()) - self._untimed)
