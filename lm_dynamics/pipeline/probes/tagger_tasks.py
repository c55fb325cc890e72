"""Where each tagger's labels come from, and where the trained taggers are kept."""

import hashlib
import logging
import pickle
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch

from lm_dynamics.core.cache import cached_folder, fingerprint
from lm_dynamics.core.downloads import resolve
from lm_dynamics.core.errors import DataError, StorageError, warn
from lm_dynamics.core.folders import atomic_write
from lm_dynamics.models.cores import stop_if_unwanted
from lm_dynamics.pipeline.probes.probe_set import Division, Passage, take_words, text_fingerprint
from lm_dynamics.pipeline.probes.settings import LabelFile, SuiteSettings
from lm_dynamics.pipeline.probes.tagger import Example, Examples, Tagger, permuted, train_tagger
from lm_dynamics.text import english
from lm_dynamics.text.documents import Document
from lm_dynamics.text.files import read_decoded
from lm_dynamics.text.labelled import ENCODING_SETTING, read_labelled

log = logging.getLogger(__name__)

MORE_TEXT = "Use a larger corpus, or larger validation and test splits."
_HANTA_WORDS = 100_000, 10_000  # to train on and to test on; labelling more is slow and adds little
_TOPIC_TEST_WORDS = 50_000
_labelling = Lock()


class Skipped(Exception):
    """A probe would mislead on this text or model. The message says how to enable it."""


@dataclass(frozen=True)
class Task:
    """What a tagger is trained to predict."""

    source: str  # of the labels, for the reader of the results
    content: str | None  # a hash of what the examples are made from; None if its file has gone
    examples: Callable[[], Examples]  # slow, and not needed if the tagger has been trained before
    labels_passages: bool = False
    predicts_next: bool = False
    shuffled: bool = False


def file_task(file: LabelFile, kind: str, settings: SuiteSettings, seed: int) -> Task:
    """A treebank or other labelled file, cut into passages; a tenth of them is the test."""
    path = resolve(file.path, "treebank")

    @cache
    def examples() -> Examples:
        if not path.is_file():  # a pipe could be read, but has no hash to file the tagger under
            raise DataError(f"the {kind} {path} was not found, or is not a file.\nCheck the path.")
        sentences = read_labelled(path, file.column, settings.encoding)
        words = [word for sentence, _ in sentences for word in sentence.words]
        labels = [label for _, labels in sentences for label in labels]
        length = settings.passage_words
        # A remainder needs two words beyond the warm-up for one to have a next tag.
        starts = range(0, len(words) - settings.warmup - 1, length)
        order = np.random.default_rng(seed).permutation(starts)
        passages = [Example(words[i : i + length], labels[i : i + length]) for i in order]
        held = max(len(passages) // 10, 1)
        return Examples(passages[held:], passages[:held])

    content = None
    if path.is_file():
        if settings.encoding is None:  # a guess is reported even if the tagger is in the cache
            read_decoded(path, None, ENCODING_SETTING)
        with path.open("rb") as stream:
            content = f"{hashlib.file_digest(stream, 'sha256').hexdigest()} {settings.encoding}"
    column = "" if file.column == "upos" else f" ({file.column})"
    return Task(f"{kind} {path.name}{column}", content, examples)


def hanta_task(documents: Sequence[Document], text: Division) -> Task:
    if not text.training or not text.reserved:
        raise Skipped(f"there is too little held-out text to train and test a tagger. {MORE_TEXT}")
    if not english.is_english(documents):
        raise Skipped(
            "the text is not English, so HanTa cannot label it. "
            "Give a treebank of its language: probes.treebank=FILE.conllu"
        )
    training, test = map(take_words, (text.training, text.reserved), _HANTA_WORDS)

    def labelled(passage: Passage) -> Example:
        stop_if_unwanted()
        return Example(passage.words, list(chain(*english.tag(passage.sentences))))

    content = fingerprint([text_fingerprint(training), text_fingerprint(test), version("HanTa")])
    examples = cache(lambda: Examples([*map(labelled, training)], [*map(labelled, test)]))
    return Task("HanTa (model-labelled)", content, examples)


def topic_task(text: Division, most: int) -> Task:
    """Label each word with its topic, or else its document. Only the `most` longest are used."""
    has_topics = any(passage.topic for passage in text.training)

    def topic(passage: Passage) -> str | None:
        return passage.topic if has_topics else passage.document

    lengths: Counter[str | None] = Counter()
    for passage in (*text.training, *text.reserved):
        lengths[topic(passage)] += len(passage.words)
    on_both_sides = set(map(topic, text.training)) & set(map(topic, text.reserved))
    topics = [name for name, _ in lengths.most_common() if name and name in on_both_sides][:most]
    # Two unlabelled documents may be no more than the validation and test files.
    if len(topics) < (2 if has_topics else 3):
        raise Skipped(
            f"the held-out text has too few {'topics' if has_topics else 'documents'} of any "
            f"length ({len(topics)}) to tell topics apart. Give a folder of many documents, mark "
            "their breaks with data.document_separator=, or use JSON Lines with a topic field."
        )

    def labelled(passages: list[Passage]) -> list[Example]:
        return [Example(p.words, [topic(p)] * len(p.words)) for p in passages]

    test = take_words([p for p in text.reserved if topic(p) in topics], _TOPIC_TEST_WORDS)
    examples = Examples(labelled([p for p in text.training if topic(p) in topics]), labelled(test))
    content = fingerprint([[(e.words, e.labels[0]) for e in side] for side in examples])
    source = "the corpus's topics" if has_topics else "documents"
    return Task(source, content, lambda: examples, labels_passages=True)


def examples_of(task: Task, warmup: int, seed: int) -> Examples:
    """The task's examples, with their labels permuted or shifted if it asks for that."""
    with _labelling:  # taggers train side by side, and some share their examples
        examples = task.examples()
    if task.shuffled:
        both = permuted([*examples.training, *examples.test], task.labels_passages, seed)
        examples = Examples(both[: len(examples.training)], both[len(examples.training) :])
    if task.predicts_next:
        examples = Examples(*([Example(w, [*x[1:], None]) for w, x in side] for side in examples))
    labels = {label for example in examples.training for label in example.labels} - {None}
    if not labels or all(x is None for example in examples.test for x in example.labels[warmup:]):
        raise Skipped(
            f"{task.source} has too few labelled words to train and test a tagger. "
            "Give some thousands at least."
        )
    if not task.shuffled and len(labels) < 2:
        raise Skipped(
            f"{task.source} gives every word the same label. Name a column or feature that varies."
        )
    return examples


_RECIPE = 2  # raise it with any change to what a tagger is, or to how it is trained
_SETTINGS = {"passage_words", "warmup", "tagger_width", "tagger_steps"}
_TASK = ("source", "content", "predicts_next", "shuffled")
_SAVED = ("features", "labels", "lexicon", "scores")


@dataclass(frozen=True)
class TaggerStore:
    """A tagger is trained once: it is looked for in the run's folder, then in the shared cache."""

    settings: SuiteSettings
    seed: int
    folder: Path | None = None  # a run's probes/: read, and given a copy of every tagger
    reuse: Path | None = None  # another run's probes/: only read

    def obtain(self, name: str, task: Task) -> Tagger:
        key = self.settings.model_dump(include=_SETTINGS) | {"recipe": _RECIPE, "seed": self.seed}
        key |= {part: getattr(task, part) for part in _TASK}
        file = Path("taggers", f"{name}.shuffled.pt" if task.shuffled else f"{name}.pt")
        path, saved = self._kept(file, key) or self._cached(name, task, key)
        if self.folder is not None and path != self.folder / file:
            with atomic_write(self.folder / file) as temporary:
                shutil.copyfile(path, temporary)
        tagger = Tagger(saved["features"], saved["labels"], self.settings.tagger_width, self.seed)
        tagger.load_state_dict(saved["state_dict"])
        tagger.lexicon, tagger.scores = saved["lexicon"], saved["scores"]
        return tagger

    def _kept(self, file: Path, key: dict[str, Any]) -> tuple[Path, dict[str, Any]] | None:
        paths = (folder / file for folder in (self.folder, self.reuse) if folder)
        for path in filter(Path.is_file, paths):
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
            log.info("Training the %s tagger%s; labels: %s", name, control, task.source)
            examples = examples_of(task, self.settings.warmup, self.seed)
            tagger = train_tagger(examples, self.settings, self.seed)
            saved = {part: getattr(tagger, part) for part in _SAVED}
            # Through a file object, a full disk is an OSError, which the cache explains.
            with (folder / "tagger.pt").open("wb") as file:
                torch.save(saved | {"key": key, "state_dict": tagger.state_dict()}, file)

        path = cached_folder("taggers", key, build) / "tagger.pt"
        return path, _read(path, delete=path.parent)


def _read(path: Path, delete: Path | None = None) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise StorageError(
            f"the tagger in {path} is damaged.\nDelete {delete or path}, and it will be made again."
        ) from error
