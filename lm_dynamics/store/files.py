"""Writing a file so that a crash or a full disk leaves the previous one whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from lm_dynamics.errors import StorageError

PARTIAL = ".partial-"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block has filled it.

    It lies beside `path`, because a rename is atomic only within one file system, and it keeps the
    suffix, by which some writers choose a format.
    """
    temporary = path.with_name(f"{PARTIAL}{uuid4().hex[:8]}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise StorageError(
            f"{path} could not be written ({error.strerror or error}); what was there is intact.\n"
            "Free some space, or choose a folder that you can write to."
        ) from error
    finally:
        with suppress(OSError):
            temporary.unlink()
