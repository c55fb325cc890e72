"""Where results are logged, besides the run's own folder."""

from typing import ClassVar, Literal

from lm_dynamics.settings import Settings


class LoggerSettings(Settings):
    """The `logger.*` overrides."""

    section: ClassVar[str] = "logger"

    name: Literal["none", "wandb"] = "none"
    """`wandb` also logs to Weights & Biases. The run's folder is written either way."""

    project: str = "lm-dynamics"
    """The W&B project."""

    entity: str | None = None
    """The W&B user or team. By default, that of the login."""

    run_name: str | None = None
    """The name shown in W&B. By default, the name of the output folder."""

    tags: tuple[str, ...] = ()
    """Tags for the W&B run."""

    mode: Literal["auto", "offline"] = "auto"
    """`auto` logs online if there is a login and `WANDB_MODE` allows it, and offline otherwise."""

    log_checkpoints: bool = False
    """Also upload checkpoints, as versions of one artifact."""
