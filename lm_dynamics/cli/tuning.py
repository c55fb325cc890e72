"""Settings of the whole process. The library leaves them to its caller."""

import ctypes
import platform
import signal
import sys

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PR_SET_PDEATHSIG = 1


def tune_process() -> None:
    # Saturated gates and softmax tails give denormal numbers, which many CPUs handle very slowly.
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory for the next step, rather than give it back and fault it in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that glibc allows
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)


def end_with_parent() -> None:
    """Were the first process to fail or be killed, the others would hold their GPUs for hours."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
