"""Which units project strongly to which, read from the hidden-to-gate weights of each layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from lm_dynamics.analyses.connectivity.settings import ConnectivitySettings
from lm_dynamics.analyses.connectivity.tables import (
    CONNECTIONS,
    EDGES,
    PROFILE,
    PROJECTIONS,
    StrongCount,
)
from lm_dynamics.core.schema import Table
from lm_dynamics.measures import connectivity
from lm_dynamics.measures.connectivity import Integers, Mask, Weights, chance_count
from lm_dynamics.models.protocol import Network
from lm_dynamics.pipeline.plan import Plan

THRESHOLDS = (3, 4, 5)
_UNITS_PER_PROJECTION = 4
_LISTED = 5  # connections of each unit, each way


@dataclass(frozen=True)
class Wiring:
    """One layer's connections at one threshold. Weights to and from dead units are taken as 0."""

    layer: int
    gates: tuple[str, ...]
    weights: Weights  # (gates, target, source)
    scores: Weights  # the same as z-scores
    z: float
    live: Mask  # (units,)
    factors: tuple[Weights, ...] = ()  # if the weights are a product of two

    def shuffled_cores(self, shuffles: int, rng: np.random.Generator) -> list[int]:
        among, factors = np.outer(self.live, self.sources), self.factors
        return connectivity.shuffled_cores(self.weights, self.pairs, shuffles, rng, among, factors)

    @cached_property
    def sources(self) -> Mask:
        """The units that have any weight to project with."""
        return np.asarray(self.weights.any((0, 1)))

    @cached_property
    def strong(self) -> Mask:
        return np.abs(self.scores) > self.z

    @cached_property
    def pairs(self) -> int:
        return connectivity.distinct_pairs(self.strong)

    @cached_property
    def edges(self) -> Integers:
        return connectivity.largest_edges(self.weights, self.pairs)

    @property
    def outgoing(self) -> Weights:
        """(source, gates * target)."""
        return self.weights.reshape(-1, self.weights.shape[2]).T

    def counts(self, z: float) -> Integers:
        return (np.abs(self.scores) > z).sum((0, 1))

    def most_projecting(self) -> int | None:
        return int(self.counts(self.z).argmax()) if self.strong.any() else None

    def table(self, places: Sequence[Integers] | Integers) -> pd.DataFrame:
        """A row for each weight at `places`: its gate, target and source indices."""
        gate, target, source = places
        return pd.DataFrame(
            {
                "layer": np.full(len(gate), self.layer),
                "source": source,
                "target": target,
                "gate": np.array(self.gates)[gate],
                "weight": self.weights[gate, target, source],
                "z": self.scores[gate, target, source],
            }
        )


def wire(network: Network, layer: int, z: float, join_gates: bool, dead: Mask) -> Wiring:
    gates, live = network.gate_weights(layer), ~dead
    weights = torch.stack(list(gates.values())).detach().cpu().double().numpy()
    weights = np.where(np.outer(live, live), weights, 0.0)
    factors = tuple(factor.cpu().double().numpy() for factor in network.gate_factors(layer) or ())
    scores = np.zeros_like(weights)
    if live.any():
        scores[:, live] = connectivity.outgoing_z(weights[:, live], join_gates)
    return Wiring(layer, tuple(gates), weights, scores, z, live, factors)


def choose_z(network: Network, plan: Plan, dead: Mask) -> float:
    """The user's threshold, or the highest that leaves the studied layer enough to study."""
    if (settings := plan.settings_of(ConnectivitySettings)).z is not None:
        return settings.z
    wiring, width = wire(network, plan.layer, 0, settings.join_gates, dead), (~dead).sum()
    enough = [z for z in THRESHOLDS if wiring.counts(z).sum() * _UNITS_PER_PROJECTION >= width]
    return float(max(enough, default=min(THRESHOLDS)))


def unit_columns(wiring: Wiring) -> pd.DataFrame:
    """What one layer's weights add to units.csv."""
    outgoing = np.where(wiring.live[:, None], wiring.outgoing, np.nan)
    centre = wiring.outgoing.sum(0) / max(1, wiring.live.sum())
    return pd.DataFrame(
        {
            "strong_projections": wiring.counts(wiring.z),
            "core_number": connectivity.core_numbers(wiring.edges, len(outgoing)),
            **{f"strong_projections_z{z}": wiring.counts(z) for z in THRESHOLDS},
            "outgoing_norm": np.linalg.norm(outgoing, axis=1),
            "distance_from_centre": np.linalg.norm(outgoing - centre, axis=1),
        }
    )


def counts_against_chance(wiring: Wiring, join_gates: bool) -> list[StrongCount]:
    weights = wiring.weights[:, wiring.live][..., wiring.sources]
    return [
        StrongCount(z=z, count=wiring.counts(z).sum(), chance=chance_count(weights, z, join_gates))
        for z in sorted({*map(float, THRESHOLDS), wiring.z})
    ]


def connection_tables(
    wirings: Sequence[Wiring], layer: int, controllers: list[int]
) -> dict[Table, pd.DataFrame]:
    edges = pd.concat([w.table(w.edges) for w in wirings], ignore_index=True)
    among = edges[["source", "target"]].isin(controllers).all(axis=1)
    studied = wirings[layer]
    profile = np.zeros_like(studied.strong)
    if (unit := studied.most_projecting()) is not None:
        profile[:, :, unit] = studied.live
    return {
        PROJECTIONS: pd.concat([w.table(w.strong.nonzero()) for w in wirings], ignore_index=True),
        EDGES: edges.assign(in_core=among & (edges["layer"] == layer)),
        PROFILE: studied.table(profile.nonzero()),
        CONNECTIONS: pd.concat(map(_largest_connections, wirings), ignore_index=True),
    }


def _largest_connections(wiring: Wiring) -> pd.DataFrame:
    width = wiring.weights.shape[2]
    size = np.abs(wiring.weights) * (1 - np.eye(width))
    tables = []
    for direction, by_unit in {"out": size.swapaxes(1, 2), "in": size}.items():
        flat = by_unit.swapaxes(0, 1).reshape(width, -1)  # (unit, gate * other)
        largest = np.argsort(-flat, axis=1, kind="stable")[:, :_LISTED]
        unit, rank = np.take_along_axis(flat, largest, 1).nonzero()
        gate, other = np.divmod(largest[unit, rank], width)
        rows = wiring.table((gate, other, unit) if direction == "out" else (gate, unit, other))
        tables.append(rows.assign(unit=unit, direction=direction, other=other))
    columns = ["layer", "unit", "direction", "other", "gate", "weight", "z"]
    return pd.concat(tables).sort_values("unit", kind="stable")[columns]
