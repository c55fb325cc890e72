"""The questions that the papers could not ask: their answers, and the curves behind them."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Listing, Section, plot
from lm_dynamics.pipeline.claims import INCONCLUSIVE, NOT_TESTABLE
from lm_dynamics.report import look
from lm_dynamics.report.wording import listed, signed
from lm_dynamics.study import gates, questions
from lm_dynamics.study.compared import BANDS, Panel, overlaid
from lm_dynamics.study.comparison import Comparison, Pool
from lm_dynamics.study.report import measured, parts_table
from lm_dynamics.study.tables import QUESTIONS


def _pools(comparison: Comparison, question: str) -> list[Pool]:
    asked = measured(comparison, QUESTIONS)
    models = {row["model"] for row in asked if row["claim"] == question}
    return [pool for pool in comparison.of("analysis") if pool.label in models]


def _percent(run: Tables, course: questions.Course) -> pd.Series:
    return 100 * course(run)


def _finite_context(run: Tables) -> pd.Series:
    return questions.effective_context(run).replace(np.inf, np.nan).dropna()


@plot(
    "Slow units beside what is learned",
    "Slow units are the studied layer's long ones. On agreement, 50% is chance, and a model that "
    f"agrees with the nearest noun is under it across a distractor. {BANDS}",
)
def compared_onsets(comparison: Comparison) -> Figure | None:
    shares: dict[str, tuple[str, questions.Course]] = {
        "Slow units": ("Share of the layer (%)", questions.slow_share),
        "Agreement, adjacent subject": ("Accuracy (%)", questions.simple_agreement),
        "Agreement across a distractor": ("Accuracy (%)", questions.distracted_agreement),
        "Topic read-out": ("Accuracy (%)", gates.topic_readout),
    }
    panels = [
        *(Panel(title, y, partial(_percent, course=c)) for title, (y, c) in shares.items()),
        Panel("Similarity to the topic tagger", "Fixed-rank CCA", questions.topic_similarity),
        Panel("Effective context", "Tokens", _finite_context),
    ]
    figure = overlaid(_pools(comparison, "Q1") or _pools(comparison, "Q2"), panels)
    for ax in figure.axes if figure else []:
        if ax.get_title("left").startswith("Agreement"):
            ax.axhline(50, color=look.GREY, linewidth=0.6, zorder=0)
    return figure


@plot(
    "What agreement depends on",
    "A dot is one unit of one seed. The lower it lies, the more silencing it lowers the margin of "
    "the good sentence, in the conditions where the model beats chance. Further right is slower.",
)
def compared_dependence(comparison: Comparison) -> Figure | None:
    found = {
        pool.label: seeds
        for pool in _pools(comparison, "Q3")
        if (seeds := [u for u in map(questions.unit_dependence, pool.runs.values()) if len(u)])
    }
    if not found:
        return None
    figure, axes = look.panels(len(found), size=(1.9, 1.6) if len(found) > 2 else (3.0, 1.8))
    for ax, (label, seeds) in zip(axes, found.items(), strict=True):
        harmful = pd.concat(map(questions.most_harmful, seeds))
        for units, name, shade, size in (
            (pd.concat(seeds), "all units", look.GREY, 2),
            (harmful, "each seed's most harmful to silence", look.RED, 3.2),
        ):
            x, y = 100 * units["percentile"], units["margin_change"]
            ax.plot(x, y, "o", color=shade, ms=size, mew=0, label=name)
        ax.set(
            title=label, xlabel="Percentile of area in its layer", ylabel="Change in margin (nats)"
        )
        look.zero_line(ax)
    return look.with_legend(figure)


def findings(comparison: Comparison) -> list[str]:
    rows = measured(comparison, QUESTIONS)
    answered = [row for row in rows if row["verdict"] not in (INCONCLUSIVE, NOT_TESTABLE)]
    return [
        f"{question} {listed(answers)}."
        for name, question in questions.QUESTIONS.items()
        if (
            answers := [
                f"{row['part']} for {row['model']}: {row['verdict']} ({signed(row['value'])})"
                for row in answered
                if row["claim"] == name
            ]
        )
    ]


def _table(comparison: Comparison) -> Listing:
    listing = parts_table(comparison, QUESTIONS, "Each part of each question")
    caption = [f"{name}. {question}" for name, question in questions.QUESTIONS.items()]
    cells = listing.cells.rename(columns={"to hold": "for an answer", "verdict": "answer"})
    return Listing(listing.title, cells, caption * (not cells.empty))


SECTION: Section[Comparison] = Section(
    "Beyond the papers", [compared_onsets, compared_dependence], findings, [_table]
)
