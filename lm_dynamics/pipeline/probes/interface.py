"""The contract of a probe: what it is prepared from, and the checks on what it returns."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property, partial
from numbers import Integral, Real
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import pandas as pd
from torch import Tensor

from lm_dynamics.core.errors import DataError, SettingError, warn
from lm_dynamics.core.metrics import EMBEDDING, Row
from lm_dynamics.core.outputs import WORDS
from lm_dynamics.core.schema import Table
from lm_dynamics.core.settings import Group
from lm_dynamics.measures.covariance import RunningCovariance
from lm_dynamics.models.arithmetic import strict_float32
from lm_dynamics.models.cores import CPU, side_by_side
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.pipeline.probes import tagger_tasks as tasks
from lm_dynamics.pipeline.probes.probe_set import (
    ProbeSet,
    choose_probe_passages,
    divide,
    text_fingerprint,
    widest_view,
)
from lm_dynamics.pipeline.probes.settings import LabelFile
from lm_dynamics.pipeline.probes.summary import ProbeRecord, ProbeSummary, TaggerScores
from lm_dynamics.pipeline.probes.tagger import Tagger
from lm_dynamics.pipeline.probes.tagger_tasks import Skipped, TaggerStore, Task
from lm_dynamics.pipeline.user_code import users_code
from lm_dynamics.text.corpus import Corpus, HeldOut
from lm_dynamics.text.settings import DataSettings


class TableRows(NamedTuple):
    """One step's rows of a table that a `LiveProbe` declares, without that step."""

    table: Table
    rows: pd.DataFrame


Watcher = Callable[[int, Tensor, RunningCovariance], None]
"""Is shown a layer, its next `ROWS` samples of the probe set, and the sums of those before."""
Rows = Iterable[Row | Mapping[str, Any] | pd.DataFrame | TableRows]
_FIELDS = [field.name for field in dataclasses.fields(Row)]
_FORM = (
    "A probe returns or yields rows such as Row('sparsity', 0.3, layer=1), or dicts with the keys "
    "metric and value, and optionally layer, group and control."
)


class Probe(Protocol):
    """A function or object that measures a model on the probe set and returns rows of metrics.csv.

    A row is a `Row`, or a dict with its fields. A row whose value is NaN is left out. Among its
    rows, one probe of a run may give a DataFrame: this step's lines of probes/words.jsonl.

    >>> def sparsity(model, probe_set, threshold=0.05):
    ...     for layer, states in probe_set.states(model).items():
    ...         yield Row("sparsity", (states.abs() < threshold).float().mean(), layer)
    """

    def __call__(self, model: LanguageModel, probe_set: ProbeSet, /) -> Rows: ...


class Probing:
    """What probes are prepared from. None may keep it, since it holds the model's weights."""

    def __init__(
        self,
        held_out: HeldOut,
        model: LanguageModel,
        store: TaggerStore,
        corpus: Corpus | DataSettings | None = None,
    ) -> None:
        self.held_out, self.model, self._store = held_out, model, store
        self.corpus = corpus
        """The one that is being trained on, or an analysis's settings, which may name one."""
        self.folder, self.reuse = store.folder, store.reuse
        """A run's probes/ folder to write to, and one that is only read."""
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

    @cached_property
    def taggers(self) -> dict[tuple[str, str], Tagger]:
        """By name and control: ("pos", ""), and ("pos", "shuffled") if that is wanted."""
        start, wanted = perf_counter(), dict[tuple[str, str], Task]()
        for name, make_task in self._tasks().items():
            with self.unless_skipped(name):
                wanted[name, ""] = task = make_task()
                if self.settings.shuffled:
                    wanted[name, "shuffled"] = dataclasses.replace(task, shuffled=True)

        def obtained(key: tuple[str, str]) -> Tagger | Skipped:
            try:
                return self._store.obtain(key[0], wanted[key])
            except Skipped as reason:
                return reason

        with strict_float32(CPU):  # or the first tagger to finish would end it for the others
            results = side_by_side(obtained, wanted)
        taggers = {}
        for key, tagger in zip(wanted, results, strict=True):
            name, source = key[0], wanted[key].source
            if isinstance(tagger, Skipped):
                self.skip(name, str(tagger))
            elif name not in self.summary.skipped:
                taggers[key] = tagger
                scores = {"source": source, **taggers[name, ""].scores}
                self.summary.taggers[name] = TaggerScores.model_validate(scores)
                if name in ("pos", "next_pos"):
                    self.summary.pos_source = source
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
        widest, warmup = widest_view(model.network), self.settings.warmup
        passages = choose_probe_passages(self.text.reserved, widest, self.settings)
        probe_set, counts = ProbeSet(passages, warmup), self.held_out.word_counts
        words = probe_set.words
        probe_set.frequencies = tuple(counts.get(model.tokenizer.fold(word), 0) for word in words)
        if pos and passages:
            probe_set.tags = tuple(pos.predict(probe_set.passages, warmup))
        about.fingerprint, about.start = text_fingerprint(passages), model.tokenizer.start_choice
        about.passages, about.words = len(passages), len(words)
        about.unknown_words = probe_set.unknown_words(model)
        about.words_per_unit = len(words) / widest
        return probe_set


class CustomProbe:
    """A user's probe. It gets a copy of the model, and random streams that restart at `seed`."""

    def __init__(self, probe: Probe, seed: int) -> None:
        named = probe.func if isinstance(probe, functools.partial) else probe
        name: str = getattr(named, "__name__", type(named).__name__)
        if inspect.isclass(probe):
            raise SettingError(f"the probe {name} is a class. Pass an instance: {name}().")
        try:
            inspect.signature(probe).bind("model", "probe_set")
        except (TypeError, ValueError) as error:
            raise SettingError(
                f"the probe {name} cannot be called as {name}(model, probe_set): "
                f"{error}.\nAny further arguments need a default, or a value beside its _target_."
            ) from None
        self.name, self._probe, self._seed = name, probe, seed

    def __call__(self, model: LanguageModel, probe_set: ProbeSet, /) -> Rows:
        with users_code(f"probe {self.name}", model, self._seed) as copied:
            returned = self._probe(copied, probe_set)
            # A generator runs only now.
            return list(returned) if isinstance(returned, Iterator) else returned


def checked_rows(returned: object, probe: str) -> list[Row | TableRows]:
    """What the probe named `probe` returned, as rows of plain Python values."""
    if isinstance(returned, Row | Mapping):
        returned = [returned]
    if not isinstance(returned, list | tuple | Iterator):
        raise SettingError(f"the probe {probe} returned {returned!r:.80}, not rows.\n{_FORM}")
    rows = []
    for item in returned:
        try:
            rows.append(_checked(item))
        except (ValueError, DataError) as error:
            cause = str(error).partition(".\n")[0]
            raise SettingError(
                f"the probe {probe} gave the row {item!r:.120}, but {cause}.\n{_FORM}"
            ) from None
    return [row for row in rows if not (isinstance(row, Row) and math.isnan(row.value))]


def _checked(item: object) -> Row | TableRows:
    if isinstance(item, pd.DataFrame):
        item = TableRows(WORDS, item)
    if isinstance(item, TableRows):
        item.table.conform(item.rows.assign(step=0))
        return item
    if isinstance(item, Mapping):
        if unknown := [key for key in item if key not in _FIELDS]:
            raise ValueError(f"a row has no field {unknown[0]!r}")
        if missing := [key for key in ("metric", "value") if key not in item]:
            raise ValueError(f"it has no {missing[0]}")
        item = Row(**item)
    if not isinstance(item, Row):
        raise ValueError("that is neither a Row nor a dict")
    value, layer = _plain(item.value), _plain(item.layer)
    if not all(isinstance(text, str) for text in (item.metric, item.group, item.control)):
        raise ValueError("metric, group and control must be strings")
    if not item.metric.strip():
        raise ValueError("its metric has no name")
    if not isinstance(value, Real):
        raise ValueError("its value is not one number")
    if layer is not None and not (isinstance(layer, Integral) and int(layer) >= EMBEDDING):
        raise ValueError("a layer is a whole number from 0, -1 for the embedding, or None")
    layer = None if layer is None else int(layer)
    return Row(item.metric, float(value), layer, item.group, item.control)


def _plain(value: Any) -> Any:
    """A tensor or array of one element, as a Python number."""
    return value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
