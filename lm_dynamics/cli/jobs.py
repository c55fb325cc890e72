"""A command under Hydra: its flags, and one job or a sweep of them."""

import argparse
import logging
import math
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn, Self

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from lm_dynamics.api.composing import (
    Grammar,
    Loader,
    defaulted_in,
    explained,
    is_hydras,
    literal,
    put,
    resolved,
)
from lm_dynamics.api.hydra_internals import BasicSweeper, Hydra
from lm_dynamics.api.settings import inherited, stored_settings
from lm_dynamics.cli.overrides import quoted, spelled
from lm_dynamics.cli.process import program, set_up_messages
from lm_dynamics.core.errors import LMDynamicsError, SettingError, TrainingError
from lm_dynamics.core.folders import new_folder, refuse_if_unwritable
from lm_dynamics.core.settings import Settings, overlaps

log = logging.getLogger(__name__)

_SHOWN = ("job", "hydra", "all")
_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
_REQUEUES = 100  # submitit's default of none would end a job at its first time limit


@dataclass(frozen=True)
class Command:
    name: str
    settings: type[Settings]
    run: Callable[[Any, str], float | None]
    """It takes the settings and their command line, and returns what a sweeper minimises."""
    resumed: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    """It takes a job's values, and returns the stored settings of the run that they resume."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingError(f"{message}.\nSettings are written NAME=VALUE. See --help.")


def run_jobs(command: Command, arguments: Sequence[str]) -> None:
    options = _options(arguments)
    places = options.config_dir, options.config_path, options.config_name
    searchpath = tuple(each for each in options.overrides if each.startswith("hydra.searchpath="))
    grammar = Grammar(command.name, command.settings, *places, searchpath)
    replayed: dict[str, Any] = {}
    if (folder := options.config_path) and (folder / "summary.json").exists():
        replayed = _replayed(command, folder, options.config_name)
        grammar = replace(grammar, config_path=None, config_name=None)
    typed = f"{program(command.name)} {shlex.join(arguments)}".strip()
    task = JobRunner(command, grammar, replayed, typed)
    with explained():
        lines = spelled(grammar, options.overrides, sweeps=True)
        hydra = Hydra(command.name, grammar.loader)
        master = hydra.compose_config(grammar.primary, lines, RunMode.MULTIRUN, False, True, False)
        sweep = None
        if options.multirun or master.hydra.mode == RunMode.MULTIRUN:
            sweep = Sweep(grammar, lines, master)
        else:
            grammar.loader.keep(lines, master)
            lines = spelled(grammar, options.overrides, sweeps=False)  # now a comma is only text
        if options.info:
            hydra.show_info(options.info, grammar.primary, lines)
        elif options.cfg in ("hydra", "all"):
            first = sweep.first_job if sweep else lines
            hydra.show_cfg(grammar.primary, first, options.cfg, options.package, options.resolve)
        elif options.cfg:
            single = [] if sweep else [hydra.compose_config(grammar.primary, lines, RunMode.RUN)]
            _show([task.shown(job) for job in (sweep.jobs() if sweep else single)], options.package)
        elif sweep:
            sweep.run(task)
        else:
            outcome = hydra.run(grammar.primary, task, lines, False).return_value
            if isinstance(outcome, Failure):
                raise outcome.error


@dataclass(frozen=True)
class JobRunner:
    """What Hydra calls for each job, maybe in another process or on another machine."""

    command: Command
    grammar: Grammar
    replayed: dict[str, Any]
    typed: str

    def __call__(self, config: DictConfig) -> float:
        hydra: Any = HydraConfig.get()
        in_sweep = "sweep_folder" in hydra.runtime
        if in_sweep:
            set_up_messages()
        try:
            settings, extra = self._settings(config, hydra)
            for name in extra:
                log.info("%s is not a setting, and serves only in interpolations.", name)
            typed = self._typed(hydra, settings) if in_sweep else self.typed
            score = self.command.run(settings, typed)
        except LMDynamicsError as error:
            if in_sweep:
                log.error("%s", error)
                # A search goes on past a trial that diverges. Any other error would recur.
                if not (_is_grid(hydra) or isinstance(error, TrainingError)):
                    raise
            return Failure(error, Path(hydra.runtime.output_dir).name)
        return math.nan if score is None else score

    def shown(self, config: DictConfig) -> dict[str, Any]:
        """Every setting of a job that has been composed, but not started."""
        config.hydra.runtime.output_dir = str(Path.cwd())
        HydraConfig.instance().set_config(config)
        try:
            settings, extra = self._settings(config, HydraConfig.get())
        finally:
            HydraConfig.instance().cfg = None
        return settings.model_dump(mode="json") | extra

    def _settings(self, config: DictConfig, hydra: Any) -> tuple[Settings, dict[str, Any]]:
        """The checked settings, and the values under names of the user's own."""
        defaulted, overrides = defaulted_in(hydra), list(hydra.overrides.task)
        if folder := _folder(hydra, "out" in defaulted):
            put(config, {("out",): folder})
            defaulted = [name for name in defaulted if name != "out"]
        if out := config.get("out"):  # so that ${hydra:runtime.output_dir} is the run's folder
            with read_write(hydra.runtime):
                hydra.runtime.output_dir = str(Path(str(out)).expanduser().absolute())
        values = resolved(config, defaulted)
        resumed = self.command.resumed(values) if self.command.resumed else {}
        if stored := self.replayed or resumed:
            kept = inherited(stored, values, self.grammar.decided(overrides))
            kept = {k: v for k, v in kept.items() if resumed or k not in [("out",), ("resume",)]}
            put(config, kept)
            defaulted = [name for name in defaulted if not overlaps(tuple(name.split(".")), kept)]
            values = resolved(config, defaulted)
        added = {re.split("[.=]", each.lstrip("+"))[0] for each in overrides if each[0] == "+"}
        referred = set(re.findall(r"\$\{(\w+)", OmegaConf.to_yaml(config) + str(hydra)))
        fields = self.command.settings.model_fields
        extra = {
            name: values.pop(name)
            for name in sorted(values.keys() - fields.keys())
            if name in referred or (name in added and not get_close_matches(name, fields, 1, 0.8))
        }
        return self.command.settings(**values), extra

    def _typed(self, hydra: Any, settings: Any) -> str:
        """The command that runs this job of a sweep alone."""
        flags = [
            f"--{name.replace('_', '-')}={value}"
            for name in ("config_path", "config_name", "config_dir")
            if (value := getattr(self.grammar, name))
        ]
        if self.replayed:
            flags += [f"--config-path={self.replayed['out']}", "--config-name=config"]
        lines = [each for each in hydra.overrides.task if not each.startswith("out=")]
        return f"{program(self.command.name)} {shlex.join([*flags, *lines, f'out={settings.out}'])}"


def _folder(hydra: Any, out_is_unset: bool) -> str | None:
    """The folder that a sweep or `hydra.run.dir` gives the job. None if `out` decides it."""
    if hydra.runtime.get("sweep_folder"):
        named = Path(hydra.sweep.dir, str(hydra.sweep.subdir))
    elif out_is_unset and hydra.run.dir != ".":
        named = Path(hydra.run.dir)
    else:
        return None
    return hydra.runtime.output_dir if hydra.job.chdir else str(named)


def _replayed(command: Command, folder: Path, name: str | None) -> dict[str, Any]:
    """A stored config.yaml is read as plain values. Hydra would run any code that it names."""
    stored = stored_settings(folder) if name in (None, "config", "config.yaml") else {}
    if ("trainer" if command.name == "train" else "analysis") not in stored:
        raise SettingError(
            f"{folder} holds no {name or 'config'}.yaml that this command wrote.\n"
            "To repeat a run, give its folder and --config-name config to the command that made it."
        )
    if stored.get("optimizer", {}).get("schedule") == "warmup_decay":
        metrics = folder / "metrics.csv"
        if metrics.exists() and ",phase," in metrics.read_text("utf-8"):
            log.warning(
                "%s was extended, and its rate rose and fell in each phase. This run has one "
                "phase. The `command` in its summary.json repeats them all.",
                folder,
            )
    fields = command.settings.model_fields
    return {key: value for key, value in stored.items() if key in fields} | {"out": str(folder)}


def _options(arguments: Sequence[str]) -> argparse.Namespace:
    """Hydra's flags. Its own parser needs a word after --cfg, and fails on Python 3.14."""
    parser = _Parser(allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    for flags in (["--multirun", "-m"], ["--run", "-r"], ["--cfg", "-c"], ["--info", "-i"]):
        parser.add_argument(*flags, action="store_true")
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--package", "-p")
    parser.add_argument("--config-name", "-cn")
    for flags in (["--config-path", "-cp"], ["--config-dir", "-cd"]):
        parser.add_argument(*flags, type=lambda text: Path(text).expanduser())
    options = parser.parse_intermixed_args(arguments)
    for flag in ("config_path", "config_dir"):
        if (folder := getattr(options, flag)) and not folder.is_dir():
            parser.error(f"--{flag.replace('_', '-')} {folder} is not a folder")
    for flag, words in (("cfg", _SHOWN), ("info", _INFO)):
        if getattr(options, flag):
            setattr(options, flag, next((w for w in options.overrides if w in words), words[0]))
            options.overrides = [each for each in options.overrides if each not in words]
    return options


def _show(jobs: list[dict[str, Any]], package: str | None) -> None:
    shown: list[Any] = jobs
    for part in package.split(".") if package else ():
        if not all(isinstance(job, dict) and part in job for job in shown):
            raise SettingError(
                f"--package {package} is not a setting.\nName a group, such as data."
            )
        shown = [job[part] for job in shown]
    print(yaml.safe_dump_all(shown, sort_keys=False, allow_unicode=True), end="")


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
        if _is_grid(master.hydra):
            (self._jobs,) = BasicSweeper.split_arguments(overrides, None)
        else:
            self._jobs = [[o.input_line or "" for o in overrides if not o.is_sweep_override()]]
        names = {self._label(job) for job in self._jobs}
        self._numbered = len(names) < len(self._jobs) or not _is_grid(master.hydra)
        out = OmegaConf.to_container(master)["out"]  # type: ignore[call-overload, index]
        self.first_job = [*filter(is_hydras, lines), *self._jobs[0]]
        self._names_folders = not re.search(r"(?<!\\)\$\{[\w.]+\}", str(out))

    def jobs(self) -> list[DictConfig]:
        """Each job's config. A search's trials are not known yet, so it gives what they share."""
        configs = [self.load_sweep_config(self._master, list(job)) for job in self._jobs]
        for number, config in enumerate(configs):
            config.hydra.job.id = config.hydra.job.num = number
        return configs

    def run(self, task: JobRunner) -> None:
        hydra = self._master.hydra
        for job in self.jobs():
            task.shown(job)  # which checks its settings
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
        if self._master.hydra.sweep.dir != ".":
            return self._master.hydra.sweep.dir
        return self._master.out if self._names_folders else None

    def _label(self, overrides: list[str]) -> str:
        varied = [each for each in overrides if each.partition("=")[0].lstrip("+") in self._varied]
        return re.sub(r"[^\w.,]+", "-", ",".join(varied).replace("'", "")).strip("-")[-100:]


def _is_grid(hydra: Any) -> bool:
    return hydra.sweeper._target_.endswith("BasicSweeper")
