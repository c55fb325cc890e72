"""The tables that probes and comparisons add to an analysis, snapshot by snapshot."""

import logging
from collections.abc import Sequence
from typing import Any

import pandas as pd

from lm_dynamics.api.subject import Subject
from lm_dynamics.errors import DataError, warn
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.probes.comparison import ModelComparison
from lm_dynamics.probes.interface import Probe
from lm_dynamics.probes.settings import ProbeSettings
from lm_dynamics.probes.suite import ProbeSuite
from lm_dynamics.store.metrics import rows_table, with_step
from lm_dynamics.store.tables import WORDS, Tables, read_table

log = logging.getLogger(__name__)


def probe_tables(
    subject: Subject, settings: ProbeSettings, extra: Sequence[Probe]
) -> tuple[Tables, dict[str, Any]]:
    """What training would have recorded, and the probes' part of the summary."""
    assert subject.held_out is not None
    log.info("Probing")
    taggers = subject.run / "probes" if subject.run else None
    suite = ProbeSuite.prepare(
        subject.held_out, subject.model, settings, None, extra, reuse=taggers
    )
    metrics, words = [], []
    for model in subject.models():
        step, measured = model.origin.step or 0, suite.measure(model)
        metrics.append(rows_table(measured.rows, step, model.origin.tokens))
        words.append(with_step(measured.words, step))
    tables = {"metrics.csv": metrics, WORDS: words}
    return {name: pd.concat(t, ignore_index=True) for name, t in tables.items()}, suite.summary


def with_marks(tables: Tables, subject: Subject) -> Tables:
    """Add a run's cuts of the rate and its extensions to metrics.csv, for figures to mark them."""
    if not (subject.snapshots and subject.run and (subject.run / "metrics.csv").exists()):
        return tables
    live = read_table(subject.run / "metrics.csv")
    marks = live[
        live.metric.isin(["rate_cut", "phase"]) & (live.step <= subject.snapshots[-1].step)
    ]
    if marks.empty:
        return tables
    marks = marks.astype({"tokens": "Int64", "layer": "Int64"})
    metrics: pd.DataFrame = pd.concat([marks, tables.get("metrics.csv")])
    return tables | {"metrics.csv": metrics.sort_values("step", kind="stable", ignore_index=True)}


def similarity_tables(
    subject: Subject, other: LanguageModel | None, settings: ProbeSettings
) -> Tables:
    """Every snapshot against the `other` model, and against the last of them."""

    def against(fixed: LanguageModel) -> pd.DataFrame:
        documents = fixed.readable(subject.documents, "the text")
        compare = ModelComparison(fixed, documents, subject.seed, settings)
        steps = [with_step(compare(model), model.origin.step or 0) for model in subject.models()]
        return pd.concat(steps, ignore_index=True)

    tables = {}
    if other:
        log.info("Comparing the two models")
        tables["similarity.csv"] = against(other)
    if subject.snapshots:
        log.info("Comparing each snapshot with the last")
        try:
            tables["self_similarity.csv"] = against(subject.model)
        except DataError as error:  # nobody asked for it, so it must not cost them the rest
            warn(f"The snapshots were not compared with the last: {error}")
    return tables
