"""Choosing the vocabulary of someone else's model, from what was given or saved with it."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_dynamics.checkpoints.conventions import make_vocabulary
from lm_dynamics.checkpoints.project import Project
from lm_dynamics.checkpoints.reading import Reading
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.checkpoints.stored_vocabularies import find_stored
from lm_dynamics.checkpoints.vocabulary_files import USUAL_NAMES, read_vocabularies
from lm_dynamics.errors import CheckpointError, warn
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
        others = []
        for tokens in readings:
            if fitting := list(self._fitting([tokens])):
                return self._vocabulary(fitting[0])
            others.append(tokens)
        if resized := self._resized(others):
            return self._vocabulary(resized[0])
        sizes = [len(t) for t in others if not (isinstance(t, Reading) and t.assumption)]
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
        readings = list(find_stored(content))
        stored = {tuple(tokens): tokens for tokens in self._fitting(readings)}
        if len(stored) > 1:
            raise CheckpointError(
                f"{self.model_name} holds {len(stored)} different lists of {self.size:,} tokens."
                f"\n{_CURE}"
            )
        if stored:
            return self._vocabulary(stored.popitem()[1])
        for beside in [path.with_name(name) for name in USUAL_NAMES] if path else []:
            if beside.is_file():
                log.info("Using the vocabulary beside the checkpoint: %s", beside)
                return self.given(beside)
        if len(resized := {tuple(tokens): tokens for tokens in self._resized(readings)}) == 1:
            return self._vocabulary(resized.popitem()[1])
        raise CheckpointError(
            f"{self.model_name} embeds {self.size:,} tokens, but does not say which.\n{_CURE} "
            "(a file, or the corpus folder for a model from pytorch/examples or awd-lstm-lm)"
        )

    def _vocabulary(self, tokens: list[str]) -> Vocabulary:
        settings = self.settings
        if isinstance(tokens, Reading):
            if tokens.assumption:
                warn(tokens.assumption)
            unknown = settings.unknown_token or tokens.unknown
            settings = settings.model_copy(update={"unknown_token": unknown})
        return make_vocabulary(tokens, settings)

    def _resized(self, readings: list[list[str]]) -> list[Reading]:
        return [new for t in readings if isinstance(t, Reading) and (new := t.resized(self.size))]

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
