"""All the probes of a run. They are prepared once, so every step is measured in the same way."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, Self

import pandas as pd

from lm_dynamics.analyses.concentration.probe import ConcentrationProbe, WordSampler
from lm_dynamics.analyses.pairs.probe import PairProbe
from lm_dynamics.analyses.readouts.probe import ReadoutLabels
from lm_dynamics.analyses.similarity.probe import SimilarityProbe, shortage, widest_view
from lm_dynamics.core.errors import CheckpointError, SettingError, warn
from lm_dynamics.core.metrics import READOUT, TRAINING_METRICS, Row, family_of
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.pipeline.probes import tagger_tasks as tasks
from lm_dynamics.pipeline.probes.interface import Probe, checked_rows
from lm_dynamics.pipeline.probes.probe_set import (
    Passage,
    ProbeSet,
    choose_probe_passages,
    divide,
    fit_to_context,
    text_fingerprint,
)
from lm_dynamics.pipeline.probes.settings import LabelFile, ProbeSettings
from lm_dynamics.pipeline.probes.tagger import Tagger, TrainedTagger
from lm_dynamics.pipeline.probes.tagger_tasks import MORE_TEXT, Skipped, TaggerStore, Task
from lm_dynamics.pipeline.user_code import CustomProbe, load_target
from lm_dynamics.text.corpus import HeldOut

_FEWEST_TYPES = 5
_MOSTLY_UNKNOWN = 0.5


class Measurement(NamedTuple):
    rows: list[Row]
    words: pd.DataFrame  # a row per word type; empty if concentration is skipped


class ProbeSuite:
    """It depends on the held-out text, the settings and the model's shape, never on its weights."""

    summary: dict[str, Any]
    """What summary.json holds under "probes"."""
    probe_set: ProbeSet

    @classmethod
    def prepare(
        cls,
        held_out: HeldOut,
        model: LanguageModel,
        settings: ProbeSettings,
        folder: Path | None,
        extra: Sequence[Probe] = (),
        *,
        reuse: Path | None = None,
    ) -> Self:
        """Taggers are kept in `folder` (a run's probes/). `reuse` is such a folder, only read."""
        # They are loaded before the taggers train, so that a misspelt name is reported at once.
        probes = [
            *(load_target(entry, "probes.custom", held_out.seed) for entry in settings.custom),
            *extra,
        ]
        custom = [CustomProbe(probe, held_out.seed) for probe in probes]
        return cls(held_out, model, TaggerStore(settings, held_out.seed, folder, reuse), custom)

    def __init__(
        self,
        held_out: HeldOut,
        model: LanguageModel,
        store: TaggerStore,
        custom: Sequence[CustomProbe],
    ) -> None:
        self._held_out, self._model, self._store = held_out, model, store
        self._settings = settings = store.settings
        self._text = divide(
            model.codec.readable(held_out.documents, "the held-out text"), settings, held_out.seed
        )
        self._built_in: list[tuple[str, Probe]] = []  # each with its name
        self._custom: list[tuple[str, Probe]] = []
        self.summary = {"pos_source": None, "taggers": {}, "skipped": {}}
        if settings.pairs:  # first, so that a bad file is reported before the taggers train
            with self._unless_skipped("pairs"):
                pairs = PairProbe(settings.pairs, model, settings.encoding)
                self._built_in.append(("pairs", pairs))
                self.summary["pairs"] = pairs.summary
        start = perf_counter()
        taggers = self._obtain_taggers()
        self.tagger_seconds = perf_counter() - start
        pos = taggers.get(("pos", ""))
        self.probe_set = self._choose_probe_set(pos)
        with self._unless_skipped("concentration"):
            self._add_concentration(pos)
        with self._unless_skipped("similarity"):
            self._add_similarity(taggers)
        for probe in custom:
            with self._unless_skipped(probe.name):
                if not self.probe_set.words:
                    raise Skipped(f"the held-out text is too short for a probe set. {MORE_TEXT}")
                self._custom.append((probe.name, probe))
        self._codec = model.codec
        del self._model  # a large model's weights are not kept for the length of the run

    def measure(self, model: LanguageModel, built_in: Measurement | None = None) -> Measurement:
        """Run every probe. This changes nothing in the model, nor in the global generators.

        `built_in` is what the built-in probes gave for this model, if that is already known.
        """
        if model.codec != self._codec:
            raise CheckpointError(
                f"{model.origin.path or 'this model'} has another vocabulary or tokeniser than "
                "the model that the probes were prepared for.\nProbe one run at a time."
            )
        rows, words = built_in or Measurement([], pd.DataFrame())
        if built_in and "readouts" in self.summary and all(row.metric != READOUT for row in rows):
            # An older run recorded all but the read-outs.
            again = dict(self._built_in)["similarity"](model, self.probe_set)
            found = checked_rows(again, "similarity")
            rows = rows + [
                r for r in found if isinstance(r, Row) and family_of(r.metric) == "readout"
            ]
        for name, probe in self._custom if built_in else self._built_in + self._custom:
            found = checked_rows(probe(model, self.probe_set), name)
            rows = rows + [row for row in found if isinstance(row, Row)]
            _refuse_repeats(rows, name)
            for table in (each for each in found if isinstance(each, pd.DataFrame)):
                if not words.empty:
                    raise SettingError(
                        f"the probe {name} gives a table of words, and another probe already has."
                        "\nGive its values as rows instead, with the word as their group."
                    )
                words = table
        return Measurement(rows, words)

    @contextmanager
    def _unless_skipped(self, name: str) -> Iterator[None]:
        try:
            yield
        except Skipped as reason:
            self._skip(name, str(reason))

    def _skip(self, name: str, reason: str) -> None:
        self.summary["skipped"][name] = reason
        warn(f"The {name} probe is skipped: {reason}")

    def _tasks(self) -> dict[str, Callable[[], Task]]:
        settings = self._settings
        from_file = partial(tasks.file_task, settings=settings, seed=self._held_out.seed)

        @cache  # both POS taggers learn from one labelling
        def pos() -> Task:
            if settings.treebank:
                return from_file(LabelFile(path=settings.treebank), "treebank")
            return tasks.hanta_task(self._held_out.documents, self._text)

        built_in: dict[str, Callable[[], Task]] = {
            "pos": pos,
            "next_pos": lambda: dataclasses.replace(pos(), predicts_next=True),
            "topic": lambda: tasks.topic_task(self._text, settings.topics),
        }
        own = {name: partial(from_file, f, "label file") for name, f in settings.labels.items()}
        return {name: built_in[name] for name in settings.taggers} | own

    def _obtain_taggers(self) -> dict[tuple[str, str], TrainedTagger]:
        taggers = {}
        for name, make_task in self._tasks().items():
            with self._unless_skipped(name):
                task = make_task()
                taggers[name, ""] = trained = self._store.obtain(name, task)
                self.summary["taggers"][name] = {"source": task.source, **trained.scores}
                if name in ("pos", "next_pos"):
                    self.summary["pos_source"] = task.source
                if self._settings.shuffled:
                    control = dataclasses.replace(task, shuffled=True)
                    taggers[name, "shuffled"] = self._store.obtain(name, control)
        return taggers

    def _choose_probe_set(self, pos: TrainedTagger | None) -> ProbeSet:
        model, widest = self._model, widest_view(self._model.network)
        candidates, settings = self._fitted(self._text.reserved)
        passages, warmup = choose_probe_passages(candidates, widest, settings), settings.warmup
        words = [model.tokenizer.fold(w) for p in passages for w in p.words[warmup:]]
        frequencies = [self._held_out.word_counts.get(word, 0) for word in words]
        tags = pos.tagger.predict([p.words for p in passages], warmup) if pos and passages else ()
        probe_set = ProbeSet(passages, warmup, frequencies, tags)
        self.summary |= {
            "fingerprint": text_fingerprint(passages),
            "start": model.tokenizer.start_choice,
            "passages": len(passages),
            "words": len(words),
            "unknown_words": probe_set.unknown_words(model),
            "words_per_unit": len(words) / widest,
        }
        if settings is not self._settings:
            self.summary["shortened"] = {
                "max_context": model.network.max_context,
                "passage_words": max(map(len, probe_set.passages), default=0),
                "warmup": warmup,
            }
        return probe_set

    def _fitted(self, passages: Sequence[Passage]) -> tuple[Sequence[Passage], ProbeSettings]:
        return fit_to_context(passages, [self._model], self._settings, self._held_out.seed)

    def _add_concentration(self, pos: TrainedTagger | None) -> None:
        passages, settings = self._fitted([*self._text.training, *self._text.reserved])
        sampler = WordSampler(passages, self._model, settings, self._held_out.seed)
        sample = sampler.draw(self._held_out.word_counts, pos)
        if len(sample.types) < _FEWEST_TYPES:
            raise Skipped(
                f"only {len(sample.types)} of the model's words occur "
                f"{self._settings.min_occurrences} times in the held-out text that was read. "
                f"{MORE_TEXT} Or lower probes.min_occurrences."
            )
        if self._model.network.readout is None:
            reason = "the model has no decoder, so it has no loss. Load it with its output layer."
            self._skip("gradient", reason)
        self.summary["concentration"] = {
            "tokens": sum(map(len, sample.ids)),
            "types": len(sample.types),
            "occurrences": int(sample.types["occurrences"].sum()),
        }
        self._built_in.append(("concentration", ConcentrationProbe(sample)))

    def _add_similarity(self, trained: dict[tuple[str, str], TrainedTagger]) -> None:
        if not trained:
            return
        widest = widest_view(self._model.network)
        if reason := shortage(self.probe_set, widest, self._settings.tagger_width):
            raise Skipped(
                f"{reason} {'Raise probes.words.' if self._settings.words else MORE_TEXT}"
            )
        taggers = {key: each.tagger for key, each in trained.items()}
        labels = None
        with self._unless_skipped("readout"):
            labels = self._readout_labels(taggers)
        probe = SimilarityProbe(
            taggers, self.probe_set, self._settings, self._model.network, labels
        )
        for name, about in self.summary["taggers"].items():
            unknown = taggers[name, ""].unknown_rate(self.probe_set.words)
            about |= {"unknown_rate": unknown, "svcca_directions": probe.tagger_directions(name)}
            _warn_if_weak(name, about)
        self._built_in.append(("similarity", probe))

    def _readout_labels(self, taggers: dict[tuple[str, str], Tagger]) -> ReadoutLabels | None:
        """Topics are the text's own. Other labels are their taggers', but for `next_pos`."""
        probe_set, found = self.probe_set, dict[str, Sequence[str | None]]()
        for name in self.summary["taggers"]:
            tagger = taggers[name, ""]
            if name == "topic":
                known = set(tagger.labels)
                found[name] = [topic if topic in known else None for topic in probe_set.topics]
            elif name == "pos":
                found[name] = probe_set.tags
            elif name != "next_pos":
                found[name] = tagger.predict(probe_set.passages, probe_set.warmup)
        if not found:
            return None
        labels = ReadoutLabels(found, probe_set, self._held_out.seed)
        self.summary["readouts"] = labels.summary
        return labels


def _warn_if_weak(name: str, about: dict[str, Any]) -> None:
    if about["unknown_rate"] > _MOSTLY_UNKNOWN:
        warn(
            f"The {name} tagger has never seen {about['unknown_rate']:.0%} of the probe set's "
            f"words (labels: {about['source']}). Give it more text, in the corpus's language."
        )
    if about["accuracy"] <= about["majority_baseline"]:
        warn(
            f"The {name} tagger ({about['accuracy']:.0%} right) does no better than always giving "
            "the commonest label, so similarity to it says little. Give it more labelled text."
        )


def _refuse_repeats(rows: Sequence[Row], probe: str) -> None:
    """Figures would average two values that share a name, or drop one of them."""
    names = Counter((row.metric, row.layer, row.group, row.control) for row in rows)
    for (metric, layer, group, control), count in names.items():
        if count > 1 or metric in TRAINING_METRICS:
            raise SettingError(
                f"the probe {probe} gives {metric} for {layer=}, {group=}, {control=}, which is "
                "already recorded.\nGive each row a metric, layer, group or control of its own."
            )
