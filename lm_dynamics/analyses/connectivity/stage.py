"""Which units project strongly to which, and the controllers and integrators that beat chance."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from lm_dynamics.analyses.connectivity import tables
from lm_dynamics.analyses.connectivity.settings import ConnectivitySettings
from lm_dynamics.analyses.connectivity.tables import ConnectivitySummary, DistanceTest, StrongCount
from lm_dynamics.analyses.timescales.fits import correlations
from lm_dynamics.analyses.timescales.tables import CORRELATIONS, UNITS, MapSummary
from lm_dynamics.measures import connectivity
from lm_dynamics.measures.connectivity import Integers, Mask, Weights, chance_count, mds
from lm_dynamics.measures.statistics import ALPHA, correlate, rank_p
from lm_dynamics.models.protocol import Network
from lm_dynamics.models.units import Site
from lm_dynamics.pipeline.plan import Plan
from lm_dynamics.pipeline.stages import Job, Stage, StageTables

_THRESHOLDS = (3, 4, 5)
_UNITS_PER_PROJECTION = 4
_LISTED = 5  # connections of each unit, each way
_SHUFFLES = 99
_PERMUTATIONS = 9999
_CANDIDATES, _INTEGRATORS = 13, 10  # as many as Chien, Zhang & Honey looked at, and kept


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

    def most_projecting(self) -> list[int]:
        """The units that tie for the most strong projections, if there are any."""
        counts = self.counts(self.z)
        return np.flatnonzero(counts == max(counts.max(), 1)).tolist()

    def table(self, places: Sequence[Integers] | Integers) -> pd.DataFrame:
        """A row for each weight at `places`: its gate, target and source indices."""
        gate, target, source = places
        ends = {"source": source, "target": target, "gate": np.array(self.gates)[gate]}
        values = {"weight": self.weights[*places], "z": self.scores[*places]}
        return pd.DataFrame({"layer": self.layer, **ends, **values})


def wire(network: Network, layer: int, z: float, join_gates: bool, dead: Mask) -> Wiring:
    gates, live = network.gate_weights(layer), ~dead
    weights = torch.stack(list(gates.values())).detach().cpu().double().numpy()
    weights = np.where(np.outer(live, live), weights, 0.0)
    factors = tuple(factor.cpu().double().numpy() for factor in network.gate_factors(layer) or ())
    scores = np.zeros_like(weights)
    if live.any():
        scores[:, live] = connectivity.outgoing_z(weights[:, live], join_gates)
    return Wiring(layer, tuple(gates), weights, scores, z, live, factors)


class Connectivity(Stage):
    """Fills in the columns of units.csv on connections and roles, at the last snapshot's z."""

    needs = ("gate_weights", UNITS)
    gives = (UNITS, CORRELATIONS, *tables.TABLES)
    every_snapshot, remembers = True, False

    def prepare(self, job: Job) -> None:
        self._z = choose_z(job.model.network, job.plan, _dead(job, job.plan.layer))

    def run(self, job: Job) -> StageTables:
        plan, network, units = job.plan, job.model.network, job.tables[UNITS.file]
        studied, layers = units["layer"] == plan.layer, range(len(network.widths))
        join_gates = plan.settings_of(ConnectivitySettings).join_gates
        with job.timed("connectivity"):
            wirings = [wire(network, n, self._z, join_gates, _dead(job, n)) for n in layers]
            units = units.assign(**pd.concat(map(unit_columns, wirings), ignore_index=True))
            wiring = wirings[plan.layer]
            live = units[studied].set_index("unit")[wiring.live]
            about = summarise(wiring, live, plan)
        units.loc[studied & units["unit"].isin(about.controllers), "role"] = "controller"
        units.loc[studied & units["unit"].isin(about.integrators), "role"] = "integrator"
        results = {UNITS: units}
        if job.steps:
            results[tables.PROJECTIONS_OVER_TRAINING] = wiring.table(wiring.strong.nonzero())
        if job.is_last:
            with job.timed("mds"):
                points, about.mds_stress = mds(wiring.outgoing[wiring.live])
            units.loc[units.index[studied][wiring.live], ["map_x", "map_y"]] = points
            about.periphery_test = _distance_test(live, about.controllers, +1, plan)
            results.update(_connections(wirings, plan.layer, about.controllers))
            results[CORRELATIONS] = correlations(units)
            for lack in _missing_roles(about):
                job.note(f"Layer {plan.layer} has no {lack}.")
            job.record(MapSummary.of(job.summary).model_copy(update={"z": self._z}))
        job.record(about)
        return results


def _dead(job: Job, layer: int) -> Mask:
    """A gate reads a unit's output, so that is what must vary."""
    network = job.model.network
    return job.material.text.dead(network, network.ablated_site(Site(layer, job.plan.state)))


def choose_z(network: Network, plan: Plan, dead: Mask) -> float:
    """The user's threshold, or the highest that leaves the studied layer enough to study."""
    if (settings := plan.settings_of(ConnectivitySettings)).z is not None:
        return settings.z
    wiring, width = wire(network, plan.layer, 0, settings.join_gates, dead), (~dead).sum()
    enough = [z for z in _THRESHOLDS if wiring.counts(z).sum() * _UNITS_PER_PROJECTION >= width]
    return float(max(enough, default=min(_THRESHOLDS)))


def unit_columns(wiring: Wiring) -> pd.DataFrame:
    """What one layer's weights add to units.csv."""
    outgoing = np.where(wiring.live[:, None], wiring.outgoing, np.nan)
    centre = wiring.outgoing.sum(0) / max(1, wiring.live.sum())
    columns = {
        "strong_projections": wiring.counts(wiring.z),
        "core_number": connectivity.core_numbers(wiring.edges, len(outgoing)),
        **{f"strong_projections_z{z}": wiring.counts(z) for z in _THRESHOLDS},
        "outgoing_norm": np.linalg.norm(outgoing, axis=1),
        "distance_from_centre": np.linalg.norm(outgoing - centre, axis=1),
    }
    return pd.DataFrame(columns)


def _connections(wirings: Sequence[Wiring], layer: int, controllers: list[int]) -> StageTables:
    strong = pd.concat([w.table(w.strong.nonzero()) for w in wirings], ignore_index=True)
    edges = pd.concat([w.table(w.edges) for w in wirings], ignore_index=True)
    among = edges[["source", "target"]].isin(controllers).all(axis=1)
    studied = wirings[layer]
    profile = np.zeros_like(studied.strong)
    profile[:, :, studied.most_projecting()[:1]] = studied.live[:, None]
    return {
        tables.PROJECTIONS: strong,
        tables.EDGES: edges.assign(in_core=among & (edges["layer"] == layer)),
        tables.PROFILE: studied.table(profile.nonzero()),
        tables.CONNECTIONS: pd.concat(map(_largest_connections, wirings), ignore_index=True),
    }


def _largest_connections(wiring: Wiring) -> pd.DataFrame:
    width = wiring.weights.shape[2]
    size = np.abs(wiring.weights) * (1 - np.eye(width))
    parts = []
    for direction, by_unit in {"out": size.swapaxes(1, 2), "in": size}.items():
        flat = by_unit.swapaxes(0, 1).reshape(width, -1)  # (unit, gate * other)
        largest = np.argsort(-flat, axis=1, kind="stable")[:, :_LISTED]
        unit, rank = np.take_along_axis(flat, largest, 1).nonzero()
        gate, other = np.divmod(largest[unit, rank], width)
        rows = wiring.table((gate, other, unit) if direction == "out" else (gate, unit, other))
        parts.append(rows.assign(unit=unit, direction=direction, other=other))
    return pd.concat(parts).sort_values("unit", kind="stable")[tables.CONNECTIONS.names]


def summarise(wiring: Wiring, units: pd.DataFrame, plan: Plan) -> ConnectivitySummary:
    """`units` holds the rows of units.csv for the studied layer's live units, indexed by unit."""
    k, settings = int(max(units["core_number"], default=0)), plan.settings_of(ConnectivitySettings)
    members = units.index[units["core_number"] == k].tolist() if k else []
    null = wiring.shuffled_cores(_SHUFFLES, plan.rng("core"))
    core = tables.Core(k=k, size=len(members), p=rank_p(k, null), null_k=null)
    controllers = members if core.p <= ALPHA else []
    others = units.drop(index=controllers)
    slowest = others["slow_rank"].dropna().nsmallest(_CANDIDATES).index.tolist()
    test = _distance_test(others, slowest, -1, plan)
    # The slowest units of an untrained model are short, and integrate nothing.
    lasting = others.loc[slowest if test and test.p < ALPHA else []].query("speed != 'short'")
    integrators = sorted(lasting["distance_from_centre"].nsmallest(_INTEGRATORS).index.tolist())
    weights, joins = wiring.weights[:, wiring.live][..., wiring.sources], settings.join_gates
    counts = [
        StrongCount(z=z, count=wiring.counts(z).sum(), chance=chance_count(weights, z, joins))
        for z in sorted({*map(float, _THRESHOLDS), wiring.z})
    ]
    return ConnectivitySummary(
        layer=wiring.layer,
        dead=int((~wiring.live).sum()),
        gates=list(wiring.gates),
        z=wiring.z,
        z_chosen=settings.z is None,
        counts=counts,
        strong_projections=int(wiring.strong.sum()),
        pairs=wiring.pairs,
        edges=wiring.edges.shape[1],
        core=core,
        controllers=controllers,
        integrators=integrators,
        slowest=[] if integrators else sorted(slowest[:_INTEGRATORS]),
        controller_timescales=_timescales(units.loc[controllers]) if controllers else None,
        layer_timescales=_timescales(units),
        integrator_test=test,
        distance_norm_r=correlate(units["distance_from_centre"], units["outgoing_norm"]).r,
        most_projecting=_most_projecting(wiring, units),
    )


def _timescales(units: pd.DataFrame) -> tables.GroupTimescales:
    speeds = units.loc[units["slow_rank"].notna(), "speed"]
    return tables.GroupTimescales(
        units=len(units),
        mean_half_time=units["half_time"].mean(),
        mean_area=units["area"].mean(),
        share_short=(speeds == "short").mean(),
        share_long=(speeds == "long").mean(),
    )


def _missing_roles(about: ConnectivitySummary) -> Iterator[str]:
    core, test = about.core, about.integrator_test
    if not about.pairs:
        yield (
            f"strong projections between units at z = {about.z:g}, "
            "so it has no graph and no controllers"
        )
    elif not about.controllers:
        yield (
            f"controllers: its main core (k = {core.k}) is no denser than those of shuffled "
            f"weights (p = {core.p:.2f})"
        )
    if test is None:
        yield "integrators: it has too few units with a timescale to test"
    elif test.p >= ALPHA:
        yield (
            f"integrators: its {len(test.units)} slowest units are no more central than others "
            f"(p = {test.p:.2f})"
        )
    elif not about.integrators:
        yield "integrators: even its slowest units are short"


def _distance_test(
    units: pd.DataFrame, group: list[int], side: int, plan: Plan
) -> DistanceTest | None:
    """Does `group` lie further out (`side` +1), or further in (-1), than random groups?"""
    if not 0 < len(group) < len(units):
        return None
    # Rounded, so that the order of a sum cannot break a tie between equal distances.
    values = units["distance_from_centre"].to_numpy(np.float32).astype(np.float64)
    observed, rng = values[units.index.isin(group)].sum(), plan.rng("distance")
    null = [rng.choice(values, len(group), replace=False).sum() for _ in range(_PERMUTATIONS)]
    p = rank_p(side * observed, side * np.array(null))
    mean = observed / len(group)
    return DistanceTest(units=group, mean_distance=mean, chance_distance=values.mean(), p=p)


def _most_projecting(wiring: Wiring, units: pd.DataFrame) -> tables.MostProjecting | None:
    if not (tied := wiring.most_projecting()):
        return None
    strong = wiring.strong[:, :, tied[0]]
    targets = np.flatnonzero(strong.any(0)).tolist()
    theirs = _timescales(units.loc[targets])
    return tables.MostProjecting(
        unit=tied[0], count=strong.sum(), tied=tied, targets=targets, target_timescales=theirs
    )


def stages(job: Job) -> Iterator[Stage]:
    if job.plan.settings.enabled and job.plan.settings_of(ConnectivitySettings).connectivity:
        yield Connectivity()
