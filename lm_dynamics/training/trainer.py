"""Lightning's Trainer, with the callbacks, loggers and other classes that settings name."""

import os
import re
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning.callbacks import Checkpoint, ModelCheckpoint, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.strategies import DDPStrategy

from lm_dynamics.core.errors import SettingError, warn
from lm_dynamics.pipeline.user_code import build, built
from lm_dynamics.training.devices import cluster_environment
from lm_dynamics.training.lightning_internals import trains_in_place
from lm_dynamics.training.settings import StandIns, TrainerSettings, TrainSettings

_LONGEST_WAIT = timedelta(hours=3)  # the others wait while one process trains taggers or probes
_CAVEATS = {
    "max_time": "makes the last step depend on the clock, so the run cannot be repeated or "
    "resumed exactly",
    "benchmark": "lets cuDNN choose kernels by timing them, so the run cannot be resumed exactly",
    "limit_val_batches": "makes valid_perplexity that of a part of the validation text",
    "overfit_batches": "makes valid_perplexity that of a part of the validation text",
}


def make_callbacks(settings: TrainSettings) -> list[pl.Callback]:
    entries = {name: entry for name, entry in settings.callbacks.items() if entry}
    made = [build(entry, f"callbacks.{name}", pl.Callback) for name, entry in entries.items()]
    if settings.trainer.arguments.get("enable_checkpointing") and not _has(made, Checkpoint):
        made.append(ModelCheckpoint())
    return made


def place_checkpoints(callbacks: list[pl.Callback], folder: Path | None) -> None:
    """Keep a ModelCheckpoint's files in the run's folder, but apart from the run's snapshots."""
    for callback in callbacks:
        if isinstance(callback, ModelCheckpoint) and folder:
            callback.dirpath = callback.dirpath or str(folder.resolve() / "lightning_checkpoints")
            if Path(callback.dirpath).resolve() == (folder / "checkpoints").resolve():
                raise SettingError(
                    f"a ModelCheckpoint would write among the run's own files, in "
                    f"{callback.dirpath}.\nGive it another dirpath, or none."
                )


def warn_of_caveats(settings: TrainerSettings) -> None:
    for name, caveat in _CAVEATS.items():
        value = settings.arguments.get(name)
        if value and not (isinstance(value, float) and value == 1):
            warn(f"trainer.{name} {caveat}.")


def make_trainer(
    settings: TrainerSettings,
    device: torch.device,
    precision: str = "32",
    callbacks: Sequence[pl.Callback] = (),
    loggers: Sequence[Logger] = (),
    folder: Path | None = None,
    epochs: int = 1,
) -> pl.Trainer:
    arguments = {
        name: built(value, f"trainer.{name}")
        for name, value in settings.arguments.items()
        if name not in StandIns.model_fields
    }
    plugins = arguments.pop("plugins", None) or []
    plugins = plugins if isinstance(plugins, list) else [plugins]
    if isinstance(named := arguments.get("strategy"), str):
        # These differ from ddp only in how they start processes, which `other_processes` does.
        arguments["strategy"] = re.sub("^ddp_(spawn|fork|notebook)", "ddp", named)
    if settings.world_size > 1 and arguments.get("strategy", "auto") in ("auto", "ddp"):
        arguments["strategy"] = DDPStrategy(timeout=_LONGEST_WAIT)
    accumulated = settings.accumulate_grad_batches
    ours: dict[str, Any] = {
        "accelerator": device.type,
        "devices": settings.devices,
        "num_nodes": settings.num_nodes,
        "precision": None if precision == "32" else f"{precision}-mixed",
        "max_steps": settings.max_steps or -1,
        "max_epochs": epochs,
        "accumulate_grad_batches": accumulated,
        "val_check_interval": (settings.validate_every or 1) * accumulated,
        "check_val_every_n_epoch": None,
        "limit_val_batches": StandIns.of(settings).overfit_batches or None,
        "num_sanity_val_steps": 0,
        "fast_dev_run": int(settings.fast_dev_run) * accumulated,
        "log_every_n_steps": 0 if arguments.get("barebones") else settings.log_every,
        "callbacks": list(callbacks),
        "logger": list(loggers) or False,
        "plugins": plugins
        + ([] if _has(plugins, ClusterEnvironment) else cluster_environment(settings)),
        # Under SLURM, Lightning would start from any hpc_ckpt_N.ckpt in the working folder.
        "default_root_dir": folder or os.devnull,
        "use_distributed_sampler": False,
        "enable_checkpointing": _has(callbacks, Checkpoint),
        "enable_progress_bar": _has(callbacks, ProgressBar),
        "enable_model_summary": False,
    }
    try:
        trainer = pl.Trainer(**ours | arguments)
    except (MisconfigurationException, ValueError, TypeError, ImportError, RuntimeError) as error:
        raise SettingError(
            f"Lightning refuses these trainer settings: {error}\nChange them, or leave them out."
        ) from error
    if not trains_in_place(trainer.strategy):
        raise SettingError(
            "this trainer.strategy shards the weights or trains in copies of the process, so the "
            "run could be neither probed nor resumed exactly.\nChoose ddp or another DDPStrategy "
            "that does not spawn or fork."
        )
    return trainer


def _has(things: Sequence[Any], kind: type[Any]) -> bool:
    return any(isinstance(thing, kind) for thing in things)
