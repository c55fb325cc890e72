"""What a report leaves out: absolute paths from every page, and the corpus's text from uploads."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from lm_dynamics.core.outputs import CONFIG, CUSTOM_SECTIONS, FINDINGS, SUMMARY, WORDS
from lm_dynamics.core.schema import Table
from lm_dynamics.core.tables import Files
from lm_dynamics.report.wording import counted

Tree = TypeVar("Tree")

_ROOT = r"(?:/|[A-Za-z]:[\\/]|\\\\)"
_NAME = r"""[^\s/\\'"`,;:\])}]+"""
_STARTS_A_WORD = r"""(?<![^\s'"`=,:\[({])"""
_NO_WORD = "·"


def with_short_paths(tree: Tree) -> Tree:
    """Nested lists and dicts, with each absolute path in their strings cut to its last parts.

    Paths that differ still do, so folders are told apart by their settings as before.
    """
    strings: list[str] = []
    _mapped(tree, strings.append)
    places = os.path.expanduser("~"), str(Path.cwd())  # noqa: PTH111  (Path.home can raise)
    # A setting that is a path shows where a name with a space in it ends.
    whole = [text for text in (*strings, *places) if re.match(_ROOT + _NAME, text)]
    known = {start for path in whole for start in _with_parents(path)}
    known |= {path.replace("'", "'\"'\"'") for path in known}  # as a shell quotes it
    starts = [re.escape(path) + f"(?:{_NAME})?" for path in sorted(known, key=len, reverse=True)]
    pattern = re.compile(
        rf"{_STARTS_A_WORD}(?:{'|'.join([*starts, _ROOT + _NAME])})(?:[\\/]+{_NAME})*(?<!\.)"
    )
    short = _endings({path for text in strings for path in pattern.findall(text)})
    shortened: Tree = _mapped(tree, lambda text: pattern.sub(lambda path: short[path[0]], text))
    return shortened


def _with_parents(path: str) -> Iterator[str]:
    return (path[: name.end()] for name in re.finditer(r"[^\\/]+", path) if name[0][-1] != ":")


def _endings(paths: set[str]) -> dict[str, str]:
    names = {path: tuple(re.findall(r"[^\\/]+", path)) for path in paths}
    shared = Counter(each[-n:] for each in set(names.values()) for n in range(1, len(each) + 1))
    endings = {}
    for path, each in names.items():
        depth = 3 if each[-2:-1] == ("checkpoints",) else 1  # a snapshot goes with its run
        while depth < len(each) and shared[each[-depth:]] > 1:
            depth += 1
        endings[path] = "/".join(["…", *each[-depth:]])
    return endings


def _mapped(tree: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(tree, dict):
        return {key: _mapped(value, change) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_mapped(value, change) for value in tree]
    return change(tree) if isinstance(tree, str) else tree


def without_paths(folders: list[Files]) -> list[Files]:
    """The tables of the folders that one page shows, with short paths in summary and settings."""
    files = (SUMMARY.file, CONFIG.file)
    records = with_short_paths([{f: each[f] for f in files if f in each} for each in folders])
    return [tables | record for tables, record in zip(folders, records, strict=True)]


def without_text(tables: Files, built_in: Iterable[Table]) -> Files:
    """The built-in tables of numbers, with each word's position or a dot in its place.

    Tokens are kept in JSON Lines and in columns named `word`, and a finding, a warning or a note
    may quote some. What a user's own code gave may hold anything.
    """
    kept = {}
    for table in built_in:
        if (content := tables.get(table.file)) is None or table in (FINDINGS, CUSTOM_SECTIONS):
            continue
        if isinstance(content, pd.DataFrame) and "word" in content:
            words = content["position"].astype(str) if "position" in content else _NO_WORD
            content = content.assign(word=words)
        if not table.file.endswith(".jsonl") or table == WORDS:
            kept[table.file] = content
        elif not table.columns:  # lines of tokens, under which the explorer paints states
            kept[table.file] = [[_NO_WORD] * len(line) for line in tables[table.file]]
    summary = tables[SUMMARY.file]
    notice = (
        "This copy leaves out words, passages, your own tables and analyses, notes and "
        f"{counted(len(summary.get('warnings') or []), 'warning')}, since they may quote the "
        "corpus. The report in the folder has them all, and logger.log_text=true uploads it."
    )
    summary = summary | {"warnings": [notice], "notes": []}
    if summary.get("probes"):
        summary["probes"] = summary["probes"] | {"skipped": {}}
    return kept | {SUMMARY.file: summary}
