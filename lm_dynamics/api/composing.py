"""Composes presets and overrides with Hydra, for the commands and for `train` alike.

The defaults come from the settings classes, so no setting needs a `+`.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from lm_dynamics.api.hydra_internals import PresetLoader
from lm_dynamics.api.settings import CONF
from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.settings import Key, Settings, dotted, flattened, leaves, nested, overlaps


@dataclass(frozen=True)
class Grammar:
    """What one command accepts: its settings, and the presets in conf/ and the user's folders."""

    name: str
    settings: type[Settings]
    config_dir: Path | None = None
    config_path: Path | None = None
    config_name: str | None = None
    searchpath: tuple[str, ...] = ()  # an override of hydra.searchpath, if there is one

    @property
    def primary(self) -> str | None:
        folders = filter(None, [self.config_path, CONF])
        exists = any((folder / f"{self.name}.yaml").exists() for folder in folders)
        return self.config_name or (self.name if exists else None)

    @cached_property
    def loader(self) -> "Loader":
        return Loader(self)

    def choices(self, group: str) -> list[str]:
        """The presets that `group=` can name. Empty if this command has no such group."""
        options = set(self.loader.options(group))
        if group in self.settings.model_fields or (group, self.name) == ("experiment", "train"):
            return sorted(options)
        return sorted(options - {path.stem for path in CONF.glob(f"{group}/*.yaml")})

    def check_preset(self, group: str, name: str, hint: str = "") -> None:
        if name not in (choices := self.choices(group)):
            hint = " For your own text, use data.path=." * (group == "data") + hint
            raise SettingError(
                f"{group}={name} is not a preset.\nChoose from: {', '.join(choices)}.{hint}"
            )

    def values(self, lines: Sequence[str]) -> dict[str, Any]:
        """What presets and overrides in Hydra's grammar set. The defaults are left out."""
        with explained():
            config = self.loader.load_configuration(self.primary, list(lines), RunMode.RUN)
            return resolved(config, defaulted_in(config.hydra))

    def decided(self, lines: Sequence[str]) -> set[str]:
        """The settings that a resumed run must not take from its folder, though `lines` set none.

        They are those that `~` removes, and all that any preset of a chosen group sets. So
        `optimizer=classic` asks for the exact loss, and not for the stored sampled one.
        """
        names = {each.partition("=")[0] for each in lines}
        return {name[1:] for name in names if name.startswith("~")} | {
            key
            for group in names & self.settings.model_fields.keys()
            for choice in self.choices(group)
            for key in flattened(self.values([f"{group}={choice}"]), empty=False)
        }


class Loader(PresetLoader):
    """Hydra's loader, with the settings' defaults beneath whatever it composes.

    `defaulted_in` lists those that were needed, and all others were asked for.
    """

    def __init__(self, grammar: Grammar) -> None:
        places = {"main": grammar.config_path, "lm-dynamics": CONF}
        folders = {k: v for k, v in (places | {"command-line": grammar.config_dir}).items() if v}
        super().__init__(grammar.name, grammar.primary, folders, grammar.searchpath)
        self.defaults = dict(leaves(grammar.settings().model_dump(mode="json")))
        self._kept: dict[tuple[str, ...], DictConfig] = {}

    def keep(self, overrides: list[str], config: DictConfig) -> None:
        """Let a single run with these overrides have what was composed as if for a sweep.

        Not if Hydra has more to check in a run: a group left open, or an override left to it.
        """
        choices: Any = OmegaConf.to_container(config.hydra.runtime.choices)
        if MISSING not in choices.values() and not any(map(is_left_to_hydra, overrides)):
            self._kept[tuple(overrides)] = config

    def load_configuration(
        self, config_name: str | None, overrides: list[str], *args: Any, **kwargs: Any
    ) -> DictConfig:
        if tuple(overrides) in self._kept:
            return self._kept.pop(tuple(overrides))
        accepted = [each for line in overrides for each in self._accepted(line)]
        config = super().load_configuration(config_name, accepted, *args, **kwargs)
        if config.hydra.output_subdir == ".hydra" and "output_subdir" not in str(overrides):
            config.hydra.output_subdir = None  # a run's config.yaml takes its place
        values: Any = OmegaConf.to_container(config)
        del values["hydra"]
        # An empty group holds no settings, but `{}` is a value of a setting whose default is null.
        empty = [(key,) for key in values if values[key] == {} and (key,) in self.defaults]
        asked = [*dict(leaves(values)), *empty]
        defaulted = [key for key in self.defaults if not overlaps(key, asked)]
        with open_dict(config), open_dict(config.hydra.runtime):
            put(config, {key: self.defaults[key] for key in defaulted})
            # One string, since Hydra copies a list entry by entry, and several times for a job.
            config.hydra.runtime.defaulted = " ".join(".".join(key) for key in defaulted)
            config.hydra.overrides.task = [each for each in overrides if not is_hydras(each)]
        return config

    def _accepted(self, line: str) -> list[str]:
        """An override with the `+` or `++` that Hydra needs, given what its files hold."""
        written, _, value = line.partition("=")
        key, deletes = written.lstrip("+~"), written.startswith("~")
        if is_left_to_hydra(line):
            return [line]
        if self.options(key):
            listed = self.listed
            if deletes and key in listed:
                return [f"~{key}"] if listed[key] else []
            if not deletes and value == "null":
                return [f"~{key}"] if listed.get(key) else []
            if not (deletes or value.startswith("{")):
                return [f"{key}={value}" if key in listed else f"+{key}={value}"]
        return [f"++{key}=0", f"~{key}"] if deletes else [f"++{key}={value}"]


def defaulted_in(hydra: DictConfig) -> list[str]:
    return hydra.runtime.defaulted.split()


def resolved(config: DictConfig, left_out: Collection[str]) -> dict[str, Any]:
    """The job's values with their interpolations worked out, less those under the names given."""
    job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    values: Any = OmegaConf.to_container(job, resolve=True, throw_on_missing=True)
    kept = {key: v for key, v in leaves(values, empty=True) if dotted(key) not in left_out}
    return nested(kept)


def put(config: DictConfig, values: dict[Key, Any]) -> None:
    """Set plain values, in which `${` is only text."""
    with open_dict(config):
        config.merge_with(nested({key: literal(value) for key, value in values.items()}))


def is_hydras(line: str) -> bool:
    return line.lstrip("+~").startswith(("hydra.", "hydra/"))


def is_left_to_hydra(line: str) -> bool:
    return is_hydras(line) or "@" in line.partition("=")[0]


@contextmanager
def explained() -> Iterator[None]:
    """Turn what Hydra cannot compose or start into one plain error."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        cause = str(error.__cause__ or error).partition("\nConfig search path")[0].strip()
        if re.search("Could not find 'hydra/(launcher|sweeper)/", cause):
            cause += "\nFor joblib, submitit and Optuna: pip install 'lm-dynamics[sweeps]'"
        raise SettingError(f"the presets and overrides cannot be combined: {cause}") from error


def literal(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(literal, value))
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
