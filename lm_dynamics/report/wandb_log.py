"""Logging to Weights & Biases. A failure here is a warning, never the end of a run."""

import logging
import os
import shlex
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from lm_dynamics.core.errors import warn
from lm_dynamics.core.settings import Settings
from lm_dynamics.pipeline.analysis import Analysis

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
    """Also upload checkpoints, which hold the vocabulary, as versions of one artifact."""

    log_text: bool = False
    """Also upload the corpus's words and passages, in the report, its figures and the tables."""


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
        analyses: Sequence[Analysis],
    ) -> None:
        self._settings, self._folder, self._analyses = settings, Path(folder), analyses
        self._run: wandb.Run | None = None
        self._warned: set[str] = set()
        self._waiting: dict[str, Any] = {}  # the latest step's entry, which may yet grow
        self._sent = -1  # the last step that W&B holds
        if settings.name == "wandb":
            with self._surviving("read what it logged before"):
                self._sent = last_logged_step(self._folder, run_id)
            with self._surviving("start"):
                self._run = self._start(config=config, job_type=kind, id=run_id, group=group)

    def log_metrics(self, metrics: "pd.DataFrame") -> None:
        """Log rows shaped as metrics.csv, as one entry for each training step.

        A resumed run repeats the steps since its last checkpoint. Those are not sent again.
        """
        if self._run is None:
            return
        with self._surviving("log metrics"):
            from lm_dynamics.report.dashboard import history_rows

            for row in history_rows(metrics, self._analyses):
                if row["step"] > self._waiting.get("step", row["step"]):
                    self._send(self._run)
                if row["step"] > self._sent:
                    self._waiting |= row

    def _send(self, run: "wandb.Run") -> None:
        entry, self._waiting = self._waiting, {}
        if entry:
            self._sent = entry["step"]
            run.log(entry)

    def log_checkpoint(self, path: Path) -> None:
        """Add a checkpoint to the run's artifact, if `log_checkpoints` asks for that."""
        if self._run is None or not self._settings.log_checkpoints:
            return
        with self._surviving("log a checkpoint"):
            name = f"checkpoints-{self._run.id}"
            self._run.log_artifact(path, name=name, type="model", aliases=[Path(path).stem])

    def finish(self, exit_code: int = 0, step_is_whole: bool = True) -> None:
        """Log the folder's tables, figures and report, and close the run."""
        run, self._run = self._run, None
        if run is None:
            return
        if step_is_whole:  # otherwise a resumed run sends it, with all its rows
            with self._surviving("log metrics"):
                self._send(run)
        with self._surviving("log the results"):
            from lm_dynamics.report.wandb_results import log_results

            log_results(run, self._folder, self._analyses, self._settings.log_text, self._sent)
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
                save_code=False,  # or an account's default would send the repository's changes
                # The system monitor can ask a cloud's metadata address: offline means no request.
                x_disable_stats=not online,
                x_disable_machine_info=not online,
            ),
            **identity,
        )
        run.define_metric("step")
        run.define_metric("*", step_metric="step", step_sync=False)  # figures belong to no step
        return run

    @contextmanager
    def _surviving(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if action not in self._warned:
                self._warned.add(action)
                warn(f"W&B could not {action}: {error}. The results are kept in {self._folder}.")


def last_logged_step(folder: Path, run_id: str) -> int:
    """The last training step in the client's own logs of this run, online or offline, or -1."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    steps = (
        int(item.value_json)
        for path in folder.glob(f"wandb/*run-*/run-{run_id}.wandb")
        for record in _records(path.read_bytes())
        for item in Record.FromString(record).history.item
        if (item.key or ".".join(item.nested_key)) == "step"
    )
    return max(steps, default=-1)


def _records(content: bytes) -> Iterator[bytes]:
    """The whole records of a LevelDB log, which the client writes and has no reader for.

    Each block holds pieces of records, each after its checksum, its length and its place.
    """
    head, block, ends_a_record = struct.Struct("<IHB"), 2**15, (1, 4)
    pieces = []
    for start in range(0, len(content), block):
        at, end = start or head.size, min(start + block, len(content))  # the file has a header too
        while at + head.size <= end:
            _, length, place = head.unpack_from(content, at)
            at += head.size + length
            pieces.append(content[at - length : at])
            if place in ends_a_record and at <= end:
                yield b"".join(pieces)
                pieces.clear()
