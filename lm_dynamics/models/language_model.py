"""A network with the vocabulary and tokeniser that it was trained with."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.errors import DataError, SettingError, warn
from lm_dynamics.models.network import Network
from lm_dynamics.models.precision import measuring
from lm_dynamics.models.scoring import stream_log_probabilities
from lm_dynamics.text.documents import Document, Sentence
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
    seed: int | None = None  # of its training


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

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokenizer", self.tokenizer.for_vocabulary(self.vocabulary))

    def __repr__(self) -> str:
        return f"LanguageModel({self.tokenizer.level}, {self.network.architecture.describe()})"

    def tokenize(self, text: str) -> list[str]:
        """Raw text, cut as this model's training text was."""
        return self.tokenizer.tokenize(text)

    def log_probabilities(
        self, tokens: Sequence[str], silenced: Mapping[int, Iterable[int]] | None = None
    ) -> NDArray[np.float32]:
        """The natural log-probability of each token after the first, from a zero state.

        `silenced` lists, by layer, units whose output is held at 0 at every step. A word that
        the vocabulary lacks is read and scored as the unknown token, with a warning.
        """
        masks = {layer: self._mask(layer, list(units)) for layer, units in (silenced or {}).items()}
        return stream_log_probabilities(self.network, self._ids(tokens), masks).cpu().numpy()

    def states(self, tokens: Sequence[str]) -> list[dict[str, NDArray[np.float32]]]:
        """For each layer, its states and gates after each token: (tokens, units), by name."""
        with measuring(self.network):
            traces, _ = self.network.trace(self.network.embed(self._ids(tokens)[:, None]))
        return [{name: x[:, 0].cpu().numpy() for name, x in trace.items()} for trace in traces]

    def readable(self, documents: Sequence[Document], name: str) -> Sequence[Document]:
        """The text that this model can read: all of it, if it has a token for unknown words.

        Otherwise the sentences that its vocabulary does not cover are left out, with a warning.
        """
        if self.vocabulary.unknown is not None:
            return documents

        def covered(sentence: Sentence) -> bool:
            return all(token in self.vocabulary for token in self.tokenizer.tokens(sentence))

        kept = [
            replace(document, sentences=tuple(run))
            for document in documents
            for is_covered, run in groupby(document.sentences, covered)
            if is_covered
        ]
        before, after = (sum(len(d.sentences) for d in some) for some in (documents, kept))
        cure = "If one of its tokens stands for unknown words, name it: load.unknown_token=TOKEN"
        if before and not after:
            raise DataError(
                f"every sentence of {name} holds a token that the vocabulary lacks, and it has no "
                f"unknown token.\nUse a text in its language and spelling. {cure}"
            )
        if after < before:
            warn(
                f"The vocabulary has no unknown token, so {before - after:,} of the {before:,} "
                f"sentences of {name} were left out for holding a token that it lacks. {cure}"
            )
        return kept

    def _ids(self, tokens: Sequence[str]) -> Tensor:
        by_word = self.tokenizer.level == "word"
        # A word model would read a bare string letter by letter, without complaint.
        bare = by_word and isinstance(tokens, str)
        if len(tokens) == 0 or bare or not all(isinstance(token, str) for token in tokens):
            raise DataError(
                f"tokens must be one list of one or more strings, not {tokens!r:.60}.\n"
                "model.tokenize(text) makes one from raw text. Pass one text to each call."
            )
        unknown = [token for token in tokens if token not in self.vocabulary]
        if phrases := [token for token in unknown if len(token.split()) > 1]:
            raise DataError(
                f"{phrases[0]!r:.60} is a text, not a token.\n"
                "Pass model.tokenize(text), and one text to each call."
            )
        ids = self.vocabulary.encode(list(tokens))
        if unknown:
            warn(
                f"The vocabulary lacks {len(unknown):,} of these {len(tokens):,} tokens, such as "
                f"{unknown[0]!r}. Each is read and scored as {self.vocabulary.unknown}."
            )
        return torch.as_tensor(ids, device=self.network.device)

    def _mask(self, layer: int, units: list[int]) -> Tensor:
        widths = self.network.architecture.widths
        if layer not in range(len(widths)) or any(u not in range(widths[layer]) for u in units):
            raise SettingError(
                f"units {units} of layer {layer} do not all exist: the widths are {list(widths)}.\n"
                "Count layers and units from 0."
            )
        return torch.isin(torch.arange(widths[layer]), torch.tensor(units, dtype=torch.long))
