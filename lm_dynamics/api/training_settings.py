"""The settings of a training run with its loggers, and those that a stored run lends."""

import json
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import model_validator

from lm_dynamics.errors import SettingError
from lm_dynamics.report.wandb_log import LoggerSettings
from lm_dynamics.training.settings import (
    WORKING_FOLDER,
    OpenSettings,
    TrainSettings,
    flat,
    may_change,
    relocated,
)

Key = tuple[str, ...]


class TrainLoggerSettings(OpenSettings, LoggerSettings):
    """Any Lightning logger may stand beside these, as `logger.NAME._target_` and its arguments."""

    model_config = OpenSettings.model_config

    name: Literal["none", "wandb", "tensorboard", "csv"] = "none"  # type: ignore[assignment]
    """`wandb`, `tensorboard` or `csv` also logs there. The run's folder is written either way."""

    def accepts(self, name: str) -> bool:
        entry = self.arguments[name]
        return super().accepts(name) or (isinstance(entry, dict) and "_target_" in entry)

    @property
    def targets(self) -> list[dict[str, Any]]:
        return [self.arguments] if "_target_" in self.arguments else [*self.arguments.values()]


class TrainCommandSettings(TrainSettings):
    logger: TrainLoggerSettings = TrainLoggerSettings()

    @model_validator(mode="after")
    def _can_be_stored(self) -> Self:
        for key, value in flat(self.model_dump()):
            try:
                json.dumps(value)
            except TypeError:
                raise ValueError(
                    f"{key} holds an object, which config.yaml cannot store.\n"
                    'Name its class: {"_target_": "module.Class", "argument": value}.'
                ) from None
        return self


def stored_settings(folder: Path) -> dict[str, Any]:
    """A folder's config.yaml, with its paths as seen from here. Empty if there is none."""
    from lm_dynamics.store.tables import read_table  # here, since it loads pandas

    config: Any
    summary: Any
    config, summary = (
        read_table(path) if path.is_file() else {}
        for path in (folder / "config.yaml", folder / "summary.json")
    )
    stored: dict[str, Any] = {}
    for key, value in flat(config if isinstance(config, dict) else {}):
        group, dot, name = key.partition(".")
        value = relocated(key, value, summary.get(WORKING_FOLDER))
        (stored.setdefault(group, {}) if dot else stored)[name if dot else key] = value
    return stored


def resumed_settings(given: dict[str, Any]) -> dict[str, Any]:
    """The stored settings of the run that `given` resumes. Empty if it resumes none."""
    asked = TrainSettings(**{key: given[key] for key in ("out", "resume") if key in given})
    folder = Path(asked.out or "").expanduser()
    if not asked.resume or "trainer" not in (stored := stored_settings(folder)):
        return {}
    if not (folder / "checkpoints" / "last.ckpt").exists():
        # Nothing is trained yet, so another run may take the folder, and then inherits nothing.
        was = dict(flat(stored))
        changed = {key for key, value in flat(given) if was.get(key) != value}
        if "data.path" in changed or not all(map(may_change, changed)):
            return {}
    return stored


def inherited(
    stored: dict[str, Any], given: dict[str, Any], decided: Collection[str] = ()
) -> dict[Key, Any]:
    """The stored values that neither `given` nor the `decided` names replace.

    A run folder may come from anyone, so it never chooses code to run.
    """
    taken = {key for key, _ in leaves(given)} | {tuple(name.split(".")) for name in decided}
    if ("trainer", "max_epochs") in taken:  # the stored number of steps would win over it
        taken.add(("trainer", "max_steps"))
    kept = {
        key: value
        for key, value in leaves(stored)
        if not any(key[: len(each)] == each or each[: len(key)] == key for each in taken)
    }
    if code := {key: v for key, v in kept.items() if "_target_" in key or _names_code(v)}:
        what = "probes" if all(key[0] == "probes" for key in code) else "classes"
        overrides = shlex.join(f"{'.'.join(key)}={_typed(value)}" for key, value in code.items())
        raise SettingError(
            f"the run in {stored.get('out')} has {what} of its own, which are code and are run "
            f"only if you name them.\nIf you trust them, add {overrides}"
        )
    return kept


def leaves(values: dict[str, Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each value that is not a dict, under the names that lead to it."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from leaves(value, (*above, name))
        else:
            yield (*above, name), value


def nested(values: dict[Key, Any]) -> dict[str, Any]:
    """The reverse of `leaves`."""
    whole: dict[str, Any] = {}
    for (*above, name), value in values.items():
        within = whole
        for part in above:
            if not isinstance(within.get(part), dict):
                within[part] = {}
            within = within[part]
        within[name] = value
    return whole


def _names_code(value: Any) -> bool:
    if isinstance(value, dict):
        return "_target_" in value or any(map(_names_code, value.values()))
    return isinstance(value, list) and any(map(_names_code, value))


def _typed(value: Any) -> str:
    """As Hydra's grammar has it, which is JSON without quotes around the keys."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_typed(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_typed, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
