"""Starting the other processes that train on this machine.

Lightning would run the whole script again in each, which fails in a sweep, in a notebook, and in
a script that does more than train. These are given only the run.
"""

import ctypes
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from joblib.externals import loky
from lightning_fabric.plugins.environments.lightning import find_free_network_port
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment

from lm_dynamics.core.errors import TrainingError
from lm_dynamics.training.settings import TrainerSettings
from lm_dynamics.training.signals import STOPPING

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_NOTICE = 60
_prepared: list[Any] = []  # in one of the other processes, its run


@contextmanager
def other_processes(settings: TrainerSettings, prepare: Callable[[], Any]) -> Iterator[None]:
    """Within the block, each of the others calls `prepare().fit()`.

    Under torchrun or srun they exist already, and none is started.
    """
    if settings.processes == 1 or "LOCAL_RANK" in os.environ or SLURMEnvironment.detect():
        # Under ddp, Lightning gives even a lone process a group and a LOCAL_RANK. A later run that
        # found them would wait for ever for processes that nobody has started.
        with patch.dict(os.environ):
            yield
            _leave_group()
        return
    meeting = {
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", "127.0.0.1"),
        "MASTER_PORT": os.environ.get("MASTER_PORT") or str(find_free_network_port()),
        "WORLD_SIZE": str(settings.world_size),
    }
    last_resort = threading.Timer(_SECONDS_TO_NOTICE, os._exit, [1])

    def watch(fitted: Future[None]) -> None:
        """On GPUs, this process could wait for hours for one that has failed."""
        if not last_resort.finished.is_set() and (error := fitted.exception()):
            log.error("One of the other training processes failed: %s", error)
            with suppress(RuntimeError):  # a second failure finds it started
                last_resort.start()

    with patch.dict(os.environ), ExitStack() as stack:
        pools = [
            loky.ProcessPoolExecutor(1, env=meeting | {"LOCAL_RANK": str(rank)})
            for rank in range(1, settings.processes)
        ]
        for pool in pools:
            stack.callback(pool.shutdown, kill_workers=True)
        stack.callback(_leave_group)
        stack.callback(last_resort.cancel)
        for prepared in [pool.submit(_prepare, prepare) for pool in pools]:
            prepared.result()
        os.environ.update(meeting, LOCAL_RANK="0")
        fits = [pool.submit(_fit) for pool in pools]
        for fitted in fits:
            fitted.add_done_callback(watch)
        yield
        for fitted in fits:
            fitted.result()


def _prepare(prepare: Callable[[], Any]) -> None:
    if sys.platform == "linux":  # end with the first process, and so free the GPU
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in STOPPING:  # the first process stops them all
        signal.signal(number, signal.SIG_IGN)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    _prepared.append(prepare())


def _fit() -> None:
    try:
        with suppress(TrainingError):  # the first process diverges too, and says so
            _prepared.pop().fit()
    finally:
        _leave_group()


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
