"""Refusing, at the start, a run that the machine has no room for."""

import shutil
from pathlib import Path

import psutil
import torch

from lm_dynamics.errors import SettingError, StorageError
from lm_dynamics.models.recurrent.cells import CELLS
from lm_dynamics.models.recurrent.network import Architecture
from lm_dynamics.training.settings import TrainSettings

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
