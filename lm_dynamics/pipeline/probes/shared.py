"""What a probe is prepared from: the held-out text, the taggers and the probe set."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from time import perf_counter
from typing import Any

from torch import Tensor

from lm_dynamics.core.errors import warn
from lm_dynamics.core.settings import Group
from lm_dynamics.measures.covariance import RunningCovariance
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.pipeline.probes import tagger_tasks as tasks
from lm_dynamics.pipeline.probes.probe_set import (
    Passage,
    ProbeSet,
    choose_probe_passages,
    divide,
    fit_to_context,
    text_fingerprint,
    widest_view,
)
from lm_dynamics.pipeline.probes.settings import LabelFile, SuiteSettings
from lm_dynamics.pipeline.probes.summary import ProbeRecord, ProbeSummary, Shortened, TaggerScores
from lm_dynamics.pipeline.probes.tagger import Tagger
from lm_dynamics.pipeline.probes.tagger_tasks import Skipped, TaggerStore, Task
from lm_dynamics.text.corpus import HeldOut

Watcher = Callable[[int, Tensor, RunningCovariance], None]
"""Is shown a layer, its next `ROWS` samples of the probe set, and the sums of those before."""


class Probing:
    """A probe must not keep it, since it holds the model's weights."""

    def __init__(self, held_out: HeldOut, model: LanguageModel, store: TaggerStore) -> None:
        self.held_out, self.model, self._store = held_out, model, store
        self.settings, self.seed = store.settings, held_out.seed
        documents = model.codec.readable(held_out.documents, "the held-out text")
        self.text = divide(documents, self.settings, self.seed)
        self.summary = ProbeSummary(pos_source=None, taggers={}, skipped={})
        self.records: dict[str, Any] = {}
        self.tagger_seconds = 0.0
        self.watchers: list[Watcher] | None = None
        """A probe that reads the whole probe set puts a list here, which later probes may join."""

    def settings_of(self, part: type[Group]) -> Group:
        return self.settings if isinstance(self.settings, part) else part()

    def record(self, record: ProbeRecord) -> None:
        """A run's rows are reused only if it recorded the same."""
        self.records[record.key.removeprefix("probes.")] = record.model_dump()

    def skip(self, name: str, reason: str) -> None:
        self.summary.skipped[name] = reason
        warn(f"The {name} probe is skipped: {reason}")

    @contextmanager
    def unless_skipped(self, name: str) -> Iterator[None]:
        try:
            yield
        except Skipped as reason:
            self.skip(name, str(reason))

    def fitted(self, passages: Sequence[Passage]) -> tuple[Sequence[Passage], SuiteSettings]:
        """Passages that the model can read whole, and the settings with their warm-up."""
        return fit_to_context(passages, [self.model], self.settings, self.seed)

    @cached_property
    def taggers(self) -> dict[tuple[str, str], Tagger]:
        """By name and control: ("pos", ""), and ("pos", "shuffled") if that is wanted."""
        taggers, start = {}, perf_counter()
        for name, make_task in self._tasks().items():
            with self.unless_skipped(name):
                task = make_task()
                taggers[name, ""] = self._store.obtain(name, task)
                scores = {"source": task.source, **taggers[name, ""].scores}
                self.summary.taggers[name] = TaggerScores.model_validate(scores)
                if name in ("pos", "next_pos"):
                    self.summary.pos_source = task.source
                if self.settings.shuffled:
                    control = dataclasses.replace(task, shuffled=True)
                    taggers[name, "shuffled"] = self._store.obtain(name, control)
        self.tagger_seconds = perf_counter() - start
        return taggers

    def _tasks(self) -> dict[str, Callable[[], Task]]:
        settings = self.settings
        from_file = partial(tasks.file_task, settings=settings, seed=self.seed)

        @cache  # both POS taggers learn from one labelling
        def pos() -> Task:
            if settings.treebank:
                return from_file(LabelFile(path=settings.treebank), "treebank")
            return tasks.hanta_task(self.held_out.documents, self.text)

        built_in: dict[str, Callable[[], Task]] = {
            "pos": pos,
            "next_pos": lambda: dataclasses.replace(pos(), predicts_next=True),
            "topic": lambda: tasks.topic_task(self.text, settings.topics),
        }
        users = {name: partial(from_file, f, "label file") for name, f in settings.labels.items()}
        return {name: built_in[name] for name in settings.taggers} | users

    @cached_property
    def probe_set(self) -> ProbeSet:
        model, about, pos = self.model, self.summary, self.taggers.get(("pos", ""))
        candidates, settings = self.fitted(self.text.reserved)
        widest, warmup = widest_view(model.network), settings.warmup
        passages = choose_probe_passages(candidates, widest, settings)
        words = [model.tokenizer.fold(w) for p in passages for w in p.words[warmup:]]
        frequencies = [self.held_out.word_counts.get(word, 0) for word in words]
        tags = pos.predict([p.words for p in passages], warmup) if pos and passages else ()
        probe_set = ProbeSet(passages, warmup, frequencies, tags)
        about.fingerprint, about.start = text_fingerprint(passages), model.tokenizer.start_choice
        about.passages, about.words = len(passages), len(words)
        about.unknown_words = probe_set.unknown_words(model)
        about.words_per_unit = len(words) / widest
        if settings is not self.settings and (most := model.network.max_context):
            longest = max(map(len, probe_set.passages), default=0)
            about.shortened = Shortened(max_context=most, passage_words=longest, warmup=warmup)
        return probe_set
