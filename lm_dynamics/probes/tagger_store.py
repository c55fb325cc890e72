"""A tagger is trained once: it is looked for in the run's folder, then in the shared cache."""

import logging
import pickle
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lm_dynamics.errors import StorageError, warn
from lm_dynamics.probes.settings import ProbeSettings
from lm_dynamics.probes.tagger import Tagger
from lm_dynamics.probes.tagger_training import TrainedTagger, train_tagger
from lm_dynamics.probes.tasks import Task, examples_of
from lm_dynamics.store.cache import cached_folder
from lm_dynamics.store.folders import atomic_write

_RECIPE = 2  # raise it with any change to what a tagger is, or to how it is trained
_SETTINGS = {"passage_words", "warmup", "tagger_width", "tagger_steps"}


@dataclass(frozen=True)
class TaggerStore:
    settings: ProbeSettings
    seed: int
    folder: Path | None = None  # a run's probes/: read, and given a copy of every tagger
    reuse: Path | None = None  # another run's probes/: only read

    def obtain(self, name: str, task: Task) -> TrainedTagger:
        key = self._key(task)
        file = Path("taggers", f"{name}.shuffled.pt" if task.shuffled else f"{name}.pt")
        path, saved = self._kept(file, key) or self._cached(name, task, key)
        if self.folder is not None and path != self.folder / file:
            with atomic_write(self.folder / file) as temporary:
                shutil.copyfile(path, temporary)
        tagger = Tagger(saved["features"], saved["labels"], self.settings.tagger_width, self.seed)
        tagger.load_state_dict(saved["state_dict"])
        return TrainedTagger(tagger, saved["lexicon"], saved["scores"])

    def _key(self, task: Task) -> dict[str, Any]:
        return self.settings.model_dump(include=_SETTINGS) | {
            "recipe": _RECIPE,
            "seed": self.seed,
            "source": task.source,
            "content": task.content,
            "predicts_next": task.predicts_next,
            "shuffled": task.shuffled,
        }

    def _kept(self, file: Path, key: dict[str, Any]) -> tuple[Path, dict[str, Any]] | None:
        for path in (folder / file for folder in (self.folder, self.reuse) if folder):
            if not path.is_file():
                continue
            saved = _read(path)
            if saved["key"] == key:
                return path, saved
            if saved["key"] | {"content": None} == key:
                warn(f"The {key['source']} was not found: using the run's taggers, trained on it.")
                return path, saved
        return None

    def _cached(self, name: str, task: Task, key: dict[str, Any]) -> tuple[Path, dict[str, Any]]:
        def build(folder: Path) -> None:
            control = " (shuffled control)" if task.shuffled else ""
            logging.getLogger(__name__).info(
                "Training the %s tagger%s; labels: %s", name, control, task.source
            )
            examples = examples_of(task, self.settings.warmup, self.seed)
            trained = train_tagger(examples, self.settings, self.seed)
            saved = {
                "key": key,
                "features": trained.tagger.features,
                "labels": trained.tagger.labels,
                "state_dict": trained.tagger.state_dict(),
                "lexicon": trained.lexicon,
                "scores": trained.scores,
            }
            # Through a file object, a full disk is an OSError, which the cache explains.
            with (folder / "tagger.pt").open("wb") as file:
                torch.save(saved, file)

        path = cached_folder("taggers", key, build) / "tagger.pt"
        return path, _read(path, delete=path.parent)


def _read(path: Path, delete: Path | None = None) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise StorageError(
            f"the tagger in {path} is damaged.\nDelete {delete or path}, and it will be made again."
        ) from error
