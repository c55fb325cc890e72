"""How similar each layer is to a tagger's hidden layer, or to the layers of another model."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lm_dynamics.analyses.similarity.settings import SimilaritySettings
from lm_dynamics.analyses.similarity.tables import CONTROLS, DIRECTIONS, SIMILARITY
from lm_dynamics.core.errors import DataError, warn
from lm_dynamics.core.metrics import Row
from lm_dynamics.measures.covariance import PrincipalAxes, RunningCovariance
from lm_dynamics.measures.similarity import ViewPair
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.protocol import Network
from lm_dynamics.pipeline.probes.probe_set import (
    ROWS,
    WORDS_PER_UNIT,
    ProbeSet,
    choose_probe_passages,
    cut_passages,
    fit_to_context,
    output_widths,
    shuffled,
    widest_view,
)
from lm_dynamics.pipeline.probes.settings import SuiteSettings
from lm_dynamics.pipeline.probes.shared import Probing, Watcher
from lm_dynamics.pipeline.probes.summary import TaggerScores
from lm_dynamics.pipeline.probes.tagger import Tagger
from lm_dynamics.pipeline.probes.tagger_tasks import MORE_TEXT, Skipped
from lm_dynamics.text.documents import Document

Name = TypeVar("Name", bound=Hashable)
Views = Mapping[Name, Tensor]
"""Some samples of each view, as (samples, units)."""
Source = TypeVar("Source", bound=Hashable)
"""A tagger's name, or another model's layer. A view is named by its source and its control."""

_MOSTLY_UNKNOWN = 0.5
_FEW_WORDS_PER_UNIT = 20
_TAGGED_PASSAGES = 128  # read by the taggers at once
_MOST_SUMS = 2**26  # float64 numbers; if a comparison needs more, it reads the text several times
# A model with positions has many layers and large weights, so these limit it further.
_FEW_SUMS, _WEIGHTS_PER_SUM = 2**23, 12  # see `_most_sums`
_MOST_HELD = 2**22  # values of the fixed views; more are computed again for each snapshot
_MOST_PAIRED_UNITS = 4096  # with more in all, a snapshot's layers are compared only with themselves


class LayerSimilarity(NamedTuple, Generic[Source]):
    layer: int
    directions: PrincipalAxes
    scores: dict[tuple[Source, str], dict[str, float]]  # by view and by metric


class References(Generic[Source]):
    """Views of the probe set that stay fixed, and so are decomposed once for all snapshots.

    `read` gives every sample of some sources' views, in order, in batches of any size. Each source
    gets a further view, `misaligned`, in which each passage's rows are moved on to the next
    passage, which is a random one. Words of full-length passages keep their positions, so this
    control includes whatever two views share only because both depend on the position.
    """

    def __init__(
        self,
        read: Callable[[Container[Source]], Iterable[Views[tuple[Source, str]]]],
        sources: Sequence[Source],
        probe_set: ProbeSet,
        settings: SimilaritySettings,
        is_held: bool,
    ) -> None:
        held = list(read(sources)) if is_held else []
        self._read = (lambda _: held) if is_held else read
        self._probe_set, self._settings = probe_set, settings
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

    def compare(
        self,
        model: LanguageModel,
        most_sums: int,
        same_layers_only: bool = False,
        watchers: Sequence[Watcher] = (),
    ) -> Iterator[LayerSimilarity[Source]]:
        """Score each layer against the views. Only sums are kept, for as many layers as fit."""
        names: dict[int, tuple[tuple[Source, str], ...]] = {}
        sums = 0
        for layer, width in output_widths(model.network).items():
            some = tuple(n for n in self.directions if n[0] == layer or not same_layers_only)
            size = width * (width + sum(self._widths(some)))
            if names and sums + size > most_sums:
                yield from self._compare(model, names, watchers)
                names, sums = {}, 0
            names[layer], sums = some, sums + size
        yield from self._compare(model, names, watchers)

    def _compare(
        self,
        model: LanguageModel,
        names: Mapping[int, tuple[tuple[Source, str], ...]],
        watchers: Sequence[Watcher],
    ) -> Iterator[LayerSimilarity[Source]]:
        sums = {layer: (RunningCovariance(), RunningCovariance()) for layer in names}
        views = self._views({source for some in names.values() for source, _ in some})
        for xs, ys in zip(_rebatched(self._probe_set.batches(model, names)), views, strict=True):
            # One product with the views side by side is faster than one with each.
            joined = {some: torch.cat([ys[n] for n in some], 1) for some in set(names.values())}
            for layer, (within, cross) in sums.items():
                for watch in watchers:
                    watch(layer, xs[layer], within)
                within.update(xs[layer], xs[layer])
                cross.update(xs[layer], joined[names[layer]])
        for layer, some in names.items():
            within, cross = sums.pop(layer)
            directions = PrincipalAxes.of(within.compute())
            blocks = cross.compute().split(self._widths(some), dim=1)
            scores = {
                name: self._scores(
                    ViewPair(directions, self.directions[name], block, within.samples)
                )
                for name, block in zip(some, blocks, strict=True)
            }
            yield LayerSimilarity(layer, directions, scores)

    def _views(self, sources: set[Source]) -> Iterator[Views[tuple[Source, str]]]:
        before = {source: self._last[source] for source in sources}
        for batch in _rebatched(self._read(sources)):
            views = dict(batch)
            for source in sources:
                moved, size = torch.cat([before[source], batch[source, ""]]), len(batch[source, ""])
                views[source, "misaligned"], before[source] = moved[:size], moved[size:]
            yield views

    def _widths(self, names: Iterable[tuple[Source, str]]) -> list[int]:
        return [len(self.directions[name].axes) for name in names]

    def _scores(self, pair: ViewPair) -> dict[str, float]:
        return {
            "svcca": pair.svcca(self._settings.variance),
            "fixed_rank_cca": pair.fixed_rank_cca(self._settings.rank),
            "pwcca": pair.pwcca(),
            "cka": pair.cka(),
        }


def _rebatched(batches: Iterable[Views[Name]]) -> Iterator[Views[Name]]:
    """The same samples, `ROWS` at a time, so that two sources can be read side by side."""
    parts: list[Views[Name]] = []
    room = ROWS
    for batch in batches:
        first, size = 0, len(next(iter(batch.values())))
        while first < size:
            taken = min(room, size - first)
            parts.append({name: x[first : first + taken] for name, x in batch.items()})
            first, room = first + taken, room - taken
            if not room:
                yield _joined(parts)
                parts, room = [], ROWS
    if parts:
        yield _joined(parts)


def _joined(parts: Sequence[Views[Name]]) -> Views[Name]:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _most_sums(network: Network) -> int:
    """A large model's sums take at most a sixth of the memory that its weights do."""
    if not network.has_positions:
        return _MOST_SUMS
    return max(
        _FEW_SUMS, sum(weight.numel() for weight in network.parameters()) // _WEIGHTS_PER_SUM
    )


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


class SimilarityProbe:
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

        def read(_: Container[str]) -> Iterator[Views[tuple[str, str]]]:
            for first in range(0, len(probe_set.passages), _TAGGED_PASSAGES):
                some = probe_set.passages[first : first + _TAGGED_PASSAGES]
                yield {name: each.states(some, probe_set.warmup) for name, each in readers.items()}

        is_held = _can_hold(network, sum(each.width for each in readers.values()), probe_set)
        self._references = References(read, groups, probe_set, settings, is_held)
        self._settings, self.watchers = settings, list[Watcher]()

    def __call__(self, model: LanguageModel, probe_set: ProbeSet, /) -> Iterator[Row]:
        layers = self._references.compare(model, _most_sums(model.network), watchers=self.watchers)
        for layer, directions, by_view in layers:
            yield Row(DIRECTIONS, directions.holding(self._settings.variance), layer)
            for (group, control), scores in by_view.items():
                for metric, value in scores.items():
                    yield Row(metric, value, layer, group, control)

    def tagger_directions(self, group: str) -> int:
        """How many directions of this tagger SVCCA keeps."""
        return self._references.directions[group, ""].holding(self._settings.variance)


def prepare(job: Probing) -> SimilarityProbe | None:
    if not (taggers := {key: each.tagger for key, each in job.taggers.items()}):
        return None
    probe_set, network = job.probe_set, job.model.network
    if reason := shortage(probe_set, widest_view(network), job.settings.tagger_width):
        raise Skipped(f"{reason} {'Raise probes.words.' if job.settings.words else MORE_TEXT}")
    probe = SimilarityProbe(taggers, probe_set, job.settings_of(SimilaritySettings), network)
    job.watchers = probe.watchers
    for name, about in job.summary.taggers.items():
        about.unknown_rate = taggers[name, ""].unknown_rate(probe_set.words)
        about.svcca_directions = probe.tagger_directions(name)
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


class ModelComparison:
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
        passages, settings = fit_to_context(
            shuffled(cut, np.random.default_rng(seed)), [model, other], settings, seed
        )
        chosen = choose_probe_passages(passages, max(widths), settings)
        self.probe_set = probe_set = ProbeSet(chosen, settings.warmup)
        if reason := shortage(probe_set, *widths):
            raise DataError(
                f"the models cannot be compared: {reason}\nGive a longer text: text=PATH"
            )

        def read(layers: Container[int]) -> Iterator[Views[tuple[int, str]]]:
            for batch in probe_set.batches(other, layers):
                yield {(layer, ""): y for layer, y in batch.items()}

        network, layers = other.network, output_widths(other.network)
        units = sum(layers.values())
        is_large = network.has_positions and units > _MOST_PAIRED_UNITS
        self._same_layers_only = is_large and network is model.network
        # Against all layers, each further reading would run the whole of the other model again.
        self._most_sums = _most_sums(network) if self._same_layers_only else _MOST_SUMS
        is_held = _can_hold(network, units, probe_set)
        self._references = References(read, list(layers), probe_set, measures, is_held)

    def __call__(self, model: LanguageModel) -> pd.DataFrame:
        """A row for each `layer` of `model`, `other_layer`, metric and control."""
        layers = self._references.compare(model, self._most_sums, self._same_layers_only)
        rows = [
            (layer, other_layer, metric, control, value)
            for layer, _, by_view in layers
            for (other_layer, control), scores in by_view.items()
            for metric, value in scores.items()
        ]
        return pd.DataFrame(rows, columns=SIMILARITY.names[1:]).dropna(ignore_index=True)
