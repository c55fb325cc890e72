"""The questions that the papers could not ask: their answers, and the curves behind them."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.core.findings import Finding
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Listing, Section, plot
from lm_dynamics.pipeline.claims import INCONCLUSIVE, NOT_TESTABLE
from lm_dynamics.report import look
from lm_dynamics.report.overlays import BANDS, CurveOf, Panel, overlaid, overlay_rows
from lm_dynamics.report.pools import BEYOND, Comparison
from lm_dynamics.report.wording import listed, signed
from lm_dynamics.study import questions
from lm_dynamics.study.report import measured, parts_table
from lm_dynamics.study.tables import QUESTIONS


def _percent(curve: CurveOf) -> CurveOf:
    return lambda run: 100 * curve(run)


def _finite_context(run: Tables) -> pd.Series:
    return questions.effective_context(run).replace(np.inf, np.nan).dropna()


def _onset_rows(comparison: Comparison) -> pd.DataFrame | None:
    accuracies = {
        "Agreement, adjacent subject": questions.SIMPLE.curve,
        "Agreement across a distractor": questions.DISTRACTED.curve,
        "Topic read-out": questions.READOUT.curve,
    }
    panels = [
        Panel("Slow units", "Share of the layer (%)", _percent(questions.slow_share)),
        *(Panel(title, "Accuracy (%)", _percent(curve)) for title, curve in accuracies.items()),
        Panel("Similarity to the topic tagger", "Fixed-rank CCA", questions.SIMILARITY.curve),
        Panel("Effective context", "Tokens", _finite_context),
    ]
    return overlay_rows(comparison.asked("Q1") or comparison.asked("Q2"), panels)


@plot(
    _onset_rows,
    "Slow units beside what is learned",
    "Slow units are the studied layer's long ones. On agreement, 50% is chance, and a model that "
    f"agrees with the nearest noun is under it across a distractor. {BANDS}",
)
def compared_onsets(rows: pd.DataFrame, _: Comparison) -> Figure:
    for ax in (figure := overlaid(rows)).axes:
        if ax.get_title("left").startswith("Agreement"):
            ax.axhline(50, color=look.GREY, linewidth=0.6, zorder=0)
    return figure


def _findings(comparison: Comparison) -> Iterator[Finding]:
    """One for each question, with the numbers of the first part that its sentence names."""
    rows = measured(comparison, QUESTIONS)
    rows = rows[~rows["verdict"].isin([INCONCLUSIVE, NOT_TESTABLE])]
    for name, parts in rows.groupby("claim", sort=False):
        answers = listed(
            f"{row['part']} for {row['model']}: {row['verdict']} ({signed(row['value'])})"
            for row in parts.to_dict("records")
        )
        first = parts.iloc[0]
        sentence = f"{questions.QUESTIONS[str(name)]} {answers}."
        yield Finding(
            sentence, *first[["part", "value", "ci_low", "ci_high"]], sample=first["seeds"]
        )


def _table(comparison: Comparison) -> Listing:
    listing = parts_table(comparison, QUESTIONS, "Each part of each question")
    caption = [f"{name}. {question}" for name, question in questions.QUESTIONS.items()]
    cells = listing.cells.rename(columns={"to hold": "for an answer", "verdict": "answer"})
    return Listing(listing.title, cells, caption * (not cells.empty))


_QUESTION = "What do slow units have to do with what is learned?"
SECTION = Section(BEYOND, [compared_onsets], _findings, [_table], question=_QUESTION)
