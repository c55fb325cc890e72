"""Training batches. Each depends only on the seed, the step and the process."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.core.errors import DataError
from lm_dynamics.measures.statistics import priority_sample

_ROUND_TO = 64  # few distinct shapes, so that each kernel is compiled once
_FLATTEN = 0.75  # rare words are sampled more often than they occur


class Batch(NamedTuple):
    inputs: Tensor  # (time, batch)
    targets: Tensor  # (time * batch,): ids, or places among the candidates
    candidates: tuple[Tensor, Tensor] | None  # ids, and the log-probability of their inclusion
    part: int = 0  # which of the batches that this process accumulates into one update


@dataclass(frozen=True)
class Shuffled:
    """A text with its documents in another order, read as a ring from a random token.

    The ring gives a text of one document another order too. Nothing is copied.
    """

    ids: NDArray[np.integer]
    ends: NDArray[np.int64]  # of each document, in the new order
    shifts: NDArray[np.int64]  # from a place in that document to its place in `ids`
    start: int

    @classmethod
    def of(cls, ids: NDArray[np.integer], offsets: NDArray[np.int64], seed: int) -> Self:
        """`offsets` holds where each document starts, and then the number of tokens."""
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(offsets) - 1)
        ends = np.cumsum(np.diff(offsets)[order])
        return cls(ids, ends, offsets[1:][order] - ends, int(rng.integers(len(ids))))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, places: NDArray[np.int64]) -> NDArray[np.integer]:
        places = (places + self.start) % len(self)
        return self.ids[places + self.shifts[np.searchsorted(self.ends, places, "right")]]


@dataclass(frozen=True)
class Streams:
    """The training text cut into equal stretches, one for each row of each batch of an update."""

    ids: NDArray[np.integer] | Shuffled
    batch_size: int
    sequence_length: int
    batches: int = 1  # in one update, over all processes
    limit: int | None = None  # on the steps of an epoch
    length_setting: ClassVar[str] = "trainer.sequence_length"

    def __post_init__(self) -> None:
        if self.steps_per_epoch < 1:
            raise DataError(
                f"the training split has {len(self.ids):,} tokens, and one step reads "
                f"{self.tokens_per_step + 1:,}.\n"
                f"Give more text, or lower trainer.batch_size or {self.length_setting}."
            )

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.sequence_length * self.batches

    @property
    def steps_per_epoch(self) -> int:
        whole = (len(self.ids) - 1) // self.tokens_per_step
        return min(whole, self.limit or whole)

    def window(self, step: int, batch: int) -> NDArray[np.int64]:
        """(sequence_length + 1, batch_size): each row goes on from where the last step ended."""
        stretch = (len(self.ids) - 1) // (self.batch_size * self.batches)
        starts = (batch * self.batch_size + np.arange(self.batch_size)) * stretch
        offset = step % self.steps_per_epoch * self.sequence_length
        places = starts + offset + np.arange(self.sequence_length + 1)[:, None]
        return np.asarray(self.ids[places], dtype=np.int64)


@dataclass(frozen=True)
class ShuffledWindows(Streams):
    """For a model with no state: each epoch cuts the text anew, into shuffled windows."""

    seed: int = 0
    length_setting = "model.context"

    def window(self, step: int, batch: int) -> NDArray[np.int64]:
        epoch, step = divmod(step, self.steps_per_epoch)
        # As with streams, a limited epoch repeats the same batches.
        starts = _starts(len(self.ids), self.sequence_length, self.seed, 0 if self.limit else epoch)
        first = (step * self.batches + batch) * self.batch_size
        places = (
            starts[first : first + self.batch_size] + np.arange(self.sequence_length + 1)[:, None]
        )
        return np.asarray(self.ids[places % len(self.ids)], dtype=np.int64)


@lru_cache(maxsize=1)
def _starts(tokens: int, length: int, seed: int, epoch: int) -> NDArray[np.int64]:
    rng = np.random.default_rng([seed, epoch, 0, 2])
    return rng.integers(length) + length * rng.permutation(tokens // length)


class CandidateSampler:
    """A batch's own targets and about `extra` other words."""

    def __init__(self, counts: NDArray[np.integer], extra: int) -> None:
        self.weights = (np.asarray(counts) + 1.0) ** _FLATTEN
        self.extra = extra

    def draw(
        self, targets: NDArray[np.int64], rng: np.random.Generator
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The candidates in order of id, and the log-probability that each had of being drawn."""
        size = -(-(len(np.unique(targets)) + self.extra) // _ROUND_TO) * _ROUND_TO
        return priority_sample(self.weights, targets, size, rng)


def make_batch(
    window: NDArray[np.int64], sampler: CandidateSampler | None, rng: np.random.Generator
) -> Batch:
    inputs, targets = torch.from_numpy(window[:-1]), window[1:].ravel()
    if sampler is None:
        return Batch(inputs, torch.from_numpy(targets), None)
    ids, log_inclusion = sampler.draw(targets, rng)
    places = torch.from_numpy(np.searchsorted(ids, targets))
    return Batch(inputs, places, (torch.from_numpy(ids), torch.from_numpy(log_inclusion)))


@dataclass(frozen=True)
class EpochBatches:
    """One process's batches, from the run's current step to the end of that epoch."""

    streams: Streams
    sampler: CandidateSampler | None
    seed: int
    parts: range  # which of an update's batches this process reads
    current_step: Callable[[], int]

    def __len__(self) -> int:
        return self.streams.steps_per_epoch * len(self.parts)

    def __iter__(self) -> Iterator[Batch]:
        first, epoch = self.current_step(), self.streams.steps_per_epoch
        for step in range(first, (first // epoch + 1) * epoch):
            for part, batch in enumerate(self.parts):
                rng = np.random.default_rng([self.seed, step, batch])
                window = self.streams.window(step, batch)
                yield make_batch(window, self.sampler, rng)._replace(part=part)
