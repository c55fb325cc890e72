"""How similar each layer is to a tagger's hidden layer, or to the layers of another model."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lm_dynamics.errors import DataError, warn
from lm_dynamics.measures.covariance import (
    Directions,
    RunningCovariance,
    covariance,
    float64_device,
)
from lm_dynamics.measures.similarity import ViewPair
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.protocol import Network
from lm_dynamics.probes.probe_set import (
    WORDS_PER_UNIT,
    ProbeSet,
    choose_probe_passages,
    cut_passages,
    shuffled,
)
from lm_dynamics.probes.settings import ProbeSettings
from lm_dynamics.probes.tagger import Tagger
from lm_dynamics.store.metrics import Row
from lm_dynamics.store.outputs import SIMILARITY
from lm_dynamics.text.documents import Document

Name = TypeVar("Name", bound=Hashable)
_FEW_WORDS_PER_UNIT = 20


@dataclass(frozen=True)
class LayerSimilarity(Generic[Name]):
    layer: int
    directions: Directions
    pairs: dict[Name, ViewPair]


class References(Generic[Name]):
    """Named (samples, units) views, decomposed once however many models they meet."""

    def __init__(self, views: Mapping[Name, Tensor]) -> None:
        self.directions = {name: Directions.of(covariance(y, y)) for name, y in views.items()}
        self._widths = [y.shape[1] for y in views.values()]
        self._joined = torch.cat(list(views.values()), dim=1)  # one product then serves them all

    def compare(self, batches: Iterable[dict[int, Tensor]]) -> Iterator[LayerSimilarity[Name]]:
        """`batches` holds a model's outputs for the same samples, in order, by layer."""
        own: defaultdict[int, RunningCovariance] = defaultdict(RunningCovariance)
        cross: defaultdict[int, RunningCovariance] = defaultdict(RunningCovariance)
        seen = 0
        for batch in batches:
            first = next(iter(batch.values()))
            y = self._joined[seen : seen + len(first)].to(float64_device(first.device))
            seen += len(first)
            for layer, x in batch.items():
                own[layer].update(x, x)
                cross[layer].update(x, y)
        for layer, sums in own.items():
            directions = Directions.of(sums.compute())
            blocks = cross[layer].compute().split(self._widths, dim=1)
            pairs = {
                name: ViewPair(directions, other, block, seen)
                for (name, other), block in zip(self.directions.items(), blocks, strict=True)
            }
            yield LayerSimilarity(layer, directions, pairs)


def scores(pair: ViewPair, settings: ProbeSettings) -> dict[str, float]:
    return {
        "svcca": pair.svcca(settings.variance),
        "fixed_rank_cca": pair.fixed_rank_cca(settings.rank),
        "pwcca": pair.pwcca(),
        "cka": pair.cka(),
    }


def misaligned(view: Tensor, probe_set: ProbeSet) -> Tensor:
    """The view with each passage's rows moved on to the next, which is a random one.

    Passages of full length keep their words' positions, so what two views share only by counting
    from the same zero state is part of this control.
    """
    return view.roll(max(map(len, probe_set.passages)) - probe_set.warmup, dims=0)


def widest_view(network: Network) -> int:
    return max(network.sites[site] for site in network.outputs)


def shortage(probe_set: ProbeSet, units: int, other_units: int) -> str | None:
    """Why views so wide cannot be compared on this probe set, if so. Warns if they barely can."""
    samples, widest = len(probe_set.words), max(units, other_units)
    # Misalignment needs the longest passage to have as many words again to be paired with.
    longest = max(map(len, probe_set.passages), default=0) - probe_set.warmup
    needed = 2 * max(units + other_units, longest)
    if samples < needed:
        return (
            f"the probe set has {samples:,} words, and comparing {units} units with {other_units} "
            f"takes at least {needed:,} ({WORDS_PER_UNIT * widest:,} would be good)."
        )
    if samples < _FEW_WORDS_PER_UNIT * widest:
        warn(
            f"The probe set has {samples:,} words, only {samples / widest:.0f} for each unit, so "
            "chance inflates the similarities: read them beside the misaligned control. "
            f"More held-out text would mend it ({WORDS_PER_UNIT} words a unit is good)."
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
        self._references, self._settings = References(views), settings

    def __call__(self, model: LanguageModel, probe_set: ProbeSet, /) -> Iterator[Row]:
        for found in self._references.compare(probe_set.batches(model)):
            kept = found.directions.holding(self._settings.variance)
            yield Row("svcca_directions", kept, found.layer)
            for (group, control), pair in found.pairs.items():
                for metric, value in scores(pair, self._settings).items():
                    yield Row(metric, value, found.layer, group, control)

    def tagger_directions(self, group: str) -> int:
        """How many directions of this tagger SVCCA keeps."""
        return self._references.directions[group, ""].holding(self._settings.variance)


class ModelComparison:
    """Call it with each snapshot of `network`. `other` reads the text and is decomposed once.

    Samples are words, so the two models' vocabularies, tokenisers and levels may all differ.
    """

    def __init__(
        self,
        other: LanguageModel,
        network: Network,
        documents: Sequence[Document],
        seed: int,
        settings: ProbeSettings,
    ) -> None:
        widths = widest_view(network), widest_view(other.network)
        passages = [p for document in documents for p in cut_passages(document, settings)]
        passages = shuffled(passages, np.random.default_rng(seed))
        probe_set = ProbeSet(
            choose_probe_passages(passages, max(widths), settings), settings.warmup
        )
        if reason := shortage(probe_set, *widths):
            raise DataError(
                f"the models cannot be compared: {reason}\nGive a longer text: text=PATH"
            )
        views = {}
        for layer, states in probe_set.states(other).items():
            views[layer, ""], views[layer, "misaligned"] = states, misaligned(states, probe_set)
        self._probe_set, self._references, self._settings = probe_set, References(views), settings

    def __call__(self, model: LanguageModel) -> pd.DataFrame:
        """A row for each `layer` of `model`, `other_layer`, metric and control."""
        rows = [
            (found.layer, other_layer, metric, control, value)
            for found in self._references.compare(self._probe_set.batches(model))
            for (other_layer, control), pair in found.pairs.items()
            for metric, value in scores(pair, self._settings).items()
        ]
        return pd.DataFrame(rows, columns=SIMILARITY.names[1:]).dropna(ignore_index=True)
