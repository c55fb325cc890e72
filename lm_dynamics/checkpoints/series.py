"""The snapshots of one training run, ours or anyone's, in order."""

import glob
import json
import logging
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from lm_dynamics.checkpoints import native
from lm_dynamics.checkpoints.containers import read_file
from lm_dynamics.errors import CheckpointError
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.store.downloads import resolve

log = logging.getLogger(__name__)

SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".bin", ".safetensors", ".pkl", ".model")
# Finest first: `epoch=3-step=100.ckpt` is step 100.
COUNTERS = ("step", "iter|iteration|update", "epoch|ep")
COMPANIONS = re.compile(r"\.|vocab|itos|optim|scheduler", re.IGNORECASE)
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
    return _our_series(folder) or _by_name(_checkpoint_files(folder), source)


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
    step = content["step"] if isinstance(content.get("step"), int) else 0
    return series if series and series[-1].step >= step else [*series, Snapshot(last, step)]


def _by_name(paths: list[Path], source: str | Path) -> list[Snapshot]:
    if len(paths) == 1:
        labelled = _labelled_steps([paths[0].name])
        return [Snapshot(paths[0], labelled[0] if labelled else 0)]

    # A glob may put the number in a folder's name: `checkpoint-*/model.pt`.
    root = os.path.commonpath(paths)
    names = {path: str(path.relative_to(root)) for path in paths}
    # A snapshot's name is like its neighbours'; `best.pt` and `final-v2.pt` are not.
    forms = {path: NUMBER.sub("#", name) for path, name in names.items() if NUMBER.search(name)}
    if not forms:
        raise CheckpointError(
            f"{source} holds several checkpoints ({_listed(paths)}), and no number in their "
            "names gives their order.\nPass one of them: checkpoint=FILE"
        )
    (form, count), *others = Counter(forms.values()).most_common()
    if others and (others[0][1] > 1 or count == 1):
        rivals = [next(path for path in forms if forms[path] == f) for f in (form, others[0][0])]
        raise _unordered(source, f"names such as {_listed(rivals)} are not of one series")
    numbered = [path for path in forms if forms[path] == form]
    if skipped := [path for path in paths if path not in numbered]:
        log.info("Left out of the series, not being named like the rest: %s", _listed(skipped))
    steps = _steps([names[path] for path in numbered], source)
    return sorted(map(Snapshot, numbered, steps), key=lambda snapshot: snapshot.step)


def _checkpoint_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        files = [
            file for file in path.iterdir() if file.is_file() and not COMPANIONS.match(file.name)
        ]
        if found := [file for file in files if set(file.suffixes) & set(SUFFIXES)]:
            return sorted(found)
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


def _steps(names: list[str], source: str | Path) -> list[int]:
    """The number in each name that counts the training done. The names differ only in digits."""
    if labelled := _labelled_steps(names):
        return labelled
    columns = list(zip(*([int(n) for n in NUMBER.findall(name)] for name in names), strict=True))
    varying = [column for column in columns if len(set(column)) > 1] or columns[-1:]
    if len(varying) > 1 or len(set(varying[0])) < len(names):
        raise _unordered(source, f"no one number tells {names[0]} from {names[-1]} and the rest")
    return list(varying[0])


def _labelled_steps(names: list[str]) -> list[int] | None:
    for counter in COUNTERS:
        pattern = re.compile(rf"(?<![a-z])(?:{counter})s?[-_= ]?(\d+)", re.IGNORECASE)
        steps = [int(match[1]) for name in names if (match := pattern.search(name))]
        if len(set(steps)) == len(names):
            return steps
    return None


def _unordered(source: str | Path, cause: str) -> CheckpointError:
    return CheckpointError(
        f"cannot put the checkpoints in {source} in order: {cause}.\n"
        "Pass one file, or a pattern that matches one run's snapshots: checkpoint='FOLDER/step*.pt'"
    )


def _listed(paths: list[Path]) -> str:
    return ", ".join(path.name for path in paths[:4]) + (", ..." if len(paths) > 4 else "")
