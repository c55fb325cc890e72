"""How similar each layer is to a tagger's hidden layer, or to the layers of another model."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lm_dynamics.analyses.similarity.settings import SimilaritySettings
from lm_dynamics.analyses.similarity.tables import CONTROLS, DIRECTIONS, SELF_SIMILARITY, SIMILARITY
from lm_dynamics.core.errors import DataError, warn
from lm_dynamics.core.metrics import Row
from lm_dynamics.measures.covariance import PrincipalAxes, RunningCovariance
from lm_dynamics.measures.similarity import ViewPair
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.protocol import Network
from lm_dynamics.pipeline.probes.interface import Probing, Watcher
from lm_dynamics.pipeline.probes.probe_set import (
    ROWS,
    WORDS_PER_UNIT,
    ProbeSet,
    choose_probe_passages,
    cut_passages,
    output_widths,
    shuffled,
    widest_view,
)
from lm_dynamics.pipeline.probes.settings import SuiteSettings
from lm_dynamics.pipeline.probes.summary import TaggerScores
from lm_dynamics.pipeline.probes.tagger import Tagger
from lm_dynamics.pipeline.probes.tagger_tasks import MORE_TEXT, Skipped
from lm_dynamics.pipeline.stages import Job, Stage, StageTables
from lm_dynamics.text.documents import Document

Source = TypeVar("Source", bound=Hashable)
"""A tagger's name, or another model's layer. A view is named by its source and its control."""
Names = tuple[tuple[Source, str], ...]
Views = Mapping[Any, Tensor]
"""Some samples of each view, as (samples, units)."""
Scores = tuple[int, PrincipalAxes, list[tuple[Source, str, str, float]]]
"""A layer, its directions, and the source, metric, control and value of each of its scores."""

_MOSTLY_UNKNOWN = 0.5
_FEW_WORDS_PER_UNIT = 20
_TAGGED_PASSAGES = 128  # read by the taggers at once
_MOST_SUMS = 2**26  # float64 numbers; if a comparison needs more, it reads the text several times
# A model with positions has many layers and large weights, so these limit it further.
_FEW_SUMS, _WEIGHTS_PER_SUM = 2**23, 12  # see `_most_sums`
_MOST_HELD = 2**22  # values of the fixed views; more are computed again for each snapshot
_MOST_PAIRED_UNITS = 4096  # with more in all, a snapshot's layers are compared only with themselves


class References(Generic[Source]):
    """Views of the probe set that stay fixed, and so are decomposed once for all snapshots.

    `read` gives every sample of some sources' views, in order, in batches of any size. Each source
    gets a further view, `misaligned`, in which each passage's rows are moved on to the next
    passage, which is a random one. Words of full-length passages keep their positions, so this
    control includes whatever two views share only because both depend on the position.
    """

    def __init__(
        self,
        read: Callable[[Container[Source]], Iterable[Views]],
        sources: Sequence[Source],
        probe_set: ProbeSet,
        settings: SimilaritySettings,
        is_held: bool,
    ) -> None:
        held = list(read(sources)) if is_held else []
        self._read = (lambda _: held) if is_held else read
        self.probe_set, self.settings = probe_set, settings
        self.watchers: list[Watcher] = []
        self._last: dict[Source, Tensor] = {}  # the samples with which a misaligned view begins
        sums = defaultdict[tuple[Source, str], RunningCovariance](RunningCovariance)
        shift = _most_samples(probe_set)
        for batch in _rebatched(self._read(sources)):
            for (source, control), y in batch.items():
                sums[source, control].update(y, y)
                if not control:
                    latest = torch.cat([self._last.get(source, y[:0]), y])
                    self._last[source] = latest[-shift:].clone()
        views = {name: PrincipalAxes.of(sums.pop(name).compute()) for name in list(sums)}
        views |= {(source, "misaligned"): views[source, ""] for source in sources}
        self.directions = {n: views[n] for n in product(sources, ("", *CONTROLS)) if n in views}
        self._widths = {name: len(view.axes) for name, view in views.items()}

    def compare(
        self, model: LanguageModel, most_sums: int, same_layers_only: bool = False
    ) -> Iterator[Scores[Source]]:
        """Score each layer against the views. Only sums are kept, for as many layers as fit."""
        names: dict[int, Names[Source]] = {}
        sums = 0
        for layer, width in output_widths(model.network).items():
            some = tuple(n for n in self.directions if n[0] == layer or not same_layers_only)
            size = width * (width + sum(self._widths[name] for name in some))
            if names and sums + size > most_sums:
                yield from self._compare(model, names)
                names, sums = {}, 0
            names[layer], sums = some, sums + size
        yield from self._compare(model, names)

    def _compare(
        self, model: LanguageModel, names: Mapping[int, Names[Source]]
    ) -> Iterator[Scores[Source]]:
        sums = {layer: (RunningCovariance(), RunningCovariance()) for layer in names}
        views = self._views({source for some in names.values() for source, _ in some})
        for xs, ys in zip(_rebatched(self.probe_set.batches(model, names)), views, strict=True):
            # One product with the views side by side is faster than one with each.
            joined = {some: torch.cat([ys[n] for n in some], 1) for some in set(names.values())}
            for layer, (within, cross) in sums.items():
                for watch in self.watchers:
                    watch(layer, xs[layer], within)
                within.update(xs[layer], xs[layer])
                cross.update(xs[layer], joined[names[layer]])
        for layer, some in names.items():
            within, cross = sums.pop(layer)
            directions = PrincipalAxes.of(within.compute())
            blocks = cross.compute().split([self._widths[name] for name in some], dim=1)
            scores = []
            for (source, control), block in zip(some, blocks, strict=True):
                pair = ViewPair(directions, self.directions[source, control], block, within.samples)
                values = {
                    "svcca": pair.svcca(self.settings.variance),
                    "fixed_rank_cca": pair.fixed_rank_cca(self.settings.rank),
                    "pwcca": pair.pwcca(),
                    "cka": pair.cka(),
                }
                scores += [(source, metric, control, value) for metric, value in values.items()]
            yield layer, directions, scores

    def _views(self, sources: set[Source]) -> Iterator[Views]:
        before = {source: self._last[source] for source in sources}
        for batch in _rebatched(self._read(sources)):
            views = dict(batch)
            for source in sources:
                moved, size = torch.cat([before[source], batch[source, ""]]), len(batch[source, ""])
                views[source, "misaligned"], before[source] = moved[:size], moved[size:]
            yield views


def _rebatched(batches: Iterable[Views]) -> Iterator[Views]:
    """The same samples, `ROWS` at a time, so that two sources can be read side by side."""
    waiting: Views = {}
    size = 0
    for batch in batches:
        waiting = {name: torch.cat([waiting.get(name, x[:0]), x]) for name, x in batch.items()}
        size += len(next(iter(batch.values())))
        while size >= ROWS:
            yield {name: x[:ROWS] for name, x in waiting.items()}
            waiting, size = {name: x[ROWS:] for name, x in waiting.items()}, size - ROWS
    if size:
        yield waiting


def _most_sums(network: Network) -> int:
    """A large model's sums take at most a sixth of the memory that its weights do."""
    if not network.has_positions:
        return _MOST_SUMS
    weights = sum(weight.numel() for weight in network.parameters())
    return max(_FEW_SUMS, weights // _WEIGHTS_PER_SUM)


def _can_hold(network: Network, units: int, probe_set: ProbeSet) -> bool:
    return not network.has_positions or units * len(probe_set.words) <= _MOST_HELD


def _most_samples(probe_set: ProbeSet) -> int:
    """Of any one passage."""
    return max(map(len, probe_set.passages), default=0) - probe_set.warmup


def shortage(probe_set: ProbeSet, units: int, other_units: int) -> str | None:
    """Why the probe set is too small to compare such views, or None. It warns if barely enough."""
    samples, widest = len(probe_set.words), max(units, other_units)
    # Misalignment needs the longest passage to have as many words again to be paired with.
    needed = 2 * max(units + other_units, _most_samples(probe_set))
    if samples < needed:
        return (
            f"the probe set has {samples:,} words, and comparing {units} units with {other_units} "
            f"takes at least {needed:,} ({WORDS_PER_UNIT * widest:,} would be good)."
        )
    if samples < _FEW_WORDS_PER_UNIT * widest:
        warn(
            f"The probe set has {samples:,} words, only {samples / widest:.0f} for each unit, so "
            "chance inflates the similarities: read them beside the misaligned control. "
            f"More held-out text would help ({WORDS_PER_UNIT} words a unit is good)."
        )
    return None


class SimilarityProbe(References[str]):
    """`taggers` is keyed by group and control: ("pos", ""), and ("pos", "shuffled") if wanted."""

    def __init__(
        self,
        taggers: Mapping[tuple[str, str], Tagger],
        probe_set: ProbeSet,
        settings: SimilaritySettings,
        network: Network,
    ) -> None:
        groups = [group for group, control in taggers if not control]
        readers = {**taggers, **{(g, "untrained"): taggers[g, ""].untrained() for g in groups}}

        def read(_: Container[str]) -> Iterator[Views]:
            for first in range(0, len(probe_set.passages), _TAGGED_PASSAGES):
                some = probe_set.passages[first : first + _TAGGED_PASSAGES]
                yield {name: each.states(some, probe_set.warmup) for name, each in readers.items()}

        is_held = _can_hold(network, sum(each.width for each in readers.values()), probe_set)
        super().__init__(read, groups, probe_set, settings, is_held)

    def __call__(self, model: LanguageModel, probe_set: ProbeSet, /) -> Iterator[Row]:
        for layer, directions, scores in self.compare(model, _most_sums(model.network)):
            yield Row(DIRECTIONS, directions.holding(self.settings.variance), layer)
            for group, metric, control, value in scores:
                yield Row(metric, value, layer, group, control)


def prepare(job: Probing) -> SimilarityProbe | None:
    if not (taggers := job.taggers):
        return None
    probe_set, network = job.probe_set, job.model.network
    if reason := shortage(probe_set, widest_view(network), job.settings.tagger_width):
        raise Skipped(f"{reason} {'Raise probes.words.' if job.settings.words else MORE_TEXT}")
    probe = SimilarityProbe(taggers, probe_set, job.settings_of(SimilaritySettings), network)
    job.watchers = probe.watchers
    for name, about in job.summary.taggers.items():
        about.unknown_rate = taggers[name, ""].unknown_rate(probe_set.words)
        about.svcca_directions = probe.directions[name, ""].holding(probe.settings.variance)
        _warn_if_weak(name, about)
    return probe


def _warn_if_weak(name: str, about: TaggerScores) -> None:
    if (about.unknown_rate or 0) > _MOSTLY_UNKNOWN:
        warn(
            f"The {name} tagger has never seen {about.unknown_rate:.0%} of the probe set's "
            f"words (labels: {about.source}). Give it more text, in the corpus's language."
        )
    if (about.accuracy or 0) <= (about.majority_baseline or 0):
        warn(
            f"The {name} tagger ({about.accuracy:.0%} right) does no better than always giving "
            "the commonest label, so similarity to it says little. Give it more labelled text."
        )


class ModelComparison(References[int]):
    """Call it with each snapshot of `model`, to compare every layer with every layer of `other`.

    Samples are words, so the two models' architectures, vocabularies and tokenisers may all differ.
    """

    def __init__(
        self,
        other: LanguageModel,
        model: LanguageModel,
        documents: Sequence[Document],
        seed: int,
        settings: SuiteSettings,
        measures: SimilaritySettings,
    ) -> None:
        widths = widest_view(model.network), widest_view(other.network)
        cut = [p for document in documents for p in cut_passages(document, settings)]
        passages = shuffled(cut, np.random.default_rng(seed))
        chosen = choose_probe_passages(passages, max(widths), settings)
        probe_set = ProbeSet(chosen, settings.warmup)
        if reason := shortage(probe_set, *widths):
            raise DataError(
                f"the models cannot be compared: {reason}\nGive a longer text: text=PATH"
            )

        def read(layers: Container[int]) -> Iterator[Views]:
            for batch in probe_set.batches(other, layers):
                yield {(layer, ""): y for layer, y in batch.items()}

        network, layers = other.network, output_widths(other.network)
        units = sum(layers.values())
        is_large = network.has_positions and units > _MOST_PAIRED_UNITS
        self._same_layers_only = is_large and network is model.network
        # Against all layers, each further reading would run the whole of the other model again.
        self._most_sums = _most_sums(network) if self._same_layers_only else _MOST_SUMS
        is_held = _can_hold(network, units, probe_set)
        super().__init__(read, list(layers), probe_set, measures, is_held)

    def __call__(self, model: LanguageModel) -> pd.DataFrame:
        """A row for each `layer` of `model`, `other_layer`, metric and control."""
        layers = self.compare(model, self._most_sums, self._same_layers_only)
        rows = [(layer, *score) for layer, _, scores in layers for score in scores]
        return pd.DataFrame(rows, columns=SIMILARITY.names[1:]).dropna(ignore_index=True)


class SecondModel(Stage):
    """Every layer of each snapshot against every layer of one other model."""

    name = "comparison"
    gives = (SIMILARITY,)
    every_snapshot, remembers = True, False

    def __init__(self, other: LanguageModel) -> None:
        self._other = other
        self._compare: ModelComparison | None = None

    def prepare(self, job: Job) -> None:
        documents = self._other.codec.readable(job.material.documents_for(self._other), "the text")
        plan, other = job.plan, self._other
        settings = plan.settings_of(SuiteSettings), plan.settings_of(SimilaritySettings)
        with plan.watch("similarity"):
            self._compare = ModelComparison(other, job.model, documents, plan.seed, *settings)

    def run(self, job: Job) -> StageTables:
        with job.plan.watch("similarity"):
            return {self.gives[0]: self._compare(job.model)} if self._compare else {}


class SelfSimilarity(SecondModel):
    """Each snapshot against the last. Nobody asks for it, so a short text only gets a warning."""

    name = "selfsimilarity"
    gives = (SELF_SIMILARITY,)

    def prepare(self, job: Job) -> None:
        try:
            super().prepare(job)
        except DataError as error:
            warn(f"The snapshots were not compared with the last: {error}")


def stages(job: Job) -> Iterator[Stage]:
    if other := job.material.second_model:
        yield SecondModel(other)
    if job.steps and job.material.has_text:
        yield SelfSimilarity(job.model)
