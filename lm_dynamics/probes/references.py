"""Comparing every layer of a changing model with views of the probe set that stay fixed."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from lm_dynamics.errors import warn
from lm_dynamics.measures.covariance import Directions, RunningCovariance, covariance
from lm_dynamics.measures.devices import float64_device
from lm_dynamics.measures.similarity import ViewPair
from lm_dynamics.models.protocol import Network
from lm_dynamics.probes.passages import WORDS_PER_UNIT
from lm_dynamics.probes.probe_set import ProbeSet
from lm_dynamics.probes.settings import ProbeSettings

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
