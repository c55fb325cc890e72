"""Finding the snapshots of one training run, and the step of each."""

import glob
import json
import os
import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from lm_dynamics.checkpoints import native
from lm_dynamics.checkpoints.files import (
    is_index,
    one_file_per_model,
    read_file,
    without_shard_number,
)
from lm_dynamics.errors import CheckpointError, warn
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.store.downloads import resolve

SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".bin", ".safetensors", ".pkl", ".model")
COMPANIONS = re.compile(
    r"\.|vocab|itos|optim|scheduler|(scaler|tokenizer|training_args)\.|rng_state"
    r"|.*\.(json|ya?ml|txt|log|md5|sha256)$",
    re.IGNORECASE,
)

# Finest first: `epoch=3-step=100.ckpt` is step 100.
COUNTERS = ("step", "iter|iteration|update", "epoch|ep")
NUMBER = re.compile(r"\d+")


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint and the number in its name (0 for a lone file without one)."""

    path: Path
    step: int


def find_series(source: str | Path) -> list[Snapshot]:
    """The checkpoints in a run folder, a folder or a glob, by step. A file gives one."""
    path = resolve(source, "checkpoint")
    folder = path / "checkpoints" if (path / "checkpoints").is_dir() else path
    series = _our_series(folder) or _by_name(_checkpoint_files(folder), source)
    if folder != path:
        warn_left_out([file.name for file in _files_in(path)])
    return series


def run_folder_of(model: LanguageModel) -> Path | None:
    """The training run that this checkpoint of ours still sits in, if it does."""
    if model.origin.path is None or not model.origin.data_hash:
        return None
    run = Path(model.origin.path).resolve().parent.parent
    try:
        summary = json.loads((run / "summary.json").read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
    same_data = isinstance(summary, dict) and summary.get("data_hash") == model.origin.data_hash
    return run if same_data and (run / "probes").is_dir() else None


def _our_series(folder: Path) -> list[Snapshot]:
    """A run's snapshots, then `last.ckpt` if training went on after them. Empty if not ours."""
    last = folder / "last.ckpt"
    if not last.is_file() or not native.is_native(content := read_file(last)):
        return []
    paths = sorted(folder.glob("step-*.ckpt"))
    series = _by_name(paths, folder) if paths else []
    expected = {*paths, last, folder / "best.ckpt"}
    warn_left_out([file.name for file in _files_in(folder) if file not in expected])
    step = content["step"] if isinstance(content.get("step"), int) else 0
    return series if series and series[-1].step >= step else [*series, Snapshot(last, step)]


def _by_name(paths: list[Path], source: str | Path) -> list[Snapshot]:
    steps = steps_by_name(one_file_per_model(paths), source)
    return sorted(map(Snapshot, steps, steps.values()), key=lambda snapshot: snapshot.step)


def _files_in(folder: Path) -> list[Path]:
    def is_checkpoint(file: Path) -> bool:
        return bool(set(file.suffixes) & set(SUFFIXES)) and not COMPANIONS.match(file.name)

    return sorted(f for f in folder.iterdir() if (is_checkpoint(f) or is_index(f)) and f.is_file())


def _checkpoint_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        if found := _files_in(path):
            return found
        raise CheckpointError(
            f"{path} holds no checkpoint (a file ending in {', '.join(SUFFIXES)}).\n"
            "Pass a file, or a pattern that matches yours: checkpoint='FOLDER/model-*'"
        )
    matches = map(Path, glob.glob(str(path)))  # noqa: PTH207  (Path.glob takes no absolute pattern)
    if found := [match for match in matches if match.is_file()]:
        return sorted(found)
    raise CheckpointError(
        f"there is no checkpoint at {path}.\n"
        "Pass a file, a run folder, a folder or glob of snapshots, or the name gulordava."
    )


def _after(labels: str, number: str = r"\d+") -> re.Pattern[str]:
    # A label starts a word, or a part of a camel-case name.
    return re.compile(rf"(?:(?<![a-zA-Z])|(?<=[a-z])(?=[A-Z]))(?i:{labels})s?[-_= ]?({number})")


_COUNTED = [_after(counter) for counter in COUNTERS]
_ABBREVIATED = _after("|".join(COUNTERS), r"\d+(?:\.\d+)?[kKM](?![a-zA-Z])")
_SAVE_NUMBER = _after("checkpoint|ckpt|chkpt|snapshot")
_VERSION = re.compile(r"-v(\d+)(?=\.ckpt$)")  # what Lightning adds to a name that is taken
_DECIMAL = r"\d+(?:\.\d+)?(?:e-?\d+)?"
# These stay the same throughout a run.
_SETTING = _after(
    "seed|fold|trial|rank|shard|part|hidden|hid|nhid|h|width|unit|n?layer|depth|emb|embed|embedding"
    "|emsize|dim|size|dropout",
    _DECIMAL,
)
# These may change during a run, but do not count its training.
_OTHER_NUMBERS = (
    _after("(?:val|valid|train|test)?(?:loss|ppl|perplexity|bpc|acc|accuracy)|score", _DECIMAL),
    _after("lr|wd|bs|bptt|version|v|job|top|best", _DECIMAL),
    re.compile(r"(?<![a-zA-Z\d])\d+(?:\.\d+|e-\d+)"),
    re.compile(  # a date, with or without a time of day
        r"(?<!\d)20\d\d([-_.]?)(?:0[1-9]|1[0-2])\1(?:0[1-9]|[12]\d|3[01])"
        r"(?:[-_T ]?(?:\d{6}|\d\d(?:[-_:.]\d\d){1,2}))?(?!\d)"
    ),
    re.compile(r"(?<!\d)(?:\d\d[-_.]\d\d[-_.]20\d\d|1[5-9]\d{8})(?!\d)"),  # day first; Unix time
)


def steps_by_name(paths: list[Path], source: str | Path) -> dict[Path, int]:
    """The files of the series with their steps. Each file that is left out is a warning."""
    if len(paths) == 1:
        return {paths[0]: _labelled_step(_plain(paths[0].name)) or 0}
    # A glob may put the number in a folder's name: `checkpoint-*/model.pt`.
    root = os.path.commonpath(paths)
    shown = {path: str(path.relative_to(root)) for path in paths}
    names = _named_alike({path: _plain(name) for path, name in shown.items()}, source)
    latest = {names[path]: path for path in sorted(names, key=_version)}
    steps = dict(zip(latest.values(), _steps(list(latest), source), strict=True))

    used, unlike = {step: path for path, step in steps.items()}, []
    for path in [path for path in paths if path not in steps]:
        step = steps[latest[names[path]]] if path in names else _labelled_step(_plain(shown[path]))
        if step is not None and step in used:
            warn(
                f"{shown[path]} and {shown[used[step]]} both claim step {step}. "
                f"{shown[used[step]]} was used; to use the other, move this one away."
            )
        else:
            unlike.append(shown[path])
    warn_left_out(unlike)
    return steps


def warn_left_out(names: list[str]) -> None:
    if names:
        warn(
            f"left out of the series, not being named and placed like the rest: {', '.join(names)}."
            " To include a checkpoint, put it beside the others and name it as they are named."
        )


def _plain(name: str) -> str:
    """The name without a shard's number or Lightning's version, and with `step10k` in full."""

    def in_full(match: re.Match[str]) -> str:
        number = float(match[1][:-1]) * (1e6 if match[1].endswith("M") else 1e3)
        return f"{match[0].removesuffix(match[1])}{round(number)}"

    return _ABBREVIATED.sub(in_full, _VERSION.sub("", without_shard_number(name)))


def _version(path: Path) -> int:
    return int(match[1]) if (match := _VERSION.search(path.name)) else 0


def _named_alike(names: dict[Path, str], source: str | Path) -> dict[Path, str]:
    """A snapshot's name is like its neighbours'; `best.pt` and `final-v2.pt` are not."""
    forms = {path: NUMBER.sub("#", name) for path, name in names.items() if NUMBER.search(name)}
    if not forms:
        some = ", ".join(path.name for path in list(names)[:4]) + ", ..." * (len(names) > 4)
        raise CheckpointError(
            f"{source} holds several checkpoints ({some}), and no number in their "
            "names gives their order.\nPass one of them: checkpoint=FILE"
        )
    (form, count), *others = Counter(forms.values()).most_common()
    if others and (others[0][1] > 1 or count == 1):
        one, other = (next(p.name for p in forms if forms[p] == f) for f in (form, others[0][0]))
        raise _unordered(source, f"names such as {one}, {other} are not of one series")
    return {path: names[path] for path in forms if forms[path] == form}


def _steps(names: list[str], source: str | Path) -> list[int]:
    """The number in each name that counts the training done. The names differ only in digits."""
    for settings in zip(*map(_SETTING.finditer, names), strict=False):
        if other := next((s[0] for s in settings if s[0] != settings[0][0]), None):
            raise _unordered(source, f"{settings[0][0]} and {other} are not steps of one run")
    if counters := _counters(names):
        return _finest(counters, names, source)
    return _unlabelled_steps(names, source)


def _labelled_step(name: str) -> int | None:
    return next((int(match[1]) for counted in _COUNTED if (match := counted.search(name))), None)


def _counters(names: list[str]) -> list[list[int]]:
    """Each labelled count, finest first. One that never changes, as `epochs40`, is a setting."""
    found = [[int(m[1]) for name in names if (m := counted.search(name))] for counted in _COUNTED]
    return [counts for counts in found if len(set(counts)) >= min(2, len(names))]


def _finest(counters: list[list[int]], names: list[str], source: str | Path) -> list[int]:
    """The finest count that rises throughout: a step that restarts with each epoch does not."""
    order = sorted(range(len(names)), key=lambda i: [counts[i] for counts in reversed(counters)])
    for counts in counters:
        if all(counts[a] < counts[b] for a, b in pairwise(order)):
            return counts
    counts = counters[0]
    a, b = next((a, b) for a, b in pairwise(order) if counts[a] >= counts[b])
    if counts[a] == counts[b]:
        raise _unordered(source, f"{names[a]} and {names[b]} both claim step {counts[a]}")
    raise _unordered(source, f"the step falls from {names[a]} to {names[b]}")


def _unlabelled_steps(names: list[str], source: str | Path) -> list[int]:
    columns = list(zip(*map(NUMBER.finditer, names), strict=True))
    varying = [c for c in columns if len({int(number[0]) for number in c}) > 1] or columns[-1:]
    column, steps = varying[0], [int(number[0]) for number in varying[0]]
    if len(varying) > 1 or len(set(steps)) < len(names):
        raise _unordered(source, f"no one number tells {names[0]} from {names[-1]} and the rest")
    for pattern in (_SETTING, *_OTHER_NUMBERS):
        if all(found := [_around(number, pattern) for number in column]):
            raise _unordered(source, f"{found[0]} in {names[0]} is not a step")
    if not _around(column[0], _SAVE_NUMBER):
        warn(
            f"the {column[0][0]} in {names[0]} was taken as a training step, and so in the other "
            "names. If it is one, write `step` before it; if not, pass one file: checkpoint=FILE."
        )
    return steps


def _around(number: re.Match[str], pattern: re.Pattern[str]) -> str:
    """The match of `pattern` that this number is part of, or an empty string."""
    matches = pattern.finditer(number.string)
    return next(
        (match[0] for match in matches if match.start() <= number.start() < match.end()), ""
    )


def _unordered(source: str | Path, cause: str) -> CheckpointError:
    return CheckpointError(
        f"cannot put the checkpoints in {source} in order: {cause}.\n"
        "Pass one file, or a pattern that matches one run's snapshots: checkpoint='FOLDER/step*.pt'"
    )
