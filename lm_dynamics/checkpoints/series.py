"""The snapshots of one training run, ours or anyone's, in order."""

import glob
import json
import re
from dataclasses import dataclass
from pathlib import Path

from lm_dynamics.checkpoints import native
from lm_dynamics.checkpoints.containers import read_file
from lm_dynamics.checkpoints.shards import is_index, one_file_per_model
from lm_dynamics.checkpoints.step_names import steps_by_name, warn_left_out
from lm_dynamics.errors import CheckpointError
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.store.downloads import resolve

SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".bin", ".safetensors", ".pkl", ".model")
COMPANIONS = re.compile(
    r"\.|vocab|itos|optim|scheduler|(scaler|tokenizer|training_args)\.|rng_state"
    r"|.*\.(json|ya?ml|txt|log|md5|sha256)$",
    re.IGNORECASE,
)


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
