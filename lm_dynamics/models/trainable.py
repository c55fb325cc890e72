"""All that training and checkpoints may ask of a network, beyond what analyses ask."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from lm_dynamics.core.errors import CheckpointError
from lm_dynamics.models.protocol import Network, readout_of
from lm_dynamics.models.settings import ModelSettings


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

    Its readout is linear, with a bias. One that carries no state sets `max_context`, and is
    validated on windows that overlap by half.
    """

    family: ClassVar[str]
    config_class: ClassVar[type[Config]]
    embedding: nn.Embedding | None

    def __init__(self, architecture: Config) -> None:
        super().__init__()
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
