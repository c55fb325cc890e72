"""The process that a command runs in: its messages, its exit status and its memory allocator."""

import ctypes
import gc
import logging
import platform
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType

from tqdm import tqdm

from lm_dynamics.core.errors import LMDynamicsError
from lm_dynamics.training.signals import STOPPING, Stopped, local_rank, under_submitit

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_freeze_once = cache(gc.freeze)  # in a sweep's later jobs, it would keep the earlier ones' garbage


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        opening = {logging.WARNING: "warning: ", logging.ERROR: "error: "}.get(record.levelno, "")
        tqdm.write(opening + record.getMessage(), file=sys.stderr)  # above any progress bar


def set_up_messages() -> None:
    """Of the processes that train together on a machine, only the first prints its progress."""
    for name in ("lm_dynamics", "hydra", "hydra_plugins"):
        log = logging.getLogger(name)
        log.handlers, log.propagate = [_Stderr()], False
        log.setLevel(logging.ERROR if local_rank() else logging.INFO)
    if not sys.warnoptions:
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric|optuna")


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Make this process a quiet command, which ends our errors in one message and status 1."""
    set_up_messages()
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


def _stop(number: int, _: FrameType | None) -> None:
    raise Stopped(number)


def _exit(message: str, status: int) -> None:
    # A signal reaches every process. An error may be this one's alone.
    if local_rank() == 0 or status == 1:
        print(message.rstrip(), file=sys.stderr)
    sys.exit(status)


def program(name: str) -> str:
    """The command as it was typed, or the installed one in a process that another has started."""
    typed = sys.argv[0].endswith(".py") and not under_submitit()
    return f"python {sys.argv[0]}" if typed else f"lm-{name}"


@contextmanager
def importing() -> Iterator[None]:
    """The libraries' objects last until the end, so the garbage collector need not search them."""
    gc.disable()
    try:
        yield
    finally:
        _freeze_once()
        gc.enable()


def speed_up_process() -> None:
    """These settings affect the whole process, so the library leaves them to the commands."""
    import torch

    # Saturated gates and softmax tails give denormal numbers, which many CPUs handle very slowly.
    torch.set_flush_denormal(True)
    sys.setswitchinterval(2e-4)  # or a thread of short operations waits on one of plain Python
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory for the next step, rather than give it back and fault it in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that glibc allows
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)
        libc.mallopt(_M_ARENA_MAX, 1)  # what one thread frees, another may use
