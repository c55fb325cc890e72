"""Rewrites the tables of configuration.md from the settings classes: run it after changing one."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from lm_dynamics.cli.replicate import REPLICATE
from lm_dynamics.cli.runs import ANALYZE, TRAIN
from lm_dynamics.core.settings import Settings

PAGE = Path(__file__).with_name("configuration.md")
MARK = "<!-- Below this line: written by generate_configuration.py -->\n"


def choices(kind):
    """The values of a setting that is one of a few words."""
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [value for inner in get_args(kind) for value in choices(inner)]


def table(title, settings):
    lines = [f"\n## {title}\n", "| setting | default | meaning |", "|---|---|---|"]
    prefix = f"{settings.section}." if settings.section else ""
    for name, default in settings().model_dump(mode="json").items():
        field = settings.model_fields[name]
        if not isinstance(field.default, Settings):
            shown = default if isinstance(default, str) else json.dumps(default).replace('"', "")
            meaning = " ".join(field.description.split()).replace("|", "\\|")
            allowed = [f"`{value}`" for value in choices(field.annotation)]
            if not all(value in meaning for value in allowed):
                meaning += f" Of: {', '.join(allowed)}."
            lines.append(f"| `{prefix}{name}` | `{shown}` | {meaning} |")
    return "\n".join(lines) + "\n"


def page():
    commands = {f"{each.name}.py": each.settings for each in (TRAIN, ANALYZE, REPLICATE)}
    users = {}
    for command, settings in commands.items():
        for field in settings.model_fields.values():
            if isinstance(field.default, Settings):
                users.setdefault(type(field.default), []).append(command)
    tables = [table(command, settings) for command, settings in commands.items()]
    tables += [table(f"`{group.section}` ({', '.join(of)})", group) for group, of in users.items()]
    return PAGE.read_text("utf-8").partition(MARK)[0] + MARK + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
