"""How similar each layer is to a tagger's hidden layer, or to the layers of another model."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lm_dynamics.errors import DataError, warn
from lm_dynamics.measures.covariance import (
    Directions,
    RunningCovariance,
    covariance,
)
from lm_dynamics.measures.similarity import ViewPair
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.protocol import Network
from lm_dynamics.probes.probe_set import (
    WORDS_PER_UNIT,
    ProbeSet,
    choose_probe_passages,
    cut_passages,
    fit_to_context,
    output_widths,
    shuffled,
)
from lm_dynamics.probes.settings import ProbeSettings
from lm_dynamics.probes.tagger import Tagger
from lm_dynamics.store.metrics import Row
from lm_dynamics.store.outputs import SIMILARITY
from lm_dynamics.text.documents import Document

Name = TypeVar("Name", bound=Hashable)
Views = Mapping[Name, Tensor]
"""Some samples of each view, as (samples, units)."""

_FEW_WORDS_PER_UNIT = 20
_ROWS = 1024  # samples that are added to the sums at once
_MOST_SUMS = 2**26  # float64 numbers; if a comparison needs more, it reads the text several times
# These two limit a model with positions, which has many layers.
_MOST_HELD = 2**25  # activations; a model with more reads the text again for each snapshot
_FEW_SUMS = 2**25  # with more than this, a snapshot's layers are compared only with themselves


class LayerSimilarity(NamedTuple, Generic[Name]):
    layer: int
    directions: Directions
    scores: dict[Name, dict[str, float]]  # by view and by metric


@dataclass(frozen=True)
class References(Generic[Name]):
    """Views of the probe set that stay fixed, and so are decomposed once for all snapshots."""

    directions: dict[Name, Directions]
    read: Callable[[], Iterable[Views[Name]]]  # every sample, in order, in batches of any size
    settings: ProbeSettings

    def compare(
        self,
        model: LanguageModel,
        probe_set: ProbeSet,
        wanted: Callable[[int, Name], bool] = lambda layer, name: True,
    ) -> Iterator[LayerSimilarity[Name]]:
        """Score each layer against the `wanted` views. Only sums are kept, never activations."""
        names: dict[int, tuple[Name, ...]] = {}
        sums = 0
        for layer, width in output_widths(model.network).items():
            own = tuple(name for name in self.directions if wanted(layer, name))
            size = width * sum(self._widths(own))
            if names and sums + size > _MOST_SUMS:
                yield from self._compare(probe_set.batches(model), names)
                names, sums = {}, 0
            names[layer], sums = own, sums + size
        yield from self._compare(probe_set.batches(model), names)

    def _compare(
        self, batches: Iterable[Views[int]], names: Mapping[int, tuple[Name, ...]]
    ) -> Iterator[LayerSimilarity[Name]]:
        sums = {layer: (RunningCovariance(), RunningCovariance()) for layer in names}
        for xs, ys in zip(_rebatched(batches), _rebatched(self.read()), strict=True):
            # One product with the views side by side is faster than one with each.
            joined = {some: torch.cat([ys[n] for n in some], 1) for some in set(names.values())}
            for layer, (own, cross) in sums.items():
                own.update(xs[layer], xs[layer])
                cross.update(xs[layer], joined[names[layer]])
        for layer, some in names.items():
            own, cross = sums.pop(layer)
            directions = Directions.of(own.compute())
            blocks = cross.compute().split(self._widths(some), dim=1)
            scores = {
                name: self._scores(ViewPair(directions, self.directions[name], block, own.samples))
                for name, block in zip(some, blocks, strict=True)
            }
            yield LayerSimilarity(layer, directions, scores)

    def _widths(self, names: Iterable[Name]) -> list[int]:
        return [len(self.directions[name].axes) for name in names]

    def _scores(self, pair: ViewPair) -> dict[str, float]:
        return {
            "svcca": pair.svcca(self.settings.variance),
            "fixed_rank_cca": pair.fixed_rank_cca(self.settings.rank),
            "pwcca": pair.pwcca(),
            "cka": pair.cka(),
        }


def _rebatched(batches: Iterable[Views[Name]]) -> Iterator[Views[Name]]:
    """The same samples, `_ROWS` at a time, so that two sources can be read side by side."""
    parts: list[Views[Name]] = []
    room = _ROWS
    for batch in batches:
        first, size = 0, len(next(iter(batch.values())))
        while first < size:
            taken = min(room, size - first)
            parts.append({name: x[first : first + taken] for name, x in batch.items()})
            first, room = first + taken, room - taken
            if not room:
                yield _joined(parts)
                parts, room = [], _ROWS
    if parts:
        yield _joined(parts)


def _joined(parts: Sequence[Views[Name]]) -> Views[Name]:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def misaligned(view: Tensor, probe_set: ProbeSet) -> Tensor:
    """The view with each passage's rows moved on to the next passage, which is a random one.

    Words of full-length passages keep their positions. So this control includes whatever two
    views share only because both depend on the distance from the passage's start.
    """
    return view.roll(_most_samples(probe_set), dims=0)


def _most_samples(probe_set: ProbeSet) -> int:
    """Of any one passage."""
    return max(map(len, probe_set.passages), default=0) - probe_set.warmup


def widest_view(network: Network) -> int:
    return max(output_widths(network).values())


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
        settings: ProbeSettings,
    ) -> None:
        views, text = {}, (probe_set.passages, probe_set.warmup)
        for (group, control), tagger in taggers.items():
            views[group, control] = tagger.states(*text)
            if not control:
                views[group, "untrained"] = tagger.untrained().states(*text)
                views[group, "misaligned"] = misaligned(views[group, ""], probe_set)
        directions = {name: Directions.of(covariance(y, y)) for name, y in views.items()}
        self._references = References(directions, lambda: [views], settings)
        self._settings = settings

    def __call__(self, model: LanguageModel, probe_set: ProbeSet, /) -> Iterator[Row]:
        for found in self._references.compare(model, probe_set):
            kept = found.directions.holding(self._settings.variance)
            yield Row("svcca_directions", kept, found.layer)
            for (group, control), scores in found.scores.items():
                for metric, value in scores.items():
                    yield Row(metric, value, found.layer, group, control)

    def tagger_directions(self, group: str) -> int:
        """How many directions of this tagger SVCCA keeps."""
        return self._references.directions[group, ""].holding(self._settings.variance)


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
        settings: ProbeSettings,
    ) -> None:
        widths = widest_view(model.network), widest_view(other.network)
        cut = [p for document in documents for p in cut_passages(document, settings)]
        passages, settings = fit_to_context(
            shuffled(cut, np.random.default_rng(seed)), [model, other], settings, seed
        )
        chosen = choose_probe_passages(passages, max(widths), settings)
        self._other, self._probe_set = other, ProbeSet(chosen, settings.warmup)
        if reason := shortage(self._probe_set, *widths):
            raise DataError(
                f"the models cannot be compared: {reason}\nGive a longer text: text=PATH"
            )
        units, is_limited = sum(output_widths(other.network).values()), other.network.has_positions
        is_itself = other.network is model.network
        self._same_layers_only = is_limited and is_itself and 2 * units**2 > _FEW_SUMS
        is_held = not is_limited or units * len(self._probe_set.words) <= _MOST_HELD
        self._held = list(self._probe_set.batches(other)) if is_held else []
        self._references = References(self._decompose(), self._views, settings)

    def __call__(self, model: LanguageModel) -> pd.DataFrame:
        """A row for each `layer` of `model`, `other_layer`, metric and control."""

        def wanted(layer: int, view: tuple[int, str]) -> bool:
            return view[0] == layer or not self._same_layers_only

        rows = [
            (found.layer, other_layer, metric, control, value)
            for found in self._references.compare(model, self._probe_set, wanted)
            for (other_layer, control), scores in found.scores.items()
            for metric, value in scores.items()
        ]
        return pd.DataFrame(rows, columns=SIMILARITY.names[1:]).dropna(ignore_index=True)

    def _states(self) -> Iterator[Views[int]]:
        return _rebatched(self._held or self._probe_set.batches(self._other))

    def _decompose(self) -> dict[tuple[int, str], Directions]:
        """It also keeps the last samples, with which the misaligned views begin."""
        sums: defaultdict[int, RunningCovariance] = defaultdict(RunningCovariance)
        self._last: dict[int, Tensor] = {}
        shift = _most_samples(self._probe_set)
        for batch in self._states():
            for layer, y in batch.items():
                sums[layer].update(y, y)
                self._last[layer] = torch.cat([self._last.get(layer, y[:0]), y])[-shift:].clone()
        found = {layer: Directions.of(each.compute()) for layer, each in sums.items()}
        return {(layer, c): found[layer] for layer in found for c in ("", "misaligned")}

    def _views(self) -> Iterator[Views[tuple[int, str]]]:
        """The other model's states, and what `misaligned` would make of them, a batch at a time."""
        before = dict(self._last)
        for batch in self._states():
            views = {}
            for layer, y in batch.items():
                moved = torch.cat([before[layer], y])
                views[layer, ""], views[layer, "misaligned"] = y, moved[: len(y)]
                before[layer] = moved[len(y) :]
            yield views
