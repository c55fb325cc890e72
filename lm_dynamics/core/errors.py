"""Errors and warnings. Every message names the cause and the cure."""

import contextlib
import importlib
import logging
import pkgutil
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path


class LMDynamicsError(Exception):
    """The base of every error that this package raises on purpose.

    >>> try:
    ...     lm_dynamics.load("absent.pt")
    ... except lm_dynamics.LMDynamicsError as error:
    ...     print(error)
    there is no checkpoint at absent.pt.
    Pass a file, ...
    """


class DataError(LMDynamicsError):
    """A text, a table or an array cannot be used."""


class CheckpointError(LMDynamicsError):
    """A model or its vocabulary cannot be read, or not exactly."""


class SettingError(LMDynamicsError):
    """A setting is unknown, out of range, or at odds with another."""


class TrainingError(LMDynamicsError):
    """Training cannot go on."""


class StorageError(LMDynamicsError):
    """A folder cannot be written, or a download failed."""


@contextmanager
def missing_extra(extra: str, what: str) -> Iterator[None]:
    """Explain a failed import in the block. `what` is the thing that needs the extra."""
    try:
        yield
    except ImportError as error:
        raise SettingError(
            f"{what} needs {error.name or 'a package'}, which is not installed.\n"
            f"Install it: pip install 'lm-dynamics[{extra}]'"
        ) from error


_collectors: ContextVar[tuple[list[str], ...]] = ContextVar("collectors", default=())


def warn(message: str) -> None:
    """Log something that a reader of the results must know, and keep it for the report."""
    collectors = _collectors.get()
    if not any(message in messages for messages in collectors):
        logging.getLogger("lm_dynamics").warning(message)
    for messages in collectors:
        if message not in messages:
            messages.append(message)


@contextmanager
def collected_warnings(messages: list[str] | None = None) -> Iterator[list[str]]:
    """Collect the messages that `warn` is given inside the block, each once."""
    messages = [] if messages is None else messages
    token = _collectors.set((*_collectors.get(), messages))
    try:
        yield messages
    finally:
        _collectors.reset(token)


def described(error: Exception) -> str:
    """The error, and the first line of the user's own code on the way to it."""
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (contextlib.__file__, pkgutil.__file__, importlib.__file__)
    ours = (str(Path(__file__).parents[1]), *libraries, "<")
    theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
    place = f" ({theirs[0].filename}, line {theirs[0].lineno})" if theirs else ""
    return f"{type(error).__name__}: {error}{place}"
