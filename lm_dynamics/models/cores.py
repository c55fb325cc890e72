"""Sharing the CPU's cores among independent pieces of work.

PyTorch splits each operation evenly among its threads, and waits for the slowest. A small operation
gains little from that, and loses much when another program has one of the cores. So whole pieces
of work go to workers instead, each taking the next piece when it is free. The pieces depend on the
number of cores alone and never on timing, so the results do too.
"""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import cache
from threading import Barrier, Event, RLock, get_ident
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

from lm_dynamics.core.progress import with_progress

Item = TypeVar("Item")
Result = TypeVar("Result")

CPU = torch.device("cpu")
_MOST_WORKERS = 4  # more would mostly wait for Python's lock. Further cores give each more threads.
_PRODUCTS_A_THREAD = 500_000_000  # multiplications in a batch that repay one more thread


@dataclass
class _Shift:
    """One call of `side_by_side`, with those that its pieces make."""

    pool: ThreadPoolExecutor
    is_over: Event = field(default_factory=Event)
    copies: dict[tuple[int, int], tuple[Any, Any]] = field(default_factory=dict)


_shift: ContextVar[_Shift | None] = ContextVar("shift", default=None)
_cores: ContextVar[int | None] = ContextVar("cores", default=None)  # if PyTorch was given fewer
_generator = RLock()


def cores() -> int:
    """As many as PyTorch would use, which OMP_NUM_THREADS sets."""
    return _cores.get() or torch.get_num_threads()


def workers(device: torch.device = CPU) -> int:
    """Into how many pieces it pays to cut work. Within a piece, the others are likely busy."""
    return 1 if device.type != "cpu" or _shift.get() else min(cores(), _MOST_WORKERS)


@contextmanager
def threads_for(products: float) -> Iterator[None]:
    """Give each operation only the threads that batches of so many multiplications repay."""
    available, before = cores(), torch.get_num_threads()
    wanted = max(1, available // _MOST_WORKERS, int(min(products / _PRODUCTS_A_THREAD, available)))
    if wanted == before:
        yield
        return
    token = _cores.set(available)
    try:
        with _numpy().limit(limits=wanted):
            torch.set_num_threads(wanted)
            yield
    finally:
        torch.set_num_threads(before)
        _cores.reset(token)


def in_turn(work: Callable[[Item], Result], items: Iterable[Item], name: str = "") -> list[Result]:
    """`work` of each item. With a `name`, long work shows its progress."""
    items = list(items)
    return list(with_progress(map(work, items), len(items), name) if name else map(work, items))


def side_by_side(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    device: torch.device = CPU,
    name: str = "",
) -> list[Result]:
    """As `in_turn`, but on workers. No item's work may change what another's reads."""
    items, enclosing = list(items), _shift.get()
    if len(items) < 2 or not (enclosing or workers(device) > 1):
        return in_turn(work, items, name)
    threads = cores() // workers()
    shift = enclosing or _Shift(_pool(os.getpid(), workers(), threads))
    modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), flushes_denormals()

    def piece(item: Item) -> Result:
        _shift.set(shift)
        _cores.set(None)
        stop_if_unwanted()
        torch.set_flush_denormal(modes[2])
        with torch.inference_mode(modes[0]), torch.set_grad_enabled(modes[1]):
            return work(item)

    futures: list[Future[Result]] = []
    with ExitStack() as stack:
        if not enclosing:
            if not is_on_one_thread():
                stack.enter_context(_numpy().limit(limits=threads))
            # Threads that filter warnings at once, as pandas does, put back each other's filters.
            stack.enter_context(warnings.catch_warnings())
        try:
            for item in items:
                futures.append(shift.pool.submit(copy_context().run, piece, item))
            # A worker does its own pieces, apart from those that an idle one has taken.
            done = {n: work(items[n]) for n, f in enumerate(futures) if enclosing and f.cancel()}
            numbers = range(len(items))
            return in_turn(lambda n: done[n] if n in done else futures[n].result(), numbers, name)
        finally:
            if not enclosing:
                shift.is_over.set()
            wait([future for future in futures if not future.cancel()])


def is_on_one_thread() -> bool:
    """Whether PyTorch and NumPy's OpenBLAS both are. With more, their threads get in the way."""
    libraries = _numpy().lib_controllers if torch.get_num_threads() == 1 else []
    return bool(libraries) and all(each.num_threads == 1 for each in libraries)


def flushes_denormals() -> bool:
    """Each thread has this setting for itself."""
    return not torch.tensor(2.0**-126, dtype=torch.float32, device=CPU) / 2


def stop_if_unwanted() -> None:
    """End a worker's long piece once another has failed, or the user has pressed Ctrl-C."""
    if (shift := _shift.get()) and shift.is_over.is_set():
        raise CancelledError


def own(shared: Item, copy: Callable[[Item], Item]) -> Item:
    """In a worker, a copy of its own, which lasts until all the pieces are done."""
    if not (shift := _shift.get()):
        return shared
    if (key := (get_ident(), id(shared))) not in shift.copies:
        shift.copies[key] = shared, copy(shared)  # so that its id is not given to another object
    return shift.copies[key][1]


@contextmanager
def drawing_weights(seed: int) -> Iterator[None]:
    """Modules that are made in the block are on the CPU, and follow from `seed` alone.

    They draw from the global generator, which workers share and which is put back afterwards.
    """
    with _generator, torch.random.fork_rng(devices=[]), CPU, torch.inference_mode(False):
        torch.default_generator.manual_seed(seed)
        yield


@cache
def _numpy() -> Any:
    """The threads of NumPy's and SciPy's matrix products."""
    return ThreadpoolController().select(internal_api="openblas")


@cache
def _pool(_process: int, count: int, threads: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads, and so needs a pool of its own."""
    pool, before, started = ThreadPoolExecutor(count), torch.get_num_threads(), Barrier(count)

    def start(_: int) -> None:
        torch.get_num_threads()  # a thread's first call sets the default, which must not come later
        torch.set_num_threads(threads)
        started.wait()

    list(pool.map(start, range(count)))
    torch.set_num_threads(before)  # the workers have also changed the default for new threads
    return pool
