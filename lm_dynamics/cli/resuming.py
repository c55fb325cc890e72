"""With resume=true, the settings that the command leaves out are those of the run."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lm_dynamics.cli.overrides import Grammar, read_overrides
from lm_dynamics.errors import SettingError
from lm_dynamics.training.settings import TrainSettings, flat, may_change


def read_with_saved(grammar: Grammar, overrides: Sequence[str]) -> dict[str, Any]:
    """`read_overrides`, laid over the config.yaml of the run that is resumed."""
    given = read_overrides(grammar, overrides)
    asked = TrainSettings(**{key: given[key] for key in ("out", "resume") if key in given})
    folder = Path(asked.out or "").expanduser()
    if not (asked.resume and (saved := _saved_settings(folder))):
        return given
    named = dict(flat(given))
    for key in _decided_by_presets(grammar, overrides):
        saved.pop(key, None)
    if "trainer.max_epochs" in named:  # the saved number of steps would win over it
        saved.pop("trainer.max_steps", None)
    if not (folder / "checkpoints" / "last.ckpt").exists():
        # Nothing is trained yet, so another run may take the folder, and then inherits nothing.
        changed = {key for key, value in named.items() if saved.get(key) != value}
        if "data.path" in changed or not all(map(may_change, changed)):
            return given
    if (custom := saved.pop("probes.custom", None)) and "probes.custom" not in named:
        # A run folder may come from anyone, so it never chooses code to run.
        raise SettingError(
            f"the run in {folder} has probes of its own, which are code and are run only if you "
            f"name them.\nIf you trust them, add {shlex.quote(f'probes.custom={_typed(custom)}')}"
        )
    for key, value in saved.items():
        group, _, name = key.rpartition(".")
        within = given.setdefault(group, {}) if group else given
        if isinstance(within, dict):
            within.setdefault(name, value)
    return given


def _saved_settings(folder: Path) -> dict[str, Any]:
    """Empty unless the training command wrote the folder."""
    from lm_dynamics.store.tables import read_table  # here, since it loads pandas

    path = folder / "config.yaml"
    config = read_table(path) if path.is_file() else None
    return dict(flat(config)) if isinstance(config, dict) and "trainer" in config else {}


def _decided_by_presets(grammar: Grammar, overrides: Sequence[str]) -> set[str]:
    """The settings that tell a named preset from the others of its group.

    `optimizer=classic` sets nothing, as it holds the defaults, and yet it asks for SGD.
    """
    groups = {each.partition("=")[0].lstrip("+") for each in overrides} - {"experiment"}
    return {
        key
        for group in groups
        for choice in grammar.choices(group)
        for key, _ in flat(read_overrides(grammar, [f"{group}={choice}"]))
    }


def _typed(value: Any) -> str:
    """As Hydra's grammar has it, which is JSON without quotes around the keys."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_typed(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_typed, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
