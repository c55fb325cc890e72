"""The commands that write a folder, and how a cluster runs a training again after a time limit."""

import logging
import os
import shlex
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from lm_dynamics.api.settings import AnalyzeCommandSettings, TrainCommandSettings, resumed_settings
from lm_dynamics.cli.jobs import Command
from lm_dynamics.cli.process import importing, program, speed_up_process
from lm_dynamics.core.errors import TrainingError
from lm_dynamics.report.wandb_log import WandbLog
from lm_dynamics.training.signals import (
    REQUEUE,
    SUBMITIT_REQUEUE,
    Stopped,
    local_rank,
    under_submitit,
)

if TYPE_CHECKING:
    from lm_dynamics.training.run import TrainingRun

log = logging.getLogger(__name__)

_HEADLINES = 6


def _analyze(settings: AnalyzeCommandSettings, command: str) -> float | None:
    with importing():
        from lm_dynamics.api.analysis import run_analysis
        from lm_dynamics.api.results import REPORTED

    speed_up_process()
    results = run_analysis(settings, command)
    folder, about = results.folder, results.about
    assert folder and about.run_id
    identity = "analysis", about.run_id, about.training_run_id or about.run_id
    WandbLog(settings.logger, folder, results.config, *identity, REPORTED).finish()
    _print_summary(results.findings(), folder / "report.html")
    return about.model.perplexity if about.model else None


def _train(settings: TrainCommandSettings, command: str) -> float | None:
    with importing():
        from lm_dynamics.api.results import Results
        from lm_dynamics.api.training import run_training

    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for name in ("profilers", "callbacks"):  # these speak only when the user has named them
        logging.getLogger(f"pytorch_lightning.{name}").setLevel(logging.INFO)
    speed_up_process()
    if under_submitit():
        settings = _resuming_if_requeued(settings)
    if local_rank():
        # The first process fails alike, and says why. Were this one to exit with an error, the
        # launcher would kill that one before it had written its report.
        with suppress(TrainingError):
            run_training(settings, command)
        return None
    run = run_training(settings, command)
    if run.record:
        folder = run.record.folder
        _print_summary(Results.read(folder).findings(), folder / "report.html")
        _exit_if_signalled(run, settings.resume)
    elif run.is_first:
        print(f"The check passed, at step {run.progress.step:,}. Nothing was written.")
    return run.about.best.valid_perplexity if run.about.best else None


def _print_summary(findings: Sequence[str], report: Path) -> None:
    print()
    for sentence in findings[:_HEADLINES]:
        print(f"- {sentence}")
    print(f"\nReport: {report}", flush=True)


def _exit_if_signalled(run: "TrainingRun", resumes: bool) -> None:
    number = run.stop.signal or signal.SIGTERM
    if not run.finished:
        cure = f"To go on: {program('train')} out={shlex.quote(str(run.folder))} resume=true"
        if number == SUBMITIT_REQUEUE:
            log.info("Step %s is saved.", f"{run.progress.step:,}")
            signal.raise_signal(number)  # submitit's own handler is back, and requeues the job
        if number == REQUEUE and "SLURM_JOB_ID" in os.environ:
            cure = f"{_requeue(resumes)}\n{cure}"
        raise Stopped(number, f"Step {run.progress.step:,} is saved.\n{cure}")
    if run.stop.signal and number != SUBMITIT_REQUEUE:
        raise Stopped(number, "It was at its last step, so the run is complete.")


def _requeue(resumes: bool) -> str:
    """Ask SLURM to run this job again, and say how that went."""
    if not resumes:
        return "The job is not requeued, since its command lacks resume=true."
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # one task's own id also stands for the whole array
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    # Requeueing ends the job with SIGTERM, which would cut off the message.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        return f"Job {job} could not be requeued: {error}"
    return f"Job {job} is requeued."


def _resuming_if_requeued(settings: TrainCommandSettings) -> TrainCommandSettings:
    """submitit repeats a job with the same arguments, so each process notes which job it is."""
    import submitit

    job = submitit.JobEnvironment()
    note = job.paths.folder / f"{job.job_id}_{job.global_rank}_began"
    if note.exists():
        return settings.model_copy(update={"resume": True})
    note.touch()
    return settings


ANALYZE = Command("analyze", AnalyzeCommandSettings, _analyze)
TRAIN = Command("train", TrainCommandSettings, _train, resumed_settings)
