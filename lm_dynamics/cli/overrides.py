"""From the command line to plain values, through Hydra.

Text, which is mostly paths, goes around Hydra's grammar: `=`, parentheses, accents and `~` are
ordinary in a path, and it refuses them all.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, get_args, get_origin

from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from lm_dynamics.api.settings import CONF
from lm_dynamics.errors import SettingError
from lm_dynamics.settings import Settings, Targets


@dataclass(frozen=True)
class Grammar:
    """What one command accepts: its file in conf/, its settings, and the user's preset folder."""

    name: str
    settings: type[Settings]
    config_dir: Path | None = None

    def choices(self, group: str) -> list[str]:
        """The presets that `group=` can name. None, if it is not a group of this command."""
        if group not in self.settings.model_fields and (group, self.name) != (
            "experiment",
            "train",
        ):
            return []
        folders = [CONF, self.config_dir] if self.config_dir else [CONF]
        return sorted({path.stem for folder in folders for path in folder.glob(f"{group}/*.yaml")})

    def is_text(self, key: str, value: str) -> bool:
        """Refuses a key that is no setting."""
        settings, parts = self.settings, key.split(".")
        while parts:
            part = parts.pop(0)
            if part not in settings.model_fields:
                raise SettingError(settings.unknown(part))
            kind: Any = settings.model_fields[part].annotation
            if not (isinstance(kind, type) and issubclass(kind, Settings)):
                is_dict = any(get_origin(each) is dict for each in (kind, *get_args(kind)))
                if parts and is_dict:  # an entry: text, or a dict of its own
                    return not value.startswith("{")
                if kind == get_args(Targets)[0]:  # a target alone is a path
                    return not value.startswith(("[", "{"))
                return not parts and set(get_args(kind) or [kind]) - {type(None)} == {str}
            settings = kind
        return False


def read_overrides(grammar: Grammar, arguments: Sequence[str]) -> dict[str, Any]:
    """The values that presets and overrides set. The defaults stay in the settings classes."""
    for_hydra, texts = [], {}
    for key, value in map(_split, arguments):
        if choices := grammar.choices(key):
            if value not in choices:
                hint = " For your own text, use data.path=." if key == "data" else ""
                raise SettingError(
                    f"{key}={value} is not a preset.\nChoose from: {', '.join(choices)}.{hint}"
                    + _sweep_hint(value)
                )
            for_hydra.append(f"{key}={value}")
        elif grammar.is_text(key, value):
            texts[key] = _unquoted(value)
        elif _parsed(key, value).is_sweep_override():
            raise SettingError(f"{key}={value} gives several values.{_sweep_hint(value)}")
        else:
            for_hydra.append(f"++{key}={value}")
    values = _composed(grammar, for_hydra)
    for key, text in texts.items():
        *groups, name = key.split(".")
        group = values
        for part in groups:
            group = group.setdefault(part, {})
        group[name] = text
    return values


def sweep(grammar: Grammar, arguments: Sequence[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Each job's overrides, and those of them that tell it from the other jobs."""
    options = []
    for key, value in map(_split, arguments):
        if grammar.choices(key) or grammar.is_text(key, value):
            values = [value] if key == "out" or _is_one_text(value) else value.split(",")
        else:
            parsed = _parsed(key, value)
            values = list(parsed.sweep_string_iterator()) if parsed.is_sweep_override() else [value]
        options.append([f"{key}={each}" for each in values])
    for job in product(*options):
        yield list(job), [chosen for chosen, of in zip(job, options, strict=True) if len(of) > 1]


def _is_one_text(value: str) -> bool:
    """Despite any commas: quoted, or a file's name, or the like of `, and`."""
    is_file = os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111  (Path's may raise)
    return value != _unquoted(value) or is_file or "" in value.split(",")


def _split(argument: str) -> tuple[str, str]:
    key, equals, value = argument.partition("=")
    if not (equals and key):
        raise SettingError(
            f"{argument} is not an override.\n"
            'Write NAME=VALUE, with quotes around any spaces: text="my novel.txt". See --help.'
        )
    if not value and not key.endswith("document_separator"):  # as a shell leaves `data.path=$UNSET`
        raise SettingError(f"{key}= has no value.\nGive it one, or leave it out.")
    return key.lstrip("+"), value


def _unquoted(value: str) -> str | None:
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return value[1:-1]
    return None if value == "null" else value


def _sweep_hint(value: str) -> str:
    return "\nAdd -m for a run with each, or write a list as [a,b]." if "," in value else ""


def _parsed(key: str, value: str) -> Any:
    try:
        return OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException as error:
        raise SettingError(
            f"{key}={value} cannot be read: {str(error).splitlines()[0]}.\n"
            f"Put quotes around any text inside a list or a dict: \"{key}=['a b']\"."
        ) from error


def _composed(grammar: Grammar, overrides: list[str]) -> dict[str, Any]:
    if grammar.config_dir:
        overrides = [*overrides, f"hydra.searchpath=['file://{grammar.config_dir.resolve()}']"]
    try:
        with initialize_config_dir(str(CONF.resolve()), version_base="1.3"):
            values: Any = OmegaConf.to_container(compose(grammar.name, overrides), resolve=True)
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise SettingError(
            f"the presets and overrides cannot be combined: {error.__cause__ or error}"
        ) from error
    return values
