"""From each word's surprisal at each snapshot to the step at which it is learned."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from lm_dynamics.analyses.acquisition import ACQUISITION
from lm_dynamics.core.outputs import WORDS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.tables import Files
from lm_dynamics.measures.logistic import falls_through

if TYPE_CHECKING:  # a report is drawn without torch
    from lm_dynamics.pipeline.stages import Job, Stage

LEARNED, KNOWN, FLAT, UNFITTED = (
    "learned",
    "known at the start",
    "does not fall",
    "too few snapshots",
)
FEWEST_SNAPSHOTS = 4  # one for each parameter of the sigmoid
LEAST_FALL = 1.0  # bits
LEAST_SAVING = 0.05  # of the surprisal of a uniform guess


def learning_curves(results: Tables) -> pd.DataFrame:
    """Surprisal by word and step, for the last snapshot's words at the steps that have them all."""
    rows = results.rows(WORDS, "surprisal")
    words = rows["word"][rows["step"] == rows["step"].max()]
    return rows.pivot(index="word", columns="step", values="surprisal").loc[words].dropna(axis=1)


def derived(results: Tables) -> Files:
    if (rows := results.rows(WORDS, "surprisal", "chance")).empty:
        return {}
    words, curves = rows[rows["step"] == rows["step"].max()], learning_curves(results)
    surprisal, chance = curves.to_numpy(float), words["chance"].to_numpy(float)
    least = surprisal.min(1)
    halfway, (learned_at, r_squared) = (chance + least) / 2, np.full((2, len(words)), np.nan)
    is_known = (surprisal[:, 0] <= halfway) & (surprisal[:, 0] < chance - LEAST_FALL)
    falls = ~is_known & (np.minimum(surprisal[:, 0], chance) - surprisal[:, -1] > LEAST_FALL)
    is_fitted = curves.shape[1] >= FEWEST_SNAPSHOTS
    beats_chance, improves = _as_a_whole(1 - surprisal / chance[:, None], words["frequency"])
    if is_fitted and improves and falls.any():
        x = np.log1p(curves.columns.to_numpy(float))
        crossing, r_squared[falls] = falls_through(surprisal[falls], x, halfway[falls])
        learned_at[falls] = np.expm1(crossing)
    is_learned = np.isfinite(learned_at)
    cases = [np.full(len(words), not is_fitted), is_learned, is_known & beats_chance]
    table = words.assign(
        learned_at=learned_at,
        outcome=np.select(cases, [UNFITTED, LEARNED, KNOWN], FLAT),
        least=least,
        last=surprisal[:, -1],
        r_squared=np.where(is_learned, r_squared, np.nan),
    )
    return {ACQUISITION.file: table[ACQUISITION.names].reset_index(drop=True)}


def _as_a_whole(savings: np.ndarray, frequencies: pd.Series) -> tuple[bool, bool]:
    """Whether the best snapshot beats chance, and also the first, on words weighted by frequency.

    Between two untrained models, some words' surprisal always falls.
    """
    weights = frequencies.to_numpy(float) / frequencies.sum()
    best = savings[:, (weights @ savings).argmax()]

    def is_positive(lead: np.ndarray) -> bool:
        return bool(weights @ lead > max(2 * lead.std() * np.linalg.norm(weights), LEAST_SAVING))

    return is_positive(best), is_positive(best) and is_positive(best - savings[:, 0])


def stages(job: "Job") -> "list[Stage]":
    from lm_dynamics.pipeline.suite import lacks_corpus

    if lacks_corpus(job):
        job.note("Word acquisition is left out: it needs word frequencies. Add data.path=CORPUS.")
    return []
