"""Exact loss over a whole split, summed in float64 across batches and processes."""

import math

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import Metric

from lm_dynamics.measures.covariance import float64_device
from lm_dynamics.models.arithmetic import measuring
from lm_dynamics.models.protocol import readout_of
from lm_dynamics.models.recurrent.network import RecurrentNetwork

_SHORTEST_STREAM = 5000  # each starts from a zero state, which must cost next to nothing
_MOST_STREAMS = 64
_WINDOW = 128


class MeanLoss(Metric):
    """Sums logarithms: torchmetrics' Perplexity is infinite if one probability underflows."""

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


def split_loss(
    network: RecurrentNetwork, ids: NDArray[np.integer], together: bool = False
) -> float:
    """Nats per token under the full softmax, over every token of `ids`.

    The split is read as contiguous streams side by side. Its last token, which ends a document,
    stands before its first. With `together`, the processes share out the same streams.
    """
    streams = min(max(len(ids) // _SHORTEST_STREAM, 1), _MOST_STREAMS)
    length = -(-len(ids) // streams)
    starts = np.arange(streams) * length
    if together := together and dist.is_initialized():
        starts = starts[dist.get_rank() :: dist.get_world_size()]
    device, states = network.device, None
    mean = MeanLoss(sync=together).to(float64_device(device))
    mean.update(torch.empty(0, device=device))  # a process may be left without a stream
    with measuring(network):
        for offset in range(0, length if len(starts) else 0, _WINDOW):
            places = starts + np.arange(offset - 1, min(offset + _WINDOW, length))[:, None]
            window = torch.from_numpy(ids[places % len(ids)].astype(np.int64)).to(device)
            top, states = network(window[:-1], states)
            scores = readout_of(network).log_probabilities(top, window[1:])
            mean.update(-scores[torch.from_numpy(places[1:] < len(ids))])
    return float(mean.compute())


def loss_measures(split: str, loss: float, level: str) -> dict[str, float]:
    """A mean loss under the names that metrics.csv and summary.json give it."""
    measures = {f"{split}_perplexity": math.exp(loss)}
    if level == "char":
        measures[f"{split}_bits_per_character"] = loss / math.log(2)
    return measures
