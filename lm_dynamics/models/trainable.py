"""All that training and checkpoints ask of a network beyond what analyses do, and its losses."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_dynamics.core.errors import CheckpointError
from lm_dynamics.models.arithmetic import chunks, linear, packing, plus_product
from lm_dynamics.models.cores import cores, drawing_weights, side_by_side, workers
from lm_dynamics.models.protocol import Network, readout_of
from lm_dynamics.models.settings import ModelSettings
from lm_dynamics.models.softmax import BITS, Candidates

_SHARED_PRODUCTS = 50_000_000  # of tokens and the decoder's weights; fewer are not worth sharing
_BLOCK = 128  # a CPU multiplies whole blocks of rows fastest


@dataclass(frozen=True)
class Config(ABC):
    """A network's shape, in plain values that a checkpoint stores. Making one allocates nothing."""

    @staticmethod
    @abstractmethod
    def kinds() -> Collection[str]:
        """The values of `model.cell` that choose this family."""

    @classmethod
    @abstractmethod
    def of(cls, settings: ModelSettings, vocabulary_size: int) -> Self: ...

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The `model.` settings that describe this shape."""

    @abstractmethod
    def describe(self) -> str: ...

    @property
    @abstractmethod
    def parameters(self) -> int: ...

    @property
    def kept_per_token(self) -> int:
        """The fewest activations that the backward pass needs for each token."""
        return 0


class Trainable(Network):
    """A family's network is built from its config alone, and is listed in `FAMILIES`.

    One that carries no state sets `max_context`, and is validated on windows that overlap by half.
    """

    family: ClassVar[str]
    config_class: ClassVar[type[Config]]
    embedding: nn.Embedding | None
    has_plain_loss: bool = True
    """Whether its loss is the softmax's of its decoder alone, which can be sampled."""

    def __init__(self, architecture: Config, *others: Any) -> None:
        super().__init__(*others)
        self.architecture = architecture

    @abstractmethod
    def top_states(
        self, ids: Tensor, carried: list[Tensor], dropout: float = 0.0, sparse: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        """(time, batch) -> what the readout reads (time, batch, width), and the state to carry on.

        `carried` is what the last batch gave, or empty at the start. Gradients pass through, and
        `sparse` asks that the embedding's hold only the rows of `ids`.
        """

    def features(self, top: Tensor) -> Tensor:
        """What the decoder reads, with gradients."""
        return readout_of(self).features(top)

    def loss(
        self,
        ids: Tensor,
        targets: Tensor,
        candidates: Candidates | None,
        carried: list[Tensor],
        dropout: float = 0.0,
        sparse: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        """A batch's mean loss, and the state to carry on. `targets` are (time * batch,)."""
        decoder = readout_of(self).decoder
        # A tied embedding then adds its few rows to the decoder's gradient, and not a whole table.
        is_tied = self.embedding is not None and self.embedding.weight is decoder.weight
        by_rows = sparse or (is_tied and candidates is None and ids.is_cpu)
        top, carried = self.top_states(ids, carried, dropout, by_rows)
        features = self.features(top).flatten(0, 1)
        if candidates is None:
            return exact_loss(features, decoder, targets), carried
        return sampled_loss(features, decoder, targets, candidates, sparse), carried

    def set_weights(self) -> list[tuple[Tensor, slice]]:
        """The parts of weights that `model.timescales` set, which training leaves as they are."""
        return []

    @classmethod
    def from_seed(cls, architecture: Config, seed: int) -> Self:
        """Fresh weights on the CPU. The global generator is left as it was."""
        with drawing_weights(seed):
            return cls(architecture).float().eval()

    @classmethod
    def from_weights(cls, architecture: Config, weights: Mapping[str, Tensor]) -> Self:
        """A network that holds float32 copies of `weights`. A missing bias is zero."""
        network = cls.from_seed(architecture, seed=0)
        zeros = {k: torch.zeros_like(v) for k, v in network.state_dict().items() if "bias" in k}
        try:
            network.load_state_dict({**zeros, **weights})
        except RuntimeError as error:
            raise CheckpointError(
                f"the weights do not fit a {architecture.describe()}: {error}\n"
                "The file is damaged: fetch or save it again."
            ) from error
        return network

    def describe(self) -> str:
        return self.architecture.describe()

    def untrained(self, seed: int) -> Self:
        return self.from_seed(self.architecture, seed).to(self.device)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Forms its gradients in the forward pass, while each chunk of logits is still in the cache."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
    ) -> Tensor:
        device, count = x.device, len(x)
        mixed = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if mixed else weight.dtype
        x, has_bias = x.to(weight.dtype), ctx.needs_input_grad[2]
        weight, bias = weight.to(dtype), None if bias is None else (bias * BITS).to(dtype)
        # Workers take the cores that the step's other operations leave idle.
        is_large = count * weight.numel() >= _SHARED_PRODUCTS
        parts = min(workers(device), cores() // torch.get_num_threads()) if is_large else 1

        def summed(share: tuple[Tensor, Tensor]) -> _Sums:
            return _summed(*share, weight, bias, has_bias)

        with torch.autocast(device.type, enabled=False), packing():
            shares = zip(x.chunk(parts), targets.chunk(parts), strict=True)
            totals, by_x, *by_decoder = zip(*side_by_side(summed, shares, device), strict=True)
        added = (None if each[0] is None else reduce(Tensor.add_, each) for each in by_decoder)
        ctx.gradients, ctx.count = (torch.cat(by_x), *added), count
        return reduce(Tensor.add_, totals) / count

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        scale = upstream / ctx.count
        gradients = *ctx.gradients, None
        return tuple(
            g if g is None else torch.mul(g, scale, out=g.new_empty(g.shape)) for g in gradients
        )


_Sums = tuple[Tensor, Tensor, Tensor | None, Tensor | None]


def _summed(
    x: Tensor, targets: Tensor, weight: Tensor, bias: Tensor | None, has_bias: bool
) -> _Sums:
    """The summed loss, and its gradients by `x`, the weight and the bias, which comes in bits."""
    total, by_x, by_weight, dtype = x.new_zeros(()), [], None, weight.dtype
    by_bias = x.new_zeros(len(weight)) if has_bias else None
    size = -(-len(x) // chunks(len(x), len(weight), x.device))
    size -= size % _BLOCK if _BLOCK < size < len(x) else 0
    for rows, target in zip(x.split(size), targets[:, None].split(size), strict=True):
        logits = linear((rows * BITS).to(dtype), weight, bias).to(x.dtype)
        own = logits.sub_(logits.amax(1, keepdim=True)).gather(1, target)
        odds = logits.exp2_().scatter_(1, target, 0.0)  # (rows, vocabulary)
        others = odds.sum(1, keepdim=True)
        whole = others + own.exp2()
        total += (whole.log() - own / BITS).sum()
        # This is p - onehot, times `whole`. The small matrices are divided instead.
        error = odds.scatter_(1, target, -others)
        if by_bias is not None:
            by_bias.addmv_(error.T, 1 / whole[:, 0])
        error = error.to(dtype)
        by_x.append(linear(error, weight.T) / whole)
        by_weight = plus_product(by_weight, error.T, (rows / whole).to(dtype))
    return total, torch.cat(by_x), by_weight, by_bias


def exact_loss(features: Tensor, decoder: nn.Linear, targets: Tensor) -> Tensor:
    """Mean cross-entropy under the full softmax. (tokens, width), (tokens,) -> ()."""
    return _ChunkedCrossEntropy.apply(features, decoder.weight, decoder.bias, targets)


def sampled_loss(
    features: Tensor,
    decoder: nn.Linear,
    targets: Tensor,
    candidates: Candidates,
    sparse: bool = False,
) -> Tensor:
    """Mean cross-entropy with the softmax's sum estimated from some of the words.

    `targets` index into the candidates. Dividing a term by its probability of being included makes
    the sum unbiased.
    """
    ids, log_inclusion = candidates
    weight = F.embedding(ids, decoder.weight, sparse=sparse)
    bias = 0 if decoder.bias is None else decoder.bias[ids]
    return _ChunkedCrossEntropy.apply(features, weight, bias - log_inclusion, targets)
