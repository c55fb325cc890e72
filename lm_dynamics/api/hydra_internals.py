"""All that is used of Hydra's private classes, which is why Hydra is held to 1.3."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.utils import JobRuntime, setup_globals
from hydra.types import RunMode

__all__ = ["BasicSweeper", "Hydra", "PresetLoader", "hydra_kept"]


@contextmanager
def hydra_kept() -> Iterator[None]:
    """Restore the global settings that a loader changes, for a caller who uses Hydra too."""
    base, name = version.getbase(), JobRuntime().get("name")
    try:
        yield
    finally:
        version.VersionBase.instance().version_base = base
        JobRuntime().set("name", name)


class PresetLoader(ConfigLoaderImpl):
    """Hydra's loader of the config `primary`. `folders` hold presets, by Hydra's providers."""

    def __init__(
        self, name: str, primary: str | None, folders: dict[str, Path], searchpath: Sequence[str]
    ) -> None:
        version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", name)
        search = create_config_search_path(None)
        schema = search.get_path().pop()
        for provider, folder in reversed(folders.items()):
            add = search.append if provider == "command-line" else search.prepend
            add(provider, f"file://{folder.resolve()}")
        search.append(schema.provider, schema.path)
        super().__init__(search)
        self._primary, self._searchpath = primary, list(searchpath)

    def options(self, group: str) -> list[str]:
        return [] if "." in group else self._presets.get_group_options(group)

    @cached_property
    def _presets(self) -> Any:
        return self._parse_overrides_and_create_caching_repo(self._primary, self._searchpath)[1]

    @cached_property
    def listed(self) -> dict[str, str | None]:
        """The groups in the primary config's defaults list, with their choices."""
        defaults = self.compute_defaults_list(self._primary, self._searchpath, RunMode.MULTIRUN)
        return defaults.overrides.known_choices
