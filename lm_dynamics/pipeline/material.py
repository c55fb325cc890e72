"""The text that an analysis reads. Each part is prepared when a stage first asks for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from zlib import crc32

from lm_dynamics.core.cache import fingerprint
from lm_dynamics.core.errors import SettingError, warn
from lm_dynamics.core.schema import Table
from lm_dynamics.core.tables import read_stored
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.pipeline.conditions import Conditions, choose_conditions
from lm_dynamics.pipeline.held_out import held_out_of, located, past_runs, unseen_by
from lm_dynamics.pipeline.passages import Text
from lm_dynamics.pipeline.plan import Plan
from lm_dynamics.pipeline.settings import HELD_OUT
from lm_dynamics.text.codec import MOST_UNKNOWN
from lm_dynamics.text.corpus import Corpus, HeldOut, prepare_corpus
from lm_dynamics.text.documents import Document
from lm_dynamics.text.reading import read_text
from lm_dynamics.text.settings import DataSettings


def corpus_in_words(data: DataSettings, model: LanguageModel) -> Corpus:
    """A subword model's corpus, of which probes need only the words. Its ids are not the model's.

    It is split as a word model's is, so the two are probed on the same held-out text.
    """
    corpus = prepare_corpus(data.model_copy(update={"lowercase": False}), "word")
    return replace(corpus, fingerprint=fingerprint([corpus.fingerprint, model.vocabulary.tokens]))


@dataclass(frozen=True)
class Training:
    """What is known of a model's training: the run folder that it sits in, or its corpus."""

    model: LanguageModel
    data: DataSettings = DataSettings()  # noqa: RUF009  (it is frozen)
    folder: Path | None = None

    def read(self, table: Table) -> Any:
        """A table of the run, or None."""
        return read_stored(self.folder, table) if self.folder else None

    @cached_property
    def held_out(self) -> HeldOut | None:
        """The run's, unless the user names a corpus that the model was not trained on."""
        if not self.data.path:
            return HeldOut.load(self.folder / "probes") if self.folder else None
        if self.model.codec.by_subword and self.model.origin.data is None:
            return held_out_of(corpus_in_words(self.data, self.model), self.model)
        # Only words are kept, so a vocabulary that cannot encode the corpus is not needed.
        tokenizer, vocabulary = self.model.tokenizer, self.model.vocabulary
        usable = vocabulary if vocabulary.unknown or self.model.codec.by_subword else None
        corpus = prepare_corpus(self.data, tokenizer.level, usable, tokenizer)
        return held_out_of(corpus, self.model)


@dataclass(frozen=True)
class Material:
    """It is chosen for the last snapshot, and every other snapshot reads the same."""

    given: Sequence[Document] | None
    """The text. Without one, only the stages that bring their own input can run."""
    training: Training
    plan: Plan
    second_model: LanguageModel | None = None
    """The one that `compare=` names."""

    @property
    def has_text(self) -> bool:
        return self.given is not None

    @property
    def documents(self) -> Sequence[Document]:
        if self.given is None:
            raise SettingError(
                "this model is not in a run folder of ours, so it brings no held-out text.\n"
                "Name a text to map it on: text=FILE_OR_FOLDER"
            )
        return self.given

    @cached_property
    def text(self) -> Text:
        return Text.of(self.documents, "the text", self.training.model.codec, self.plan)

    @cached_property
    def conditions(self) -> Conditions:
        """The trials of every condition that was asked for."""
        second = self.plan.settings.compare_text
        texts = self.text, None if second is None else self.read(second)
        return choose_conditions(
            self.training.model, *texts, self.plan, self.training.data.encoding
        )

    def documents_for(self, other: LanguageModel) -> Sequence[Document]:
        """The documents, less any held-out text that a second model was trained on."""
        training, ours = self.training, list(past_runs(self.training.model))
        runs = [run for run in past_runs(other) if run not in ours]
        if not runs or not training.held_out:
            return self.documents
        corpus = located(training.data.path) or (ours[0].corpus_path if ours else None)
        return unseen_by(runs, self.documents, training.held_out, corpus)

    def read(self, source: str) -> Text:
        """A further text that a setting names: a path, or `held_out`."""
        model = self.training.model
        if source != HELD_OUT:
            documents = read_text(source, model.tokenizer, self.training.data)
        elif held_out := self.training.held_out:
            documents = held_out.documents
        else:
            raise SettingError(
                f"this model is not in a run folder of ours, so it has no {HELD_OUT} text.\n"
                f"Add data.path= (its corpus), or name a file. For a file of that name, write "
                f"./{HELD_OUT}."
            )
        text = Text.of(documents, source, model.codec, self.plan)
        self.plan.expect(f"text {source}", crc32(text.encoded.ids.tobytes()))
        if unknown := text.encoded.unknown_tokens:
            size = len(text.encoded.ids)
            self.plan.note(f"{unknown:,} of the {size:,} tokens of {source} are read as unknown.")
        if (rate := text.encoded.unknown_rate) > MOST_UNKNOWN:
            warn(
                f"The model reads {rate:.0%} of {source} as unknown words, so results on it say "
                "little. Use a text more like the one that it was trained on."
            )
        return text
