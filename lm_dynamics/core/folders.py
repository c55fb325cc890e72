"""Output folders. Each has one writer, is never overwritten, and holds only whole files."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from lm_dynamics.core.errors import StorageError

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


_JOB_LOGS = {".log", ".out", ".err"}  # a scheduler may put these there before we start
SWEEP_FILES = {"multirun.yaml", "optimization_results.yaml"}  # Hydra's, beside the jobs' folders


def contents(folder: Path) -> list[Path]:
    """What a run could overwrite there."""
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    entries = [p for p in entries if p.name not in SWEEP_FILES]
    return [p for p in entries if not p.name.startswith(".") and p.suffix not in _JOB_LOGS]


def refuse_if_unwritable(folder: Path) -> None:
    nearest = next(p for p in (folder, *folder.absolute().parents) if os.path.lexists(p))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise _unwritable(folder, f"{nearest} is a file, or is read-only")


def refuse_if_used(folder: Path, cure: str = "") -> None:
    """Also if it cannot be written, which is better learnt before the work than after it."""
    refuse_if_unwritable(folder)
    if used := contents(folder):
        raise StorageError(
            f"{folder} is not empty (it holds {used[0].name}), and nothing is ever overwritten.\n"
            f"Choose another out={cure}."
        )


def new_folder(label: str) -> Path:
    """Make a folder under runs/ that no other process can have got."""
    stem = f"runs/{datetime.now():%Y-%m-%d-%H%M%S}-{label}"
    for attempt in count(1):
        folder = Path(stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise _unwritable(folder, error.strerror) from error
        break
    return folder


class FolderLock:
    """The sole right to write a folder. The system ends it if the process dies."""

    def __init__(self, folder: Path, reuse: bool = False) -> None:
        self.folder = folder
        self._lock = FileLock(folder / ".lock", timeout=0, thread_local=False)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise StorageError(
                f"another process is writing to {folder}.\nWait for it, or choose another out=."
            ) from None
        except OSError as error:
            raise _unwritable(folder, error.strerror) from error
        self._was_empty = not contents(folder)
        if not (reuse or self._was_empty):
            self.close()
            refuse_if_used(folder)
        for leftover in [*folder.glob(f"{PARTIAL}*"), *folder.glob(f"*/{PARTIAL}*")]:
            leftover.unlink()

    def close(self) -> None:
        self._lock.release()

    def abandon(self) -> None:
        """Release a folder whose run never began, so that the corrected command can have it."""
        if self._was_empty:
            for path in contents(self.folder):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        self.close()


def _unwritable(folder: Path, reason: str | None) -> StorageError:
    return StorageError(
        f"the folder {folder} cannot be made ({reason}).\nGive out= a folder that you can write to."
    )
