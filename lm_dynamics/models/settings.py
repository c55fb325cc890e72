"""A model's shape, and how text is drawn from it. These are checked before PyTorch is imported."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lm_dynamics.core.settings import Settings

GateActivation = Literal["sigmoid", "hard_sigmoid_keras2", "hard_sigmoid_keras3"]
BelowOne = Annotated[float, Field(ge=0, lt=1)]


class ModelSettings(Settings):
    section: ClassVar[str] = "model"

    cell: str = "lstm"
    """`lstm`, `gru`, `rnn_tanh` or `rnn_relu`."""
    level: Literal["word", "char", "subword"] = "word"
    """Whether a token is a `word`, a `char` or a `subword` (see `data.tokenizer`)."""
    hidden_size: PositiveInt | Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = 200
    """Units in each layer, or a list with one width for each, bottom first."""
    num_layers: Annotated[int, Field(gt=0, le=10_000)] = 2
    """The depth, unless `hidden_size` is a list."""
    embedding_size: PositiveInt | None = None
    """By default, the top layer's width."""
    embedding_gain: PositiveFloat = 1.0
    """Multiplies the embedding's first weights, which are uniform in ±0.1."""
    tied: bool = True
    """Share the embedding with the decoder. If their widths differ, a projection joins them."""
    dropout: BelowOne = 0.2
    """Dropout on the embedding and on every layer's output."""

    @property
    def widths(self) -> tuple[int, ...]:
        size = self.hidden_size
        return size if isinstance(size, tuple) else (size,) * self.num_layers


class Sampling(Settings):
    tokens: Annotated[int, Field(ge=0, le=100_000)] = 50
    """How many tokens to add to the prompt."""
    temperature: NonNegativeFloat = 1.0
    """Divides the logits. At 0, the likeliest token is always taken."""
    seed: NonNegativeInt = 0
    """The same seed gives the same text."""
