"""Training batches. Each depends only on the seed, the step and the process."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.errors import DataError

_ROUND_TO = 64  # few distinct shapes, so that kernels are compiled once
_FLATTEN = 0.75  # rare words are sampled more often than they occur


class Batch(NamedTuple):
    inputs: Tensor  # (time, batch)
    targets: Tensor  # (time * batch,): ids, or places among the candidates
    candidates: tuple[Tensor, Tensor] | None  # ids, and the log-probability of their inclusion


@dataclass(frozen=True)
class Streams:
    """The training text cut into equal stretches, one for each row of each process's batch."""

    ids: NDArray[np.integer]
    batch_size: int
    sequence_length: int
    world_size: int = 1

    def __post_init__(self) -> None:
        if self.steps_per_epoch < 1:
            raise DataError(
                f"the training split has {len(self.ids):,} tokens, and one step reads "
                f"{self.tokens_per_step + 1:,}.\n"
                "Give more text, or lower trainer.batch_size or trainer.sequence_length."
            )

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.sequence_length * self.world_size

    @property
    def steps_per_epoch(self) -> int:
        return (len(self.ids) - 1) // self.tokens_per_step

    def window(self, step: int, rank: int) -> NDArray[np.int64]:
        """(sequence_length + 1, batch_size): each row goes on from where the last step ended."""
        stretch = (len(self.ids) - 1) // (self.batch_size * self.world_size)
        starts = (rank * self.batch_size + np.arange(self.batch_size)) * stretch
        offset = step % self.steps_per_epoch * self.sequence_length
        places = starts + offset + np.arange(self.sequence_length + 1)[:, None]
        return np.asarray(self.ids[places], dtype=np.int64)


class CandidateSampler:
    """A batch's own targets and about `extra` other words, by priority sampling.

    Priority sampling (Duffield, Lund & Thorup 2007) draws a set of fixed size without replacement,
    and gives the inclusion probabilities that make a sum over that set unbiased.
    """

    def __init__(self, counts: NDArray[np.integer], extra: int) -> None:
        self.weights = (np.asarray(counts) + 1.0) ** _FLATTEN
        self.extra = extra

    def draw(
        self, targets: NDArray[np.int64], rng: np.random.Generator
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The candidates in order of id, and the log-probability that each had of being drawn."""
        size = -(-(len(np.unique(targets)) + self.extra) // _ROUND_TO) * _ROUND_TO
        if size >= len(self.weights):
            return np.arange(len(self.weights)), np.zeros(len(self.weights), np.float32)
        weights = self.weights.copy()
        weights[targets] = np.inf
        priority = weights / (1 - rng.random(len(weights)))
        order = np.argpartition(-priority, size)
        chosen, threshold = np.sort(order[:size]), priority[order[size]]
        return chosen, np.log(np.minimum(1, weights[chosen] / threshold), dtype=np.float32)


def make_batch(
    window: NDArray[np.int64], sampler: CandidateSampler | None, rng: np.random.Generator
) -> Batch:
    inputs, targets = torch.from_numpy(window[:-1]), window[1:].ravel()
    if sampler is None:
        return Batch(inputs, torch.from_numpy(targets), None)
    ids, log_inclusion = sampler.draw(targets, rng)
    places = torch.from_numpy(np.searchsorted(ids, targets))
    return Batch(inputs, places, (torch.from_numpy(ids), torch.from_numpy(log_inclusion)))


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
