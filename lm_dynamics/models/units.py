"""What counts as a unit of a site, and how units are held at chosen values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn


class Site(NamedTuple):
    """A place that holds units, such as (1, "cell") or (0, "forget"). The embedding is layer -1."""

    layer: int
    name: str


EMBEDDING = Site(-1, "embedding")
HEAD = "head"  # the name of the sites whose units are attention or state-space heads


@dataclass(frozen=True)
class UnitSpace:
    """A site's activations as `count` units, each a slice of `size` dimensions, such as a head's.

    A unit has `size` coordinates. Those of all units lie side by side on one axis.
    """

    site: Site
    count: int
    size: int = 1

    def coordinates(self, x: Tensor) -> Tensor:
        """(..., the site's width) -> (..., coordinates)."""
        return x

    def moved(self, x: Tensor, values: Tensor, share: Tensor) -> Tensor:
        """`x`, with each coordinate moved that `share` of the way to its value."""
        return torch.lerp(x, values, share)

    def by_unit(self, coordinates: Tensor) -> Tensor:
        """(..., units): each unit's one coordinate, or the length of its slice."""
        if self.size == 1:
            return coordinates
        return coordinates.unflatten(-1, (self.count, self.size)).norm(dim=-1)

    def by_coordinate(self, units: Tensor) -> Tensor:
        """(..., units) -> (..., coordinates)."""
        return units if self.size == 1 else units.repeat_interleave(self.size, -1)


class Directions(UnitSpace):
    """A unit is the activations' product with one of the independent `vectors`: (units, width).

    They need not be orthogonal. Moving one's coordinate changes no other's, nor anything that is
    orthogonal to them all. Directions that are a few of a larger set bring their `writes`: what is
    added to the activations to raise each one's coordinate by 1.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, site: Site, vectors: Tensor, writes: Tensor | None = None) -> None:
        super().__init__(site, len(vectors))
        if writes is None:
            exact = vectors.cpu().double()
            if torch.linalg.matrix_rank(nn.functional.normalize(exact), rtol=1e-6) < len(exact):
                raise ValueError("the directions are not independent, so none can be held alone")
            writes = torch.linalg.pinv(exact).T.float()
        self.vectors, self.writes = vectors, writes

    def coordinates(self, x: Tensor) -> Tensor:
        return x @ self.vectors.T.to(x)

    def moved(self, x: Tensor, values: Tensor, share: Tensor) -> Tensor:
        return x + ((values - self.coordinates(x)) * share) @ self.writes.to(x)


Units = Mapping[UnitSpace, Iterable[int]]


@dataclass(frozen=True)
class Intervention:
    """Some units of one space are held at chosen values, in several variants of a network at once.

    In `Network.score` each row is a variant, and its *places* are its positions. In `read_tree`
    every variant reads the whole tree, and the places are the nodes.
    """

    space: UnitSpace
    units: Tensor
    """(variants, units), on the CPU: 1 for a held unit and 0 for a free one. Gradients reach it,
    so one backward pass estimates the effect of holding each."""
    values: Tensor
    """(coordinates,) to hold them at zero or a mean, or (places, coordinates) for a donor's."""
    start: int = 0
    """How many tokens of a row are read before any unit is held."""
    where: Tensor | None = None
    """(variants, places): whether they are held there. By default they are everywhere."""

    def __post_init__(self) -> None:
        if self.space.site.layer < 0:
            raise ValueError("the embedding's units cannot be held")

    @property
    def is_uniform(self) -> bool:
        """Whether it does the same at every place."""
        return self.values.ndim == 1 and not self.start and self.where is None

    def of(self, variants: Tensor) -> Self:
        """Those variants, on their device."""
        device = variants.device
        where = None if self.where is None else self.where.to(device)[variants]
        units = self.units.to(device).index_select(0, variants)
        return replace(self, units=units, values=self.values.to(device), where=where)

    def applied(self, x: Tensor, positions: Tensor, nodes: Tensor | None = None) -> Tensor:
        """x: (variants, n, width). `positions` and a tree's `nodes`: (n,) or (variants, n)."""
        share = self.space.by_coordinate(self.units).unsqueeze(1)
        places = positions if nodes is None else nodes
        if self.start:
            share = share * (positions >= self.start)[..., None]
        if self.where is not None:
            share = share * self.where.gather(1, places.expand(len(share), -1))[..., None]
        values = self.values if self.values.ndim == 1 else self.values[places]
        return self.space.moved(x, values, share)


Interventions = Sequence[Intervention]
Holding = Callable[[Sequence[Units]], Interventions]
"""`holding`, with its other arguments chosen."""


def holding(
    variants: Sequence[Units], values: Mapping[UnitSpace, Tensor] | None = None, start: int = 0
) -> Interventions:
    """One for each space that a variant names. Units are held at their `values`, or else at 0."""
    interventions = []
    for space in dict.fromkeys(space for units in variants for space in units):
        mask = torch.zeros(len(variants), space.count)
        for number, units in enumerate(variants):
            mask[number, list(units.get(space, ()))] = 1
        held_at = values[space] if values else torch.zeros(space.count * space.size)
        interventions.append(Intervention(space, mask, held_at, start))
    return interventions
