"""What every summary.json says about where it came from."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any
from uuid import uuid4

from lm_dynamics.store.tables import FORMAT_VERSION

_PACKAGES = (
    "lm-dynamics",
    "torch",
    "pytorch-lightning",
    "numpy",
    "scipy",
    "pandas",
    "scikit-learn",
)


def provenance(kind: str, command: str | None) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):  # a checkout runs without being installed
            versions[package] = version(package)
    return {
        "kind": kind,
        "format_version": FORMAT_VERSION,
        "run_id": uuid4().hex[:12],
        "command": command,
        "versions": versions,
    }
