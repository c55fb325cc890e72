"""Stopping on a signal. One can arrive in the middle of an update, so it only asks for a stop."""

import os
import signal
import threading
from types import FrameType
from typing import Any, Self

# SLURM's usual warning of a time limit, and submitit's. Windows has neither.
REQUEUE, SUBMITIT_REQUEUE = (getattr(signal, name, None) for name in ("SIGUSR1", "SIGUSR2"))
STOPPING = (signal.SIGINT, signal.SIGTERM, *([REQUEUE] if REQUEUE else []))


class Stopped(KeyboardInterrupt):
    """A signal ended the work. As in a shell, a command then exits with 128 plus its number."""

    def __init__(self, number: int, message: str = "") -> None:
        super().__init__(number, message)
        self.number, self.message = number, message

    def __str__(self) -> str:
        return self.message


class StopRequest:
    """Within its block, a stopping signal is noted in `signal` and does nothing else."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        numbers = STOPPING
        if under_submitit() and SUBMITIT_REQUEUE:
            numbers = (*STOPPING, SUBMITIT_REQUEUE)
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.getsignal(number) for number in numbers}
        self.listen()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def listen(self) -> None:
        for number in self._previous:
            signal.signal(number, self._note)

    def _note(self, number: int, _: FrameType | None) -> None:
        # submitit ignores SIGTERM, which SLURM sends ahead of the signal that makes it requeue.
        if not (number == signal.SIGTERM and under_submitit()):
            self.signal = self.signal or number


def under_submitit() -> bool:
    return "SUBMITIT_EXECUTOR" in os.environ


def local_rank() -> int:
    """This process's place among those that train together on one machine."""
    return int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))
