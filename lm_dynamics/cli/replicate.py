"""The replication command: train and analyse several models and seeds, and judge the claims."""

import logging
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from itertools import groupby
from math import inf
from pathlib import Path

import joblib
import pandas as pd

from lm_dynamics.api.results import Results
from lm_dynamics.cli.jobs import Command
from lm_dynamics.cli.replicate_plan import (
    PLAN,
    Call,
    Replicate,
    ReplicateSettings,
    plan_grid,
    plan_jobs,
    study_name,
)
from lm_dynamics.core.downloads import Kind, resolve
from lm_dynamics.core.errors import LMDynamicsError, SettingError
from lm_dynamics.core.folders import FolderLock
from lm_dynamics.core.settings import flattened
from lm_dynamics.core.tables import plain, read_about, read_table, write_table
from lm_dynamics.core.upgrade import upgrade_call
from lm_dynamics.study.designs import (
    chosen_rate,
)
from lm_dynamics.study.page import write_comparison
from lm_dynamics.study.verdicts import run_statistics

log = logging.getLogger(__name__)

_LEDGER = "study.json"
_LOG_LINES = 4


class Replication:
    """Runs the jobs. study.json records the settings of each finished call, by its folder."""

    def __init__(self, out: Path, jobs: list[Replicate], side_by_side: int) -> None:
        self.out, self.jobs, self.side_by_side = out, jobs, side_by_side
        self.done = read_table(out / _LEDGER) if (out / _LEDGER).exists() else {}
        for call in (call for job in jobs for call in job.calls):
            self._refuse_if_changed(call)
        write_table(out / _LEDGER, self.done)
        self._lock, self._stopped = threading.Lock(), False
        self._processes: list[subprocess.Popen[bytes]] = []

    def _refuse_if_changed(self, call: Call) -> None:
        if not call.folder.exists():
            return
        now = flattened(call.values)
        was = upgrade_call(flattened(self.done.get(call.folder.name, call.values)), now)
        if keys := sorted(key for key in now | was if now.get(key) != was.get(key)):
            raise SettingError(
                f"{call.folder} was made with {keys[0]}={was.get(keys[0])}, and this replication "
                f"has {now.get(keys[0])}.\nRepeat the first command, or choose another out=."
            )

    def run(self, only: list[str] | None = None) -> list[str]:
        """Return the failures. Nothing starts after one, since the next would likely fail too."""
        jobs = [job for job in self.jobs if only is None or job.model in only]
        with ThreadPoolExecutor(self.side_by_side) as pool:
            try:
                ends = as_completed([pool.submit(self._run_job, job) for job in jobs])
                return [failure for end in ends if (failure := end.result())]
            finally:
                with self._lock:
                    self._stopped = True
                    for process in self._processes:
                        process.terminate()  # a training run saves first

    def _run_job(self, job: Replicate) -> str | None:
        while call := self._next_call(job):
            with self._lock:
                if self._stopped:
                    return None
                self._processes.append(process := self._start(job, call))
            status = process.wait()
            with self._lock:
                if status:
                    self._stopped = True
                    return self._failure(call, status)
                self.done[call.folder.name] = call.values
                write_table(self.out / _LEDGER, self.done)
        with self._lock:
            if not (job.rate or self._statistics(job).exists()):
                self._finish(job)
        return None

    def _next_call(self, job: Replicate) -> Call | None:
        left = (s for s in job.calls if s.folder.name not in self.done or not s.folder.exists())
        return next(left, None)

    def _start(self, job: Replicate, call: Call) -> subprocess.Popen[bytes]:
        for outdated in job.calls[job.calls.index(call) :]:
            self.done.pop(outdated.folder.name, None)
        write_table(self.out / _LEDGER, self.done)
        self._statistics(job).unlink(missing_ok=True)
        log.info("%s: %s", call.folder.name, "training" if call.command == "train" else "mapping")
        # An analysis goes on only if it is of the same weights, and began with the same settings.
        self._log(call).parent.mkdir(exist_ok=True)
        begun = self._log(call).with_suffix(".json")
        is_same = begun.is_file() and read_table(begun) == plain(call.values)
        for outdated in job.calls[job.calls.index(call) + is_same :]:
            if outdated.command == "analyze" and outdated.folder.exists():
                shutil.rmtree(outdated.folder)
        write_table(begun, call.values)
        # An installed command is not a Python script on Windows, so its function is called.
        script = f"import sys; sys.path[:] = {sys.path!r}; import lm_dynamics.cli.main as main"
        threads = {"OMP_NUM_THREADS": str(max(1, joblib.cpu_count() // self.side_by_side))}
        with self._log(call).open("ab") as file:
            return subprocess.Popen(
                [sys.executable, "-c", f"{script}; main.{call.command}()", *call.arguments],
                stdout=file,
                stderr=file,
                env=threads | os.environ,
            )

    def _log(self, call: Call) -> Path:
        return self.out / "logs" / f"{call.folder.name}.log"

    def _statistics(self, job: Replicate) -> Path:
        return self.out / "statistics" / f"{job.name}.csv"

    def _failure(self, call: Call, status: int) -> str:
        last = self._log(call).read_text("utf-8", "replace").splitlines()[-_LOG_LINES:]
        ending = "".join(f"\n  {line}" for line in last)
        return (
            f"{call.folder.name} ended with status {status}. {self._log(call)} ends:{ending}\n"
            "Once that is cured, the same command goes on from here. To train it with other "
            "settings, delete its folder first."
        )

    def _finish(self, job: Replicate) -> None:
        tables = [run_statistics(Results.read(c.folder), with_onsets=True) for c in job.calls]
        # The analysis of a series repeats the run's probes.
        write_table(self._statistics(job), pd.concat(tables).drop_duplicates(["part", "item"]))
        finished = sum(self._statistics(each).exists() for each in self.jobs)
        log.info("%s is done (%d of %d)", job.name, finished, len(self.jobs))
        if all(self._statistics(each).exists() for each in self.jobs if each.model == job.model):
            log.info("Every seed of %s is done", job.model)

    def perplexities(self) -> dict[str, dict[float, float]]:
        """By model, the validation perplexity at each rate, if its whole grid has finished."""
        unfinished = {job.model for job in self.jobs if self._next_call(job)}
        grids: dict[str, dict[float, float]] = {}
        for job in self.jobs:
            if job.rate and job.model not in unfinished:
                perplexity = read_about(job.calls[0].folder).valid_perplexity
                grids.setdefault(job.model, {})[job.rate] = perplexity or inf
        return grids

    def report(self) -> None:
        """Write the reports of the jobs that have finished."""
        finished = [job for job in self.jobs if not self._next_call(job)]
        models = {s.folder: job.model for job in finished if not job.is_variant for s in job.calls}
        if models:
            print(f"Claims: {write_comparison(list(models), self.out / 'report', models)}")
        if any(job.is_variant for job in finished):
            shown = [job for job in finished if job.is_variant or job.model == finished[0].model]
            runs = {job.calls[0].folder: job.model for job in shown}
            print(f"Variants: {write_comparison(list(runs), self.out / 'variants', runs)}")


def _replicate(settings: ReplicateSettings, _command: str) -> None:
    out = Path(settings.out).expanduser()
    name, jobs, grid = (
        study_name(settings, out),
        plan_jobs(settings, out),
        plan_grid(settings, out),
    )
    # These are first read after a model has trained, so their paths are checked at the start.
    inputs: tuple[Kind, ...] = ("text", "reading")
    for kind in inputs:
        paths = {job.calls[-1].values.get(kind) for job in jobs if not job.is_variant}
        if lost := [path for path in paths if path and not resolve(path, kind).exists()]:
            raise SettingError(f"{kind}={lost[0]} does not exist.\nCorrect its path.")
    with closing(FolderLock(out, reuse=(out / _LEDGER).exists())):
        search = Replication(out, grid, settings.jobs)
        if not (failures := search.run(settings.only)):
            grids = search.perplexities()
            rates = {model: chosen_rate(grids[model]) for model in grids}
            replication = Replication(out, plan_jobs(settings, out, rates), settings.jobs)
            plan = {
                model: {"study": name, "runs": [job.name for job in runs]}
                | {"rate": rates.get(model), "grid": grids.get(model)}
                for model, runs in groupby(jobs, lambda job: job.model)
            }
            write_table(out / PLAN, plan)
            failures = replication.run(settings.only)
            replication.report()
    if failures:
        raise LMDynamicsError(failures[0])


REPLICATE = Command("replicate", ReplicateSettings, _replicate)
