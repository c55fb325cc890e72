"""The connectivity stage, which names controllers and integrators only if they beat chance."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from lm_dynamics.analyses.connectivity.settings import ConnectivitySettings
from lm_dynamics.analyses.connectivity.tables import (
    CONNECTIONS,
    EDGES,
    PROFILE,
    PROJECTIONS,
    PROJECTIONS_OVER_TRAINING,
    ConnectivitySummary,
    Core,
    DistanceTest,
    GroupTimescales,
    MostProjecting,
)
from lm_dynamics.analyses.connectivity.wiring import (
    Wiring,
    choose_z,
    connection_tables,
    counts_against_chance,
    unit_columns,
    wire,
)
from lm_dynamics.analyses.timescales.fits import correlations
from lm_dynamics.analyses.timescales.tables import CORRELATIONS, UNITS
from lm_dynamics.measures.connectivity import Mask, mds
from lm_dynamics.measures.statistics import ALPHA, correlate, rank_p
from lm_dynamics.models.units import Site
from lm_dynamics.pipeline.plan import Plan
from lm_dynamics.pipeline.stages import Job, Stage, StageTables

_SHUFFLES = 99
_PERMUTATIONS = 9999
_CANDIDATES, _INTEGRATORS = 13, 10  # as many as Chien, Zhang & Honey looked at, and kept


class Connectivity(Stage):
    """Fills in the columns of units.csv on connections and roles, at the last snapshot's z."""

    needs = ("gate_weights", UNITS)
    gives = (
        UNITS,
        CORRELATIONS,
        PROJECTIONS,
        EDGES,
        PROFILE,
        CONNECTIONS,
        PROJECTIONS_OVER_TRAINING,
    )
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
        tables = {UNITS: units}
        if job.steps:
            tables[PROJECTIONS_OVER_TRAINING] = wiring.table(wiring.strong.nonzero())
        if job.is_last:
            with job.timed("mds"):
                points, about.mds_stress = mds(wiring.outgoing[wiring.live])
            units.loc[units.index[studied][wiring.live], ["map_x", "map_y"]] = points
            about.periphery_test = _distance_test(live, about.controllers, +1, plan)
            tables |= connection_tables(wirings, plan.layer, about.controllers)
            tables[CORRELATIONS] = correlations(units)
            for lack in _missing_roles(about):
                job.note(f"Layer {plan.layer} has no {lack}.")
        job.summary["z"] = self._z  # which the map leaves empty
        job.record(about)
        return tables


def _dead(job: Job, layer: int) -> Mask:
    """A gate reads a unit's output, so that is what must vary."""
    network = job.model.network
    return job.material.text.dead(network, network.ablated_site(Site(layer, job.plan.state)))


def summarise(wiring: Wiring, units: pd.DataFrame, plan: Plan) -> ConnectivitySummary:
    """`units` holds the rows of units.csv for the studied layer's live units, indexed by unit."""
    k, settings = int(max(units["core_number"], default=0)), plan.settings_of(ConnectivitySettings)
    members = units.index[units["core_number"] == k].tolist() if k else []
    null = wiring.shuffled_cores(_SHUFFLES, plan.rng("core"))
    core = Core(k=k, size=len(members), p=rank_p(k, null), null_k=null)
    controllers = members if core.p <= ALPHA else []
    others = units.drop(index=controllers)
    slowest = others["slow_rank"].dropna().nsmallest(_CANDIDATES).index.tolist()
    test = _distance_test(others, slowest, -1, plan)
    # The slowest units of an untrained model are short, and integrate nothing.
    lasting = others.loc[slowest if test and test.p < ALPHA else []].query("speed != 'short'")
    integrators = sorted(lasting["distance_from_centre"].nsmallest(_INTEGRATORS).index.tolist())
    return ConnectivitySummary(
        layer=wiring.layer,
        dead=int((~wiring.live).sum()),
        gates=list(wiring.gates),
        z=wiring.z,
        z_chosen=settings.z is None,
        counts=counts_against_chance(wiring, settings.join_gates),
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


def _timescales(units: pd.DataFrame) -> GroupTimescales:
    speeds = units.loc[units["slow_rank"].notna(), "speed"]
    return GroupTimescales(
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


def _most_projecting(wiring: Wiring, units: pd.DataFrame) -> MostProjecting | None:
    if (unit := wiring.most_projecting()) is None:
        return None
    strong = wiring.strong[:, :, unit]
    targets = np.flatnonzero(strong.any(0)).tolist()
    return MostProjecting(
        unit=unit,
        count=int(strong.sum()),
        tied=np.flatnonzero(wiring.counts(wiring.z) == strong.sum()).tolist(),
        targets=targets,
        target_timescales=_timescales(units.loc[targets]),
    )


def stages(job: Job) -> Iterator[Stage]:
    if job.plan.settings.enabled and job.plan.settings_of(ConnectivitySettings).connectivity:
        yield Connectivity()
