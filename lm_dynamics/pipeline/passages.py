"""Passages of running text, and each unit's mean and deviation on them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import ceil
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.core.errors import DataError
from lm_dynamics.measures.covariance import float64_device
from lm_dynamics.models.cores import workers
from lm_dynamics.models.protocol import Ids, Network
from lm_dynamics.models.units import HEAD, Holding, Site, UnitSpace, holding
from lm_dynamics.pipeline.plan import Plan
from lm_dynamics.text.codec import Codec, EncodedText
from lm_dynamics.text.documents import Document

Passages = NDArray[np.int64]  # (passages, time)

_SAMPLE_PASSAGE = 1000
_FEWEST_PASSAGES = 10  # a short text gives shorter passages, so as to give this many
_SHORTEST_PASSAGE = 50
ROUNDING = 1e-6  # what float32 leaves uncertain, as a share of a value
_FAINTEST = 1e-4  # the least deviation of a live unit, in a layer whose values reach 1


class Activity(NamedTuple):
    """Of the units of one space. The tensors are float64."""

    mean: Tensor  # (coordinates,)
    deviation: Tensor  # (units,): the root mean square of the distance from the mean
    dead: NDArray[np.bool_]  # (units,)


def measure_activity(
    network: Network, passages: Passages, warmup: Ids, spaces: Sequence[UnitSpace]
) -> dict[UnitSpace, Activity]:
    """A unit is dead if it hardly varies in the second half of the passages.

    In the first half, even a unit that reads nothing may still be settling from its first state.
    """
    device, (count, length) = float64_device(network.device), passages.shape
    spaces = list(dict.fromkeys(spaces))

    def summed(rows: Passages) -> dict[UnitSpace, Tensor]:
        """(power, whole or second half, coordinates)."""
        sums = {
            space: torch.zeros(2, 2, space.count * space.size, dtype=torch.float64, device=device)
            for space in spaces
        }
        for chunk in network.activations(rows, [space.site for space in spaces], prefix=warmup):
            parts = torch.stack([chunk.positions >= 0, chunk.positions >= length // 2])
            parts = parts.to(device).double()
            for space in spaces:
                values = space.coordinates(chunk.values[space.site].to(device).double())
                sums[space] += torch.stack([parts @ values, parts @ values.square()])
        return sums

    shares = np.array_split(passages, min(count, workers(network.device)))
    parts = network.side_by_side(summed, shares)
    sums = {space: torch.stack([part[space] for part in parts]).sum(0) for space in spaces}
    tokens = count * torch.tensor([[length], [length - length // 2]], device=device)
    return {space: _activity(space, *(total / tokens)) for space, total in sums.items()}


def _activity(space: UnitSpace, means: Tensor, squares: Tensor) -> Activity:
    whole, settled = space.by_unit((squares - means**2).clamp(min=0).sqrt())
    largest, level = space.by_unit(squares[1].sqrt()).max(), space.by_unit(means[1]).abs()
    floor = _FAINTEST * largest.clamp(max=1) + ROUNDING * level
    return Activity(means[0], whole, (settled <= floor).cpu().numpy())


def gate_of(network: Network, space: UnitSpace) -> UnitSpace | None:
    """A recurrent unit has a gate, and so has a state-space head. A block's dimension has none."""
    site = Site(space.site.layer, network.memory_gate or "")
    is_gated = network.is_recurrent or space.site.name == HEAD
    if not (is_gated and site in network.sites and space == network.space(space.site)):
        return None
    return gate if (gate := network.space(site)).count == space.count else None


def spaces_named(network: Network, name: str) -> list[UnitSpace]:
    """The units of each layer's site of that name, from the bottom up. A layer may have none."""
    return [network.space(site) for site in sorted(network.sites) if site.name == name]


@dataclass(frozen=True)
class Text:
    """The sentences of a text that a model can read, and their ids."""

    documents: Sequence[Document]
    encoded: EncodedText
    plan: Plan
    start: NDArray[np.int64]  # the model's start token, if it has one
    lead: "Text | None" = None  # another text, whose warm-up this one is read after
    _activities: WeakKeyDictionary[Network, dict[UnitSpace, Activity]] = field(
        default_factory=WeakKeyDictionary, init=False, repr=False, compare=False
    )

    @classmethod
    def of(cls, documents: Sequence[Document], name: str, codec: Codec, plan: Plan) -> Self:
        documents = codec.readable(documents, name)
        encoded = codec.encode(documents)
        if len(encoded.ids) < 2:
            raise DataError(f"{name} has fewer than two tokens.\nUse a longer text.")
        return cls(documents, encoded, plan, codec.start)

    @cached_property
    def warmup(self) -> NDArray[np.int64]:
        """What is read before every trial and passage. It ends a sentence, as they start one."""
        if self.lead is not None:
            return self.lead.warmup
        ids, offsets = self.encoded.ids, self.encoded.sentence_offsets
        length = min(self.plan.warmup, len(ids))
        end = self.plan.rng("warmup").choice(offsets[offsets >= length])
        return np.concatenate([self.start, ids[end - length : end]])

    @cached_property
    def sample(self) -> Passages:
        """The passages that give each unit's mean and deviation."""
        wanted = self.plan.settings.normalisation_tokens
        count = ceil(wanted / min(_SAMPLE_PASSAGE, self.plan.longest_row or wanted))
        return self.passages(count, wanted // count, "normalisation")

    def activity(self, network: Network, spaces: Sequence[UnitSpace]) -> dict[UnitSpace, Activity]:
        """Of these spaces on the `sample`. Each is measured once for a network, for all stages."""
        measured = self._activities.setdefault(network, {})
        if any(space not in measured for space in spaces):
            # Stages ask for the mapped and the ablated sites in turn, and one reading serves all.
            mapped = [site for site in network.sites if site.name in (self.plan.state, HEAD)]
            usual = [*map(network.space, [*mapped, *map(network.ablated_site, mapped)])]
            usual += filter(None, [gate_of(network, space) for space in usual])
            missing = [space for space in (*spaces, *usual) if space not in measured]
            measured |= measure_activity(network, self.sample, self.warmup, missing)
        return {space: measured[space] for space in spaces}

    def gate_timescales(self, network: Network, spaces: Sequence[UnitSpace]) -> NDArray[np.float64]:
        """Mahto et al.'s -1 / ln(mean gate), for each unit of the spaces. NaN without a gate."""
        gates = {space: gate for space in spaces if (gate := gate_of(network, space))}
        activity = self.activity(network, [*spaces, *gates.values()])
        means = [
            activity[gates[s]].mean.cpu() if s in gates else torch.full([s.count], torch.nan)
            for s in spaces
        ]
        timescales = -1 / torch.cat(means).double().log()
        return torch.where(timescales.isfinite(), timescales, torch.nan).numpy()

    def holding(self, network: Network, spaces: Sequence[UnitSpace], at: str) -> Holding:
        """What holds units of these spaces at `zero`, or at their `mean` on the sample."""
        activity = self.activity(network, spaces) if at == "mean" else {}
        return partial(holding, values={s: each.mean.float() for s, each in activity.items()})

    def dead(self, network: Network, site: Site) -> NDArray[np.bool_]:
        """Whether each unit of `site` is constant on this text. No null may count such a unit."""
        space = network.space(site)
        return self.activity(network, [space])[space].dead

    def passages(self, count: int, length: int, purpose: str) -> Passages:
        """Up to `count` passages in random order. Each starts a sentence, and none overlap."""
        length = min(length, len(self.encoded.ids), self.plan.longest_row or length)
        starts = self._starts(length)
        while len(starts) < min(count, _FEWEST_PASSAGES) and length // 2 >= _SHORTEST_PASSAGE:
            length //= 2
            starts = self._starts(length)
        chosen = self.plan.rng(purpose).permutation(starts)[:count]
        return self.encoded.ids[chosen[:, None] + np.arange(length)]

    def _starts(self, length: int) -> list[int]:
        starts: list[int] = []
        for start in self.encoded.sentence_offsets.tolist():
            if (starts[-1] + length if starts else 0) <= start <= len(self.encoded.ids) - length:
                starts.append(start)
        return starts
