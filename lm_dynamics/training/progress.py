"""Where a run stands, and the learning rate that follows from that."""

from dataclasses import dataclass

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
    best_loss: float | None = None
    best_step: int | None = None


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
