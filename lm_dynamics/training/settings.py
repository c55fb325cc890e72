"""Everything that decides a training run."""

from difflib import get_close_matches
from math import ceil
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from lm_dynamics.analyses import ProbeSettings
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.core.errors import SettingError, warn
from lm_dynamics.core.settings import Settings
from lm_dynamics.models.settings import CHARACTER_CONTEXT, CONTEXT, BelowOne, ModelSettings
from lm_dynamics.text.settings import DataSettings

MOST_STEPS = 10**12
Share = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]

# At 20, a GRU does not train.
_SGD_RATE_OF_AN_LSTM, _SGD_RATE_OF_OTHERS, _ADAMW_RATE = 20.0, 8.0, 6e-3
_FAMILY_RATES, _FINE_TUNING_RATE = {"sgd": 1.0, "adamw": 3e-3}, 2e-5
# What a model of `transformers` takes in place of the defaults, which are a recurrent model's.
_FAMILY_RECIPE = {
    "name": "standard",
    "algorithm": "adamw",
    "schedule": "warmup_decay",
    "warmup": 0.1,
    "clip": 1.0,
    "weight_decay": 0.1,
}
_FAMILY_DROPOUT, _FAMILY_BATCH = 0.1, 8

# A resumed run may change these. Its corpus is compared by content, and its length by `extend`.
_MAY_CHANGE = (
    "out",
    "resume",
    "checkpoint.",
    "logger.",
    "callbacks.",
    "data.path",
    "data.encoding",
    "trainer.max_",
    "trainer.min_",
    "trainer.enable_",
    "trainer.accelerator",
    "trainer.precision",
    "trainer.profiler",
    "trainer.detect_anomaly",
)
_PROBED_FILES = ("probes.treebank", "probes.pairs", "probes.reading", "probes.suites")
_PATHS = ("data.path", "data.tokenizer", *_PROBED_FILES, "init", "vocab", "init_corpus")

# Listed here so that a mistyped name is refused before Lightning is imported.
LIGHTNING_ARGUMENTS = """strategy min_epochs min_steps max_time limit_train_batches
limit_val_batches limit_test_batches limit_predict_batches overfit_batches val_check_interval
check_val_every_n_epoch num_sanity_val_steps log_every_n_steps enable_checkpointing
enable_progress_bar enable_model_summary gradient_clip_val gradient_clip_algorithm deterministic
benchmark inference_mode use_distributed_sampler profiler detect_anomaly barebones plugins
sync_batchnorm reload_dataloaders_every_n_epochs default_root_dir enable_autolog_hparams
model_registry""".split()  # noqa: SIM905


class OpenSettings(Settings):
    """A group that passes further arguments on to Lightning or to a class of the user's."""

    model_config = ConfigDict(extra="allow")

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def accepts(self, name: str) -> bool:
        return "_target_" in self.arguments

    @model_validator(mode="after")
    def _arguments_are_accepted(self) -> Self:
        for name in self.arguments:
            if not self.accepts(name):
                raise ValueError(self.unknown(name))
        return self


class OptimizerSettings(OpenSettings):
    """Beside a `_target_`, any other name is an argument of that optimiser.

    With `model.family`, the defaults are `adamw`, `warmup_decay` with a `warmup` of 0.1, a `clip`
    of 1 and a `weight_decay` of 0.1.
    """

    section: ClassVar[str] = "optimizer"

    name: str = "classic"
    """The recipe's label in reports. It changes nothing: choose a recipe with `optimizer=`."""
    algorithm: Literal["sgd", "adamw"] = "sgd"
    """The update rule, unless `optimizer._target_` names one."""
    learning_rate: PositiveFloat | None = None
    """The highest rate. By default 0.006 for AdamW; for SGD, 20 with an LSTM and 8 otherwise;
    and for a `_target_`, its own default. A `model.family` takes 0.003 for AdamW, or 0.00002 with
    `init`, and 1 for SGD."""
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
    """The decoder's bias at the start: zero, or each token's log frequency. It is recorded as zero
    for a decoder that has no bias."""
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


class TrainerSettings(OpenSettings):
    """The arguments of Lightning's Trainer are accepted beside these."""

    section: ClassVar[str] = "trainer"

    max_epochs: PositiveFloat = 10
    """Passes through the training text, unless `max_steps` is set."""
    max_steps: Annotated[int, Field(ge=0, le=MOST_STEPS)] | None = None
    """The length of the run, in updates."""
    batch_size: PositiveInt = 20
    """Stretches of text that each device reads side by side. For a `model.family`, 8 windows."""
    sequence_length: PositiveInt = 35
    """Tokens that gradients flow back through. The state itself is carried on. For a
    `model.family`, it is `model.context`."""
    shuffle: bool = False
    """Whether `seed` also decides the order of the training documents, and where reading starts.
    Every epoch has the same order."""
    accumulate_grad_batches: PositiveInt = 1
    """The batches whose gradients make one update. Steps count updates."""
    validate_every: PositiveInt | None = None
    """Steps between the validations that drive the plateau rule. By default, one epoch."""
    log_every: PositiveInt = 10
    """Steps between rows of `train_loss` and `learning_rate`."""
    precision: Literal["32", "bf16", "16", "auto"] = "32"
    """`bf16` and `16` are Lightning's `bf16-mixed` and `16-mixed`, which are also accepted. `auto`
    takes bfloat16 where the hardware has it. Measurements are always float32."""
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes CUDA if it is present and works. `gpu` means `cuda`."""
    devices: (
        PositiveInt | Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | Literal["auto"]
    ) = 1
    """GPUs, or CPU processes, on each machine: a number, a list of GPUs, or `auto` for all GPUs."""
    num_nodes: PositiveInt = 1
    """Machines."""
    fast_dev_run: Any = False
    """`true` or a number: train and validate that many batches as a check, and write nothing."""

    @field_validator("precision", "accelerator", "devices", mode="before")
    @classmethod
    def _as_lightning_spells_it(cls, value: Any, info: ValidationInfo) -> Any:
        if info.field_name == "devices":
            return "auto" if value == -1 else value
        names = {"32-true": "32", "bf16-mixed": "bf16", "16-mixed": "16", "gpu": "cuda"}
        return names.get(str(value), str(value))

    @field_validator("fast_dev_run")
    @classmethod
    def _is_a_count(cls, value: Any) -> Any:
        if not isinstance(value, int) or value < 0:
            raise ValueError("it should be true, false or a number of batches")
        return value

    def accepts(self, name: str) -> bool:
        return name in LIGHTNING_ARGUMENTS

    @classmethod
    def unknown(cls, key: str) -> str:
        if key in ("callbacks", "logger"):
            return f"trainer.{key} is not a setting.\nName a class: +{key}.NAME._target_=CLASS."
        if close := get_close_matches(key, [*cls.model_fields, *LIGHTNING_ARGUMENTS], n=1):
            return f"trainer.{key} is not a setting.\nDid you mean trainer.{close[0]}?"
        return f"{super().unknown(key)} So are the arguments of Lightning's Trainer."

    @property
    def processes(self) -> int:
        """On each machine. `auto` counts as one until the GPUs have been counted."""
        if isinstance(self.devices, tuple):
            return len(self.devices)
        return 1 if self.devices == "auto" else self.devices

    @property
    def world_size(self) -> int:
        return self.processes * self.num_nodes


class StandIns(Settings):
    """Lightning's arguments for what this package decides itself, which `resolved` translates."""

    section: ClassVar[str] = "trainer"

    log_every_n_steps: PositiveInt | None = None
    """It replaces trainer.log_every."""
    val_check_interval: PositiveInt | Share | None = None
    """A number of batches or a share of an epoch. A length of time would make the learning rate
    depend on the clock, so that the run could not be resumed exactly."""
    check_val_every_n_epoch: PositiveInt | None = None
    """It replaces trainer.validate_every."""
    limit_train_batches: PositiveInt | Share | None = None
    """The batches of an epoch, as a number or a share."""
    overfit_batches: NonNegativeInt | Share = 0
    """It limits both the training and the validation batches."""
    gradient_clip_val: NonNegativeFloat | None = None
    """It replaces optimizer.clip."""
    gradient_clip_algorithm: Literal["norm", "value"] | None = None
    """Whether optimizer.clip bounds the gradient's norm or each of its values."""

    @classmethod
    def of(cls, trainer: TrainerSettings) -> Self:
        return cls(**{k: v for k, v in trainer.arguments.items() if k in cls.model_fields})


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
    """Decides the first weights, dropout, sampled candidates and, with `trainer.shuffle`, the order
    of the text. `data.seed` decides the rest."""
    resume: bool = False
    """Continue the run in `out` with its own settings, or start it if there is none."""
    init: str | None = None
    """A model to fine-tune, as `checkpoint=` takes it. The run keeps that model's shape,
    vocabulary and tokeniser."""
    vocab: str | None = None
    """The vocabulary of an `init` checkpoint that holds none."""
    init_corpus: str | None = None
    """A corpus that `init` was trained on, as `data.path` takes it. The perplexity of the
    validation text of `init`'s run is recorded at each snapshot, to show how much is forgotten."""
    callbacks: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    """Lightning callbacks by name, each a `_target_` with its arguments."""
    scheduler: dict[str, Any] = Field(default_factory=dict)
    """The `_target_` and arguments of a PyTorch scheduler, in place of `optimizer.schedule`. It
    steps after each update, or with `interval: epoch` after each epoch."""
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    trainer: TrainerSettings = TrainerSettings()
    probes: ProbeSettings = ProbeSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    load: LoadSettings = LoadSettings()

    @model_validator(mode="after")
    def _groups_agree(self) -> Self:
        if self.resume and self.out is None:
            raise ValueError("resume=true needs the run's folder.\nAdd out=FOLDER.")
        if self.init is None and (self.vocab or self.init_corpus or self.load != LoadSettings()):
            raise ValueError(
                "vocab, init_corpus and load.* describe a model to fine-tune.\n"
                "Add init=CHECKPOINT, or leave them out."
            )
        if self.init is None:
            self.model.check_kind()
        self.data.check_for(self.model.level, fine_tuned=self.init is not None)
        named = {f"callbacks.{name}": entry for name, entry in self.callbacks.items()}
        for name, entry in (named | {"scheduler": self.scheduler}).items():
            if entry and "_target_" not in entry:
                raise ValueError(f"{name} names no class.\nAdd +{name}._target_=module.Class.")
        optimizer, trainer = self.optimizer, self.trainer
        recipe = (optimizer.algorithm, optimizer.arguments, optimizer.loss, trainer.world_size)
        if optimizer.sparse_rows and recipe != ("adamw", {}, "sampled", 1):
            raise ValueError(
                "optimizer.sparse_rows needs adamw, the sampled loss and one device.\n"
                "Add optimizer.sparse_rows=false."
            )
        StandIns.of(trainer)
        return self

    def changed(self, **groups: dict[str, Any]) -> Self:
        """A checked copy, with these values changed in these groups."""
        values = self.model_dump(exclude_unset=True)
        return type(self)(**values | {k: values.get(k, {}) | new for k, new in groups.items()})

    @property
    def context(self) -> int | None:
        """The length of a window, if one was asked for."""
        is_given = "sequence_length" in self.trainer.model_fields_set
        return self.model.context or (self.trainer.sequence_length if is_given else None)

    def for_family(self) -> Self:
        """For a model of `transformers`, with its own defaults for all that was not asked for."""
        if not self.model.family:
            return self
        asked = self.model_dump(exclude_unset=True)
        context = self.context or (CHARACTER_CONTEXT if self.model.level == "char" else CONTEXT)
        trainer = {"batch_size": _FAMILY_BATCH} | asked.get("trainer", {})
        if trainer.get("sequence_length", context) != context:
            warn(f"trainer.sequence_length had no effect, since model.context is {context}.")
        dropout = 0.0 if self.init else _FAMILY_DROPOUT
        return self.changed(
            model={"dropout": dropout} | asked["model"] | {"context": context},
            optimizer=_FAMILY_RECIPE | asked.get("optimizer", {}),
            trainer=trainer | {"sequence_length": context},
        )

    def resolved(self, epoch: int) -> Self:
        """With the rate, length and intervals filled in, given the steps of an epoch."""
        trainer, optimizer, aliases = self.trainer, self.optimizer, StandIns.of(self.trainer)
        if trainer.max_steps is None and trainer.max_epochs * epoch > MOST_STEPS:
            raise SettingError(
                f"trainer.max_epochs={trainer.max_epochs:g} is more than {MOST_STEPS:,} steps, at "
                f"{epoch:,} an epoch.\nLower it: a run can be extended later, with resume=true."
            )
        steps = ceil(trainer.max_epochs * epoch) if trainer.max_steps is None else trainer.max_steps
        interval = trainer.validate_every or epoch
        if aliases.val_check_interval is not None:
            interval = as_steps(aliases.val_check_interval, epoch, trainer.accumulate_grad_batches)
        elif aliases.check_val_every_n_epoch:
            interval = aliases.check_val_every_n_epoch * epoch
        lengths = {
            "max_steps": int(trainer.fast_dev_run) or steps,
            "validate_every": interval,
            "log_every": aliases.log_every_n_steps or trainer.log_every,
        }
        update: dict[str, Any] = {"learning_rate": optimizer.learning_rate or self._default_rate}
        if target := optimizer.arguments.get("_target_"):
            update["learning_rate"] = optimizer.arguments.get("lr", optimizer.learning_rate)
            if optimizer.name in ("classic", "standard"):
                update["name"] = str(target).replace(":", ".").rpartition(".")[2]
        if aliases.gradient_clip_val is not None:
            update["clip"] = aliases.gradient_clip_val or None
        if self.scheduler:
            update["schedule"] = "constant"
        return self.changed(trainer=lengths, optimizer=update)

    @property
    def _default_rate(self) -> float:
        is_adamw = self.optimizer.algorithm == "adamw"
        if self.model.family:
            is_tuned = self.init and is_adamw
            return _FINE_TUNING_RATE if is_tuned else _FAMILY_RATES[self.optimizer.algorithm]
        if is_adamw:
            return _ADAMW_RATE
        return _SGD_RATE_OF_AN_LSTM if self.model.cell == "lstm" else _SGD_RATE_OF_OTHERS


def as_steps(batches: float, epoch: int, accumulated: int) -> int:
    """As in Lightning, an integer counts batches and a float is a share of an epoch."""
    return max(1, batches // accumulated if isinstance(batches, int) else int(batches * epoch))


def relocated(key: str, value: Any, folder: str | None) -> Any:
    """A saved setting, with a relative path made absolute if it was meant from another folder."""
    is_path = key in _PATHS or (key.startswith("probes.labels.") and key.endswith(".path"))
    if not is_path or not value or folder is None or Path(folder) == Path.cwd():
        return value
    return str(Path(folder, value)) if Path(folder, value).exists() else value


def may_change(key: str) -> bool:
    """Whether a resumed run may have another value of this setting."""
    return key.startswith(_MAY_CHANGE)
