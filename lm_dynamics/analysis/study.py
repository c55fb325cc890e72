"""The whole timescale study of one checkpoint. docs/analysis-outputs.md lists what it returns."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lm_dynamics.analysis.ablation import ablate
from lm_dynamics.analysis.calibration import painted_passage
from lm_dynamics.analysis.conditions import run_conditions
from lm_dynamics.analysis.connectivity import choose_z, connection_tables
from lm_dynamics.analysis.curves import curve_arrays
from lm_dynamics.analysis.mapping import NetworkMap, map_network, studied_units, unit_correlations
from lm_dynamics.analysis.material import Material, gather
from lm_dynamics.analysis.plan import SHORT_BELOW, Plan, make_plan
from lm_dynamics.analysis.roles import Roles, note_missing_roles, summarise_roles
from lm_dynamics.analysis.settings import AnalysisSettings
from lm_dynamics.measures.scaling import mds
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.store.tables import Tables, plain
from lm_dynamics.text.documents import Document
from lm_dynamics.text.settings import DataSettings

log = logging.getLogger(__name__)

_PAINTED_WINDOWS = 8  # the length of the passage that the report paints, in shared segments


def run_study(
    model: LanguageModel,
    documents: Sequence[Document],
    settings: AnalysisSettings,
    seed: int,
    data: DataSettings | None = None,
    held_out: Sequence[Document] | None = None,
) -> Tables:
    """Map `model` on `documents`. `data` says how any further text of `settings` is read."""
    plan = make_plan(model, settings, seed)
    with plan.watch("trials"):
        material = gather(model, documents, plan, data, held_out)
    return study(model, material, plan)


def study(model: LanguageModel, material: Material, plan: Plan) -> Tables:
    log.info("Mapping timescales on %d %s trials", len(material.main.trials), material.condition)
    z = choose_z(model.network, plan) if plan.settings.connectivity else None
    found = map_network(model.network, material, plan, z)
    tables = _map_tables(model, found, material, plan)
    with plan.watch("conditions"):
        tables |= run_conditions(found, material, plan)
    summary = _summary(model, tables, material, plan) | {"z": z}
    groups = {"named": sorted(set(plan.settings.ablate))} if plan.settings.ablate else {}
    if found.roles is not None:
        tables |= connection_tables(found.wirings, plan.layer, found.roles.controllers)
        tables["units.csv"], summary["connectivity"] = _connectivity(found, found.roles, plan)
        groups = found.roles.groups() | groups
    if _can_ablate(model, groups, material, plan):
        log.info("Ablating %s on %d passages", ", ".join(groups), len(material.passages))
        with plan.watch("ablation"):
            tables |= ablate(model, groups, material.sample.warmup, material.passages, plan)
        count, length = material.passages.shape
        sizes = {"passages": count, "passage_tokens": length}
        summary["ablation"] = {"layer": plan.layer, **sizes, "groups": groups}
    _note_limits(model, found, material, plan)
    summary |= {"notes": plan.notes, "seconds": plan.watch.seconds}
    return tables | {"summary.json": plain(summary)}


def _map_tables(model: LanguageModel, found: NetworkMap, material: Material, plan: Plan) -> Tables:
    calibration, vocabulary = found.calibration, model.vocabulary
    curves = {"positions": np.arange(-plan.onset, plan.shared), **curve_arrays(found.curves)}
    for layer, mean in enumerate(calibration.mean):
        curves[f"mean_{layer}"] = mean.cpu().numpy()
        curves[f"deviation_{layer}"] = calibration.deviation[layer].cpu().numpy()
    passage = material.sample.passages[0, : _PAINTED_WINDOWS * plan.shared]
    return {
        "units.csv": found.units,
        "curves.npz": curves,
        "correlations.csv": unit_correlations(found.units),
        **material.main.tables(vocabulary),
        "warmup.jsonl": [vocabulary.decode(material.sample.warmup)],
        "activation_tokens.jsonl": [vocabulary.decode(passage)],
        "activations.npz": painted_passage(calibration, passage),
    }


def _summary(
    model: LanguageModel, tables: Tables, material: Material, plan: Plan
) -> dict[str, Any]:
    architecture, layers = model.network.architecture, tables["layers.csv"]
    return {
        "level": model.tokenizer.level,
        "cell": architecture.cell,
        "widths": architecture.widths,
        "state": plan.state,
        "layer": plan.layer,
        "condition": material.condition,
        "conditions": layers["condition"].unique().tolist(),
        "window": [-plan.onset, plan.shared - 1],
        "short_below": SHORT_BELOW,
        "long_from": plan.long_from,
        "trials": material.main.summary(model.vocabulary, plan),
        "warmup_tokens": len(material.sample.warmup),
        "normalisation_tokens": material.sample.passages.size,
        "untrained_seed": plan.untrained_seed,
        "resamples": plan.settings.resamples,
        "layers": layers[layers["condition"] == material.condition].to_dict("records"),
    }


def _connectivity(
    found: NetworkMap, roles: Roles, plan: Plan
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """units.csv with the MDS map filled in, and summary.json's `connectivity`."""
    wiring, units = found.wirings[plan.layer], found.units.copy()
    with plan.watch("mds"):
        points, stress = mds(wiring.outgoing)
    units.loc[units["layer"] == plan.layer, ["map_x", "map_y"]] = points
    note_missing_roles(roles, wiring, plan)
    summary = summarise_roles(roles, wiring, studied_units(units, plan), plan)
    return units, summary | {"mds_stress": stress}


def _can_ablate(
    model: LanguageModel, groups: dict[str, list[int]], material: Material, plan: Plan
) -> bool:
    settings, (count, length) = plan.settings, material.passages.shape
    if not (settings.connectivity or settings.ablate):
        return False
    if settings.passages == 0:
        plan.note("Nothing was ablated, because analysis.passages is 0.")
    elif model.network.decoder is None:
        plan.note("Nothing was ablated: the model has no decoder, so it gives no probabilities.")
    elif not groups:
        plan.note("Nothing was ablated: no group of units was found, and none was named.")
    elif (material.passages[:, 1:] == model.vocabulary.unknown_id).all():
        plan.note("Nothing was ablated: every token of the passages is unknown to the model.")
    else:
        if (count, length) != (settings.passages, settings.passage_tokens):
            plan.note(
                f"The text is short, so ablation read {count} passages of {length:,} tokens "
                f"instead of {settings.passages} of {settings.passage_tokens:,}."
            )
        return True
    return False


def _note_limits(model: LanguageModel, found: NetworkMap, material: Material, plan: Plan) -> None:
    if model.network.cells[0].memory_gate is None:
        plan.note(
            "A plain RNN has no gates, so it has no gate timescales, and its connections are "
            "those of its one recurrent matrix."
        )
    for layer in found.layers.query("fitted == 0")["layer"]:
        plan.note(f"No unit of layer {layer} has a timescale: every one was excluded.")
    if (read := material.sample.passages.size) < 0.9 * plan.settings.normalisation_tokens:
        plan.note(f"The text is short, so each unit was z-scored over only {read:,} tokens.")
