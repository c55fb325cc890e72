"""The machine that trains: its devices, its processes, and whether it has room for the run."""

import ctypes
import logging
import os
import shutil
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch
import torch.distributed as dist
from joblib.externals import loky
from lightning_fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning_fabric.plugins.environments.lightning import (
    LightningEnvironment,
    find_free_network_port,
)
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from lightning_fabric.plugins.environments.torchelastic import TorchElasticEnvironment

from lm_dynamics.core.errors import SettingError, StorageError, TrainingError, warn
from lm_dynamics.models.arithmetic import choose_device, has_bfloat16
from lm_dynamics.models.trainable import Config
from lm_dynamics.training.settings import TrainerSettings, TrainSettings
from lm_dynamics.training.signals import STOPPING, local_rank

log = logging.getLogger(__name__)


_FLOAT = 4
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_PR_SET_PDEATHSIG = 1
_SECONDS_TO_NOTICE = 60
_prepared: list[Any] = []  # in one of the other processes, its run


def choose_devices(settings: TrainSettings) -> tuple[TrainSettings, torch.device]:
    """The settings with `devices=auto` counted, and the kind of device to train on."""
    present = 0 if settings.trainer.accelerator == "cpu" else torch.cuda.device_count()
    if settings.trainer.devices == "auto":
        settings = settings.changed(trainer={"devices": max(present, 1)})
    trainer = settings.trainer
    _check_launcher(trainer)
    cards = trainer.devices if isinstance(trainer.devices, tuple) else range(trainer.processes)
    # Each process tries its own card. All must choose alike, so only a lone one falls back.
    alone = trainer.world_size == 1
    card = cards[0 if alone else local_rank() % len(cards)]
    device = choose_device(trainer.accelerator, card if card < present else 0, fall_back=alone)
    if device.type == "cuda" and max(cards) >= present:
        raise SettingError(
            f"trainer.devices={trainer.devices}, and PyTorch finds {present} GPUs.\n"
            f"Set trainer.devices={present}."
        )
    return settings, device


def choose_precision(asked: str, device: torch.device) -> str:
    if asked == "auto":
        return "bf16" if has_bfloat16(device) else "32"
    if asked == "16" and device.type == "cpu":
        warn("As in Lightning, trainer.precision=16-mixed means bf16-mixed on a CPU.")
        asked = "bf16"
    if asked == "bf16" and not has_bfloat16(device):
        warn(
            "This hardware has no bfloat16, and emulating it is many times slower than float32. "
            "trainer.precision=auto uses it only where it exists."
        )
    return asked


def cluster_environment(settings: TrainerSettings) -> list[ClusterEnvironment]:
    """An empty list leaves the choice to Lightning. A lone process ignores any cluster."""
    if settings.world_size == 1:
        return [LightningEnvironment()]
    if SLURMEnvironment.detect() and not TorchElasticEnvironment.detect():
        return [SLURMEnvironment(auto_requeue=False)]  # the command saves and requeues by itself
    return []


def _check_launcher(settings: TrainerSettings) -> None:
    """Under torchrun or SLURM, Lightning starts no process and trains with those that there are.

    With too few, part of the text would never be read.
    """
    asked = f"trainer.devices and trainer.num_nodes ask for {settings.world_size} processes"
    if TorchElasticEnvironment.detect():
        if (started := int(os.environ["WORLD_SIZE"])) != settings.world_size:
            raise SettingError(
                f"{asked}, and the launcher starts {started}.\n"
                f"Change them, or launch with --nproc-per-node={settings.processes}."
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
        elif (tasks, each) != (settings.world_size, str(settings.processes)):
            raise SettingError(
                f"{asked}, and SLURM starts {tasks}, with --ntasks-per-node {each}.\n"
                f"Change them, or launch with srun, --nodes={settings.num_nodes} and "
                f"--ntasks-per-node={settings.processes}."
            )


def check_memory(shape: Config, settings: TrainSettings, device: torch.device) -> None:
    trainer = settings.trainer
    activations = _FLOAT * trainer.batch_size * trainer.sequence_length * shape.kept_per_token
    needed = _FLOAT * shape.parameters * (2 + _optimizer_copies(settings)) + activations
    if device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory
    else:
        limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
        room = min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else 2**63)
        needed *= trainer.processes
    if needed > room:
        raise SettingError(
            f"training this model ({shape.describe()}) needs at least {_size(needed)} of memory, "
            f"and the {device.type.upper()} has {_size(room)}.\n"
            "Lower model.hidden_size, data.vocab_size or trainer.batch_size."
        )


def check_disk(folder: Path, shape: Config, settings: TrainSettings, snapshots: int) -> None:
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
    return 2 if settings.optimizer.algorithm == "adamw" and not settings.optimizer.arguments else 0


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


@contextmanager
def other_processes(settings: TrainerSettings, prepare: Callable[[], Any]) -> Iterator[None]:
    """Within the block, each of the others calls `prepare().fit()`.

    Lightning would run the whole script again in each, which fails in a sweep, in a notebook, and
    in a script that does more than train. Under torchrun or srun they exist, and none is started.
    """
    if settings.processes == 1 or "LOCAL_RANK" in os.environ or SLURMEnvironment.detect():
        # Under ddp, Lightning gives even a lone process a group and a LOCAL_RANK. A later run that
        # found them would wait for ever for processes that nobody has started.
        with patch.dict(os.environ):
            yield
            _leave_group()
        return
    meeting = {
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", "127.0.0.1"),
        "MASTER_PORT": os.environ.get("MASTER_PORT") or str(find_free_network_port()),
        "WORLD_SIZE": str(settings.world_size),
    }
    last_resort = threading.Timer(_SECONDS_TO_NOTICE, os._exit, [1])

    def watch(fitted: Future[None]) -> None:
        """On GPUs, this process could wait for hours for one that has failed."""
        if not last_resort.finished.is_set() and (error := fitted.exception()):
            log.error("One of the other training processes failed: %s", error)
            with suppress(RuntimeError):  # a second failure finds it started
                last_resort.start()

    with patch.dict(os.environ), ExitStack() as stack:
        pools = [
            loky.ProcessPoolExecutor(1, env=meeting | {"LOCAL_RANK": str(rank)})
            for rank in range(1, settings.processes)
        ]
        for pool in pools:
            stack.callback(pool.shutdown, kill_workers=True)
        stack.callback(_leave_group)
        stack.callback(last_resort.cancel)
        for prepared in [pool.submit(_prepare, prepare) for pool in pools]:
            prepared.result()
        os.environ.update(meeting, LOCAL_RANK="0")
        fits = [pool.submit(_fit) for pool in pools]
        for fitted in fits:
            fitted.add_done_callback(watch)
        yield
        for fitted in fits:
            fitted.result()


def _prepare(prepare: Callable[[], Any]) -> None:
    if sys.platform == "linux":  # end with the first process, and so free the GPU
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in STOPPING:  # the first process stops them all
        signal.signal(number, signal.SIG_IGN)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    _prepared.append(prepare())


def _fit() -> None:
    try:
        with suppress(TrainingError):  # the first process diverges too, and says so
            _prepared.pop().fit()
    finally:
        _leave_group()


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
