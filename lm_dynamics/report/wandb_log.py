"""Logging to Weights & Biases. A failure here is a warning, never the end of a run."""

import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from lm_dynamics.errors import warn
from lm_dynamics.settings import Settings

if TYPE_CHECKING:  # commands import this module before they start, so it stays light
    import pandas as pd
    import wandb

log = logging.getLogger(__name__)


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


class WandbLog:
    """One W&B run, for a training run or an analysis. The same `run_id` again continues it.

    With `settings.name == "none"` it does nothing, and does not import wandb.
    """

    def __init__(
        self,
        settings: LoggerSettings,
        folder: Path,
        config: dict[str, Any],
        kind: str,
        run_id: str,
        group: str,
    ) -> None:
        self._settings = settings
        self._folder = Path(folder)
        self._run: wandb.Run | None = None
        self._warned: set[str] = set()
        if settings.name == "wandb":
            with self._surviving("start"):
                self._run = self._start(config=config, job_type=kind, id=run_id, group=group)

    def log_metrics(self, metrics: "pd.DataFrame") -> None:
        """Log rows shaped as metrics.csv, against the training step."""
        if self._run is None:
            return
        with self._surviving("log metrics"):
            from lm_dynamics.report.dashboard import history_rows

            for row in history_rows(metrics):
                self._run.log(row)

    def log_checkpoint(self, path: Path) -> None:
        """Add a checkpoint to the run's artifact, if `log_checkpoints` asks for that."""
        if self._run is None or not self._settings.log_checkpoints:
            return
        with self._surviving("log a checkpoint"):
            name = f"checkpoints-{self._run.id}"
            self._run.log_artifact(path, name=name, type="model", aliases=[Path(path).stem])

    def finish(self, exit_code: int = 0) -> None:
        """Log the folder's tables, figures and report, and close the run."""
        run, self._run = self._run, None
        if run is None:
            return
        with self._surviving("log the results"):
            from lm_dynamics.report.wandb_results import log_results

            log_results(run, self._folder)
        with self._surviving("finish"):
            run.finish(exit_code=exit_code)

    def _start(self, **identity: Any) -> "wandb.Run":
        # The client reports on itself to its makers unless told not to, even when offline.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        session = wandb.setup(wandb.Settings(silent=True)).settings
        if session.mode == "disabled":
            return wandb.init(mode="disabled", reinit="create_new")
        online = (
            self._settings.mode == "auto"
            and session.mode not in ("offline", "dryrun")
            and wandb.login(prompt=False, verify=False)
        )
        if online:
            with self._surviving("reach the service, so it logs offline"):
                run = self._open(identity, online=True)
                log.info("W&B: %s", run.url)
                return run
        run = self._open(identity, online=False)
        runs = shlex.quote(str(self._folder / "wandb"))
        log.info("W&B is offline. To upload: wandb login && wandb sync %s/offline-run-*", runs)
        return run

    def _open(self, identity: dict[str, Any], online: bool) -> "wandb.Run":
        import wandb

        run = wandb.init(
            project=self._settings.project,
            entity=self._settings.entity,
            name=self._settings.run_name or self._folder.resolve().name,
            tags=self._settings.tags or None,
            dir=self._folder,
            mode="online" if online else "offline",
            resume="allow",
            reinit="create_new",  # neither joins nor ends a run that the process already has
            settings=wandb.Settings(
                console="off",
                # The system monitor can ask a cloud's metadata address: offline means no request.
                x_disable_stats=not online,
                x_disable_machine_info=not online,
            ),
            **identity,
        )
        # W&B's own counter may only grow, but a resumed run goes back to its last checkpoint.
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        return run

    @contextmanager
    def _surviving(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if action not in self._warned:
                self._warned.add(action)
                warn(f"W&B could not {action}: {error}. The results are kept in {self._folder}.")
