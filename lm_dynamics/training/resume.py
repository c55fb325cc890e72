"""Where a run stands, how last.ckpt restores that, and whether a command continues the same run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_dynamics.checkpoints import native
from lm_dynamics.core.errors import CheckpointError, SettingError
from lm_dynamics.core.folders import refuse_if_used
from lm_dynamics.core.outputs import SUMMARY
from lm_dynamics.core.settings import flattened
from lm_dynamics.core.summary import About
from lm_dynamics.core.tables import read_about
from lm_dynamics.core.upgrade import upgrade
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.training.settings import TrainSettings, may_change, relocated


@dataclass
class Progress:
    """Where a run stands. It is saved in last.ckpt."""

    max_steps: int
    precision: str  # the one chosen at the start, so never `auto`
    step: int = 0  # updates done
    phase: int = 1  # one more each time that the run is extended
    phase_start: int = 0
    cuts: int = 0
    cut_step: int | None = None
    valid_loss: float | None = None  # the latest
    best_loss: float | None = None  # the lowest of all validations, which is that of best.ckpt
    best_step: int | None = None
    plateau_loss: float | None = None  # the lowest of those at the fixed interval
    stopped: bool = False  # by a callback, before `max_steps`

    @property
    def finished(self) -> bool:
        return self.stopped or self.step == self.max_steps

    def note_validation(self, loss: float) -> None:
        self.valid_loss = loss
        if self.best_loss is None or loss < self.best_loss:
            self.best_loss, self.best_step = loss, self.step


@dataclass(frozen=True)
class SavedRun:
    model: LanguageModel
    values: dict[str, Any]  # the settings, as config.yaml holds them
    progress: Progress
    summary: dict[str, Any]
    state: dict[str, Any] | None

    @property
    def settings(self) -> TrainSettings:
        return TrainSettings(**{k: v for k, v in self.values.items() if k != "logger"})

    def check_continued_by(self, settings: TrainSettings, data_hash: str) -> None:
        """`settings` must have its defaults resolved, as the saved ones have."""
        before, now = (
            flattened(s.model_dump(mode="json"), empty=False) for s in (self.settings, settings)
        )
        folder = About.of(self.summary).working_folder
        differences = [
            f"{key} was {was} and is now {now.get(key)}"
            for key, was in (dict.fromkeys(now) | before).items()
            if now.get(key) not in (was, relocated(key, was, folder)) and not may_change(key)
        ]
        asked, used = settings.trainer.precision, self.progress.precision
        if asked not in ("auto", used, self.settings.trainer.precision):
            differences.append(f"trainer.precision was {used} and is now {asked}")
        if data_hash != self.model.origin.data_hash:
            was, text = (s.data.path or "the sample corpus" for s in (self.settings, settings))
            if not any(difference.startswith("data.") for difference in differences):
                differences = [f"the data in {text} is not what the run read from {was}"]
        if differences:
            raise SettingError(
                f"{settings.out} cannot be resumed: {'; '.join(differences)}.\n"
                "Leave out the overrides that differ, so that the run keeps its own settings, or "
                "choose another out=."
            )


def saved_run(folder: Path) -> SavedRun | None:
    """None if the run in `folder` has yet to begin."""
    path = folder / "checkpoints" / "last.ckpt"
    if not path.exists():
        _check_never_began(folder)
        return None
    try:
        content = native.read(path)
    except Exception as error:  # damage shows as almost any kind
        raise CheckpointError(
            f"{path} is damaged, so the run cannot be resumed.\nRestore it, or choose another out=."
        ) from error
    model, saved = native.opened(content, path)
    if saved is None:
        raise CheckpointError(
            f"{path} holds no optimiser state, so the run cannot be resumed.\nChoose another out=."
        )
    progress = Progress(**saved["progress"])
    summary = upgrade({SUMMARY.file: saved["summary"]})[SUMMARY.file]
    return SavedRun(model, saved["settings"], progress, summary, saved["state"])


def extend(progress: Progress, max_steps: int) -> bool:
    """Whether the run is lengthened. It then begins a new phase, with a schedule of its own."""
    if max_steps < progress.max_steps:
        raise SettingError(
            f"this run is planned for {progress.max_steps:,} steps, and cannot be shortened to "
            f"{max_steps:,}.\nResume with trainer.max_steps={progress.max_steps} or more."
        )
    if longer := max_steps > progress.max_steps:
        if progress.step > progress.phase_start:  # a phase of no steps is simply replaced
            progress.phase += 1
        progress.max_steps, progress.phase_start, progress.stopped = max_steps, progress.step, False
    return longer


def _check_never_began(folder: Path) -> None:
    """Refuse a folder that has left step 0, since starting afresh would remove its rows."""
    trained = {path.name for path in folder.glob("checkpoints/*.ckpt")} - {"step-000000.ckpt"}
    if trained or not read_about(folder).resumable:
        refuse_if_used(folder, ": there is no checkpoints/last.ckpt to resume from")
