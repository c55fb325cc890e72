"""Training's progress: a bar in a terminal, and a line now and then in a log file."""

import logging
from datetime import timedelta
from time import monotonic
from typing import Any

import pytorch_lightning as pl
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from lm_dynamics.training.perplexity import loss_measures
from lm_dynamics.training.run import TrainingRun

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


class ProgressBar(pl.Callback):
    def __init__(self, run: TrainingRun) -> None:
        self._run, self._first_step = run, run.progress.step
        console = Console(stderr=True)
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}"),
            console=console,
            disable=not console.is_terminal,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", total=run.progress.max_steps)
        self._began = self._printed = monotonic()
        self._probing_before = 0.0

    def on_train_start(self, *_: Any) -> None:
        self._began, self._probing_before = monotonic(), self._probing_seconds()
        if not self._bar.disable:
            self._bar.start()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if not self._bar.disable:
            self._bar.update(
                self._task, completed=self._run.progress.step, description=self._line()
            )
        elif monotonic() - self._printed > _SECONDS_BETWEEN_LINES or self._run.finished:
            self._printed = monotonic()
            log.info(self._line())

    def on_train_end(self, *_: Any) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self.on_train_end()

    def _line(self) -> str:
        progress = self._run.progress
        parts = [f"step {progress.step:,}/{progress.max_steps:,}"]
        if (loss := self._run.loss_log.latest) is not None:
            parts.append(f"loss {loss:.2f}")
        if progress.valid_loss is not None:
            measures = loss_measures("valid", progress.valid_loss, "char")
            if self._run.module.settings.model.level == "char":
                parts.append(f"valid bpc {measures['valid_bits_per_character']:.3f}")
            else:
                parts.append(f"valid ppl {measures['valid_perplexity']:.1f}")
        return "  ".join([*parts, f"{timedelta(seconds=round(self._seconds_left()))} left"])

    def _seconds_left(self) -> float:
        """Probes crowd the start of a run, so they are counted apart from the steps."""
        progress, planned = self._run.progress, self._run.probe_steps
        probing = self._probing_seconds() - self._probing_before
        done = sum(self._first_step < step <= progress.step for step in planned)
        to_come = sum(step > progress.step for step in planned)
        per_step = (monotonic() - self._began - probing) / (progress.step - self._first_step)
        return per_step * (progress.max_steps - progress.step) + probing / max(done, 1) * to_come

    def _probing_seconds(self) -> float:
        return self._run.record.watch.seconds.get("probes", 0.0) if self._run.record else 0.0
