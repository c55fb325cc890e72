"""A finished folder's numbers, tables, histograms, figures and report, as W&B takes them."""

from pathlib import Path
from typing import Any

import pandas as pd
import wandb

from lm_dynamics.report.dashboard import STEP, history_rows
from lm_dynamics.report.drawing import UNITS
from lm_dynamics.report.topics.over_training import BY_LAYER, BY_UNIT
from lm_dynamics.report.topics.timescales import studied_row
from lm_dynamics.report.topics.two_models import OTHER, SELF
from lm_dynamics.report.writing import FIGURES, REPORT
from lm_dynamics.store.results import Results
from lm_dynamics.store.tables import WORDS, flattened, plain, read_tables

_TABLES = (UNITS, "layers.csv", "correlations.csv", "condition_comparison.csv", "ablation.csv")
_UNIT_MEASURES = ("half_time", "area", "strong_projections")
_LAYER_MEASURES = ("share_long", "mean_area", "final_r_area", "strong_projections", "controllers")


def log_results(run: wandb.Run, folder: Path) -> None:
    results = Results(read_tables(folder))
    if results.kind == "analysis":
        _log_series(run, results)
    run.summary.update(_headlines(results))
    media = {**_tables(results), **_histograms(results.rows(UNITS), "histograms")}
    for path in sorted((folder / FIGURES).glob("*.png")):
        media[f"figures/{path.stem}"] = wandb.Image(str(path))
    if (folder / REPORT).is_file():
        media["report/page"] = wandb.Html(str(folder / REPORT), inject=False)
    run.log(media)


def _log_series(run: wandb.Run, results: Results) -> None:
    """What an analysis measured at each checkpoint. A training run logs its curves as it goes."""
    entries = {row[STEP]: row for row in history_rows(results.rows("metrics.csv"))}
    for row in results.rows(BY_LAYER).to_dict("records"):
        entry = entries.setdefault(row[STEP], {STEP: row[STEP]})
        for measure in _LAYER_MEASURES:
            if pd.notna(row.get(measure)):
                entry[f"timescales/{measure}/layer_{row['layer']}"] = row[measure]
    for step, entry in sorted(entries.items()):
        run.log({**entry, **_histograms(results.rows(BY_UNIT, step=step), "timescales")})


def _headlines(results: Results) -> dict[str, Any]:
    numbers = flattened({**(results.fact() or {}), "studied_layer": studied_row(results)})
    return {
        f"results/{name}": value
        for name, value in plain(numbers).items()
        if (isinstance(value, int | float) or name == "status")
        and not name.startswith("trained_with.")
    }


def _tables(results: Results) -> dict[str, Any]:
    tables = {Path(name).stem: results.rows(name) for name in (*_TABLES, OTHER, SELF)}
    if steps := results.distinct(WORDS, STEP):
        tables["words"] = results.rows(WORDS, step=max(steps))
    return {
        f"tables/{name}": wandb.Table(list(table.columns), plain(table.to_numpy(object)))
        for name, table in tables.items()
        if not table.empty
    }


def _histograms(units: pd.DataFrame, section: str) -> dict[str, Any]:
    return {
        f"{section}/{measure}_histogram/layer_{layer}": wandb.Histogram(
            values.tolist(), num_bins=32
        )
        for layer, rows in ([] if units.empty else units.groupby("layer"))
        for measure in _UNIT_MEASURES
        if len(values := rows[measure].dropna())
    }
