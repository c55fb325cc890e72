"""Keeps the global random generators of the program that calls us as they were."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@contextmanager
def random_streams_kept(device: "torch.device | None" = None) -> Iterator[None]:
    """Restore the generators of Python, NumPy and PyTorch after the block.

    A user's code may draw from any of them, and even an import may: that of `rich` does. CUDA's
    are always restored. Name the `device` if it may be of another kind, such as MPS.
    """
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        # A library that is not imported has no state to keep, and importing it would be slow.
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
            if device is not None and device.type not in ("cpu", "cuda"):
                stack.enter_context(torch.random.fork_rng([device.index], device_type=device.type))
        yield
