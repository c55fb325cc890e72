"""A finished folder's numbers, tables, histograms, figures and report, as W&B takes them."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import wandb

from lm_dynamics.analyses.ablation.tables import ABLATION
from lm_dynamics.analyses.effects.tables import UNIT_EFFECTS
from lm_dynamics.analyses.over_training.tables import OVER_TRAINING, OVER_TRAINING_LAYERS
from lm_dynamics.analyses.pairs.control import pair_groups
from lm_dynamics.analyses.pairs.tables import PAIR_ACCURACY, PAIR_CONTROLS, PAIRS
from lm_dynamics.analyses.similarity.tables import SELF_SIMILARITY, SIMILARITY
from lm_dynamics.analyses.timescales.maps import layer_row
from lm_dynamics.analyses.timescales.tables import CONDITION_COMPARISON, CORRELATIONS, LAYERS, UNITS
from lm_dynamics.api.reports import draw_report
from lm_dynamics.api.results import TABLES
from lm_dynamics.core.outputs import METRICS, WORDS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.settings import flattened
from lm_dynamics.core.tables import plain, read_tables
from lm_dynamics.report.dashboard import STEP, history_rows, metric_key
from lm_dynamics.report.privacy import without_text
from lm_dynamics.report.writing import FIGURES, REPORT

_TABLES = (UNITS, LAYERS, CORRELATIONS, CONDITION_COMPARISON, ABLATION, SIMILARITY, SELF_SIMILARITY)
_UNIT_MEASURES = ("half_time", "area", "strong_projections")
_LAYER_MEASURES = ("share_long", "mean_area", "final_r_area", "strong_projections", "controllers")


def log_results(run: wandb.Run, folder: Path, with_text: bool, last_sent: int) -> None:
    """W&B already holds the steps up to `last_sent`."""
    tables = read_tables(folder, TABLES) if with_text else without_text(read_tables(folder, TABLES))
    results = Tables(tables)
    if results.kind == "analysis":
        _log_series(run, results, last_sent)
    run.summary.update(_headlines(results))
    media = {**_tables(results), **_histograms(results.rows(UNITS), "histograms")}
    with TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        if (folder / REPORT).is_file():
            page = folder / REPORT if with_text else draw_report(tables, folder, Path(temporary))
            for path in sorted((page.parent / FIGURES).glob("*.png")):
                media[f"figures/{path.stem}"] = wandb.Image(str(path))
            media["report/page"] = wandb.Html(str(page), inject=False)
        run.log(media)


def _log_series(run: wandb.Run, results: Tables, last_sent: int) -> None:
    """What an analysis measured at each checkpoint. A training run logs its curves as it goes."""
    entries = {row[STEP]: row for row in history_rows(results.rows(METRICS))}
    for row in results.rows(OVER_TRAINING_LAYERS).to_dict("records"):
        entry = entries.setdefault(row[STEP], {STEP: row[STEP]})
        for measure in _LAYER_MEASURES:
            if pd.notna(row.get(measure)):
                entry[f"timescales/{measure}/layer_{row['layer']}"] = row[measure]
    for step, rows in results.rows(PAIRS, "accuracy").groupby(STEP):
        # If the run's probe scored pairs too, this analysis's are the ones that were asked for.
        accuracies = {
            metric_key(PAIR_ACCURACY, group=group, control=control): value
            for column, control in PAIR_CONTROLS.items()
            if column in rows
            for group, value in pair_groups(rows, column).items()
        }
        entries.setdefault(step, {STEP: step}).update(accuracies)
    for step, entry in sorted(entries.items()):
        if step > last_sent:
            run.log({**entry, **_histograms(results.rows(OVER_TRAINING, step=step), "timescales")})


def _headlines(results: Tables) -> dict[str, Any]:
    numbers = flattened({**(results.fact() or {}), "studied_layer": layer_row(results)})
    return {
        f"results/{name}": value
        for name, value in plain(numbers).items()
        if (isinstance(value, int | float) or name == "status")
        and not name.startswith("trained_with.")
    }


def _tables(results: Tables) -> dict[str, Any]:
    tables = {table.name: results.rows(table) for table in _TABLES}
    tables[PAIRS.name] = results.rows(PAIRS)
    tables[UNIT_EFFECTS.name] = results.rows(UNIT_EFFECTS, chosen=True)
    if steps := results.distinct(WORDS, STEP):
        tables[WORDS.name] = results.rows(WORDS, step=max(steps))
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
        for layer, rows in units.groupby("layer")
        for measure in _UNIT_MEASURES
        if len(values := rows[measure].dropna())
    }
