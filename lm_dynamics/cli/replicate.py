"""The replication command: run a study's jobs, remember which are done, and judge the claims."""

import logging
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import joblib
import pandas as pd

from lm_dynamics.claims.catalogue import run_statistics
from lm_dynamics.cli.jobs import Command
from lm_dynamics.cli.study import Job, Stage, StudySettings, plan_jobs
from lm_dynamics.errors import LMDynamicsError, SettingError
from lm_dynamics.report.page import flattened
from lm_dynamics.report.writing import write_comparison
from lm_dynamics.store.downloads import resolve
from lm_dynamics.store.folders import Claim
from lm_dynamics.store.results import Results
from lm_dynamics.store.tables import read_table, read_tables, write_table

log = logging.getLogger(__name__)

_LEDGER = "study.json"
_POLL_SECONDS = 0.2
_LOG_LINES = 4


class Study:
    """Its ledger holds the settings of each stage that has finished, by the stage's folder."""

    def __init__(self, out: Path, jobs: list[Job], side_by_side: int) -> None:
        self.out, self.jobs, self.side_by_side = out, jobs, side_by_side
        self.done = read_table(out / _LEDGER) if (out / _LEDGER).exists() else {}
        for stage in (stage for job in jobs for stage in job.stages):
            self._refuse_if_changed(stage)
        write_table(out / _LEDGER, self.done)

    def _refuse_if_changed(self, stage: Stage) -> None:
        if not stage.folder.exists():
            return
        now = flattened(stage.values)
        was = flattened(self.done.get(stage.folder.name, stage.values))
        if keys := sorted(key for key in now | was if now.get(key) != was.get(key)):
            raise SettingError(
                f"{stage.folder} was made with {keys[0]}={was.get(keys[0])}, and this study has "
                f"{now.get(keys[0])}.\nRepeat the first command, or choose another out=."
            )

    def run(self) -> list[str]:
        """What failed. Nothing starts after a failure, as the next job would likely fail alike."""
        waiting = list(self.jobs)
        failures: list[str] = []
        running: list[tuple[Job, Stage, subprocess.Popen[bytes]]] = []
        try:
            while running or (waiting and not failures):
                while waiting and not failures and len(running) < self.side_by_side:
                    if stage := self._next_stage(job := waiting.pop(0)):
                        running.append((job, stage, self._start(job, stage)))
                    elif not self._statistics(job).exists():
                        self._finish(job)
                time.sleep(_POLL_SECONDS)
                for entry in [entry for entry in running if entry[2].poll() is not None]:
                    running.remove(entry)
                    job, stage, process = entry
                    if process.returncode:
                        failures.append(self._failure(stage, process.returncode))
                    else:
                        self.done[stage.folder.name] = stage.values
                        write_table(self.out / _LEDGER, self.done)
                        waiting.insert(0, job)
        finally:
            for _, _, process in running:
                process.terminate()  # a training run saves first
            for _, _, process in running:
                process.wait()
        return failures

    def _next_stage(self, job: Job) -> Stage | None:
        left = (s for s in job.stages if s.folder.name not in self.done or not s.folder.exists())
        return next(left, None)

    def _start(self, job: Job, stage: Stage) -> subprocess.Popen[bytes]:
        for outdated in job.stages[job.stages.index(stage) :]:
            self.done.pop(outdated.folder.name, None)
        write_table(self.out / _LEDGER, self.done)
        self._statistics(job).unlink(missing_ok=True)
        log.info("%s: %s", stage.folder.name, "training" if stage.command == "train" else "mapping")
        if stage.command == "analyze" and stage.folder.exists():
            shutil.rmtree(stage.folder)  # of other weights, or cut off while it was writing
        # train.py lies beside replicate.py, and lm-train beside lm-replicate.
        script = Path(sys.argv[0])
        script = script.with_name(script.name.replace("replicate", stage.command))
        threads = {"OMP_NUM_THREADS": str(max(1, joblib.cpu_count() // self.side_by_side))}
        self._log(stage).parent.mkdir(exist_ok=True)
        with self._log(stage).open("ab") as file:
            return subprocess.Popen(
                [sys.executable, script, *stage.arguments],
                stdout=file,
                stderr=file,
                env=threads | os.environ,
            )

    def _log(self, stage: Stage) -> Path:
        return self.out / "logs" / f"{stage.folder.name}.log"

    def _statistics(self, job: Job) -> Path:
        return self.out / "statistics" / f"{job.name}.csv"

    def _failure(self, stage: Stage, status: int) -> str:
        last = self._log(stage).read_text("utf-8", "replace").splitlines()[-_LOG_LINES:]
        return "\n".join(
            [
                f"{stage.folder.name} ended with status {status}. {self._log(stage)} ends:",
                *(f"  {line}" for line in last),
                "Once that is cured, the same command goes on from here. To train it with other "
                "settings, delete its folder first.",
            ]
        )

    def _finish(self, job: Job) -> None:
        tables = [run_statistics(Results(read_tables(stage.folder))) for stage in job.stages]
        write_table(self._statistics(job), pd.concat(tables))
        finished = sum(self._statistics(each).exists() for each in self.jobs)
        log.info("%s is done (%d of %d)", job.name, finished, len(self.jobs))

    def report(self) -> None:
        """Of the jobs that have finished."""
        finished = [job for job in self.jobs if not self._next_stage(job)]
        models = {s.folder: job.model for job in finished if not job.is_variant for s in job.stages}
        if models:
            print(f"Claims: {write_comparison(list(models), self.out / 'report', models)}")
        if any(job.is_variant for job in finished):
            shown = [job for job in finished if job.is_variant or job.model == finished[0].model]
            runs = {job.stages[0].folder: job.model for job in shown}
            print(f"Variants: {write_comparison(list(runs), self.out / 'variants', runs)}")


def _replicate(settings: StudySettings, _command: str) -> None:
    out = Path(settings.out).expanduser()
    jobs = plan_jobs(settings, out)
    if not all(job.is_variant for job in jobs):
        _refuse_if_missing(settings.text)
    claim = Claim(out, reuse=(out / _LEDGER).exists())
    try:
        study = Study(out, jobs, settings.jobs)
        failures = study.run()
        study.report()
    finally:
        claim.release()
    if failures:
        raise LMDynamicsError(failures[0])


def _refuse_if_missing(text: str) -> None:
    """It is first read after a model has trained, which is too late to learn of a typing slip."""
    if not resolve(text, "text").exists():
        raise SettingError(f"text={text} does not exist.\nName a file or a folder of text.")


REPLICATE = Command("replicate", StudySettings, _replicate)
