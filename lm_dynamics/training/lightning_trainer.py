"""Lightning's Trainer, with its own logging, checkpoints and validation loop switched off."""

from collections.abc import Sequence
from datetime import timedelta

import pytorch_lightning as pl
import torch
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
