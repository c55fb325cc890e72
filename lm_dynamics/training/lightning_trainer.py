"""Lightning's Trainer, with its own logging, checkpoints and validation loop switched off."""

import os
from collections.abc import Sequence
from datetime import timedelta

import pytorch_lightning as pl
import torch
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from lightning_fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy

from lm_dynamics.errors import SettingError
from lm_dynamics.models.hardware import choose_device
from lm_dynamics.training.settings import TrainerSettings

_LONGEST_WAIT = timedelta(hours=3)  # the others wait while one process trains taggers or probes


def make_trainer(
    settings: TrainerSettings, precision: str = "32", callbacks: Sequence[pl.Callback] = ()
) -> pl.Trainer:
    device = choose_device(settings.accelerator)
    if device.type == "cuda" and settings.devices > (present := torch.cuda.device_count()):
        raise SettingError(
            f"trainer.devices={settings.devices}, and PyTorch finds {present} GPUs.\n"
            f"Set trainer.devices={present}."
        )
    _check_launcher(settings)
    return pl.Trainer(
        accelerator=device.type,
        devices=settings.devices,
        num_nodes=settings.num_nodes,
        strategy=DDPStrategy(timeout=_LONGEST_WAIT) if settings.world_size > 1 else "auto",
        precision="bf16-mixed" if precision == "bf16" else "32-true",
        callbacks=list(callbacks),
        max_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def _check_launcher(settings: TrainerSettings) -> None:
    """Under torchrun or SLURM, Lightning starts no process and trains with those that there are.

    With too few, part of the text would never be read.
    """
    if TorchElasticEnvironment.detect():
        started, cure = int(os.environ["WORLD_SIZE"]), f"--nproc-per-node={settings.devices}"
    elif SLURMEnvironment.detect() and settings.world_size > 1:
        started = int(os.environ["SLURM_NTASKS"])
        cure = f"srun, --nodes={settings.num_nodes} and --ntasks-per-node={settings.devices}"
    else:
        return
    if started != settings.world_size:
        raise SettingError(
            f"trainer.devices and trainer.num_nodes ask for {settings.world_size} processes, and "
            f"the launcher starts {started}.\nChange them, or launch with {cure}."
        )
