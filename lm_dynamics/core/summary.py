"""What every summary.json records about its run: the origin, and the seconds by phase."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from time import perf_counter
from typing import Any, ClassVar, Self
from uuid import uuid4

from pydantic import BaseModel, ConfigDict, ValidationError

from lm_dynamics.core.errors import DataError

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


class Record(BaseModel):
    """A declared part of summary.json. Each field's docstring says what it means."""

    model_config = ConfigDict(use_attribute_docstrings=True)
    key: ClassVar[str] = ""
    """Where it lies. Without one its fields lie at the top, where the first shows its presence."""

    def entries(self) -> dict[str, Any]:
        return {self.key: self.model_dump()} if self.key else self.model_dump()

    @classmethod
    def within(cls, summary: dict[str, Any]) -> Self | None:
        if summary.get(cls.key or next(iter(cls.model_fields))) is None:
            return None
        try:
            return cls.model_validate(summary[cls.key] if cls.key else summary)
        except ValidationError as error:
            problem = error.errors()[0]
            entry = ".".join(map(str, filter(None, [cls.key, *problem["loc"]])))
            raise DataError(
                f"`{entry}` in summary.json cannot be used: {problem['msg']}.\n"
                "Restore the file, or repeat the command that wrote it."
            ) from None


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
