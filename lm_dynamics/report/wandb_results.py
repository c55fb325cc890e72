"""A finished folder's numbers, tables, histograms, figures and report, as W&B takes them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import wandb

from lm_dynamics.core.outputs import METRICS, SUMMARY, WORDS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.settings import flattened
from lm_dynamics.core.tables import plain, read_tables
from lm_dynamics.pipeline.analysis import Analysis, Logged, imported, tables_of
from lm_dynamics.report.dashboard import STEP, history_rows
from lm_dynamics.report.privacy import without_text
from lm_dynamics.report.writing import FIGURES, REPORT, contents_of, write_page


def log_results(
    run: wandb.Run, folder: Path, analyses: Sequence[Analysis], with_text: bool, last_sent: int
) -> None:
    """W&B already holds the steps up to `last_sent`."""
    tables = read_tables(folder, tables_of(analyses))
    tables = tables if with_text else without_text(tables, tables_of(analyses))
    results, declared = Tables(tables), [imported(each.logged) for each in analyses]
    entries: dict[int | None, dict[str, Any]] = defaultdict(dict)  # None: the end
    if results.kind == "analysis":  # a training run logs its curves as it goes
        entries |= {row[STEP]: row for row in history_rows(results.rows(METRICS), analyses)}
        for each in declared:
            for step, key, value in (*each.series(results), *_histograms(results, each)):
                entries[step][key] = value
    media = entries.pop(None, {}) | _tables(results, declared)
    for step in sorted(step for step in entries if step is not None and step > last_sent):
        run.log(entries[step] | {STEP: step})
    run.summary.update(_headlines(results, declared))
    with TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        if (page := folder / REPORT).is_file():
            if not with_text:
                page = write_page(contents_of(tables, analyses), analyses, folder, Path(temporary))
            for path in sorted((page.parent / FIGURES).glob("*.png")):
                media[f"figures/{path.stem}"] = wandb.Image(str(path))
            media["report/page"] = wandb.Html(str(page), inject=False)
        run.log(media)


def _headlines(results: Tables, declared: list[Logged]) -> dict[str, Any]:
    numbers = {name: value for each in declared for name, value in each.numbers(results).items()}
    return {
        f"results/{name}": value
        for name, value in plain(flattened(results[SUMMARY] | numbers)).items()
        if (isinstance(value, int | float) or name == "status")
        and not name.startswith("trained_with.")
    }


def _tables(results: Tables, declared: list[Logged]) -> dict[str, Any]:
    tables = {t.name: results.rows(t, **each.only) for each in declared for t in each.tables}
    tables[WORDS.name] = results.last_rows(WORDS)
    return {
        f"tables/{name}": wandb.Table(list(table.columns), plain(table.to_numpy(object)))
        for name, table in tables.items()
        if not table.empty
    }


def _histograms(results: Tables, logged: Logged) -> Iterator[tuple[int | None, str, Any]]:
    for table, family, columns in logged.histograms:
        for step in results.distinct(table, STEP) if STEP in table.names else [None]:
            units = results.rows(table) if step is None else results.rows(table, step=step)
            for layer, rows in units.groupby("layer"):
                for column in columns:
                    if values := rows[column].dropna().tolist():
                        key = f"{family}/{column}_histogram/layer_{layer}"
                        yield step, key, wandb.Histogram(values, num_bins=32)
