"""Ctrl-C, SIGTERM and SIGUSR1 can land inside an update, so they only ask for a stop."""

import signal
from types import FrameType
from typing import Any, Self

REQUEUE = getattr(signal, "SIGUSR1", None)  # SLURM's usual warning of a time limit; not on Windows
STOPPING = (signal.SIGINT, signal.SIGTERM, *([REQUEUE] if REQUEUE else []))


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        self._previous = {number: signal.getsignal(number) for number in STOPPING}
        self.listen()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def listen(self) -> None:
        for number in STOPPING:
            signal.signal(number, self._note)

    def _note(self, number: int, _: FrameType | None) -> None:
        self.signal = self.signal or number
