"""The machine that trains: its devices, its launcher, and whether it has room for the run."""

import logging
import os
import shutil
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import psutil
import pytorch_lightning as pl
import torch
from lightning_fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from lightning_fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy

from lm_dynamics.errors import SettingError, StorageError
from lm_dynamics.models.hardware import choose_device
from lm_dynamics.models.recurrent.cells import CELLS
from lm_dynamics.models.recurrent.network import Architecture
from lm_dynamics.training.settings import TrainerSettings, TrainSettings

log = logging.getLogger(__name__)


_LONGEST_WAIT = timedelta(hours=3)  # the others wait while one process trains taggers or probes


def training_device(settings: TrainerSettings) -> torch.device:
    """The kind of device to train on, once the launcher and the cards are known to suit."""
    _check_launcher(settings)
    present, alone = torch.cuda.device_count(), settings.world_size == 1
    # Each process tries its own card. All must choose alike, so only a lone one falls back.
    place = 0 if alone else int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))
    device = choose_device(settings.accelerator, place if place < present else 0, fall_back=alone)
    if device.type == "cuda" and settings.devices > present:
        raise SettingError(
            f"trainer.devices={settings.devices}, and PyTorch finds {present} GPUs.\n"
            f"Set trainer.devices={present}."
        )
    return device


def make_trainer(
    settings: TrainerSettings,
    device: torch.device,
    precision: str = "32",
    callbacks: Sequence[pl.Callback] = (),
) -> pl.Trainer:
    return pl.Trainer(
        accelerator=device.type,
        devices=settings.devices,
        num_nodes=settings.num_nodes,
        strategy=DDPStrategy(timeout=_LONGEST_WAIT) if settings.world_size > 1 else "auto",
        precision="bf16-mixed" if precision == "bf16" else "32-true",
        callbacks=list(callbacks),
        plugins=_environment(settings),
        # Under SLURM, Lightning starts from any hpc_ckpt_N.ckpt in this folder, so it gets none.
        default_root_dir=os.devnull,
        max_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def _environment(settings: TrainerSettings) -> ClusterEnvironment | None:
    """None leaves the choice to Lightning. A lone process is no part of a cluster."""
    if settings.world_size == 1:
        return LightningEnvironment()
    if SLURMEnvironment.detect() and not TorchElasticEnvironment.detect():
        return SLURMEnvironment(auto_requeue=False)  # we save, and then requeue, ourselves
    return None


def _check_launcher(settings: TrainerSettings) -> None:
    """Under torchrun or SLURM, Lightning starts no process and trains with those that there are.

    With too few, part of the text would never be read.
    """
    asked = f"trainer.devices and trainer.num_nodes ask for {settings.world_size} processes"
    if TorchElasticEnvironment.detect():
        if (started := int(os.environ["WORLD_SIZE"])) != settings.world_size:
            raise SettingError(
                f"{asked}, and the launcher starts {started}.\n"
                f"Change them, or launch with --nproc-per-node={settings.devices}."
            )
    elif SLURMEnvironment.detect():
        tasks = int(os.environ["SLURM_NTASKS"])
        each = os.environ.get("SLURM_NTASKS_PER_NODE", "unset")
        if settings.world_size == 1:
            if tasks > 1:
                log.warning(
                    "SLURM gives this job %d tasks, and this run uses one. To share it among "
                    "them, set trainer.devices, and launch with srun and --ntasks-per-node.",
                    tasks,
                )
        elif (tasks, each) != (settings.world_size, str(settings.devices)):
            raise SettingError(
                f"{asked}, and SLURM starts {tasks}, with --ntasks-per-node {each}.\n"
                f"Change them, or launch with srun, --nodes={settings.num_nodes} and "
                f"--ntasks-per-node={settings.devices}."
            )


_FLOAT = 4
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_memory(shape: Architecture, settings: TrainSettings, device: torch.device) -> None:
    trainer = settings.trainer
    kept_per_token = sum(shape.widths) * (len(getattr(CELLS[shape.cell], "blocks", ())) + 2)
    activations = _FLOAT * trainer.batch_size * trainer.sequence_length * kept_per_token
    needed = _FLOAT * shape.parameters * (2 + _optimizer_copies(settings)) + activations
    if device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory
    else:
        limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
        room = min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else 2**63)
        needed *= trainer.devices
    if needed > room:
        raise SettingError(
            f"training this model ({shape.describe()}) needs at least {_size(needed)} of memory, "
            f"and the {device.type.upper()} has {_size(room)}.\n"
            "Lower model.hidden_size, data.vocab_size or trainer.batch_size."
        )


def check_disk(folder: Path, shape: Architecture, settings: TrainSettings, snapshots: int) -> None:
    # While last.ckpt is being replaced there are two of it.
    needed = _FLOAT * shape.parameters * (snapshots + 1 + 2 * (1 + _optimizer_copies(settings)))
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise StorageError(
            f"{snapshots} snapshots, best.ckpt and last.ckpt need {_size(needed)}, and the disk of "
            f"{folder} has {_size(free)} free.\n"
            "Free some space, choose another out=, or ask for fewer: probes.steps=[0,100,1000]."
        )


def _optimizer_copies(settings: TrainSettings) -> int:
    return 2 if settings.optimizer.algorithm == "adamw" else 0


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
