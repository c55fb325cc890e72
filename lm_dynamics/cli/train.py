"""The training command."""

import logging
import os
import shlex
import signal
import subprocess
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from lm_dynamics.cli.jobs import Command
from lm_dynamics.cli.resuming import read_with_saved
from lm_dynamics.cli.terminal import Stopped, print_summary, program, speaks
from lm_dynamics.errors import LMDynamicsError, StorageError, TrainingError, collected_warnings
from lm_dynamics.report.settings import LoggerSettings
from lm_dynamics.training.settings import TrainSettings
from lm_dynamics.training.signals import REQUEUE

if TYPE_CHECKING:
    from lm_dynamics.training.record import RunRecord
    from lm_dynamics.training.run import TrainingRun

log = logging.getLogger(__name__)


class TrainCommandSettings(TrainSettings):
    logger: LoggerSettings = LoggerSettings()


def _train(settings: TrainCommandSettings, command: str) -> None:
    from lm_dynamics.cli.tuning import end_with_parent, tune_process
    from lm_dynamics.training.run import TrainingRun

    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    tune_process()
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
    from lm_dynamics.api.results import Results
    from lm_dynamics.cli.progress_bar import ProgressBar
    from lm_dynamics.report.wandb_log import WandbLog
    from lm_dynamics.report.writing import write_report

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
