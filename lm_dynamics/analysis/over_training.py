"""When slow units and controllers appear: every checkpoint on the last one's trials and z."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lm_dynamics.analysis.conditions import compare_maps
from lm_dynamics.analysis.mapping import map_network
from lm_dynamics.analysis.material import Material, gather
from lm_dynamics.analysis.plan import Plan, make_plan
from lm_dynamics.analysis.settings import AnalysisSettings
from lm_dynamics.analysis.study import study
from lm_dynamics.analysis.timescales import MEASURES
from lm_dynamics.checkpoints.series import Snapshot
from lm_dynamics.errors import CheckpointError
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.store.stopwatch import Stopwatch
from lm_dynamics.store.tables import Tables, plain
from lm_dynamics.text.documents import Document
from lm_dynamics.text.settings import DataSettings

log = logging.getLogger(__name__)

_SETTLED = 0.9  # r with the final map


class _Stage(NamedTuple):
    """What is kept of one checkpoint."""

    tokens: int | None
    units: pd.DataFrame
    layers: pd.DataFrame
    core: dict[str, Any] | None


def run_series(
    snapshots: Sequence[Snapshot],
    open_model: Callable[[Path], LanguageModel],
    documents: Sequence[Document],
    settings: AnalysisSettings,
    seed: int,
    data: DataSettings | None = None,
    held_out: Sequence[Document] | None = None,
) -> Tables:
    """The study of the last of `snapshots`, which are in order of step, and the map of each."""
    last = open_model(snapshots[-1].path)
    plan = make_plan(last, settings, seed)
    with plan.watch("trials"):
        material = gather(last, documents, plan, data, held_out)
    tables = study(last, material, plan)
    summary, stages = tables["summary.json"], []
    with plan.watch("over_training"):
        for number, snapshot in enumerate(snapshots[:-1], 1):
            log.info("Mapping step %s (%d of %d)", snapshot.step, number, len(snapshots) - 1)
            model = open_model(snapshot.path)
            _check_same_model(model, last, snapshot.path, snapshots[-1].path)
            stages.append(_stage(model, material, plan, summary["z"]))
    final = tables["layers.csv"].query("condition == @material.condition").drop(columns="condition")
    core = summary["connectivity"]["core"] if "connectivity" in summary else None
    stages.append(_Stage(last.origin.tokens, tables["units.csv"], final, core))
    steps = [snapshot.step for snapshot in snapshots]
    units = _by_step(steps, stages, [stage.units for stage in stages])
    layers = _by_step(steps, stages, [_layers(stage, stages[-1], plan) for stage in stages])
    over_training = {"steps": steps, "settled": _settled(layers), "controllers": _joined(units)}
    summary |= plain({"over_training": over_training, "seconds": plan.watch.seconds})
    return tables | {"over_training.csv": units, "over_training_layers.csv": layers}


def _check_same_model(model: LanguageModel, last: LanguageModel, path: Path, end: Path) -> None:
    own, final = model.network.architecture, last.network.architecture
    differences = {
        "architecture": (own.cell, own.widths) != (final.cell, final.widths),
        "vocabulary": model.vocabulary != last.vocabulary,
        "tokeniser": model.tokenizer != last.tokenizer,
    }
    if different := [name for name, differs in differences.items() if differs]:
        raise CheckpointError(
            f"{path} and {end} differ in {' and '.join(different)}, so they are not one model at "
            "two steps.\nName a folder or a glob that holds the snapshots of one run."
        )


def _stage(model: LanguageModel, material: Material, plan: Plan, z: float | None) -> _Stage:
    # The phases of summary.json's seconds are those of the last checkpoint alone.
    found = map_network(model.network, material, replace(plan, watch=Stopwatch()), z)
    core = found.roles.core if found.roles else None
    return _Stage(model.origin.tokens, found.units, found.layers, core)


def _layers(stage: _Stage, final: _Stage, plan: Plan) -> pd.DataFrame:
    layers = stage.layers.set_index("layer")
    for row in compare_maps(stage.units, final.units):
        layers.loc[row["layer"], f"final_r_{row['measure']}"] = row["r"]
    counts = stage.units.groupby("layer")["strong_projections"].sum(min_count=1)
    columns = ["core_k", "core_p", "controllers", "final_controllers"]
    layers = layers.assign(strong_projections=counts, **dict.fromkeys(columns, np.nan))
    if stage.core is not None:
        now, at_end = (s.units["role"] == "controller" for s in (stage, final))
        found = [stage.core["k"], stage.core["p"], now.sum(), (now & at_end).sum()]
        layers.loc[plan.layer, columns] = found
    return layers.reset_index()


def _by_step(
    steps: Sequence[int], stages: Sequence[_Stage], tables: Sequence[pd.DataFrame]
) -> pd.DataFrame:
    labelled = [
        table.assign(step=step, tokens=np.nan if stage.tokens is None else stage.tokens)
        for step, stage, table in zip(steps, stages, tables, strict=True)
    ]
    return pd.concat(labelled, ignore_index=True)[["step", "tokens", *tables[0].columns]]


def _since(rows: pd.DataFrame, holds: "pd.Series[bool]") -> int | None:
    """The step from which `holds` is true to the end."""
    steps = rows.loc[holds[::-1].cummin()[::-1], "step"]
    return int(steps.iloc[0]) if len(steps) else None


def _settled(layers: pd.DataFrame) -> list[dict[str, Any]]:
    return [
        {"layer": layer, **{m: _since(rows, rows[f"final_r_{m}"] >= _SETTLED) for m in MEASURES}}
        for layer, rows in layers.groupby("layer")
    ]


def _joined(units: pd.DataFrame) -> list[dict[str, Any]]:
    found = []
    for _, rows in units.groupby(["layer", "unit"]):
        if (controls := rows["role"] == "controller").iloc[-1]:
            first = rows[controls].iloc[0]
            since = _since(rows, controls)
            found.append({"unit": first["unit"], "first_step": first["step"], "since_step": since})
    return found
