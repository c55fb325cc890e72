"""The text that a model was not trained on, when the corpus of one of its runs is named again."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from lm_dynamics.checkpoints.lineage import run_folder_of
from lm_dynamics.core.errors import DataError, SettingError, warn
from lm_dynamics.core.outputs import CONFIG, SUMMARY
from lm_dynamics.core.tables import read_about, read_stored
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.text.codec import Codec
from lm_dynamics.text.corpus import Corpus, HeldOut, prepare_corpus
from lm_dynamics.text.corpus.splits import HELD_OUT_FILE
from lm_dynamics.text.documents import Document, Sentence
from lm_dynamics.text.settings import DataSettings

# Two texts overlap if one holds a quarter of the excerpts that are taken from the other.
_EXCERPTS, _EXCERPT_WORDS, _OVERLAP = 16, 12, 0.25
_SHARED = 0.05
"""Two held-out texts with this share in common are from one corpus, wherever each run found it."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PastRun:
    """A run that trained a model, as its folder records it."""

    folder: Path
    data: DataSettings
    data_hash: str | None
    corpus_path: Path | None
    """Where its corpus was. None for the sample corpus."""
    made_vocabulary: bool
    """False if it read its corpus in the tokens of a model that it was given."""

    @cached_property
    def held_out(self) -> HeldOut:
        return HeldOut.load(self.folder / "probes")

    def corpus(self, named: Corpus, path: str | None) -> Corpus | None:
        """The text at `path` as this run read it, in the `named` corpus's tokens, if it is that."""
        level = named.tokenizer.level
        is_made = self.made_vocabulary and level != "subword"
        vocabulary, tokenizer = (None, None) if is_made else (named.vocabulary, named.tokenizer)
        for encoding in dict.fromkeys([named.settings.encoding, self.data.encoding]):
            data = self.data.model_copy(update={"path": path, "encoding": encoding})
            with suppress(DataError):
                corpus = prepare_corpus(data, level, vocabulary, tokenizer, self.data_hash)
                if corpus.fingerprint == self.data_hash:
                    return corpus
        return None

    def overlaps(self, named: Corpus) -> bool:
        """Whether a corpus holds this run's text, however it is stored and split."""
        if named.fingerprint == self.data_hash or _holds(named, self.held_out.documents):
            return True
        # A part of the run's folder, such as train.txt, may hold none of its held-out text.
        path = located(named.settings.path)
        if path is None or self.corpus_path not in path.parents:
            return False
        whole = self.corpus(named, str(self.corpus_path))
        return whole is not None and _holds(whole, named.held_out().documents)


def past_runs(model: LanguageModel) -> Iterator[PastRun]:
    """The run whose folder the model sits in, then each run that this one was fine-tuned from."""
    folder, visited = run_folder_of(model), set()
    while folder and folder not in visited and _is_run(folder):
        visited.add(folder)
        config, about = read_stored(folder, CONFIG), read_about(folder)
        data, start = DataSettings(**config["data"]), Path(about.working_folder or "")
        init, corpus = located(config.get("init"), start), located(data.path, start)
        yield PastRun(folder, data, about.data_hash, corpus, "model" in config and not init)
        folder = next(filter(_is_run, [init, *init.parents[:2]]), None) if init else None


def held_out_of(corpus: Corpus, model: LanguageModel) -> HeldOut:
    """The corpus's held-out text or, if a run trained the model on it, what that run held out."""
    if run := _run_on(corpus, model):
        log.info("%s was trained on this corpus, so its held-out text is used.", run.folder)
    held_out = run.held_out if run else _split_as_stored(corpus, model).held_out()
    seed = corpus.settings.model_dump(include={"seed"}, exclude_unset=True)
    return replace(held_out, **seed)  # which still decides what the probes draw


def split_as_trained(corpus: Corpus, model: LanguageModel) -> Corpus:
    """The corpus again with the split of the run that trained the model on it, if one did."""
    if corpus.comes_split:
        return corpus
    if (run := _run_on(corpus, model)) is None:
        return _split_as_stored(corpus, model)
    if run.data_hash == corpus.fingerprint:
        return corpus
    path = corpus.settings.path
    if again := run.corpus(corpus, path):
        log.info("This is the corpus of %s, so that run's split is used.", run.folder)
        return again
    raise SettingError(
        f"{path or 'the sample corpus'} holds text that {run.folder} was trained on, but it "
        "is not that run's corpus, so a new split would hold out text that the model knows.\n"
        "Name the corpus as that run read it, only the new text, or a folder with your own train, "
        "valid and test files."
    )


def unseen_by(
    runs: Sequence[PastRun], documents: Sequence[Document], held_out: HeldOut, corpus: Path | None
) -> Sequence[Document]:
    """The documents or, if they are the held-out text of `corpus`, what the runs held out too."""
    held = _sentences(held_out.documents)
    if not _sentences(documents) <= held:
        return documents
    for run in runs:
        shared = held & _sentences(run.held_out.documents)
        is_same_corpus = run.corpus_path == corpus or _length(shared) > _SHARED * _length(held)
        if is_same_corpus and shared != held:
            log.info("The models are compared on the text that %s held out too.", run.folder)
            documents = [part for document in documents for part in _within(document, shared)]
        if not documents:
            raise SettingError(
                f"{run.folder} has another split of the corpus, and none of the held-out text is "
                "held out there too.\nName a text that is new to both models: text=FILE_OR_FOLDER"
            )
    return documents


def _run_on(corpus: Corpus, model: LanguageModel) -> PastRun | None:
    return next((run for run in past_runs(model) if run.overlaps(corpus)), None)


def _split_as_stored(corpus: Corpus, model: LanguageModel) -> Corpus:
    """For a checkpoint outside its run: its own corpus again, with the split that it stores."""
    origin = model.origin
    if origin.data_hash in (None, corpus.fingerprint) or any(past_runs(model)):
        return corpus
    if origin.data and origin.data != corpus.recipe:
        named, tokenizer = corpus.settings, corpus.tokenizer
        stored = DataSettings(**origin.data)
        place = {"path": named.path, "encoding": named.encoding or stored.encoding}
        data = stored.model_copy(update=place)
        with suppress(DataError):
            again = prepare_corpus(data, tokenizer.level, corpus.vocabulary, tokenizer)
            if again.fingerprint == origin.data_hash:
                log.info("The model was trained on this corpus, so its run's split is used.")
                return again
    if _holds_every_token(corpus, model):
        warn(
            f"{corpus.settings.path or 'The sample corpus'} may be what the model was trained on, "
            "with another split, so its held-out text may have been trained on. Name the "
            "checkpoint inside its run's folder, or give that run's data.seed and data.split."
        )
    return corpus


def _holds_every_token(corpus: Corpus, model: LanguageModel) -> bool:
    """Whether it has every token of the model's vocabulary, as the model's own corpus must."""
    if corpus.vocabulary != model.vocabulary:
        return False
    is_present = corpus.token_counts > 0
    is_present[corpus.valid.ids] = is_present[corpus.test.ids] = True
    return set(np.flatnonzero(~is_present).tolist()) <= {corpus.vocabulary.unknown_id}


def _holds(corpus: Corpus, documents: Sequence[Document]) -> bool:
    """Whether enough excerpts of the documents occur in the corpus, in any of its splits."""
    codec = Codec(corpus.tokenizer, corpus.vocabulary)
    splits = [split.ids.view(np.uint8).data for split in (corpus.train, corpus.valid, corpus.test)]
    excerpts, present = _excerpts(documents), 0
    for excerpt in excerpts:
        with suppress(DataError):  # a token that the vocabulary lacks is not in the corpus
            text = codec.encode([Document((excerpt,))])
            # A first word's subwords depend on whether a space came before it.
            start = text.word_ends[0] if codec.by_subword else text.word_starts[0]
            ids = text.ids[start : text.word_ends[-1]]
            if np.count_nonzero(ids == corpus.vocabulary.unknown_id) < len(ids) / 2:
                written = re.escape(ids.astype(corpus.train.ids.dtype).tobytes())
                present += any(re.search(written, split) for split in splits)
    return present > _OVERLAP * len(excerpts)


def _excerpts(documents: Sequence[Document]) -> list[Sentence]:
    """The start of the longest sentence in each of a few equal parts of the text."""
    sentences = [sentence for document in documents for sentence in document.sentences]
    step = max(1, len(sentences) // _EXCERPTS)
    parts = (sentences[start : start + step] for start in range(0, len(sentences), step))
    return [max(part, key=lambda s: len(s.words)).slice(0, _EXCERPT_WORDS) for part in parts]


def located(path: str | None, start: Path = Path()) -> Path | None:
    """The absolute form of a path in the settings of a command that was run in `start`."""
    return (start / Path(path).expanduser()).resolve() if path else None


def _is_run(folder: Path) -> bool:
    names = (CONFIG.file, SUMMARY.file, f"probes/{HELD_OUT_FILE}")
    return all((folder / name).is_file() for name in names)


def _key(document: Document, sentence: Sentence) -> tuple[str, str]:
    return document.name, "".join(sentence.words)


def _sentences(documents: Sequence[Document]) -> set[tuple[str, str]]:
    return {_key(document, sentence) for document in documents for sentence in document.sentences}


def _within(document: Document, sentences: set[tuple[str, str]]) -> Iterator[Document]:
    for is_kept, stretch in groupby(document.sentences, lambda s: _key(document, s) in sentences):
        if is_kept:
            yield replace(document, sentences=tuple(stretch))


def _length(sentences: set[tuple[str, str]]) -> int:
    return sum(len(text) for _, text in sentences)
