"""A network with the vocabulary and tokeniser that it was trained with."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.errors import DataError, SettingError
from lm_dynamics.models.network import Network
from lm_dynamics.models.precision import measuring
from lm_dynamics.models.scoring import stream_log_probabilities
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Origin:
    """Where a model came from, as far as that is known."""

    path: Path | None = None
    format: str = ""
    step: int | None = None
    tokens: int | None = None  # how many it had trained on
    data_hash: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class LanguageModel:
    """What `load` returns. Layers and units count from 0.

    Example:
        model = lm_dynamics.load("runs/first/checkpoints/best.ckpt")
        tokens = model.tokenize("The keys to the cabinet are here.")
        intact = model.log_probabilities(tokens)
        ablated = model.log_probabilities(tokens, silenced={1: [3, 17]})
        forget = model.states(tokens)[1]["forget"]
    """

    network: Network
    vocabulary: Vocabulary
    tokenizer: Tokenizer
    origin: Origin = field(default_factory=Origin)

    def __repr__(self) -> str:
        return f"LanguageModel({self.tokenizer.level}, {self.network.architecture.describe()})"

    def tokenize(self, text: str) -> list[str]:
        """Raw text, cut as this model's training text was."""
        return self.tokenizer.tokenize(text)

    def log_probabilities(
        self, tokens: Sequence[str], silenced: Mapping[int, Iterable[int]] | None = None
    ) -> NDArray[np.float32]:
        """The natural log-probability of each token after the first, from a zero state.

        `silenced` lists, by layer, units whose output is held at 0 at every step.
        """
        masks = {layer: self._mask(layer, list(units)) for layer, units in (silenced or {}).items()}
        return stream_log_probabilities(self.network, self._ids(tokens), masks).cpu().numpy()

    def states(self, tokens: Sequence[str]) -> list[dict[str, NDArray[np.float32]]]:
        """For each layer, its states and gates after each token: (tokens, units), by name."""
        with measuring(self.network):
            traces, _ = self.network.trace(self.network.embed(self._ids(tokens)[:, None]))
        return [{name: x[:, 0].cpu().numpy() for name, x in trace.items()} for trace in traces]

    def _ids(self, tokens: Sequence[str]) -> Tensor:
        # A word model would read a bare string letter by letter, without complaint.
        if len(tokens) == 0 or (isinstance(tokens, str) and self.tokenizer.level == "word"):
            raise DataError(
                f"tokens must be a list of one or more strings, not {tokens!r:.40}.\n"
                "model.tokenize(text) makes one from raw text."
            )
        return torch.as_tensor(self.vocabulary.encode(list(tokens)), device=self.network.device)

    def _mask(self, layer: int, units: list[int]) -> Tensor:
        widths = self.network.architecture.widths
        if layer not in range(len(widths)) or any(u not in range(widths[layer]) for u in units):
            raise SettingError(
                f"units {units} of layer {layer} do not all exist: the widths are {list(widths)}.\n"
                "Count layers and units from 0."
            )
        return torch.isin(torch.arange(widths[layer]), torch.tensor(units, dtype=torch.long))
