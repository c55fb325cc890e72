"""The connectivity stage, which names controllers and integrators only if they beat chance."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lm_dynamics.analyses.connectivity.settings import ConnectivitySettings
from lm_dynamics.analyses.connectivity.tables import (
    CONNECTIONS,
    EDGES,
    PROFILE,
    PROJECTIONS,
    PROJECTIONS_OVER_TRAINING,
)
from lm_dynamics.analyses.connectivity.wiring import (
    Wiring,
    choose_z,
    connection_tables,
    counts_against_chance,
    unit_columns,
    wire,
)
from lm_dynamics.analyses.timescales.fits import describe_units
from lm_dynamics.analyses.timescales.stage import Correlations
from lm_dynamics.analyses.timescales.tables import UNITS
from lm_dynamics.measures.connectivity import Mask, mds
from lm_dynamics.measures.statistics import ALPHA, correlate, rank_p
from lm_dynamics.models.protocol import Site
from lm_dynamics.pipeline.plan import Plan
from lm_dynamics.pipeline.stages import Given, Job, Stage

_SHUFFLES = 99
_PERMUTATIONS = 9999
_CANDIDATES, _INTEGRATORS = 13, 10  # as many as Chien, Zhang & Honey looked at, and kept


class Connectivity(Stage):
    """Fills in the columns of units.csv on connections and roles, at the last snapshot's z."""

    needs = ("gate_weights", UNITS)
    gives = (
        UNITS,
        PROJECTIONS,
        EDGES,
        PROFILE,
        CONNECTIONS,
        PROJECTIONS_OVER_TRAINING,
    )
    every_snapshot, remembers = True, False

    def prepare(self, job: Job) -> None:
        self._z = choose_z(job.model.network, job.plan, _dead(job, job.plan.layer))

    def run(self, job: Job) -> Given:
        plan, network, units = job.plan, job.model.network, job.tables[UNITS.file]
        studied, layers = units["layer"] == plan.layer, range(len(network.widths))
        with job.timed("connectivity"):
            wirings = [
                wire(network, n, self._z, plan.settings.join_gates, _dead(job, n)) for n in layers
            ]
            units = units.assign(**pd.concat(map(unit_columns, wirings), ignore_index=True))
            wiring = wirings[plan.layer]
            live = units[studied].set_index("unit")[wiring.live]
            roles = find_roles(wiring, live, plan)
        units.loc[studied & units["unit"].isin(roles.controllers), "role"] = "controller"
        units.loc[studied & units["unit"].isin(roles.integrators), "role"] = "integrator"
        given = {UNITS: units}
        if job.steps:
            given[PROJECTIONS_OVER_TRAINING] = wiring.table(wiring.strong.nonzero())
        if not job.is_last:
            job.summary["connectivity"] = {"core": roles.core}
            return given
        with job.timed("mds"):
            points, stress = mds(wiring.outgoing[wiring.live])
        units.loc[units.index[studied][wiring.live], ["map_x", "map_y"]] = points
        _note_missing_roles(roles, wiring, plan)
        summary = _summarise(roles, wiring, live, plan) | {"mds_stress": stress}
        job.summary.update(z=self._z, connectivity=summary)
        return given | connection_tables(wirings, plan.layer, roles.controllers)


def _dead(job: Job, layer: int) -> Mask:
    """A gate reads a unit's output, so that is what must vary."""
    network = job.model.network
    return job.material.text.dead(network, network.ablated_site(Site(layer, job.plan.state)))


@dataclass(frozen=True)
class Roles:
    controllers: list[int]
    integrators: list[int]
    slowest: list[int]  # stand in for integrators in the ablation when there are none
    core: dict[str, Any]
    integrator_test: dict[str, Any] | None


def find_roles(wiring: Wiring, units: pd.DataFrame, plan: Plan) -> Roles:
    """`units` holds the rows of units.csv for the studied layer's live units, indexed by unit."""
    k = int(max(units["core_number"], default=0))
    core = units.index[units["core_number"] == k].tolist() if k else []
    null = wiring.shuffled_cores(_SHUFFLES, plan.rng("core"))
    p = rank_p(k, null)
    controllers = core if p <= ALPHA else []
    others = units.drop(index=controllers)
    slowest = others["slow_rank"].dropna().nsmallest(_CANDIDATES).index.tolist()
    distances = others["distance_from_centre"]
    test = _distance_test(distances, slowest, -1, plan)
    found = {"k": k, "size": len(core), "p": p, "null_k": null}
    # The slowest units of an untrained model are short, and integrate nothing.
    lasting = [unit for unit in slowest if others.at[unit, "speed"] != "short"]
    if lasting and test is not None and test["p"] < ALPHA:
        central = distances.loc[lasting].nsmallest(_INTEGRATORS).index.tolist()
        return Roles(controllers, sorted(central), [], found, test)
    return Roles(controllers, [], sorted(slowest[:_INTEGRATORS]), found, test)


def _summarise(roles: Roles, wiring: Wiring, units: pd.DataFrame, plan: Plan) -> dict[str, Any]:
    controllers, distances = roles.controllers, units["distance_from_centre"]
    return {
        "layer": wiring.layer,
        "dead": int((~wiring.live).sum()),
        "gates": list(wiring.gates),
        "z": wiring.z,
        "z_chosen": plan.settings.z is None,
        "counts": counts_against_chance(wiring, plan.settings.join_gates),
        "strong_projections": int(wiring.strong.sum()),
        "pairs": wiring.pairs,
        "edges": wiring.edges.shape[1],
        "core": roles.core,
        "controllers": controllers,
        "integrators": roles.integrators,
        "slowest": roles.slowest,
        "controller_timescales": describe_units(units.loc[controllers]) if controllers else None,
        "layer_timescales": describe_units(units),
        "periphery_test": _distance_test(distances, controllers, +1, plan),
        "integrator_test": roles.integrator_test,
        "distance_norm_r": correlate(distances, units["outgoing_norm"]).r,
        "most_projecting": _most_projecting(wiring, units),
    }


def _note_missing_roles(roles: Roles, wiring: Wiring, plan: Plan) -> None:
    layer, core, test = f"Layer {wiring.layer}", roles.core, roles.integrator_test
    if not wiring.pairs:
        plan.note(
            f"{layer} has no strong projections between units at z = {wiring.z:g}, "
            "so it has no graph and no controllers."
        )
    elif not roles.controllers:
        plan.note(
            f"{layer} has no controllers: its main core (k = {core['k']}) is no denser than "
            f"those of shuffled weights (p = {core['p']:.2f})."
        )
    if test is None:
        plan.note(f"{layer} has no integrators: it has too few units with a timescale to test.")
    elif not roles.integrators and test["p"] < ALPHA:
        plan.note(f"{layer} has no integrators: even its slowest units are short.")
    elif not roles.integrators:
        plan.note(
            f"{layer} has no integrators: its {len(test['units'])} slowest units are no more "
            f"central than others (p = {test['p']:.2f})."
        )


def _distance_test(
    distances: "pd.Series[float]", group: list[int], side: int, plan: Plan
) -> dict[str, Any] | None:
    """Does `group` lie further out (`side` +1), or further in (-1), than random groups?"""
    if not 0 < len(group) < len(distances):
        return None
    # Rounded, so that the order of a sum cannot break a tie between equal distances.
    values, rng = distances.to_numpy(np.float32).astype(np.float64), plan.rng("distance")
    observed = values[distances.index.isin(group)].sum()
    null = [rng.choice(values, len(group), replace=False).sum() for _ in range(_PERMUTATIONS)]
    return {
        "units": group,
        "mean_distance": float(observed / len(group)),
        "chance_distance": float(values.mean()),
        "p": rank_p(side * observed, side * np.array(null)),
    }


def _most_projecting(wiring: Wiring, units: pd.DataFrame) -> dict[str, Any] | None:
    if (unit := wiring.most_projecting()) is None:
        return None
    strong = wiring.strong[:, :, unit]
    targets = np.flatnonzero(strong.any(0)).tolist()
    return {
        "unit": unit,
        "count": int(strong.sum()),
        "tied": np.flatnonzero(wiring.counts(wiring.z) == strong.sum()).tolist(),
        "targets": targets,
        "target_timescales": describe_units(units.loc[targets]),
    }


def stages(job: Job) -> Iterator[Stage]:
    if job.plan.settings.enabled and job.plan.settings_of(ConnectivitySettings).connectivity:
        yield Connectivity()
    if job.plan.settings.enabled:
        yield Correlations()
