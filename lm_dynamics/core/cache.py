"""Work that several runs share, kept under a key that says what it was made from."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path

from lm_dynamics.core.errors import StorageError


def cache_root() -> Path:
    chosen = os.environ.get("LM_DYNAMICS_CACHE")
    return Path(chosen).expanduser() if chosen else user_cache_path("lm-dynamics")


def fingerprint(value: Any) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def cached_folder(kind: str, key: dict[str, Any], build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills for `key`. One process builds it while the others wait."""
    folder = cache_root() / kind / fingerprint(key)
    if folder.is_dir():
        return folder
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
                partial.mkdir()
                try:
                    build(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise StorageError(
            f"the cache in {cache_root()} could not be filled: {error}.\n"
            "Free some space, or set LM_DYNAMICS_CACHE to another folder."
        ) from error
    return folder
