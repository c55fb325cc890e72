"""The training batches, as Lightning asks for them."""

from collections.abc import Iterator

import numpy as np
import pytorch_lightning as pl

from lm_dynamics.training.batches import Batch, CandidateSampler, Streams, make_batch


class StreamData(pl.LightningDataModule):
    """The batches of the steps that remain. Lightning sees them as one epoch."""

    def __init__(
        self, streams: Streams, sampler: CandidateSampler | None, steps: range, seed: int
    ) -> None:
        super().__init__()
        self.streams, self.sampler, self.steps, self.seed = streams, sampler, steps, seed

    def train_dataloader(self) -> Iterator[Batch]:
        rank = self.trainer.global_rank if self.trainer else 0
        for step in self.steps:
            rng = np.random.default_rng([self.seed, step, rank])
            yield make_batch(self.streams.window(step, rank), self.sampler, rng)
