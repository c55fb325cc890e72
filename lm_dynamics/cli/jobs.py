"""One job, or a sweep of them."""

import argparse
import logging
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import yaml

from lm_dynamics.cli.overrides import Grammar, read_overrides, sweep
from lm_dynamics.cli.process import Stopped, program
from lm_dynamics.errors import LMDynamicsError, SettingError
from lm_dynamics.settings import Settings
from lm_dynamics.store.folders import new_folder
from lm_dynamics.training.signals import STOPPING

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Command:
    name: str
    settings: type[Settings]
    run: Callable[[Any, str], None]  # given the settings, and the command line that gave them
    read: Callable[[Grammar, Sequence[str]], dict[str, Any]] = read_overrides


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingError(f"{message}.\nSettings are written NAME=VALUE. See --help.")


def run_jobs(command: Command, arguments: Sequence[str]) -> None:
    parser = _Parser(allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("--cfg", action="store_true")
    parser.add_argument("--config-dir", type=lambda text: Path(text).expanduser())
    options = parser.parse_intermixed_args(arguments)
    if options.config_dir and not options.config_dir.is_dir():
        parser.error(f"--config-dir {options.config_dir} is not a folder")
    # Hydra's users write `--cfg job`.
    overrides = [each for each in options.overrides if not (options.cfg and each == "job")]
    grammar = Grammar(command.name, command.settings, options.config_dir)
    if options.multirun and not options.cfg:
        _run_sweep(grammar, overrides)
        return
    settings = command.settings(**command.read(grammar, overrides))
    if options.cfg:
        print(yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False), end="")
    else:
        command.run(settings, f"{program()} {shlex.join(arguments)}".strip())


def _run_sweep(grammar: Grammar, overrides: Sequence[str]) -> None:
    """Each job is a process of its own, so it can launch DDP and shares no state with the next."""
    jobs = list(sweep(grammar, overrides))
    checked: list[Any] = [grammar.settings(**read_overrides(grammar, job)) for job, _ in jobs]
    root = Path(checked[0].out).expanduser() if checked[0].out else new_folder("sweep")
    names = [re.sub(r"[^\w.,]+", "-", ",".join(varied)).strip("-")[-100:] for _, varied in jobs]
    if len(set(names)) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names)]
    presets = ["--config-dir", str(grammar.config_dir)] if grammar.config_dir else []
    failed = []
    for number, ((job, varied), name) in enumerate(zip(jobs, names, strict=True), start=1):
        log.info("Job %d of %d: %s", number, len(jobs), " ".join(varied))
        own = [each for each in job if not each.startswith("out=")]
        if _run_process([*presets, *own, f"out={root / name}"]):
            failed.append(name)
    if failed:
        raise LMDynamicsError(
            f"{len(failed)} of {len(jobs)} jobs failed: {', '.join(failed)}.\nEach says why above."
        )
    print(f"Compare them: lm-report {shlex.quote(str(root))}/*")


def _run_process(arguments: list[str]) -> int:
    with subprocess.Popen([sys.executable, sys.argv[0], *arguments]) as job:
        try:
            status = job.wait()
        except KeyboardInterrupt:
            job.terminate()  # it saves first
            job.wait()
            raise
    if status - 128 in STOPPING:
        raise Stopped(status - 128)
    return status
