"""Importing rich, as some of our dependencies do on first use, draws from Python's `random`."""

import random
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def python_stream_kept() -> Iterator[None]:
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)
