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


def own_claim_tables(run: Results) -> Tables:
    """One folder's statistics beside the published values. One seed carries no verdict."""
    return judge(run_statistics(run).assign(model=""), {})


def _one_for_each_seed(pool: Pool) -> list[tuple[str, Results]]:
    """A model that was analysed twice is still one seed, and one that stopped short is none."""
    finished = [(folder, run) for folder, run in pool.runs.items() if run.training_finished]
    by_seed = {run.training_config.get("seed"): (folder, run) for folder, run in finished}
    return list(by_seed.values()) or list(pool.runs.items())[:1]


def _lstm_of(comparison: Comparison) -> dict[str, str]:
    """Each cell has a default rate of its own, so that may differ too."""
    pools = comparison.of("analysis")
    return {
        gru.label: lstm.label
        for gru in pools
        for lstm in pools
        if (gru.settings.get("model.cell"), lstm.settings.get("model.cell")) == ("gru", "lstm")
        and set(differing([gru.settings, lstm.settings]))
        <= {"model.cell", "optimizer.learning_rate"}
    }
