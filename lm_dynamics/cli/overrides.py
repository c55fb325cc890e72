"""From the command line to plain values, through Hydra.

Two things differ from a plain Hydra application. Text, which is mostly paths, is quoted here, since
`=`, parentheses, accents and `~` are ordinary in a path and Hydra's grammar refuses them all. And
the defaults come from the settings classes, so no setting needs a `+`.
"""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, get_args, get_origin

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from lm_dynamics.api.settings import CONF
from lm_dynamics.api.training_settings import Key, leaves, nested
from lm_dynamics.errors import SettingError
from lm_dynamics.settings import Settings, Targets
from lm_dynamics.training.settings import OpenSettings

_SWEEP_FUNCTION = re.compile(r"(choice|glob|range|sort|shuffle)\(.*\)")
_PLAIN = re.compile(r"[A-Za-z_./][A-Za-z0-9_./-]*")
_KEYWORDS = ("null", "true", "false", "inf", "nan")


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
        """The presets that `group=` can name. None, if it is not a group of this command."""
        options = set(self.loader.options(group))
        if group in self.settings.model_fields or (group, self.name) == ("experiment", "train"):
            return sorted(options)
        return sorted(options - {path.stem for path in CONF.glob(f"{group}/*.yaml")})

    def is_text(self, key: str, value: str) -> bool:
        """Refuses a key that is no setting."""
        settings, parts = self.settings, key.split(".")
        while parts:
            part = parts.pop(0)
            if part not in settings.model_fields:
                if issubclass(settings, OpenSettings):
                    return _is_free_text(value)
                raise SettingError(settings.unknown(part))
            kind: Any = settings.model_fields[part].annotation
            if not (isinstance(kind, type) and issubclass(kind, Settings)):
                if parts and part in ("callbacks", "scheduler"):
                    return _is_free_text(value)
                is_dict = any(get_origin(each) is dict for each in (kind, *get_args(kind)))
                if parts and is_dict:  # an entry: text, or a dict of its own
                    return not value.startswith("{")
                if kind == get_args(Targets)[0]:  # a target alone is a path
                    return not value.startswith(("[", "{"))
                return not parts and set(get_args(kind) or [kind]) - {type(None)} == {str}
            settings = kind
        return False


class Loader(ConfigLoaderImpl):
    """Hydra's loader, with the settings' defaults beneath whatever it composes.

    `hydra.runtime.defaulted` lists those that were needed, so that the rest are known to be given.
    """

    def __init__(self, grammar: Grammar) -> None:
        version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", grammar.name)
        search = create_config_search_path(None)
        search.prepend("lm-dynamics", f"file://{CONF.resolve()}")
        if grammar.config_path:
            search.prepend("main", f"file://{grammar.config_path.resolve()}")
        if grammar.config_dir:
            schema = search.get_path().pop()
            search.append("command-line", f"file://{grammar.config_dir.resolve()}")
            search.append(schema.provider, schema.path)
        super().__init__(search)
        self.defaults = dict(leaves(grammar.settings().model_dump(mode="json")))
        self._primary, self._searchpath = grammar.primary, list(grammar.searchpath)

    def options(self, group: str) -> list[str]:
        return [] if "." in group else self._presets.get_group_options(group)

    @cached_property
    def _presets(self) -> Any:
        return self._parse_overrides_and_create_caching_repo(self._primary, self._searchpath)[1]

    @cached_property
    def _listed(self) -> dict[str, str | None]:
        """The groups in the primary config's defaults list, with their choices."""
        defaults = self.compute_defaults_list(self._primary, self._searchpath, RunMode.MULTIRUN)
        return defaults.overrides.known_choices

    def load_configuration(
        self, config_name: str | None, overrides: list[str], *args: Any, **kwargs: Any
    ) -> DictConfig:
        accepted = [each for line in overrides for each in self._accepted(line)]
        config = super().load_configuration(config_name, accepted, *args, **kwargs)
        if config.hydra.output_subdir == ".hydra" and "output_subdir" not in str(overrides):
            config.hydra.output_subdir = None  # a run's config.yaml takes its place
        values = _unresolved(config)
        # An empty group holds no settings, but `{}` is a value of a setting whose default is null.
        empty = [(key,) for key in values if values[key] == {} and (key,) in self.defaults]
        given = [*dict(leaves(values)), *empty]
        defaulted = [key for key in self.defaults if not any(_meet(key, each) for each in given)]
        with open_dict(config), open_dict(config.hydra.runtime):
            put(config, {key: self.defaults[key] for key in defaulted})
            config.hydra.runtime.defaulted = [".".join(key) for key in defaulted]
            config.hydra.overrides.task = [each for each in overrides if not is_hydras(each)]
        return config

    def _accepted(self, line: str) -> list[str]:
        """An override with the `+` or `++` that Hydra needs, given what its files hold."""
        written, _, value = line.partition("=")
        key, deletes = written.lstrip("+~"), written.startswith("~")
        if is_hydras(line) or "@" in key:
            return [line]
        if self.options(key):
            listed = self._listed
            if deletes and key in listed:
                return [f"~{key}"] if listed[key] else []
            if not deletes and value == "null":
                return [f"~{key}"] if listed.get(key) else []
            if not (deletes or value.startswith("{")):
                return [f"{key}={value}" if key in listed else f"+{key}={value}"]
        return [f"++{key}=0", f"~{key}"] if deletes else [f"++{key}={value}"]


def read_overrides(grammar: Grammar, arguments: Sequence[str]) -> dict[str, Any]:
    """The values that presets and overrides set. The defaults stay in the settings classes."""
    with explained():
        lines = spelled(grammar, arguments, sweeps=False)
        config = grammar.loader.load_configuration(grammar.primary, lines, RunMode.RUN)
        return resolved(config, config.hydra.runtime.defaulted)


def resolved(config: DictConfig, left_out: Collection[str]) -> dict[str, Any]:
    """The job's values with their interpolations worked out, less those under the names given."""
    job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    values: Any = OmegaConf.to_container(job, resolve=True, throw_on_missing=True)
    for name in left_out:
        *above, last = name.split(".")
        within = values
        for part in above:
            within = within[part]
        del within[last]
        if above and not values[above[0]]:
            del values[above[0]]
    return values


def put(config: DictConfig, values: dict[Key, Any]) -> None:
    """Set plain values, in which `${` is only text."""
    with open_dict(config):
        config.merge_with(nested({key: literal(value) for key, value in values.items()}))


def spelled(grammar: Grammar, arguments: Sequence[str], sweeps: bool) -> list[str]:
    """The arguments in Hydra's grammar. Each is checked, so that a slip gets a plain message."""
    added = {each.partition("=")[0].lstrip("+") for each in arguments if each.startswith("+")}
    known = {*grammar.settings.model_fields, "hydra", *(key.partition(".")[0] for key in added)}
    return [_spelled(grammar, argument, known, sweeps) for argument in arguments]


def _spelled(grammar: Grammar, argument: str, known: set[str], sweeps: bool) -> str:
    written, equals, value = argument.partition("=")
    key = written.lstrip("+~")
    if written.startswith("~") and re.fullmatch(r"\w[\w./@]*", key):
        if key.partition(".")[0] in grammar.settings.model_fields:
            grammar.is_text(key, value)
        return argument
    if not (equals and key):
        raise SettingError(
            f"{argument} is not an override.\n"
            'Write NAME=VALUE, with quotes around any spaces: text="my novel.txt". See --help.'
        )
    if not value and not key.endswith("document_separator"):  # as a shell leaves `data.path=$UNSET`
        raise SettingError(f"{key}= has no value.\nGive it one, or leave it out.")
    is_sweep = sweeps and _SWEEP_FUNCTION.fullmatch(value) and not _exists(value)
    if is_hydras(argument) or "@" in key:
        is_folder = key in ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")
        return f"{written}={quoted(value, known)}" if is_folder else argument
    if (choices := grammar.choices(key)) and not (is_sweep or value.startswith("{")):
        if not set(value.split(",") if sweeps else [value]) <= {*choices, "null"}:
            hint = " For your own text, use data.path=." if key == "data" else ""
            raise SettingError(
                f"{key}={value} is not a preset.\nChoose from: {', '.join(choices)}.{hint}"
                + ("" if sweeps else _sweep_hint(value))
            )
        return f"{key}={value}"
    # As in Hydra, `+` may add a name of the user's own, which others can then refer to.
    own = written != key and key.partition(".")[0] not in grammar.settings.model_fields
    if (_is_free_text(value) if own else grammar.is_text(key, value)) and not is_sweep:
        several = sweeps and key != "out" and not _is_one_text(value)
        texts = re.findall(r"'[^']*'|\"[^\"]*\"|[^,]+", value) if several else [value]
        value = ",".join(quoted(text, known) for text in texts)
    elif _parsed(key, value).is_sweep_override() and not sweeps:
        raise SettingError(f"{key}={value} gives several values.{_sweep_hint(value)}")
    return f"{written if own else key}={value}"


def is_hydras(line: str) -> bool:
    return line.lstrip("+~").startswith(("hydra.", "hydra/"))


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


def quoted(text: str, known: Collection[str] = ()) -> str:
    """`${NAME}` is left to Hydra if it names a setting or a resolver, and is otherwise text."""
    if text == "null" or (_PLAIN.fullmatch(text) and text.lower() not in _KEYWORDS):
        return text
    text = text[1:-1] if _has_quotes(text) else text

    def escaped(found: re.Match[str]) -> str:
        refers = found[3] == ":" or not found[2] or found[2].partition(".")[0] in known
        slashes = found[1] * 2 + ("" if refers and not _exists(text) else "\\")
        return slashes + found[0][len(found[1]) :]

    marked = re.sub(r"(\\*)\$\{(\w[\w.]*|(?=\.))(:?)", escaped, text)
    return QuotedString(marked, Quote.single).with_quotes()


def literal(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(literal, value))
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _unresolved(config: DictConfig) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(config)
    del values["hydra"]
    return values


def _meet(one: Key, other: Key) -> bool:
    return all(a == b for a, b in zip(one, other, strict=False))


def _is_free_text(value: str) -> bool:
    """For an argument of someone else's class: text is whatever Hydra's grammar cannot read."""
    try:
        OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return not value.startswith(("[", "{"))
    return _exists(value) and "," in value


def _is_one_text(value: str) -> bool:
    """Despite any commas: a file's name, a resolver's arguments, or the like of `, and`."""
    in_resolver = re.search(r"\$\{[^}]*,", value) is not None
    return _exists(value) or in_resolver or "" in value.split(",")


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111  (Path's may raise)


def _has_quotes(value: str) -> bool:
    return len(value) > 1 and value[0] == value[-1] and value[0] in "'\""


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
