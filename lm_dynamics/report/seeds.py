"""Which folders count as the seeds of which model, when the papers' claims are judged."""

import pandas as pd

from lm_dynamics.claims.catalogue import run_statistics
from lm_dynamics.claims.verdicts import judge
from lm_dynamics.report.comparison import Comparison, Pool, differing
from lm_dynamics.store.results import Results
from lm_dynamics.store.tables import Tables


def claim_tables(comparison: Comparison) -> Tables:
    """claims.csv, checks.csv, and statistics.csv, from which both follow."""
    probed = {
        run.fact("run_id")
        for pool in comparison.of("training")
        for run in pool.runs.values()
        if run.fact("probes")
    }
    tables = []
    for pool in comparison.pools:
        for folder, run in _one_for_each_seed(pool):
            table = run_statistics(run).assign(model=pool.label, folder=folder)
            if pool.kind == "analysis" and probed:
                again = table["part"].str.startswith("S")
                table.loc[again, "model"] += " (probed afterwards)"
                table = table[~again] if run.fact("training_run_id") in probed else table
            tables.append(table)
    statistics = pd.concat(tables, ignore_index=True)
    statistics = statistics[["model", "folder", *statistics.columns[:-2]]]
    return judge(statistics, _lstm_of(comparison)) | {"statistics.csv": statistics}


def _one_for_each_seed(pool: Pool) -> list[tuple[str, Results]]:
    """A model that was analysed twice is still one seed, and one that stopped short is none."""
    finished = [(folder, run) for folder, run in pool.runs.items() if run.training_finished]
    by_seed = {run.training_config.get("seed"): (folder, run) for folder, run in finished}
    return list(by_seed.values()) or list(pool.runs.items())[:1]


def _lstm_of(comparison: Comparison) -> dict[str, str]:
    """Each cell has a default rate of its own, so that may differ too, if only one LSTM is left."""
    pools, found = comparison.of("analysis"), {}
    lstms = [pool for pool in pools if pool.settings.get("model.cell") == "lstm"]
    for gru in (pool for pool in pools if pool.settings.get("model.cell") == "gru"):
        for allowed in ({"model.cell", "optimizer.learning_rate"}, {"model.cell"}):
            alike = [p for p in lstms if set(differing([gru.settings, p.settings])) <= allowed]
            if len(alike) == 1:
                found[gru.label] = alike[0].label
    return found
