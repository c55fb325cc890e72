"""The training command, and the settings that it takes from a run that it resumes."""

import json
import logging
import os
import shlex
import signal
import subprocess
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm_dynamics.cli.jobs import Command
from lm_dynamics.cli.overrides import Grammar, read_overrides
from lm_dynamics.cli.process import (
    Stopped,
    end_with_parent,
    print_summary,
    program,
    speaks,
    speed_up_process,
)
from lm_dynamics.errors import (
    LMDynamicsError,
    SettingError,
    StorageError,
    TrainingError,
    collected_warnings,
)
from lm_dynamics.report.wandb_log import LoggerSettings
from lm_dynamics.training.settings import TrainSettings, flat, may_change
from lm_dynamics.training.signals import REQUEUE

log = logging.getLogger(__name__)


def read_with_saved(grammar: Grammar, overrides: Sequence[str]) -> dict[str, Any]:
    """`read_overrides`, laid over the config.yaml of the run that is resumed."""
    given = read_overrides(grammar, overrides)
    asked = TrainSettings(**{key: given[key] for key in ("out", "resume") if key in given})
    folder = Path(asked.out or "").expanduser()
    if not (asked.resume and (saved := _saved_settings(folder))):
        return given
    named = dict(flat(given))
    for key in _decided_by_presets(grammar, overrides):
        saved.pop(key, None)
    if "trainer.max_epochs" in named:  # the saved number of steps would win over it
        saved.pop("trainer.max_steps", None)
    if not (folder / "checkpoints" / "last.ckpt").exists():
        # Nothing is trained yet, so another run may take the folder, and then inherits nothing.
        changed = {key for key, value in named.items() if saved.get(key) != value}
        if "data.path" in changed or not all(map(may_change, changed)):
            return given
    if (custom := saved.pop("probes.custom", None)) and "probes.custom" not in named:
        # A run folder may come from anyone, so it never chooses code to run.
        raise SettingError(
            f"the run in {folder} has probes of its own, which are code and are run only if you "
            f"name them.\nIf you trust them, add {shlex.quote(f'probes.custom={_typed(custom)}')}"
        )
    for key, value in saved.items():
        group, _, name = key.rpartition(".")
        within = given.setdefault(group, {}) if group else given
        if isinstance(within, dict):
            within.setdefault(name, value)
    return given


def _saved_settings(folder: Path) -> dict[str, Any]:
    """Empty unless the training command wrote the folder."""
    from lm_dynamics.store.tables import read_table  # here, since it loads pandas

    path = folder / "config.yaml"
    config = read_table(path) if path.is_file() else None
    return dict(flat(config)) if isinstance(config, dict) and "trainer" in config else {}


def _decided_by_presets(grammar: Grammar, overrides: Sequence[str]) -> set[str]:
    """The settings that tell a named preset from the others of its group.

    `optimizer=classic` sets nothing, as it holds the defaults, and yet it asks for SGD.
    """
    groups = {each.partition("=")[0].lstrip("+") for each in overrides} - {"experiment"}
    return {
        key
        for group in groups
        for choice in grammar.choices(group)
        for key, _ in flat(read_overrides(grammar, [f"{group}={choice}"]))
    }


def _typed(value: Any) -> str:
    """As Hydra's grammar has it, which is JSON without quotes around the keys."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_typed(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_typed, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


if TYPE_CHECKING:
    from lm_dynamics.training.record import RunRecord
    from lm_dynamics.training.run import TrainingRun


class TrainCommandSettings(TrainSettings):
    logger: LoggerSettings = LoggerSettings()


def _train(settings: TrainCommandSettings, command: str) -> None:
    from lm_dynamics.training.run import TrainingRun

    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    speed_up_process()
    if not speaks():
        end_with_parent()
    with closing(TrainingRun(settings, command)) as run:
        if run.record:
            _fit_and_report(run, run.record, settings.logger)
        else:
            # The first process fails alike, and says why. Were this one to exit with an error,
            # Lightning would kill that one before it had written its report.
            with suppress(TrainingError):
                run.fit()
    if run.record and not run.finished:
        number, folder = run.stop.signal or signal.SIGTERM, shlex.quote(str(run.record.folder))
        cure = f"To go on: {program()} out={folder} resume=true"
        if number == REQUEUE and "SLURM_JOB_ID" in os.environ:
            cure = f"{_requeue(settings)}\n{cure}"
        raise Stopped(number, f"Step {run.progress.step:,} is saved.\n{cure}")
    if run.record and run.stop.signal:
        raise Stopped(run.stop.signal, "It was at its last step, so the run is complete.")


def _requeue(settings: TrainSettings) -> str:
    """Ask SLURM to run this job again, and say how that went."""
    if not settings.resume:
        return "The job is not requeued, since its command lacks resume=true."
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # one task's own id also stands for the whole array
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        return f"Job {job} could not be requeued: {error}"
    return f"Job {job} is requeued."


def _fit_and_report(run: "TrainingRun", record: "RunRecord", logger: LoggerSettings) -> None:
    from lm_dynamics.cli.progress_bar import ProgressBar
    from lm_dynamics.report.wandb_log import WandbLog
    from lm_dynamics.report.writing import write_report
    from lm_dynamics.store.results import Results

    about, run_id = record.summary["architecture"], record.summary["run_id"]
    verb = f"Resuming at step {run.progress.step:,}:" if run.progress.step else "Training"
    log.info("%s %s, in %s", verb, about, record.folder)
    config = run.module.settings.model_dump(mode="json")
    with collected_warnings(record.warnings):
        record.mirror = wandb = WandbLog(logger, record.folder, config, "training", run_id, run_id)
        try:
            try:
                run.fit([ProgressBar(run)])
            except LMDynamicsError:
                with suppress(StorageError):  # the error that stopped the run is the one to tell
                    write_report(record.folder)
                raise
            print_summary(Results.read(record.folder).findings(), write_report(record.folder))
        finally:
            wandb.finish(exit_code=int(record.summary["status"] != "finished"))


TRAIN = Command("train", TrainCommandSettings, _train, read_with_saved)
