"""What every summary.json records about its run: the origin, and the seconds by phase."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from time import perf_counter
from typing import Any
from uuid import uuid4

FORMAT_VERSION = 2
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


class Stopwatch:
    def __init__(self, seconds: dict[str, float] | None = None) -> None:
        self.seconds = {} if seconds is None else seconds

    def add(self, phase: str, seconds: float) -> None:
        self.seconds[phase] = self.seconds.get(phase, 0.0) + seconds

    def move(self, seconds: float, source: str, target: str) -> None:
        self.add(source, -seconds)
        self.add(target, seconds)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self.add(phase, perf_counter() - start)
