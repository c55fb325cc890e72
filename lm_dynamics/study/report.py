"""The verdicts on the papers' claims and the answers to our questions, as a report shows them."""

from collections.abc import Iterable, Iterator
from math import nan
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from lm_dynamics.core.results import Tables
from lm_dynamics.core.schema import Table
from lm_dynamics.core.sections import Finding, Listing, Section, plot
from lm_dynamics.pipeline.claims import (
    INCONCLUSIVE,
    MOST_SEEDS,
    NOT_MEASURED,
    NOT_SUPPORTED,
    NOT_TESTABLE,
    SUPPORTED,
    jointly,
)
from lm_dynamics.report import look
from lm_dynamics.report.overlays import MARKS, CurveOf, Panel, overlaid, overlay_rows
from lm_dynamics.report.pools import BEYOND, Comparison
from lm_dynamics.report.wording import MISSING, figures, known, listed, number, signed
from lm_dynamics.study import questions, tables
from lm_dynamics.study.methods import changed_settings
from lm_dynamics.study.verdicts import CLAIMS, FEWEST_SEEDS, SENTENCE_SEEDS

_MARKS = {
    SUPPORTED: ("✓", look.SKY),
    NOT_SUPPORTED: ("✗", look.ORANGE),
    INCONCLUSIVE: ("?", "#CCC"),
    NOT_TESTABLE: ("∅", "#F0E442"),
}
_HEADINGS = {tables.QUESTIONS: ("for an answer", "answer")}
_DIGITS = "z.3f"
Judged = Tables | Comparison


def _measured(subject: Judged, table: Table = tables.CLAIMS) -> pd.DataFrame:
    rows = Tables(subject.tables).rows(table)
    return rows[rows["verdict"] != NOT_MEASURED]


def _decided(subject: Judged) -> pd.DataFrame:
    """The measured parts, or none unless some part is decided."""
    rows = _measured(subject)
    return rows if rows["verdict"].isin([SUPPORTED, NOT_SUPPORTED]).any() else rows.head(0)


def _findings(subject: Judged) -> Iterator[Finding]:
    for model, rows in _decided(subject).groupby("model", sort=False):
        verdicts = rows.groupby("claim", sort=False)["verdict"].agg(jointly)
        kinds = [
            f"{verdict}: {listed(claims)}"
            for verdict in _MARKS
            if (claims := verdicts.index[verdicts == verdict].tolist())
        ]
        supported = sum(verdicts == SUPPORTED)
        caveat = f" Its {SENTENCE_SEEDS}." * any(SENTENCE_SEEDS in each for each in rows["reason"])
        sentence = f"For {model}, on the parts that were measured, {'; '.join(kinds)}.{caveat}"
        yield Finding(sentence, "claims_supported", supported, sample=len(verdicts))


def _verdict_rows(subject: Judged) -> pd.DataFrame:
    return _decided(subject)[["part", "model", "value", "verdict", "published"]]


@plot(
    _verdict_rows,
    "Verdicts",
    "Each cell is the mean over seeds of the part's statistic, which the table below names. "
    "Where kinds of model have different published values, the first model's is shown.",
)
def claim_verdicts(table: pd.DataFrame, _: Judged) -> Figure:
    rows = table.to_dict("records")
    parts, models = (list(dict.fromkeys(row[key] for row in rows)) for key in ("part", "model"))
    said = {row["part"]: row["published"] for row in reversed(rows) if row["published"]}
    labels = [str(model).replace(" with ", "\n").replace(" and ", "\n") for model in models]
    lines = [line for label in labels for line in label.splitlines()]
    column = max(0.8, 0.065 * max(map(len, lines)))  # inches
    width, heading = 1.5 + column * len(models), max(label.count("\n") for label in labels) + 1
    figure, (ax,) = look.panels(size=(max(width, 3.6), 0.17 * (len(parts) + heading)))
    for row in rows:
        x, y = models.index(row["model"]), parts.index(row["part"])
        mark, shade = _MARKS[row["verdict"]]
        name = f"{mark} {row['verdict']}"
        ax.add_patch(Rectangle((x - 0.48, y - 0.45), 0.96, 0.9, fc=shade, alpha=0.55, label=name))
        ax.text(
            x, y, f"{mark} {number(row['value'], _DIGITS)}", ha="center", va="center", size="small"
        )
    for x, label in enumerate(labels):
        ax.text(x, -0.7, label, ha="center", va="bottom", size="small")
    for height, text in [(-1.1, "published"), *enumerate(said.get(part, "") for part in parts)]:
        ax.text(len(models) - 0.35, height, text, va="center", size="small", color="#555")
    ax.set(xlim=(-0.5, width / column - 0.5), ylim=(len(parts) - 0.5, -0.5 - heading), xticks=[])
    ax.set_yticks(range(len(parts)), parts)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return look.with_legend(figure)


def _listing(title: str, rows: Iterable[dict[str, str]], *caption: str) -> Listing:
    """Blank columns are left out, and so is the caption if there are no rows."""
    cells = pd.DataFrame(rows)
    return Listing(title, cells.loc[:, (cells != "").any()], caption if len(cells) else ())


def seeds_needed(seeds: float) -> str:
    return f"over {MOST_SEEDS}" if seeds > MOST_SEEDS else f"{seeds:.0f}" if known(seeds) else ""


def _part_rows(subject: Judged, table: Table) -> Iterator[dict[str, str]]:
    rows = _measured(subject, table)
    rule, verdict = _HEADINGS.get(table, ("to hold", "verdict"))
    for row in rows.to_dict("records"):
        low, high, control = (number(row[key], _DIGITS) for key in ("ci_low", "ci_high", "control"))
        yield {
            "part": row["part"],
            "model": row["model"] if rows["model"].nunique() > 1 else "",
            "statistic": row["statistic"],
            "mean": number(row["value"], _DIGITS),
            "95% interval over seeds": f"{low} to {high}" if known(row["ci_low"]) else MISSING,
            "control": f"{control} ({row['control_is']})" if known(row["control"]) else MISSING,
            "published": row["published"],
            rule: row["rule"],
            verdict: row["verdict"] + (f" ({row['reason']})" if row["reason"] else ""),
            "seeds to settle it": seeds_needed(row.get("seeds_to_settle", nan)),
        }


def _claims(subject: Judged) -> Listing:
    title = "What Saphra & Lopez (S) and Chien, Zhang & Honey (C) claim"
    if (parts := _measured(subject)).empty:
        return Listing(title, pd.DataFrame())
    cells = pd.DataFrame(CLAIMS.items(), columns=["claim", "what it says"])
    if isinstance(subject, Tables) and not subject.is_recurrent:
        cells = cells[cells["claim"].isin(parts["claim"])]  # it has no connections to speak of
    for model, rows in parts.groupby("model", sort=False):
        verdicts = cells["claim"].map(rows.groupby("claim")["verdict"].agg(jointly))
        name = f"verdict for {model}" if parts["model"].nunique() > 1 else "verdict"
        cells[name] = verdicts.fillna(NOT_MEASURED)
    caption = "A verdict covers the parts of the claim that were measured, and needs "
    return Listing(title, cells, [f"{caption}{FEWEST_SEEDS} seeds."])


def _gates(subject: Judged) -> Listing:
    rows = [
        {
            "model": row["model"],
            "what a run must reach": row["asks"],
            "mean": figures(row["value"]),
            "against": figures(row["control"]),
            "seeds that reach it": f"{row['reached']} of {row['seeds']}",
        }
        for row in Tables(subject.tables).rows(tables.GATES).to_dict("records")
    ]
    caption = "A part is not testable at this size unless every seed reaches what it needs."
    return _listing("What the models have reached", rows, caption)


def _parts(subject: Judged) -> Listing:
    return _listing("Each part of each claim", _part_rows(subject, tables.CLAIMS))


def _checks(subject: Judged) -> Listing:
    rows = _part_rows(subject, tables.CHECKS) if len(_decided(subject)) else ()
    return _listing("Checks: other measures, and the controls", rows)


SECTION: Section[Any] = Section(
    "Claims of the papers",
    [claim_verdicts],
    _findings,
    [_claims, _gates, _parts, _checks],
    question="Do the papers' claims hold?",
    methods=lambda subject: () if isinstance(subject, Comparison) else changed_settings(subject),
    kinds=("training", "analysis"),
)
SECTIONS = [SECTION]


def _percent(curve: CurveOf) -> CurveOf:
    return lambda run: 100 * curve(run)


def _onset_rows(comparison: Comparison) -> pd.DataFrame | None:
    accuracies = {
        "Agreement, adjacent subject": questions.SIMPLE.curve,
        "Agreement across a distractor": questions.DISTRACTED.curve,
        "Topic read-out": questions.READOUT.curve,
    }

    def finite_context(run: Tables) -> pd.Series:
        return questions.effective_context(run).replace(np.inf, np.nan).dropna()

    panels = [
        Panel("Slow units", "Share of the layer (%)", _percent(questions.slow_share)),
        *(Panel(title, "Accuracy (%)", _percent(curve)) for title, curve in accuracies.items()),
        Panel("Similarity to the topic tagger", "Fixed-rank CCA", questions.SIMILARITY.curve),
        Panel("Effective context", "Tokens", finite_context),
    ]
    return overlay_rows(comparison.asked("Q1") or comparison.asked("Q2"), panels)


@plot(
    _onset_rows,
    "Slow units beside what is learned",
    "Slow units are the studied layer's long ones.",
    marks={
        "On agreement, 50% is chance, and a model that agrees with the nearest noun is under it "
        "across a distractor.": "panel.str.startswith('Agreement')",
        **MARKS,
    },
)
def compared_onsets(rows: pd.DataFrame, _: Comparison) -> Figure:
    for ax in (figure := overlaid(rows)).axes:
        if ax.get_title("left").startswith("Agreement"):
            ax.axhline(50, color=look.GREY, linewidth=0.6, zorder=0)
    return figure


def _answers(comparison: Comparison) -> Iterator[Finding]:
    """One for each question, with the numbers of the first part that its sentence names."""
    rows = _measured(comparison, tables.QUESTIONS)
    rows = rows[~rows["verdict"].isin([INCONCLUSIVE, NOT_TESTABLE])]
    for name, parts in rows.groupby("claim", sort=False):
        answers = listed(
            f"{row['part']} for {row['model']}: {row['verdict']} ({signed(row['value'])})"
            for row in parts.to_dict("records")
        )
        sentence, first = f"{questions.QUESTIONS[str(name)]} {answers}.", parts.iloc[0]
        numbers = first[["part", "value", "ci_low", "ci_high"]]
        yield Finding(sentence, *numbers, sample=first["seeds"])


def _questions(comparison: Comparison) -> Listing:
    asked = _measured(comparison, tables.QUESTIONS)["claim"].unique()
    caption = [f"{name}. {questions.QUESTIONS[name]}" for name in asked]
    rows = _part_rows(comparison, tables.QUESTIONS)
    return _listing("Each part of each question", rows, *caption)


_QUESTION = "How do memory and learning go together?"
ANSWERS = Section(BEYOND, [compared_onsets], _answers, [_questions], question=_QUESTION)
