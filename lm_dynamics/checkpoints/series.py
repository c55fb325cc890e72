"""Finding the snapshots of one training run, and the step of each."""

import glob
import os
import re
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import regex

from lm_dynamics.checkpoints import huggingface, native
from lm_dynamics.checkpoints.files import STANDARD_SHARD, is_index, one_file_per_model, read_file
from lm_dynamics.core.downloads import resolve
from lm_dynamics.core.errors import CheckpointError, warn

_KERAS = (".keras", ".h5", ".hdf5")
SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".bin", ".safetensors", ".pkl", ".model", *_KERAS)
_COMPANIONS = re.compile(  # files that are saved beside checkpoints
    r"\.|vocab|itos|optim|scheduler|(scaler|tokenizer|training_args)\.|rng_state"
    r"|.*\.(json|ya?ml|txt|log|md5|sha256)$",
    re.IGNORECASE,
)

# The words that label a number in a file's name, by what the number then means.
_LABELS = {
    "step": "step",
    "update": "iter|iteration|update",
    "epoch": "epoch|ep",
    "save": "checkpoint|ckpt|chkpt|snapshot",
    "setting": "seed|fold|trial|rank|shard|part|hidden|hid|nhid|h|width|unit|n?layer|depth|emb"
    "|embed|embedding|emsize|dim|size|dropout",
    "other": "(?:val|valid|train|test)?(?:loss|ppl|perplexity|bpc|acc|accuracy)|score|lr|wd|bs"
    "|bptt|version|v|job|top",
}
_COUNTERS = ("step", "update", "epoch")  # finest first: `epoch=3-step=100.ckpt` is step 100
_LABEL = "(?i:(?:{})s?)".format("|".join(f"(?P<{k}>{words})" for k, words in _LABELS.items()))
_VALUE = r"(?P<value>\d++(?:\.\d++)?+(?:e[-+]?\d\d?(?![a-z\d])|[kKmM](?![a-zA-Z]))?+)"
_NUMBER = regex.compile(
    rf"""
      (?P<other>20\d\d(?P<gap>[-_.]?)(?:0[1-9]|1[0-2])(?P=gap)(?:0[1-9]|[12]\d|3[01])  # a date
        (?:[-_T ]?(?:\d{{6}}|\d\d(?:[-_:.]\d\d){{1,2}}))?                          # and its time
        | \d\d[-_.]\d\d[-_.]20\d\d | 1[5-9]\d{{8}})(?!\d)                   # day first; Unix time
    | (?:(?<![a-zA-Z])|(?<=[a-z])(?=[A-Z])){_LABEL}[-_= ]?{_VALUE}          # epoch=10, lmEpoch10
    | {_VALUE}(?:[-_](?=epochs|steps|iters|layer|unit))?{_LABEL}(?![a-z\d]) # 10epochs, 2_layer
    | {_VALUE}
    """,
    regex.VERBOSE,
)
_THOUSANDS = regex.compile(
    r"(?i)(?<=(?:step|iter|update|checkpoint)s?[-_=]?)\d+([_,]\d{3}(?!\.?\d))+"
)
_VERSION = re.compile(r"-v(\d+)(?=\.ckpt$)")  # what Lightning adds to a name that is taken


@dataclass(frozen=True)
class Snapshot:
    path: Path  # for a `transformers` model, a folder or a name on the hub
    step: int  # the number in its name, or 0 for a lone checkpoint without one


def find_series(source: str | Path) -> list[Snapshot]:
    """The checkpoints in a run folder, a folder or a glob, by step. A file gives one."""
    if huggingface.on_hub(source):
        revisions = huggingface.revisions(str(source))
        return [Snapshot(revisions[s.path], s.step) for s in _by_name([*revisions], source)]
    path = resolve(source, "checkpoint")
    folder = path / "checkpoints" if (path / "checkpoints").is_dir() else path
    series = _our_series(folder) or _saved_series(folder)
    series = series or _by_name([folder] if folder.is_file() else _files_in(folder), source)
    if not series and folder.is_dir():
        raise CheckpointError(
            f"{folder} holds no checkpoint (a file ending in {', '.join(SUFFIXES)}).\n"
            "Pass a file, or a pattern that matches yours: checkpoint='FOLDER/model-*'"
        )
    if not series:
        raise CheckpointError(
            f"there is no checkpoint at {folder}.\n"
            "Pass a file, a run folder, a folder or glob of snapshots, or the name gulordava."
        )
    if folder != path:
        _warn_left_out([file.name for file in _files_in(path)])
    return series


def _our_series(folder: Path) -> list[Snapshot]:
    """A run's snapshots, then `last.ckpt` if training went on after them. Empty if not ours."""
    last = folder / "last.ckpt"
    if not last.is_file() or not native.is_native(content := read_file(last)):
        return []
    files = _files_in(folder)
    paths = [file for file in files if file.match("step-*.ckpt")]
    series = _by_name(paths, folder)
    expected = {*paths, last, folder / "best.ckpt"}
    _warn_left_out([file.name for file in files if file not in expected])
    step = content["step"] if isinstance(content.get("step"), int) else 0
    return series if series and series[-1].step >= step else [*series, Snapshot(last, step)]


def _saved_series(path: Path) -> list[Snapshot]:
    """The numbered folders of `save_pretrained` in a folder or glob, or else that folder."""
    saved_here = path.is_dir() and huggingface.saved_folder(path)
    numbered = [each for each in _entries(path) if each.is_dir() and _numbers(each.name)]
    saved = [folder for folder in numbered if huggingface.saved_folder(folder)]
    if saved_here and len(saved) < 2:
        return _by_name([path], path)
    if not saved:
        return []
    for folder in numbered:
        if folder not in saved and any(n.kind for n in _numbers(folder.name)):
            warn(f"{folder} lacks its weights or config.json, so it was left out of the series.")
    if saved_here:
        warn(
            f"The numbered folders in {path} are read as a series, without the model that is saved "
            f"beside them. To analyse that one, name its file: checkpoint={path / 'config.json'}"
        )
    return _by_name(saved, path)


def _entries(path: Path) -> list[Path]:
    """What a folder holds, or what a pattern matches. Path.glob takes no absolute pattern."""
    return sorted(path.iterdir() if path.is_dir() else map(Path, glob.glob(str(path))))  # noqa: PTH207


def _files_in(source: Path) -> list[Path]:
    """The files of a pattern, or the checkpoints in a folder."""
    files, is_pattern = [], not source.is_dir()
    for path in _entries(source):
        has_suffix = any(suffix.lower() in SUFFIXES for suffix in path.suffixes)
        is_checkpoint = has_suffix and not _COMPANIONS.match(path.name)
        if path.is_file():
            if is_pattern or is_checkpoint or is_index(path):
                files.append(path)
        elif is_checkpoint or _counted_step(path.name) is not None:
            kind = "a folder" if path.is_dir() else "a link to a missing file"
            warn(f"{path} is {kind}, so it was left out of the series. Put the checkpoint there.")
    return files


def _warn_left_out(names: list[str]) -> None:
    if names:
        warn(
            f"these files are not named and placed like the rest, so they were left out of the "
            f"series: {', '.join(names)}. To include one, name and place it as the others are."
        )


# Reading steps from names.


class _Number(NamedTuple):
    """A number in a file's name."""

    kind: str  # a key of _LABELS, or "" if it has no label
    value: Decimal
    text: str  # as written, with its label

    @property
    def is_whole(self) -> bool:
        return self.value == int(self.value)


_Column = tuple[_Number, ...]  # the numbers at one place in all the names


def _by_name(paths: list[Path], source: str | Path) -> list[Snapshot]:
    """The files that form the series, by step. Each file left out gets a warning."""
    paths = one_file_per_model(paths)
    if len(paths) < 2:
        return [Snapshot(path, _counted_step(path.name) or 0) for path in paths]
    # A glob may put the number in a folder's name: `checkpoint-*/model.pt`.
    root = os.path.commonpath(paths)
    shown = {path: str(path.relative_to(root)) for path in paths}
    names = _named_alike(_simplified(shown), source)
    latest = {names[path]: path for path in sorted(names, key=_version)}
    steps = dict(zip(latest.values(), _steps(list(latest), source), strict=True))

    used, unlike = {step: path for path, step in steps.items()}, []
    for path in [path for path in paths if path not in steps]:
        step = steps[latest[names[path]]] if path in names else _counted_step(shown[path])
        if step is not None and step in used:
            warn(
                f"{shown[path]} and {shown[used[step]]} both claim step {step}. "
                f"{shown[used[step]]} was used; to use the other, move this one away."
            )
        else:
            unlike.append(shown[path])
    _warn_left_out(unlike)
    return [Snapshot(used[step], step) for step in sorted(used)]


def _simplified(names: dict[Path, str]) -> dict[Path, str]:
    """The names without shard numbers, Lightning's versions and thousands separators."""
    grouped = [match[0] for name in names.values() if (match := _THOUSANDS.search(name))]
    is_grouped = any(number.endswith("000") for number in grouped)
    if grouped and not is_grouped:
        warn(
            f"{grouped[0]} in the checkpoints' names was read as two numbers. If it is one, write "
            "it without the separator."
        )
    plain = {path: _VERSION.sub("", STANDARD_SHARD.sub("", name)) for path, name in names.items()}
    ungroup = partial(_THOUSANDS.sub, lambda number: re.sub("[_,]", "", number[0]))
    return {path: ungroup(name) for path, name in plain.items()} if is_grouped else plain


def _version(path: Path) -> int:
    return int(match[1]) if (match := _VERSION.search(path.name)) else 0


def _numbers(name: str) -> list[_Number]:
    numbers = []
    for match in _NUMBER.finditer(name):
        value = (match["value"] or re.sub(r"\D", "", match[0])).lower()
        kind = next((kind for kind in _LABELS if match[kind]), "")
        number = Decimal(value.replace("k", "e3").replace("m", "e6"))
        numbers.append(_Number(kind, number, match[0]))
    return numbers


def _counted_step(name: str) -> int | None:
    """The finest labelled count in one name."""
    numbers = [number for number in _numbers(name) if number.is_whole]
    return next((int(n.value) for kind in _COUNTERS for n in numbers if n.kind == kind), None)


def _named_alike(names: dict[Path, str], source: str | Path) -> dict[Path, str]:
    """The names that differ only in their numbers, which leaves out `best.pt` and `final-v2.pt`."""

    def blanked(number: regex.Match[str]) -> str:
        return number[0].replace(number["value"] or number[0], "#")

    forms = {p: _NUMBER.sub(blanked, name).lower() for p, name in names.items() if _numbers(name)}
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
    """The step of each name. A number that never changes, as in `epochs40`, is not the step."""
    columns = list(zip(*map(_numbers, names), strict=True))
    varying = [c for c in columns if len({number.value for number in c}) > 1] or columns[-1:]
    for first, *rest in varying:
        if first.kind == "setting" and (other := [n for n in rest if n.value != first.value]):
            raise _unordered(source, f"{first.text} and {other[0].text} are not steps of one run")
    if any(column[0].kind in _COUNTERS for column in varying):
        counters = [column for kind in _COUNTERS for column in columns if column[0].kind == kind]
        column = _finest(counters, names, source)
    else:
        column = _only_candidate(varying, names, source)
    for number, name in zip(column, names, strict=True):
        if not number.is_whole:
            raise _unordered(source, f"{number.text} in {name} is not a step")
    return [int(number.value) for number in column]


def _finest(counters: list[_Column], names: list[str], source: str | Path) -> _Column:
    """The finest count that rises throughout. A step that restarts with each epoch does not."""
    order = sorted(range(len(names)), key=lambda i: [c[i].value for c in reversed(counters)])
    problem = ""
    for column in counters:
        stalls = [(a, b) for a, b in pairwise(order) if column[a].value >= column[b].value]
        if not stalls:
            if problem:
                warn(f"{problem}, so the count in {column[0].text} is reported as the step.")
            return column
        a, b = stalls[0]
        problem = problem or (
            f"{names[a]} and {names[b]} both claim step {column[a].value:f}"
            if column[a].value == column[b].value
            else f"the step falls from {names[a]} to {names[b]}"
        )
    raise _unordered(source, problem)


def _only_candidate(varying: list[_Column], names: list[str], source: str | Path) -> _Column:
    """Without a labelled count, the step is the one whole number that varies."""
    candidates = [c for c in varying if c[0].kind in ("", "save") and all(n.is_whole for n in c)]
    if not candidates:
        raise _unordered(source, f"{varying[0][0].text} in {names[0]} is not a step")
    column = candidates[0]
    if len(candidates) > 1 or len({number.value for number in column}) < len(names):
        raise _unordered(source, f"no one number tells {names[0]} from {names[-1]} and the rest")
    if not column[0].kind:
        warn(
            f"the {column[0].text} in {names[0]} was taken as a training step, and so in the other "
            "names. If it is one, write `step` before it; if not, pass one file: checkpoint=FILE."
        )
    return column


def _unordered(source: str | Path, cause: str) -> CheckpointError:
    return CheckpointError(
        f"cannot put the checkpoints in {source} in order: {cause}.\nPass one file, or a pattern "
        "that matches one run's snapshots, each with a whole step in its name: "
        "checkpoint='FOLDER/step*.pt'"
    )
