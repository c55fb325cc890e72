"""From the command line to Hydra's grammar.

Text, which is mostly paths, is quoted here, since `=`, parentheses, accents and `~` are ordinary in
a path and Hydra's grammar refuses them all.
"""

import os
import re
from collections.abc import Collection, Sequence
from typing import Any, get_args, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from lm_dynamics.api.composing import Grammar, explained, is_hydras
from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.settings import Settings, Targets
from lm_dynamics.training.settings import OpenSettings

_SWEEP_FUNCTION = re.compile(r"(choice|glob|range|sort|shuffle)\(.*\)")
_PLAIN = re.compile(r"[A-Za-z_./][A-Za-z0-9_./-]*")
_KEYWORDS = ("null", "true", "false", "inf", "nan")


def _is_text(settings: type[Settings], key: str, value: str) -> bool:
    """Whether the setting `key` takes text. A key that is no setting is refused."""
    parts = key.split(".")
    while parts:
        part = parts.pop(0)
        if part not in settings.model_fields:
            if issubclass(settings, OpenSettings):
                return _is_free_text(value)
            raise SettingError(settings.unknown(part))
        kind: Any = settings.model_fields[part].annotation
        if not (isinstance(kind, type) and issubclass(kind, Settings)):
            if parts and part in ("callbacks", "scheduler", "config"):
                return _is_free_text(value)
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
    with explained():
        return grammar.values(spelled(grammar, arguments, sweeps=False))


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
            _is_text(grammar.settings, key, value)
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
    if grammar.choices(key) and not (is_sweep or value.startswith("{")):
        for name in value.split(",") if sweeps else [value]:
            if name != "null":
                grammar.check_preset(key, name, _sweep_hint(name))
        return f"{key}={value}"
    # As in Hydra, `+` may add a name of the user's own, which others can then refer to.
    is_users = written != key and key.partition(".")[0] not in grammar.settings.model_fields
    is_text = _is_free_text(value) if is_users else _is_text(grammar.settings, key, value)
    if is_text and not is_sweep:
        several = sweeps and key != "out" and not _is_one_text(value)
        texts = re.findall(r"'[^']*'|\"[^\"]*\"|[^,]+", value) if several else [value]
        value = ",".join(quoted(text, known) for text in texts)
    elif _parsed(key, value).is_sweep_override() and not sweeps:
        raise SettingError(f"{key}={value} gives several values.{_sweep_hint(value)}")
    return f"{written if is_users else key}={value}"


def quoted(text: str, known: Collection[str] = ()) -> str:
    """`${NAME}` is left to Hydra if it names a setting or a resolver, and is otherwise text."""
    if text == "null" or (_PLAIN.fullmatch(text) and text.lower() not in _KEYWORDS):
        return text
    text = text[1:-1] if _has_quotes(text) else text

    def escaped(match: re.Match[str]) -> str:
        refers = match[3] == ":" or not match[2] or match[2].partition(".")[0] in known
        slashes = match[1] * 2 + ("" if refers and not _exists(text) else "\\")
        return slashes + match[0][len(match[1]) :]

    marked = re.sub(r"(\\*)\$\{(\w[\w.]*|(?=\.))(:?)", escaped, text)
    return QuotedString(marked, Quote.single).with_quotes()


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
