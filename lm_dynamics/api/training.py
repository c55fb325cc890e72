"""A training run with its loggers and its report, for the command and for Python."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from signal import SIGTERM
from typing import Any

import pandas as pd
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger

from lm_dynamics.analyses import ANALYSES
from lm_dynamics.api import reports
from lm_dynamics.api.composing import Grammar
from lm_dynamics.api.hydra_internals import hydra_kept
from lm_dynamics.api.recorder import log_to
from lm_dynamics.api.results import REPORTED, Results
from lm_dynamics.api.settings import (
    CONF,
    TrainCommandSettings,
    TrainLoggerSettings,
    inherited,
    resumed_settings,
)
from lm_dynamics.core.errors import LMDynamicsError, StorageError, collected_warnings, missing_extra
from lm_dynamics.core.outputs import METRICS, SUMMARY
from lm_dynamics.core.randomness import random_streams_kept
from lm_dynamics.core.settings import leaves, nested, plain_values
from lm_dynamics.core.tables import read_stored
from lm_dynamics.models.cores import flushes_denormals
from lm_dynamics.pipeline.user_code import build
from lm_dynamics.report.wandb_log import WandbLog
from lm_dynamics.training.callbacks import ProgressLine
from lm_dynamics.training.record import RunRecord
from lm_dynamics.training.run import TrainingRun
from lm_dynamics.training.signals import Stopped

log = logging.getLogger(__name__)

_OF_SNAPSHOTS = ["init_corpus_perplexity"]
_OF_SNAPSHOTS += [metric for each in ANALYSES if each.probe for metric in each.probe.metrics]


def train(out: str | Path | None = None, **settings: Any) -> Results:
    """Train and probe a model as train.py does, and open the folder that it wrote.

    `settings` are train.py's. A group is a dict of its settings, or the name of a preset.
    `callbacks` may also be a list of Lightning callbacks, and `logger` a Lightning logger.

    >>> results = lm_dynamics.train(
    ...     out="runs/small",
    ...     data={"path": "corpus/"},
    ...     model={"hidden_size": 32},
    ...     optimizer="fast",
    ...     probes="none",
    ...     trainer={"max_steps": 20},
    ... )
    >>> results.summary["status"], results.summary["steps"]
    ('finished', 20)
    """
    callbacks = _live(settings, "callbacks", pl.Callback)
    loggers = _live(settings, "logger", Logger)
    with random_streams_kept(), _denormals_flushed():
        checked = _composed(plain_values(settings | {"out": out}))
        run = run_training(checked, None, callbacks, loggers)
    if not run.finished or run.stop.signal:
        cure = f"To go on: lm_dynamics.train({str(run.folder)!r}, resume=True)"
        raise Stopped(run.stop.signal or SIGTERM, f"Step {run.progress.step:,} is saved. {cure}")
    return Results.read(run.folder) if run.folder else Results({SUMMARY.file: run.about.entries()})


def run_training(
    settings: TrainCommandSettings,
    command: str | None,
    callbacks: Sequence[pl.Callback] = (),
    loggers: Sequence[Logger] = (),
) -> TrainingRun:
    """Train until the end or a signal, and write the report."""
    if settings.logger.name == "tensorboard":
        with missing_extra("tensorboard", "logger=tensorboard"):
            import tensorboard  # noqa: F401
    with closing(TrainingRun(settings, command, callbacks)) as run:
        has_bar = any(isinstance(each, ProgressBar) for each in run.callbacks)
        shown = not has_bar and "enable_progress_bar" not in settings.trainer.arguments
        watchers = [ProgressLine(run.module)] * shown
        if run.record:
            loggers = [*_loggers(settings.logger, run.record.folder, run.progress.step), *loggers]
            _fit_and_report(run, run.record, settings.logger, watchers, loggers)
        else:
            run.fit(watchers)
    return run


def _fit_and_report(
    run: TrainingRun,
    record: RunRecord,
    logger: TrainLoggerSettings,
    watchers: Sequence[pl.Callback],
    loggers: Sequence[Logger],
) -> None:
    architecture, run_id = record.about.architecture, record.about.run_id or ""
    verb = f"Resuming at step {run.progress.step:,}:" if run.progress.step else "Training"
    log.info("%s %s, in %s", verb, architecture, record.folder)
    config = run.module.settings.model_dump(mode="json")
    with collected_warnings(record.about.warnings):
        wandb = WandbLog(logger, record.folder, config, "training", run_id, run_id, REPORTED)

        def mirror(metrics: pd.DataFrame) -> None:
            wandb.log_metrics(metrics)
            if metrics["metric"].isin(_OF_SNAPSHOTS).any():  # `self.log` gives them the others
                log_to(loggers, metrics)

        record.on_metrics, record.on_checkpoint = mirror, wandb.log_checkpoint
        try:
            earlier = read_stored(record.folder, METRICS) if logger.name == "wandb" else None
            if earlier is not None:
                wandb.log_metrics(earlier)  # a killed run may not have sent them all
            for each in loggers:
                each.log_hyperparams(config)
            try:
                run.fit(watchers, loggers)
            except LMDynamicsError:
                with suppress(StorageError):  # the error that stopped the run is the one to tell
                    reports.write_report(record.folder)
                raise
            if run.finished:
                record.write_samples(run.corpus, run.progress.step)
            reports.write_report(record.folder)
        finally:
            status = record.about.status
            for each in loggers:  # the last probes come after Lightning's last log
                each.finalize("success" if status == "finished" else "failed")
            wandb.finish(int(status != "finished"), step_is_whole=status != "failed")


def _loggers(settings: TrainLoggerSettings, folder: Path, step: int) -> list[Logger]:
    made = [build(entry, "logger", Logger, save_dir=str(folder)) for entry in settings.targets]
    if settings.name == "csv":
        made.append(CSVLogger(folder, "csv"))
    if settings.name == "tensorboard":
        # TensorBoard drops what an earlier attempt logged from `purge_step` on.
        first = step + 1 if step else 0
        made.append(TensorBoardLogger(folder, "tensorboard", "", False, False, purge_step=first))
    return made


def _live(settings: dict[str, Any], name: str, kind: type[Any]) -> list[Any]:
    """Take the objects that `settings` holds under `name` out of it."""
    value = settings.get(name)
    objects = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, kind) for each in objects):
        return []
    del settings[name]
    return objects


@hydra_kept()
def _composed(settings: dict[str, Any]) -> TrainCommandSettings:
    """The checked settings. Values override presets, and both override a resumed run's."""
    grammar, lines = Grammar("train", TrainCommandSettings), []
    for group in ("experiment", *TrainCommandSettings.model_fields):
        if isinstance(settings.get(group), str) and (CONF / group).is_dir():
            grammar.check_preset(group, settings[group])
            lines.append(f"{group}={settings.pop(group)}")
    values = nested(dict([*leaves(grammar.values(lines) if lines else {}), *leaves(settings)]))
    if stored := resumed_settings(values):
        values = nested(inherited(stored, values, grammar.decided(lines)) | dict(leaves(values)))
    return TrainCommandSettings(**values)


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """Flush denormal floats to zero as train.py does, so that both give the same weights."""
    before = flushes_denormals()
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(before)
