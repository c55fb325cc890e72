"""The Lightning module: truncated backpropagation with the state carried on."""

import dataclasses
import sys
from contextlib import AbstractContextManager, nullcontext
from math import log
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from lm_dynamics.errors import TrainingError
from lm_dynamics.models.hardware import has_bfloat16
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.losses import exact_loss, sampled_loss
from lm_dynamics.models.protocol import readout_of
from lm_dynamics.models.recurrent.cells import State
from lm_dynamics.models.recurrent.network import RecurrentNetwork
from lm_dynamics.training.batches import Batch, Streams
from lm_dynamics.training.optimizers import clip_gradients, make_optimizer, rate_share
from lm_dynamics.training.perplexity import MeanLoss
from lm_dynamics.training.resume import Progress
from lm_dynamics.training.settings import TrainSettings

_HIGHEST_LOSS = log(sys.float_info.max)  # beyond it, perplexity is not a number


class LanguageModelling(pl.LightningModule):
    """`saved` is what `resumable_state` gave, in a run that is resumed."""

    def __init__(
        self,
        model: LanguageModel,
        settings: TrainSettings,
        streams: Streams,
        progress: Progress,
        saved: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        assert isinstance(model.network, RecurrentNetwork)
        self.network = model.network.train()
        self.settings, self.streams, self.progress = settings, streams, progress
        self.recent_loss = MeanLoss()
        self.rate = 0.0  # of the latest update
        self._model, self._saved = model, saved
        self._optimizer: torch.optim.Optimizer | None = None
        self._states: list[State] = []

    @property
    def tokens(self) -> int:
        return self.progress.step * self.streams.tokens_per_step

    @property
    def model(self) -> LanguageModel:
        """The live network, labelled with this step."""
        origin = dataclasses.replace(
            self._model.origin, step=self.progress.step, tokens=self.tokens
        )
        return dataclasses.replace(self._model, origin=origin)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self._optimizer = make_optimizer(self.network, self.settings.optimizer)
        if self._saved:
            self._optimizer.load_state_dict(self._saved["optimizer"])
            own = self._saved["ranks"][self.global_rank]
            self._states = [tuple(x.to(self.device) for x in state) for state in own["states"]]
            self.recent_loss.total += own["loss_total"]
            self.recent_loss.count += own["loss_count"]
            self._saved = None
        return self._optimizer

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        self._begin_step()
        dropout, sparse = self.settings.model.dropout, self.settings.optimizer.sparse_rows
        x = F.dropout(self.network.embed(batch.inputs, sparse), dropout)  # (time, batch, width)
        with self._cell_precision():
            top, states, _ = self.network.run_layers(x, self._states, dropout=dropout)
        self._states = [tuple(part.detach().float() for part in state) for state in states]
        readout = readout_of(self.network)
        features, decoder = readout.features(top).flatten(0, 1), readout.decoder
        if batch.candidates is None:
            loss = exact_loss(features, decoder, batch.targets)
        else:
            loss = sampled_loss(features, decoder, batch.targets, batch.candidates, sparse)
        self.recent_loss.update(loss.detach())
        self.progress.step += 1
        return loss

    def _cell_precision(self) -> AbstractContextManager[Any]:
        """Cells take part in mixed precision only on a CPU that has bfloat16.

        On other CPUs oneDNN's LSTM fails. For cuDNN's, autocast takes float16 whichever type is
        asked for, and without loss scaling the small gradients through time would vanish in it.
        """
        if self.progress.precision == "bf16" and (
            self.device.type == "cuda" or not has_bfloat16(self.device)
        ):
            return torch.autocast(self.device.type, enabled=False)
        return nullcontext()

    def _begin_step(self) -> None:
        step = self.progress.step
        if step % self.streams.steps_per_epoch == 0:
            self._states = self.network.zero_state(self.streams.batch_size)
        self.rate = self.settings.learning_rate * rate_share(self.settings.optimizer, self.progress)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.rate * group["scale"]
        # Seeding every step afresh leaves no random state to save, or for a probe to disturb.
        entropy = np.random.SeedSequence([self.settings.seed, step, self.global_rank, 1])
        seed = int(entropy.generate_state(1)[0])
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
        # Lightning's own refuses a fused optimiser under mixed precision.
        if self.settings.optimizer.clip is not None:
            clip_gradients(self.network.parameters(), self.settings.optimizer.clip)

    def resumable_state(self) -> dict[str, Any] | None:
        """All that the next step depends on besides the weights. Every process must call it."""
        if self._optimizer is None:
            return self._saved
        own = {
            "states": [[part.cpu() for part in state] for state in self._states],
            "loss_total": float(self.recent_loss.total),
            "loss_count": int(self.recent_loss.count),
        }
        ranks = [own] * self.streams.world_size
        if dist.is_initialized():
            dist.all_gather_object(ranks, own)
        return {"optimizer": self._optimizer.state_dict(), "ranks": ranks}

    def check_loss(self, loss: float) -> float:
        if not loss < _HIGHEST_LOSS:
            raise self._diverged(f"the loss is {loss:.3g}".replace("nan", "NaN"))
        return loss

    def check_weights(self) -> None:
        """Called before the weights are measured or saved, so that bad ones never replace good."""
        # The norm also catches weights that are finite, but too large to compute with.
        if not torch.nn.utils.get_total_norm(self.network.parameters()).isfinite():
            raise self._diverged("the weights have overflowed or are NaN")

    def _diverged(self, sign: str) -> TrainingError:
        settings = self.settings
        if self.progress.step == 0:
            return TrainingError(
                f"the untrained model cannot be used: {sign}.\nLower model.embedding_gain (it is "
                f"{settings.model.embedding_gain:g}), and start a new run."
            )
        saved = settings.out and Path(settings.out, "checkpoints", "best.ckpt").exists()
        kept = (
            f"The last good checkpoints are kept in {settings.out}"
            if saved
            else "It had passed no validation, so there is no best.ckpt"
        )
        return TrainingError(
            f"training diverged by step {self.progress.step:,}: {sign}. {kept}.\n"
            f"Lower optimizer.learning_rate (it is {settings.learning_rate:g}) or optimizer.clip, "
            "and start a new run."
        )
