"""The papers' claims: verdicts in sentences, in a grid and in full."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from lm_dynamics.core.findings import Finding
from lm_dynamics.core.results import Tables
from lm_dynamics.core.schema import Table
from lm_dynamics.core.sections import Listing, Section, plot
from lm_dynamics.pipeline.claims import (
    INCONCLUSIVE,
    NOT_MEASURED,
    NOT_SUPPORTED,
    NOT_TESTABLE,
    SUPPORTED,
    jointly,
)
from lm_dynamics.report import look
from lm_dynamics.report.pools import Comparison
from lm_dynamics.report.wording import MISSING, figures, known, listed, number
from lm_dynamics.study.tables import CHECKS, GATES
from lm_dynamics.study.tables import CLAIMS as CLAIMS_TABLE
from lm_dynamics.study.verdicts import CLAIMS, FEWEST_SEEDS, SENTENCE_SEEDS

_MARKS = {
    SUPPORTED: ("✓", look.SKY),
    NOT_SUPPORTED: ("✗", look.ORANGE),
    INCONCLUSIVE: ("?", "#CCC"),
    NOT_TESTABLE: ("∅", "#F0E442"),
}
_DIGITS = "z.3f"
Judged = Tables | Comparison


def measured(subject: Judged, table: Table = CLAIMS_TABLE) -> pd.DataFrame:
    rows = Tables(subject.tables).rows(table)
    return rows[rows["verdict"] != NOT_MEASURED]


def _decided(subject: Judged) -> pd.DataFrame:
    """The measured parts, or none unless some part is decided."""
    rows = measured(subject)
    return rows if rows["verdict"].isin([SUPPORTED, NOT_SUPPORTED]).any() else rows.head(0)


def _findings(subject: Judged) -> Iterator[Finding]:
    for model, rows in _decided(subject).groupby("model", sort=False):
        verdicts = rows.groupby("claim", sort=False)["verdict"].agg(jointly)
        kinds = [
            f"{verdict}: {listed(claims)}"
            for verdict in _MARKS
            if (claims := verdicts.index[verdicts == verdict].tolist())
        ]
        caveat = f" Its {SENTENCE_SEEDS}." * any(SENTENCE_SEEDS in each for each in rows["reason"])
        sentence = f"For {model}, on the parts that were measured, {'; '.join(kinds)}.{caveat}"
        yield Finding(
            sentence, "claims_supported", sum(verdicts == SUPPORTED), sample=len(verdicts)
        )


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
    labels = [str(model).replace(", ", "\n") for model in models]
    lines = [line for label in labels for line in label.splitlines()]
    column = max(0.8, 0.065 * max(map(len, lines)))  # inches
    width, heading = 1.5 + column * len(models), max(label.count("\n") for label in labels) + 1
    figure, (ax,) = look.panels(size=(max(width, 3.6), 0.17 * (len(parts) + heading)))
    for row in rows:
        x, y = models.index(row["model"]), parts.index(row["part"])
        mark, shade = _MARKS[row["verdict"]]
        name = f"{mark} {row['verdict']}"
        ax.add_patch(Rectangle((x - 0.48, y - 0.45), 0.96, 0.9, fc=shade, alpha=0.55, label=name))
        ax.text(x, y, f"{mark} {number(row['value'], _DIGITS)}", ha="center", va="center", size=7)
    for x, label in enumerate(labels):
        ax.text(x, -0.7, label, ha="center", va="bottom", size=7.5)
    for height, text in [(-1.1, "published"), *enumerate(said.get(part, "") for part in parts)]:
        ax.text(len(models) - 0.35, height, text, va="center", size=7, color="#555")
    ax.set(xlim=(-0.5, width / column - 0.5), ylim=(len(parts) - 0.5, -0.5 - heading), xticks=[])
    ax.set_yticks(range(len(parts)), parts)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return look.with_legend(figure)


def parts_table(subject: Judged, table: Table, title: str) -> Listing:
    cells = pd.DataFrame(map(_cells, measured(subject, table).to_dict("records")))
    if len(cells) and cells["model"].nunique() == 1:
        cells = cells.drop(columns="model")
    return Listing(title, cells.loc[:, (cells != "").any()])


def _cells(row: dict[Any, Any]) -> dict[str, str]:
    low, high, control = (number(row[key], _DIGITS) for key in ("ci_low", "ci_high", "control"))
    return {
        "part": row["part"],
        "model": row["model"],
        "statistic": row["statistic"],
        "mean": number(row["value"], _DIGITS),
        "95% interval over seeds": f"{low} to {high}" if known(row["ci_low"]) else MISSING,
        "control": f"{control} ({row['control_is']})" if known(row["control"]) else MISSING,
        "published": row["published"],
        "to hold": row["rule"],
        "verdict": row["verdict"] + (f" ({row['reason']})" if row["reason"] else ""),
    }


def _claims(subject: Judged) -> Listing:
    title = "What Saphra & Lopez (S) and Chien, Zhang & Honey (C) claim"
    if (parts := measured(subject)).empty:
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
        for row in Tables(subject.tables).rows(GATES).to_dict("records")
    ]
    cells = pd.DataFrame(rows)
    caption = "A part is not testable at this size unless every seed reaches what it needs."
    return Listing(
        "What the models have reached", cells.loc[:, (cells != "").any()], [caption] * bool(rows)
    )


def _checks(subject: Judged) -> Listing:
    listing = parts_table(subject, CHECKS, "Checks: other measures, and the controls")
    return listing if len(_decided(subject)) else Listing(listing.title, pd.DataFrame())


SECTION: Section[Any] = Section(
    "Claims of the papers",
    [claim_verdicts],
    _findings,
    [
        _claims,
        _gates,
        partial(parts_table, table=CLAIMS_TABLE, title="Each part of each claim"),
        _checks,
    ],
    question="Do the papers' claims hold?",
    kinds=("training", "analysis"),
)
SECTIONS = [SECTION]
