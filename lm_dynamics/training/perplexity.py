"""Exact loss over a whole split, summed in float64 across batches and processes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import Metric

from lm_dynamics.core.summary import NgramScores
from lm_dynamics.measures.covariance import float64_device
from lm_dynamics.measures.ngram import ngram_loss
from lm_dynamics.models.arithmetic import measuring
from lm_dynamics.models.cores import workers
from lm_dynamics.models.protocol import readout_of
from lm_dynamics.models.trainable import Trainable
from lm_dynamics.text.corpus import Corpus, Split

_SHORTEST_STREAM = 5000  # long enough that starting from a zero state barely raises the loss
_MOST_STREAMS = 64
_WINDOW = 128
_FEWEST_AT_ONCE = 512  # tokens, so that a short split's few streams get longer windows
_TOKENS_AT_ONCE = 4096
_NGRAM_TOKENS = 4_000_000  # the most that are counted, or scored at once, which bounds the memory


class MeanLoss(Metric):
    """It sums logarithms. torchmetrics' Perplexity is infinite if a probability underflows."""

    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self, sync: bool = True) -> None:
        super().__init__(sync_on_compute=sync, compute_with_cache=False)
        self.add_state("total", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, losses: Tensor) -> None:
        self.total += losses.to(self.total.device).sum(dtype=torch.float64)
        self.count += losses.numel()

    def compute(self) -> Tensor:
        return self.total / self.count


class Window(NamedTuple):
    inputs: Tensor  # (time, streams)
    targets: Tensor
    counted: Tensor  # false past the end of the split, and for tokens that are only context


@dataclass(frozen=True)
class Windows:
    """A split as batches of rows, of which each process reads its share.

    A network that carries its state reads contiguous streams. Any other reads windows that overlap
    by half. The split's last token, which ends a document, is the input that predicts its first.
    """

    ids: NDArray[np.integer]
    context: int | None  # the network's longest, if it carries no state
    rank: int = 0
    world_size: int = 1

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Window]:
        for starts, firsts, length in self._batches:
            own = slice(self.rank, None, self.world_size)
            places = starts[own] + np.arange(-1, length)[:, None]
            window = torch.from_numpy(self.ids[places % len(self.ids)].astype(np.int64))
            counted = (places < len(self.ids)) & (places >= firsts[own])
            yield Window(window[:-1], window[1:], torch.from_numpy(counted[1:]))

    @cached_property
    def _batches(self) -> list[tuple[NDArray[np.int64], NDArray[np.int64], int]]:
        """Each row's first target and first counted target, and the rows' length."""
        tokens = len(self.ids)
        if self.context:
            length = min(self.context, tokens)
            ends = np.append(np.arange(length, tokens, max(length // 2, 1)), tokens)
            firsts, rows = np.append(0, ends[:-1]), max(_TOKENS_AT_ONCE // length, self.world_size)
            return [
                (ends[n : n + rows] - length, firsts[n : n + rows], length)
                for n in range(0, len(ends), rows)
            ]
        streams = min(max(tokens // _SHORTEST_STREAM, 1), _MOST_STREAMS)
        length = -(-tokens // streams)
        starts, window = np.arange(streams) * length, max(_WINDOW, _FEWEST_AT_ONCE // streams)
        return [(starts + n, starts, min(window, length - n)) for n in range(0, length, window)]


class SplitLoss:
    """Nats per token under the full softmax, over windows that are added in order."""

    def __init__(self, network: Trainable, over_processes: bool = False) -> None:
        self._network = network
        # Workers share a recurrent network's streams. Other networks' rows share only the softmax.
        shares = workers(network.device) if network.is_recurrent else 1
        self._carried: list[list[Tensor]] = [[] for _ in range(shares)]
        self._packed: dict[Tensor, Tensor] = {}
        self._mean = MeanLoss(sync=over_processes).to(float64_device(network.device))
        self._mean.update(torch.empty(0))  # a process may be left without a stream

    def add(self, window: Window) -> None:
        network, shares = self._network, len(self._carried)
        parts = [*zip(*(x.to(network.device).chunk(shares, 1) for x in window), strict=True)]

        def scored(share: int) -> Tensor:
            inputs, targets, counted = parts[share]
            top, self._carried[share] = network.top_states(inputs, self._carried[share])
            return readout_of(network).log_probabilities(top[counted], targets[counted])

        if window.inputs.numel():
            with measuring(network, self._packed):
                self._mean.update(-torch.cat(network.side_by_side(scored, range(len(parts)))))

    def compute(self) -> float:
        return float(self._mean.compute())


def split_loss(network: Trainable, ids: NDArray[np.integer]) -> float:
    """Nats per token over every token of `ids`, in this process alone."""
    loss = SplitLoss(network)
    for window in Windows(ids, network.max_context):
        loss.add(window)
    return loss.compute()


def ngram_baseline(corpus: Corpus) -> NgramScores:
    """What a model of word or subword pairs, or of five characters, scores on the test split."""
    level, train = corpus.tokenizer.level, corpus.train.ids[:_NGRAM_TOKENS]
    order = 5 if level == "char" else 2
    parts = np.array_split(corpus.test.ids, math.ceil(len(corpus.test.ids) / _NGRAM_TOKENS))
    losses = [ngram_loss(train, part, order, len(corpus.vocabulary)) for part in parts]
    loss = float(np.average(losses, weights=[len(part) for part in parts]))
    counted = {"order": order, "training_tokens": len(train)}
    return NgramScores.of(counted | loss_measures("test", loss, level, corpus.test))


def loss_measures(
    name: str, loss: float, level: str, split: Split | None = None
) -> dict[str, float]:
    """A mean loss under the names that metrics.csv and summary.json give it."""
    measures = {f"{name}_perplexity": math.exp(loss)}
    if level == "char":
        measures[f"{name}_bits_per_character"] = loss / math.log(2)
    if split and split.text_bytes:
        measures[f"{name}_bits_per_byte"] = loss / math.log(2) * len(split.ids) / split.text_bytes
    return measures
