"""A sweep by Hydra's own sweepers and launchers, with a well-named folder for each job."""

import math
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf, open_dict

from lm_dynamics.api.composing import Grammar, Loader, is_hydras, literal
from lm_dynamics.api.hydra_internals import BasicSweeper, Hydra
from lm_dynamics.cli.overrides import quoted
from lm_dynamics.core.errors import LMDynamicsError, SettingError
from lm_dynamics.core.folders import new_folder, refuse_if_unwritable

_REQUEUES = 100  # submitit's default of none would end a job at its first time limit


class Failure(float):
    """What a job returns in place of its score, so that the other jobs still run."""

    def __new__(cls, error: LMDynamicsError, job: str) -> Self:
        return super().__new__(cls, math.inf)

    def __init__(self, error: LMDynamicsError, job: str) -> None:
        self.error, self.job = error, job

    def __reduce__(self) -> tuple[Any, ...]:
        return Failure, (self.error, self.job)


class Sweep(Loader):
    """The loader of a sweep's jobs. `out` is the sweep's folder, unless it refers to a setting."""

    def __init__(self, grammar: Grammar, lines: list[str], master: DictConfig) -> None:
        if "out" not in grammar.settings.model_fields:
            raise SettingError("this command writes no folder, so it has no -m.\nLeave it out.")
        super().__init__(grammar)
        self._name, self._lines, self._master = grammar.name, lines, master
        params = OmegaConf.to_container(master.hydra.sweeper).get("params") or {}  # type: ignore[union-attr]
        swept = [*(f"{k}={v}" for k, v in params.items()), *master.hydra.overrides.task]
        overrides = OverridesParser.create(config_loader=self).parse_overrides(swept)
        self._varied = {each.key_or_group for each in overrides if each.is_sweep_override()}
        if is_grid(master.hydra):
            (self._jobs,) = BasicSweeper.split_arguments(overrides, None)
        else:
            self._jobs = [[o.input_line or "" for o in overrides if not o.is_sweep_override()]]
        names = {self._label(job) for job in self._jobs}
        self._numbered = len(names) < len(self._jobs) or not is_grid(master.hydra)
        out = OmegaConf.to_container(master)["out"]  # type: ignore[call-overload, index]
        self._names_folders = not re.search(r"(?<!\\)\$\{[\w.]+\}", str(out))

    @property
    def first_job(self) -> list[str]:
        return [*filter(is_hydras, self._lines), *self._jobs[0]]

    def jobs(self) -> list[DictConfig]:
        """Each job's config. A search's trials are not known yet, so it gives what they share."""
        configs = [self.load_sweep_config(self._master, list(job)) for job in self._jobs]
        for number, config in enumerate(configs):
            config.hydra.job.id = config.hydra.job.num = number
        return configs

    def run(self, task: Callable[[DictConfig], float], check: Callable[[DictConfig], Any]) -> None:
        hydra = self._master.hydra
        for job in self.jobs():
            check(job)
        root = Path(self._root() or new_folder("sweep")).expanduser()
        refuse_if_unwritable(root)
        added = [f"hydra.sweep.dir={quoted(str(root))}"]
        if hydra.launcher.get("max_num_timeout") == 0 and "max_num_timeout" not in str(self._lines):
            added.append(f"hydra.launcher.max_num_timeout={_REQUEUES}")
        lines = [*self._lines, *added]
        batches = Hydra(self._name, self).multirun(hydra.job.config_name, task, lines, False)
        outcomes = [job.return_value for batch in batches or () for job in batch]
        if failed := [each for each in outcomes if isinstance(each, Failure)]:
            reasons = "".join(f"\n{each.job}: {each.error}" for each in failed)
            raise LMDynamicsError(f"{len(failed)} of {len(outcomes)} jobs failed.{reasons}")
        if self._names_folders and len(outcomes) != 1:
            print(f"Compare them: lm-report {shlex.quote(str(root))}/*")

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        config = super().load_sweep_config(master_config, sweep_overrides)
        with open_dict(config.hydra.runtime):
            config.hydra.runtime.sweep_folder = self._names_folders
        sweep = OmegaConf.to_container(config.hydra.sweep)
        assert isinstance(sweep, dict)
        if sweep["dir"] == ".":  # the jobs are only being checked or shown
            config.hydra.sweep.dir = literal(self._root() or "runs/sweep")
        if sweep["subdir"] == "." and self._names_folders:
            number = "${hydra.job.num}-" * self._numbered
            config.hydra.sweep.subdir = (number + self._label(sweep_overrides)).strip("-") or "."
        return config

    def _root(self) -> str | None:
        master = self._master
        if master.hydra.sweep.dir != ".":
            return master.hydra.sweep.dir
        return master.out if self._names_folders else None

    def _label(self, overrides: list[str]) -> str:
        varied = [each for each in overrides if each.partition("=")[0].lstrip("+") in self._varied]
        return re.sub(r"[^\w.,]+", "-", ",".join(varied).replace("'", "")).strip("-")[-100:]


def is_grid(hydra: Any) -> bool:
    return hydra.sweeper._target_.endswith("BasicSweeper")
