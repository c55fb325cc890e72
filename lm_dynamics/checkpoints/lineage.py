"""Which training run a checkpoint belongs to, and whether a series is steps of one run.

Our own checkpoints store their run's seed and data. For others, the weights decide. Within a run,
a unit's weights stay more like its own earlier weights than like those of the other units. Between
two initialisations they do not.
"""

import hashlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lm_dynamics.checkpoints.files import json_object
from lm_dynamics.checkpoints.series import Snapshot
from lm_dynamics.core.errors import warn
from lm_dynamics.models.language_model import LanguageModel, Origin

MAX_ROWS, MAX_UNITS = 256, 96  # what is kept of each matrix
MIN_SIDE = 4  # a narrower matrix says too little
RELATED_Z = 4.0  # in standard errors
RELATED_R = 0.5  # an excess correlation that is enough in a network too small to reach RELATED_Z
MAX_RUNS = 8  # how many earlier runs a snapshot is compared with
# Long training can erase the initial weights. It is taken to have done so only if there are this
# many times the steps, and some matrix has grown or shrunk by this factor.
FAR_STEPS, FAR_SCALE = 10, 1.5
FAR_LOSS = 0.5  # nats per token above both neighbours' losses, or below both


def run_folder_of(model: LanguageModel) -> Path | None:
    """The training run that this checkpoint of ours still sits in, if it does."""
    if model.origin.path is None or not model.origin.data_hash:
        return None
    run = Path(model.origin.path).resolve().parent.parent
    same_data = json_object(run / "summary.json").get("data_hash") == model.origin.data_hash
    return run if same_data and (run / "probes").is_dir() else None


@dataclass(frozen=True)
class _Sample:
    snapshot: Snapshot
    origin: Origin
    digest: bytes
    shapes: dict[str, torch.Size]
    matrices: dict[str, Tensor]


class Lineage:
    """Takes a series' snapshots one at a time, in any order, and keeps a small sample of each."""

    def __init__(self) -> None:
        self._samples: dict[Snapshot, _Sample] = {}
        self.losses: dict[Snapshot, float] = {}
        """The caller may fill it in, with each snapshot's loss on one text."""

    def add(
        self, snapshot: Snapshot, weights: Mapping[str, Tensor], origin: Origin | None = None
    ) -> None:
        """Record a snapshot's weights, and the origin that its file stores."""
        origin = origin or Origin()
        if origin.step not in (None, snapshot.step):
            warn(
                f"{snapshot.path.name} was saved at step {origin.step}, but is reported as step "
                f"{snapshot.step} because of its name. Rename it if that is wrong."
            )
        digest, matrices = hashlib.sha256(), {}
        for name, weight in weights.items():
            values = weight.detach().cpu().float().contiguous()
            digest.update(values.numpy().data)
            if values.ndim == 2 and min(values.shape) >= MIN_SIDE:
                rows = values[:: math.ceil(len(values) / MAX_ROWS)]
                matrices[name] = rows[:, :MAX_UNITS].clone()
        shapes = {name: weight.shape for name, weight in weights.items()}
        self._samples[snapshot] = _Sample(snapshot, origin, digest.digest(), shapes, matrices)

    def unrelated(self) -> list[Snapshot]:
        """The snapshots outside the run that has the most. A tie goes to the run that ends last."""
        samples = sorted(self._samples.values(), key=lambda sample: sample.snapshot.step)
        runs = _runs(samples)
        main = max(runs, key=lambda run: (len(run), run[-1].snapshot.step), default=[])
        members = {sample.snapshot for sample in main}
        return [sample.snapshot for sample in samples if sample.snapshot not in members]

    def warn(self) -> None:
        """Name the snapshots that do not belong, once all have been added."""
        order = sorted(self.losses, key=lambda snapshot: snapshot.step)
        for trio in zip(order, order[1:], order[2:], strict=False):
            before, loss, after = (self.losses[snapshot] for snapshot in trio)
            if not min(before, after) - FAR_LOSS <= loss <= max(before, after) + FAR_LOSS:
                warn(
                    f"{self._named([trio[1]])} has a loss of {loss:.2f} on the text, far out of "
                    f"line with its neighbours' {before:.2f} and {after:.2f}. Unless training had "
                    "a spike there, it is damaged or misnamed: leave it out."
                )
        alike: dict[bytes, list[Snapshot]] = {}
        for snapshot in sorted(self._samples, key=lambda snapshot: snapshot.step):
            alike.setdefault(self._samples[snapshot].digest, []).append(snapshot)
        for copies in (snapshots for snapshots in alike.values() if len(snapshots) > 1):
            warn(
                f"{self._named(copies)} have identical weights, so curves over training, and "
                "the steps read from them, may be wrong. Remove any that is a copy."
            )
        if unrelated := self.unrelated():
            warn(
                f"the weights of {self._named(unrelated)} are unrelated to the rest of the "
                "series, as those of another run are, so curves over training, and the steps "
                "read from them, may be wrong. Pass the snapshots of one run."
            )

    def _named(self, snapshots: list[Snapshot]) -> str:
        root = Path(os.path.commonpath([snapshot.path.parent for snapshot in self._samples]))
        return " and ".join(f"{s.path.relative_to(root)} (step {s.step})" for s in snapshots)


def _runs(samples: list[_Sample]) -> list[list[_Sample]]:
    """Each sample continues the run whose latest sample it resembles most, or else starts one."""
    runs: list[list[_Sample]] = []
    for sample in samples:
        recent = sorted(runs, key=lambda run: run[-1].snapshot.step)[-MAX_RUNS:]
        scores = [_relatedness(run[-1], sample) for run in recent]
        if scores and max(scores) >= 1:
            recent[scores.index(max(scores))].append(sample)
        else:
            runs.append([sample])
    joined: list[list[_Sample]] = []  # across gaps in which training may have erased the likeness
    for run in runs:
        if earlier := next((e for e in joined if _are_far_apart(e[-1], run[0])), None):
            earlier.extend(run)
        else:
            joined.append(run)
    return joined


def _same_run(a: _Sample, b: _Sample) -> bool | None:
    """What the stored seeds and data say, or None if they leave it open."""
    stored = [(a.origin.seed, b.origin.seed), (a.origin.data_hash, b.origin.data_hash)]
    known = [x == y for x, y in stored if None not in (x, y)]
    return None if all(known) and len(known) < len(stored) else all(known)


def _are_far_apart(early: _Sample, late: _Sample) -> bool:
    """Whether enough training lies between them to have erased the earlier weights."""
    is_near = late.snapshot.step < FAR_STEPS * early.snapshot.step
    if is_near or early.shapes != late.shapes or _same_run(early, late) is False:
        return False
    scales = [(float(m.std()), float(late.matrices[n].std())) for n, m in early.matrices.items()]
    return any(max(pair) > FAR_SCALE * min(pair) for pair in scales)


def _relatedness(a: _Sample, b: _Sample) -> float:
    """How much more each unit resembles itself than it does the others. 1 or more is related."""
    if a.shapes != b.shapes:
        return 0.0
    if (stored := _same_run(a, b)) is not None:
        return float(stored)
    excesses, zs = [], []
    for name, matrix in a.matrices.items():
        if torch.equal(matrix, b.matrices[name]):  # a frozen embedding is the same in every run
            continue
        r = _standardised(matrix).T @ _standardised(b.matrices[name])  # (units, units)
        others = r[~torch.eye(len(r), dtype=torch.bool)]
        if (spread := float(others.std())) > 0:
            excesses.append(float(r.diagonal().mean() - others.mean()))
            zs.append(excesses[-1] / spread * math.sqrt(len(r)))
    if not zs:
        return 1.0
    return max(sum(zs) / math.sqrt(len(zs)) / RELATED_Z, sum(excesses) / len(zs) / RELATED_R)


def _standardised(matrix: Tensor) -> Tensor:
    """Remove the row and column means, which every run learns alike, and normalise the columns."""
    matrix = matrix - matrix.mean(1, keepdim=True)
    return torch.nn.functional.normalize(matrix - matrix.mean(0), dim=0)
