"""Choosing the vocabulary of someone else's model, from what was given or saved with it."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_dynamics.checkpoints.conventions import make_vocabulary
from lm_dynamics.checkpoints.project import Project
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.checkpoints.stored_vocabularies import find_stored
from lm_dynamics.checkpoints.vocabulary_files import USUAL_NAMES, read_vocabularies
from lm_dynamics.errors import CheckpointError
from lm_dynamics.store.downloads import resolve
from lm_dynamics.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

VocabularySource = str | Path | Sequence[str] | Mapping[str, int] | Mapping[int, str] | Vocabulary
_CURE = "Pass the vocabulary this model was trained with: vocab=PATH"


@dataclass(frozen=True)
class VocabularyMatcher:
    """Finds the vocabulary that has exactly as many tokens as the model embeds."""

    model_name: str
    size: int
    project: Project
    settings: LoadSettings

    def given(self, source: VocabularySource) -> Vocabulary:
        if isinstance(source, Vocabulary) and len(source) == self.size:
            return source
        name, readings = "the vocabulary", self._readings(source)
        if isinstance(source, str | Path):
            name = str(source)
        sizes = []
        for tokens in readings:
            if fitting := list(self._fitting([tokens])):
                return make_vocabulary(fitting[0], self.settings)
            sizes.append(len(tokens))
        if not sizes:
            raise CheckpointError(
                f"{name} holds no list of tokens, and no map between tokens and consecutive ids "
                f"(counts do not give the order).\n{_CURE}"
            )
        nearest = min(sizes, key=lambda size: abs(size - self.size))
        reserved = len(self.project.by_id([]))
        besides = f" ({reserved} of them reserved by {self.project.name})" if reserved else ""
        raise CheckpointError(
            f"{name} has {nearest:,} entries, but {self.model_name} embeds {self.size:,} tokens"
            f"{besides}.\n{_CURE}"
        )

    def saved(self, content: Any, path: Path | None) -> Vocabulary:
        """The one inside the checkpoint, or else one with a usual name in the same folder."""
        stored = {tuple(tokens) for tokens in self._fitting(find_stored(content))}
        if len(stored) > 1:
            raise CheckpointError(
                f"{self.model_name} holds {len(stored)} different lists of {self.size:,} tokens."
                f"\n{_CURE}"
            )
        if stored:
            return make_vocabulary(stored.pop(), self.settings)
        for beside in [path.with_name(name) for name in USUAL_NAMES] if path else []:
            if beside.is_file():
                log.info("Using the vocabulary beside the checkpoint: %s", beside)
                return self.given(beside)
        raise CheckpointError(
            f"{self.model_name} embeds {self.size:,} tokens, but does not say which.\n{_CURE} "
            "(a file, or the corpus folder for a model from pytorch/examples or awd-lstm-lm)"
        )

    def _readings(self, source: VocabularySource) -> Iterable[list[str]]:
        if isinstance(source, str | Path):
            return read_vocabularies(resolve(source, "vocab"), self.settings.vocab_encoding)
        if isinstance(source, Vocabulary):
            return [list(source.tokens)]
        return find_stored(source.tolist() if hasattr(source, "tolist") else source)

    def _fitting(self, readings: Iterable[list[str]]) -> Iterator[list[str]]:
        for tokens in readings:
            forms = [tokens, self.project.by_id(tokens)]
            yield from [form for form in forms if len(form) == self.size][:1]
