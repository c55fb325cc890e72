"""All that is known of the earlier formats of folders. Each stored folder passes through here."""

from typing import Any


def marks_text(version: int) -> bool:
    """Whether a CSV puts an apostrophe before text that a spreadsheet would run."""
    return version > 1


def upgrade(tables: dict[str, Any], version: int) -> dict[str, Any]:
    """The tables of a folder in format `version`, by file name, as this release declares them."""
    return tables


def upgrade_journal(stored: dict[str, Any]) -> dict[str, Any]:
    """What an unfinished analysis was asked. The stages that format 1 kept are run again."""
    asked = stored.get("about", stored)
    return {name: asked[name] for name in ("settings", "command")}
