"""Where a run stands, and the learning rate that follows from that."""

from dataclasses import dataclass
from typing import Any, Self

from lm_dynamics.training.settings import OptimizerSettings


@dataclass
class Progress:
    """Saved in last.ckpt. Nothing here depends on the clock."""

    max_steps: int
    precision: str  # as chosen at the start: never `auto`
    step: int = 0  # updates done
    phase: int = 1  # one more each time that the run is extended
    phase_start: int = 0
    cuts: int = 0
    cut_step: int | None = None
    valid_loss: float | None = None  # the latest
    best_loss: float | None = None  # of all validations: that of best.ckpt
    best_step: int | None = None
    plateau_loss: float | None = None  # the lowest of those at the fixed interval

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Self:
        if "plateau_loss" in saved:
            return cls(**saved)
        # In a checkpoint without it, only validations at the fixed interval count as best.
        progress = cls(**saved, plateau_loss=saved["best_loss"])
        if progress.step == progress.max_steps and progress.valid_loss is not None:
            progress.note_validation(progress.valid_loss)
        return progress

    def note_validation(self, loss: float) -> None:
        self.valid_loss = loss
        if self.best_loss is None or loss < self.best_loss:
            self.best_loss, self.best_step = loss, self.step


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
