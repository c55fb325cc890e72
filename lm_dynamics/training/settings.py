"""Everything that decides a training run."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from lm_dynamics.probes.settings import ProbeSettings
from lm_dynamics.settings import Settings
from lm_dynamics.text.settings import DataSettings

MOST_STEPS = 10**12
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]

# docs/training.md has the trials behind these. At 20, a GRU does not train.
_SGD_RATE_OF_AN_LSTM, _SGD_RATE_OF_OTHERS, _ADAMW_RATE = 20.0, 8.0, 6e-3

# The corpus is compared by its content, the length by `extend`; the rest does not touch the result.
_MAY_CHANGE = (
    "out",
    "resume",
    "checkpoint.",
    "logger.",
    "data.path",
    "data.encoding",
    "trainer.max_steps",
    "trainer.max_epochs",
    "trainer.accelerator",
    "trainer.precision",
)


class ModelSettings(Settings):
    section: ClassVar[str] = "model"

    cell: str = "lstm"
    """`lstm`, `gru`, `rnn_tanh` or `rnn_relu`."""
    level: Literal["word", "char"] = "word"
    """Whether a token is a word or a character."""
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


class OptimizerSettings(Settings):
    section: ClassVar[str] = "optimizer"

    name: str = "classic"
    """The recipe's label in reports. It changes nothing: choose a recipe with `optimizer=`."""
    algorithm: Literal["sgd", "adamw"] = "sgd"
    """The update rule."""
    learning_rate: PositiveFloat | None = None
    """The highest rate. By default 0.006 for AdamW; for SGD, 20 with an LSTM and 8 otherwise."""
    schedule: Literal["plateau", "warmup_decay", "constant"] = "plateau"
    """`plateau` cuts the rate when validation does not improve; `warmup_decay` rises, holds and
    falls linearly."""
    plateau_factor: Annotated[float, Field(gt=1)] = 4.0
    """What a plateau cut divides the rate by."""
    warmup: Share = 0.03
    """The share of the run through which `warmup_decay` rises."""
    decay: Share = 0.5
    """The last share of the run, through which `warmup_decay` falls to zero."""
    loss: Literal["exact", "sampled"] = "exact"
    """The softmax that trains the model. Validation and probes always use the exact one."""
    candidates: PositiveInt = 1500
    """Words that the sampled softmax draws besides the batch's own targets."""
    decoder_bias: Literal["zero", "unigram"] = "zero"
    """The decoder's bias at the start: zero, or each token's log frequency."""
    clip: PositiveFloat | None = 0.25
    """The largest norm of the whole gradient."""
    weight_decay: NonNegativeFloat = 0.0
    """Decay of the weight matrices; biases have none."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.99)
    """AdamW's memory for the gradient and for its square."""
    embedding_rate: PositiveFloat = 1.0
    """The rate of the embedding and the decoder, as a multiple of `learning_rate`."""
    sparse_rows: bool = False
    """Of the embedding and the decoder, move only the rows that a step uses, which is faster on a
    CPU; all still decay. It needs `adamw`, the `sampled` loss and one device."""


class TrainerSettings(Settings):
    section: ClassVar[str] = "trainer"

    max_epochs: PositiveFloat = 10
    """Passes through the training text, unless `max_steps` is set."""
    max_steps: Annotated[int, Field(ge=0, le=MOST_STEPS)] | None = None
    """The length of the run, in updates."""
    batch_size: PositiveInt = 20
    """Stretches of text that each device reads side by side."""
    sequence_length: PositiveInt = 35
    """Tokens that gradients flow back through. The state itself is carried on."""
    validate_every: PositiveInt | None = None
    """Steps between the validations that drive the plateau rule. By default, one epoch."""
    log_every: PositiveInt = 10
    """Steps between rows of `train_loss` and `learning_rate`."""
    precision: Literal["32", "bf16", "auto"] = "32"
    """`auto` takes bfloat16 where the hardware has it. Measurements are always float32."""
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes CUDA if it is present and works."""
    devices: PositiveInt = 1
    """GPUs, or CPU processes, on each machine."""
    num_nodes: PositiveInt = 1
    """Machines."""

    @field_validator("precision", mode="before")
    @classmethod
    def _as_lightning_spells_it(cls, value: Any) -> str:
        return {"32-true": "32", "bf16-mixed": "bf16"}.get(str(value), str(value))

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes


class CheckpointSettings(Settings):
    section: ClassVar[str] = "checkpoint"

    every_n_steps: PositiveInt | None = None
    """Also write last.ckpt at this interval."""
    every_minutes: PositiveFloat = 3.0
    """The longest that last.ckpt goes without being written."""


class TrainSettings(Settings):
    """A whole run, as config.yaml holds it."""

    out: str | None = None
    """The run's folder. By default, a new one under runs/."""
    seed: Seed = 0
    """Decides the first weights, dropout and sampled candidates; `data.seed` decides the rest."""
    resume: bool = False
    """Continue the run in `out` with its own settings, or start it if there is none."""
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    trainer: TrainerSettings = TrainerSettings()
    probes: ProbeSettings = ProbeSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()

    @model_validator(mode="after")
    def _groups_agree(self) -> Self:
        if self.resume and self.out is None:
            raise ValueError("resume=true needs the run's folder.\nAdd out=FOLDER.")
        recipe = (self.optimizer.algorithm, self.optimizer.loss, self.trainer.world_size)
        if self.optimizer.sparse_rows and recipe != ("adamw", "sampled", 1):
            raise ValueError(
                "optimizer.sparse_rows needs adamw, the sampled loss and one device.\n"
                "Add optimizer.sparse_rows=false."
            )
        return self

    @property
    def learning_rate(self) -> float:
        if self.optimizer.learning_rate is not None:
            return self.optimizer.learning_rate
        if self.optimizer.algorithm == "adamw":
            return _ADAMW_RATE
        return _SGD_RATE_OF_AN_LSTM if self.model.cell == "lstm" else _SGD_RATE_OF_OTHERS


def may_change(key: str) -> bool:
    """Whether a resumed run may have another value of this setting."""
    return key.startswith(_MAY_CHANGE)


def flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting under the name of its override."""
    for key, value in values.items():
        if isinstance(value, dict) and not prefix:
            yield from flat(value, f"{key}.")
        else:
            yield f"{prefix}{key}", value
