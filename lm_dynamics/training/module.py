"""The Lightning module: the network's state, if it has one, is carried from step to step."""

import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lm_dynamics.checkpoints import native
from lm_dynamics.core.errors import TrainingError
from lm_dynamics.core.metrics import Row
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.trainable import Trainable
from lm_dynamics.text.corpus import Corpus
from lm_dynamics.training.batches import Batch, CandidateSampler, EpochBatches, Streams
from lm_dynamics.training.optimizers import (
    clip_gradients,
    make_optimizer,
    make_scheduler,
    rate_share,
    set_rate,
)
from lm_dynamics.training.perplexity import (
    MeanLoss,
    SplitLoss,
    Window,
    Windows,
    loss_measures,
    split_loss,
)
from lm_dynamics.training.record import RunRecord
from lm_dynamics.training.resume import Progress
from lm_dynamics.training.settings import TrainSettings

_HIGHEST_LOSS = math.log(sys.float_info.max)  # the perplexity of a higher loss overflows


class LanguageModelling(pl.LightningModule):
    """`settings` must be resolved. Only the first process has a `record`, which it writes to."""

    def __init__(
        self,
        model: LanguageModel,
        settings: TrainSettings,
        corpus: Corpus,
        streams: Streams,
        progress: Progress,
    ) -> None:
        super().__init__()
        assert isinstance(model.network, Trainable)
        self.network = model.network.train()
        self.settings, self.corpus = settings, corpus
        self.streams, self.progress = streams, progress
        self.record: RunRecord | None = None
        self.latest_loss: float | None = None  # of the last row of train_loss
        self.validated_step: int | None = None
        self._model, self._recent_loss = model, MeanLoss()
        self._fixed: list[tuple[Tensor, slice, Tensor]] = []
        self._scheduler: LRScheduler | None = None
        self._carried: list[list[Tensor]] = []  # for each batch of an update

    @property
    def tokens(self) -> int:
        return self.progress.step * self.streams.tokens_per_step

    @property
    def model(self) -> LanguageModel:
        """The live network, labelled with this step."""
        origin = replace(self._model.origin, step=self.progress.step, tokens=self.tokens)
        return replace(self._model, origin=origin)

    # Training

    def train_dataloader(self) -> EpochBatches:
        optimizer, sampler = self.settings.optimizer, None
        if optimizer.loss == "sampled":
            sampler = CandidateSampler(self.corpus.token_counts, optimizer.candidates)
        seed, progress = self.settings.seed, self.progress
        return EpochBatches(self.streams, sampler, seed, self._own_batches, lambda: progress.step)

    def configure_optimizers(self) -> Any:
        # A fused optimiser removes float16's loss scale inside its step, too late for clipping.
        optimizer = make_optimizer(self.network, self.settings.optimizer, self._scaler is None)
        optimizer.register_step_post_hook(self._restore_set_weights)
        self._scheduler = make_scheduler(optimizer, self.settings.scheduler)
        if self._scheduler is None or isinstance(self._scheduler, ReduceLROnPlateau):
            return optimizer
        interval = self.settings.scheduler.get("interval", "step")
        return [optimizer], [{"scheduler": self._scheduler, "interval": interval}]

    def begin_step(self) -> None:
        """Set the next update's learning rate, and start each epoch from a zero state."""
        if self.progress.step % self.streams.steps_per_epoch == 0:
            self._carried = [[] for _ in self._own_batches]
        if self.settings.optimizer.schedule != "constant":
            set_rate(self.trainer.optimizers[0], self._scheduled_rate)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        self._seed(self._own_batches[batch.part])
        dropout, sparse = self.settings.model.dropout, self.settings.optimizer.sparse_rows
        inputs, targets, candidates, part = batch
        loss, carried = self.network.loss(
            inputs, targets, candidates, self._carried[part], dropout, sparse
        )
        self._carried[batch.part] = [x.detach().float() for x in carried]
        self._recent_loss.update(loss.detach())
        if batch.part == len(self._carried) - 1:
            self.progress.step += 1
            self._log_training()
        return loss

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        """Set weights add nothing to the gradient's norm, and no update rule may move them."""
        fixed = [] if self.settings.model.learn_timescales else self.network.set_weights()
        self._fixed = [(weight, part, weight.data[part].clone()) for weight, part in fixed]
        for weight, part in fixed:
            if weight.grad is not None:
                weight.grad[part] = 0

    def _restore_set_weights(self, *_: Any) -> None:
        for weight, part, values in self._fixed:
            weight.data[part] = values

    def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
        # Lightning's own clipping refuses a fused optimiser under mixed precision.
        if self.settings.optimizer.clip is not None:
            by_value = self.settings.trainer.arguments.get("gradient_clip_algorithm") == "value"
            clip_gradients(self.network.parameters(), self.settings.optimizer.clip, by_value)

    def _seed(self, batch: int) -> None:
        """Seeding each batch afresh leaves no random state to save, or for a probe to disturb."""
        entropy = np.random.SeedSequence([self.settings.seed, self.progress.step, batch, 1])
        seed = int(entropy.generate_state(1)[0])
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    def _log_training(self) -> None:
        """`train_loss` is the mean since the last row. Reading it waits for a GPU."""
        progress, recent = self.progress, self._recent_loss
        if progress.phase > 1 and progress.step == progress.phase_start + 1:
            self.write({"phase": progress.phase})
        if progress.step % self.settings.trainer.log_every == 0 or progress.finished:
            self.latest_loss = self._checked(float(recent.compute()))
            recent.reset()
            rate = float(self.trainer.optimizers[0].param_groups[-1]["lr"])
            values = {"train_loss": self.latest_loss, "learning_rate": rate}
            self.write(values)
            self._log(values)
        elif self.trainer.loggers:  # a run with callbacks of the user's always has one
            self._log({"train_loss": recent.total / recent.count})

    # Validation

    def val_dataloader(self) -> Windows:
        ids, context = self.corpus.valid.ids, self.network.max_context
        return Windows(ids, context, self.global_rank, self.trainer.world_size)

    def on_validation_epoch_start(self) -> None:
        self.check_weights()
        self._validation = SplitLoss(self.network, over_processes=True)

    def validation_step(self, batch: Window, batch_idx: int) -> None:
        self._validation.add(batch)

    def on_validation_epoch_end(self) -> None:
        loss = self._validation.compute()
        del self._validation  # it holds a copy of the decoder
        if not self.trainer.sanity_checking:
            self._log(self._note_validation(loss) | {"valid_loss": loss})
            self.log("val_loss", loss, logger=False)  # the name that Lightning's examples monitor

    def validate_now(self) -> None:
        """Validate at a step that Lightning's loop does not, such as step 0."""
        self.check_weights()
        self._note_validation(split_loss(self.network, self.corpus.valid.ids))

    def _note_validation(self, loss: float) -> dict[str, float]:
        """Any validation can give best.ckpt, but only those at the fixed interval cut the rate.

        If the one at the last step could, an extended run would differ from an unbroken one.
        """
        progress = self.progress
        progress.note_validation(self._checked(loss))
        self.validated_step = progress.step
        measures = loss_measures("valid", loss, self.settings.model.level, self.corpus.valid)
        self.write(measures)
        if progress.step == 0 or progress.step % (self.settings.trainer.validate_every or 1):
            return measures
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(loss)
        if progress.plateau_loss is None or loss < progress.plateau_loss:
            progress.plateau_loss = loss
        elif self.settings.optimizer.schedule == "plateau":
            progress.cuts, progress.cut_step = progress.cuts + 1, progress.step
            self.write({"rate_cut": self._scheduled_rate})
        return measures

    # Recording and resuming

    def write(self, values: dict[str, float]) -> None:
        """Add rows to metrics.csv at the current step."""
        if self.record:
            rows = [Row(metric, value) for metric, value in values.items()]
            self.record.log(rows, self.progress.step, self.tokens)

    def _log(self, values: dict[str, Any]) -> None:
        """Hand values to Lightning's callbacks and loggers, at the step that metrics.csv gives."""
        shown = ("train_loss", "valid_perplexity") if self.trainer.progress_bar_callback else ()
        for name, value in (values | {"step": self.progress.step}).items():
            self.log(name, torch.as_tensor(value, dtype=torch.float64), prog_bar=name in shown)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Make the files of a ModelCheckpoint ones that `load` opens, like the run's snapshots."""
        theirs, ours = dict(checkpoint), native.to_content(self.model)
        checkpoint.clear()
        checkpoint |= ours | theirs | ours  # the entry that names the format stays first

    def own_state(self) -> dict[str, Any]:
        """What this process's next step depends on, besides the weights and `shared_state`."""
        return {
            "carried": [[x.cpu() for x in carried] for carried in self._carried],
            "loss_total": float(self._recent_loss.total),
            "loss_count": int(self._recent_loss.count),
        }

    def shared_state(self) -> dict[str, Any]:
        """By name, the objects whose `state_dict` is the same in every process."""
        optimizer = self.trainer.optimizers[0]
        parts = {"optimizer": optimizer, "scheduler": self._scheduler, "scaler": self._scaler}
        return {name: part for name, part in parts.items() if part is not None}

    def restore(self, saved: dict[str, Any]) -> None:
        self._carried = [[x.to(self.device) for x in carried] for carried in saved["carried"]]
        self._recent_loss.total += saved["loss_total"]
        self._recent_loss.count += saved["loss_count"]

    @property
    def _own_batches(self) -> range:
        count = self.settings.trainer.accumulate_grad_batches
        return range(self.global_rank * count, (self.global_rank + 1) * count)

    @property
    def _scheduled_rate(self) -> float:
        optimizer = self.settings.optimizer
        assert optimizer.learning_rate is not None
        return optimizer.learning_rate * rate_share(optimizer, self.progress)

    @property
    def _scaler(self) -> Any:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    # Divergence

    def check_weights(self) -> None:
        """Called before the weights are measured or saved, so that bad ones never replace good."""
        # The norm also catches weights that are finite, but too large to compute with.
        if not torch.nn.utils.get_total_norm(self.network.parameters()).isfinite():
            raise self._diverged("the weights have overflowed or are NaN")

    def _checked(self, loss: float) -> float:
        if not loss < _HIGHEST_LOSS:
            raise self._diverged(f"the loss is {loss:.3g}".replace("nan", "NaN"))
        return loss

    def _diverged(self, sign: str) -> TrainingError:
        settings = self.settings
        if self.progress.step == 0 and settings.init:
            return TrainingError(
                f"{settings.init} cannot be trained: {sign}.\nChoose another init=."
            )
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
            f"Lower optimizer.learning_rate (it is {settings.optimizer.learning_rate:g}) or "
            "optimizer.clip, and start a new run."
        )
