"""A network with the vocabulary and tokeniser that it was trained with."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lm_dynamics.core.errors import DataError, warn
from lm_dynamics.models import prediction
from lm_dynamics.models.arithmetic import own_products
from lm_dynamics.models.huggingface import export
from lm_dynamics.models.protocol import Network, checked_units
from lm_dynamics.models.settings import Sampling
from lm_dynamics.models.states import token_states, word_states
from lm_dynamics.models.units import holding
from lm_dynamics.text.codec import Codec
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
    data: dict[str, Any] | None = None  # the `data` settings that split its corpus, less the path


@dataclass(frozen=True, eq=False, repr=False)
class LanguageModel:
    """What `load` returns. Layers and units count from 0.

    >>> model = lm_dynamics.load("runs/demo/checkpoints/best.ckpt")
    >>> tokens = model.tokenize("The house is old.")
    >>> tokens
    ['The', 'house', 'is', 'old', '.', '<eos>']
    >>> cost = model.log_probabilities(tokens) - model.log_probabilities(tokens, silenced={1: [3]})
    >>> len(cost), len(model.states(tokens)[1]["forget"])
    (5, 6)
    """

    network: Network
    vocabulary: Vocabulary
    tokenizer: Tokenizer
    origin: Origin = field(default_factory=Origin)

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokenizer", self.tokenizer.for_vocabulary(self.vocabulary))

    @property
    def codec(self) -> Codec:
        return Codec(self.tokenizer, self.vocabulary)

    def __repr__(self) -> str:
        return f"LanguageModel({self.tokenizer.level}, {self.network.describe()})"

    def tokenize(self, text: str) -> list[str]:
        """Raw text, cut as this model's training text was."""
        return self.tokenizer.tokenize(text)

    @own_products()
    def log_probabilities(
        self,
        tokens: Sequence[str],
        silenced: Mapping[int, Iterable[int]] | None = None,
        *,
        site: str | None = None,
    ) -> NDArray[np.float32]:
        """The natural log-probability of each token after the first, from a zero state.

        `silenced` lists, by layer, units whose output is held at 0 at every step: heads, with
        `site="head"`. A word that the vocabulary lacks is read and scored as the unknown token,
        with a warning.
        """
        held = holding([checked_units(self.network, silenced, site)])
        return self.network.score([self._ids(tokens)], interventions=held)[0, 1:].cpu().numpy()

    @own_products()
    def states(self, tokens: Sequence[str]) -> list[dict[str, NDArray[np.float32]]]:
        """For each layer, its states and gates after each token: (tokens, units), by name.

        Heads are (tokens, heads, a head's dimensions).
        """
        return token_states(self.network, self._ids(tokens))

    @own_products()
    def word_states(
        self, words: Iterable[str], layer: int, site: str | None = None
    ) -> NDArray[np.float32]:
        """A row for each word as written: a site's state after its last token, (words, units).

        The words are one text of any length, read after the model's sentence start. `site` is a
        name that `states` gives, and by default the one that an analysis maps.

        >>> model = lm_dynamics.load("runs/demo/checkpoints/best.ckpt")
        >>> len(model.word_states(["The", "house", "is", "old."], layer=1))
        4
        """
        return word_states(self.network, self.codec, words, layer, site)

    @own_products()
    def surprisal(
        self,
        sentences: Iterable[str],
        silenced: Mapping[int, Iterable[int]] | None = None,
        *,
        boundary: bool = True,
        site: str | None = None,
    ) -> pd.DataFrame:
        """A row for each word as written: sentence, index, word, surprisal, unknown and tokens.

        Surprisal is in bits, and NaN for an unknown word. Each sentence is read on its own, after
        the model's sentence start. Sentences and their words count from 0. A subword model's value
        includes that the word ends there; `boundary=False` gives the plain sum over its tokens.
        """
        units = checked_units(self.network, silenced, site)
        return prediction.word_surprisals(self.network, self.codec, sentences, units, boundary)

    def perplexity(self, text: str | Path) -> float:
        """For each of this model's tokens, over a string or anything that `data.path` takes."""
        return prediction.perplexity(self.network, self.codec, text)

    def next_token(self, prompt: str = "") -> "pd.Series[float]":
        """The probability of each token after `prompt`, by token and likeliest first."""
        return prediction.next_token(self.network, self.codec, prompt)

    def generate(
        self, prompt: str = "", tokens: int = 50, temperature: float = 1.0, seed: int = 0
    ) -> str:
        """`prompt`, continued by `tokens` tokens that are drawn one at a time."""
        sampling = Sampling(tokens=tokens, temperature=temperature, seed=seed)
        return prediction.generate(self.network, self.codec, prompt, sampling)

    def save_pretrained(self, folder: str | Path) -> None:
        """Write a transformer or state-space model for `AutoModelForCausalLM` and `AutoTokenizer`.

        The folder must be new or empty.
        """
        origin = self.origin
        state = {
            "global_step": origin.step,
            "num_input_tokens_seen": origin.tokens,
            "data_hash": origin.data_hash,
        }
        export.save_pretrained(self.network, self.codec, Path(folder).expanduser().resolve(), state)

    def _ids(self, tokens: Sequence[str]) -> NDArray[np.int64]:
        # A word model would read a bare string letter by letter, without complaint.
        bare = isinstance(tokens, str) and not self.codec.by_character
        is_list = isinstance(tokens, Sized) and len(tokens) > 0 and not bare
        if not is_list or not all(isinstance(token, str) for token in tokens):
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
        return ids
