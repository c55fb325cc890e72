"""The process that a command runs in: its messages, its exit status and its memory allocator."""

import ctypes
import logging
import os
import platform
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from lm_dynamics.errors import LMDynamicsError
from lm_dynamics.training.signals import STOPPING

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PR_SET_PDEATHSIG = 1


class Stopped(KeyboardInterrupt):
    """A signal ended the command. As in a shell, the exit status is 128 plus its number."""

    def __init__(self, number: int, message: str = "") -> None:
        super().__init__(message)
        self.number = number


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: a progress bar swaps sys.stderr, to print above itself.
        print(self.format(record), file=sys.stderr, flush=True)


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Make this process a quiet command, which ends our errors in one message and status 1."""
    handler, log = _Stderr(), logging.getLogger("lm_dynamics")
    handler.setFormatter(_Plain())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO if speaks() else logging.ERROR)
    if not sys.warnoptions:
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
    for number in set(STOPPING) - {signal.SIGINT}:
        signal.signal(number, _stop)
    try:
        yield
    except LMDynamicsError as error:
        _exit(f"error: {error}", 1)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # by name: lm-report imports no torch
            raise
        cure = "Free the GPU, or lower model.hidden_size or trainer.batch_size."
        _exit(f"error: {str(error).partition('.')[0]}.\n{cure}", 1)
    except KeyboardInterrupt as stop:
        _exit(f"interrupted. {stop}", 128 + getattr(stop, "number", signal.SIGINT))


def speaks() -> bool:
    """Whether this process prints. Of those that train together on a machine, the first does."""
    return os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0"


def _stop(number: int, _: FrameType | None) -> None:
    raise Stopped(number)


def _exit(message: str, status: int) -> None:
    # A signal reaches every process. An error may be this one's alone.
    if speaks() or status == 1:
        print(message.rstrip(), file=sys.stderr)
    sys.exit(status)


def print_summary(findings: Sequence[str], report: Path) -> None:
    from lm_dynamics.report.page import HEADLINES  # here, since it loads matplotlib

    print()
    for sentence in findings[:HEADLINES]:
        print(f"- {sentence}")
    print(f"\nReport: {report}", flush=True)


def program() -> str:
    """The command as it was typed."""
    script = Path(sys.argv[0])
    return f"python {sys.argv[0]}" if script.suffix == ".py" else script.name


def speed_up_process() -> None:
    """These settings affect the whole process, so the library leaves them to the commands."""
    import torch

    # Saturated gates and softmax tails give denormal numbers, which many CPUs handle very slowly.
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory for the next step, rather than give it back and fault it in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that glibc allows
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)


def end_with_parent() -> None:
    """End this process if the one that started it dies, so that it does not keep its GPU."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
