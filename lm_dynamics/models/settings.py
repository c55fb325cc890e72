"""A model's shape, and how text is drawn from it. These are checked before PyTorch is imported."""

from numbers import Real
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.settings import Settings

GateActivation = Literal["sigmoid", "hard_sigmoid_keras2", "hard_sigmoid_keras3"]
Timescales = tuple[float, ...] | Literal["inverse_gamma"]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
CONTEXT, CHARACTER_CONTEXT = 128, 256  # the timescale map's trials need over 128 characters

_OF_A_CELL = ("cell", "embedding_size", "timescales")
_OF_A_FAMILY = ("heads", "context", "config")


class ModelSettings(Settings):
    section: ClassVar[str] = "model"

    cell: str | None = "lstm"
    """`lstm`, `gru`, `rnn_tanh` or `rnn_relu`. A model with a `family` has none."""
    family: str | None = None
    """A causal `model_type` of `transformers`, such as `llama`, `mamba2` or `gpt2`."""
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
    """Dropout on the embedding and on every layer's output. For a `family` it is on what each
    block adds, and by default 0.1, or 0 with `init`."""
    timescales: tuple[Timescales | None, ...] | None = None
    """For an LSTM or a GRU, an entry for each layer, bottom first: `null`, a list of timescales in
    tokens that its units cycle through, or `inverse_gamma`. For example `[[3,4],inverse_gamma]`."""
    learn_timescales: bool = False
    """Whether training may change the biases that `timescales` sets."""
    heads: PositiveInt | None = None
    """The attention or state-space heads in each block of a `family`. By default, 4."""
    context: Annotated[int, Field(ge=8)] | None = None
    """The tokens that a `family` reads at once. By default `trainer.sequence_length` if that is
    given, and otherwise 128, or 256 characters."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Further keys of the family's configuration, such as `{intermediate_size: 512}`."""

    @model_validator(mode="before")
    @classmethod
    def _a_family_has_no_cell(cls, values: Any) -> Any:
        return (
            {"cell": None} | values if isinstance(values, dict) and values.get("family") else values
        )

    @field_validator("timescales", mode="before")
    @classmethod
    def _each_layer_has_an_entry(cls, layers: Any) -> Any:
        def is_timescale(value: Any) -> bool:
            return isinstance(value, Real) and 1e-3 <= float(value) <= 1e9

        def is_entry(entry: Any) -> bool:
            if not isinstance(entry, list | tuple):
                return entry is None or (isinstance(entry, str) and entry == "inverse_gamma")
            return len(entry) > 0 and all(map(is_timescale, entry))

        if layers is None or (isinstance(layers, list | tuple) and all(map(is_entry, layers))):
            return layers
        raise ValueError(
            "each layer needs null, inverse_gamma or a list of timescales from 0.001 to 1e9, as in "
            "[[3,4],inverse_gamma]"
        )

    def check_kind(self) -> None:
        """Refuse the settings of the other kind of model."""
        if self.family and isinstance(self.hidden_size, tuple):
            raise SettingError(
                f"the blocks of a {self.family} have one width.\n"
                "Give model.hidden_size one number, and set model.num_layers."
            )
        if self.family and (names := [name for name in _OF_A_CELL if getattr(self, name)]):
            raise SettingError(
                f"model.{names[0]} is for a recurrent model, and model.family is {self.family}.\n"
                "Leave it out. For another family, start from model=transformer."
            )
        if not self.family and (names := [name for name in _OF_A_FAMILY if getattr(self, name)]):
            raise SettingError(
                f"model.{names[0]} is not for a recurrent model.\nAdd model=transformer or "
                "model=mamba, or leave it out. trainer.sequence_length suits every model."
            )
        if self.timescales is not None and len(self.timescales) != len(self.widths):
            raise SettingError(
                f"model.timescales needs an entry for each layer: it has {len(self.timescales)}, "
                f"for {len(self.widths)}.\nGive null for a layer whose timescales are not set."
            )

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
