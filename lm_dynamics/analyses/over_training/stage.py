"""When slow units and controllers appear: each snapshot's map, beside the last one's."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from lm_dynamics.analyses.over_training import tables
from lm_dynamics.analyses.timescales import tables as mapped
from lm_dynamics.analyses.timescales.fits import MEASURES, compare_maps
from lm_dynamics.analyses.timescales.stage import as_half
from lm_dynamics.measures.statistics import holds_since
from lm_dynamics.pipeline.stages import Job, Stage, StageTables

_SETTLED = 0.9  # r with the final map


class OverTraining(Stage):
    needs = (mapped.UNITS, mapped.LAYERS)
    gives = (*tables.TABLES, mapped.CURVES_OVER_TRAINING)
    every_snapshot = True

    def __init__(self) -> None:
        self._maps: list[tuple[pd.DataFrame, pd.DataFrame]] = []  # units and layers, by snapshot
        self._curves: list[dict[str, Any]] = []

    def run(self, job: Job) -> StageTables:
        tokens = job.model.origin.tokens
        when = {"step": job.step, "tokens": np.nan if tokens is None else tokens}
        units, layers = (job.tables[table.file].assign(**when) for table in self.needs)
        main = layers[layers["condition"] == job.material.conditions.name]
        layers = main.drop(columns="condition").set_index("layer")
        layers["strong_projections"] = units.groupby("layer")["strong_projections"].sum(min_count=1)
        layers[["core_k", "core_p", "controllers", "final_controllers"]] = np.nan
        if core := job.summary.get("connectivity", {}).get("core"):
            of_core = [core["k"], core["p"], _controls(units).sum()]
            layers.loc[job.plan.layer, ["core_k", "core_p", "controllers"]] = of_core
        self._maps.append((units, layers))
        if not job.is_last:
            self._curves.append(job.tables[mapped.CURVES_OVER_TRAINING.file])
            return {}

        for earlier, rows in self._maps:
            for row in compare_maps(earlier, units):
                rows.loc[row["layer"], f"final_r_{row['measure']}"] = row["r"]
            if core:
                already = _controls(earlier) & _controls(units)
                rows.loc[job.plan.layer, "final_controllers"] = already.sum()
        units = pd.concat([each for each, _ in self._maps], ignore_index=True)
        layers = pd.concat([each for _, each in self._maps]).reset_index()
        series = {"steps": job.steps, "settled": _settled(layers), "controllers": _joined(units)}
        job.record(tables.SeriesSummary.model_validate(series))
        self._curves.append(job.tables[mapped.CURVES.file] | job.tables[mapped.ACTIVATIONS.file])
        keys = (f"{kind}_{job.plan.layer}" for kind in ("difference", "error", "state"))
        curves = {key: as_half(np.stack([each[key] for each in self._curves])) for key in keys}
        return {
            tables.OVER_TRAINING: units,
            tables.OVER_TRAINING_LAYERS: layers,
            mapped.CURVES_OVER_TRAINING: {"steps": np.array(job.steps), **curves},
        }


def _controls(units: pd.DataFrame) -> "pd.Series[bool]":
    return units["role"] == "controller"


def _settled(layers: pd.DataFrame) -> Iterator[dict[str, Any]]:
    for layer, rows in layers.groupby("layer"):
        since = {m: holds_since(rows["step"], rows[f"final_r_{m}"] >= _SETTLED) for m in MEASURES}
        yield {"layer": layer, **since}


def _joined(units: pd.DataFrame) -> Iterator[dict[str, Any]]:
    for _, rows in units.groupby(["layer", "unit"]):
        if (controls := _controls(rows)).iloc[-1]:
            first, since = rows[controls].iloc[0], holds_since(rows["step"], controls)
            yield {"unit": first["unit"], "first_step": first["step"], "since_step": since}


def stages(job: Job) -> Iterator[Stage]:
    if job.plan.settings.enabled and job.steps:
        yield OverTraining()
