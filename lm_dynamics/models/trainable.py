"""All that training and checkpoints ask of a network beyond what analyses do, and its losses."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_dynamics.core.errors import CheckpointError
from lm_dynamics.models.arithmetic import chunks, linear, packing, plus_product
from lm_dynamics.models.protocol import Network, readout_of
from lm_dynamics.models.settings import ModelSettings

_BITS = 1 / math.log(2)  # logits are in bits, because exp2 is much faster than exp on some CPUs
_BLOCK = 128  # a CPU multiplies whole blocks of rows fastest

Candidates = tuple[Tensor, Tensor]
"""Some words' ids, and the log-probability that each had of being included."""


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
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
            torch.default_generator.manual_seed(seed)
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
        total, by_x = weight.new_zeros(()), []
        by_weight = None
        by_bias = weight.new_zeros(len(weight)) if ctx.needs_input_grad[2] else None
        weight, bias = weight.to(dtype), None if bias is None else (bias * _BITS).to(dtype)
        size, x = -(-count // chunks(count, len(weight), device)), x.to(total.dtype)
        size -= size % _BLOCK if _BLOCK < size < count else 0
        with torch.autocast(device.type, enabled=False), packing():
            for rows, target in zip(x.split(size), targets[:, None].split(size), strict=True):
                logits = linear((rows * _BITS).to(dtype), weight, bias).to(total.dtype)
                own = logits.sub_(logits.amax(1, keepdim=True)).gather(1, target)
                odds = logits.exp2_().scatter_(1, target, 0.0)  # (rows, vocabulary)
                others = odds.sum(1, keepdim=True)
                whole = others + own.exp2()
                total += (whole.log() - own / _BITS).sum()
                # This is p - onehot, times `whole`. The small matrices are divided instead.
                error = odds.scatter_(1, target, -others)
                if by_bias is not None:
                    by_bias.addmv_(error.T, 1 / whole[:, 0])
                error = error.to(dtype)
                by_x.append(linear(error, weight.T) / whole)
                by_weight = plus_product(by_weight, error.T, (rows / whole).to(dtype))
        ctx.gradients, ctx.count = (torch.cat(by_x), by_weight, by_bias), count
        return total / count

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        scale = upstream / ctx.count
        gradients = *ctx.gradients, None
        return tuple(
            g if g is None else torch.mul(g, scale, out=g.new_empty(g.shape)) for g in gradients
        )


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
