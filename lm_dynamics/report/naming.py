"""Sections on units are written once. Where the units are heads, they are made to say so."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Finding, Listing, Plot, Section
from lm_dynamics.report.layers import unit_name

_UNIT = re.compile(r"\b[Uu]nit(?=s?\b)")
_NAMED_BY_USERS = ["task", "condition", "feature"]  # the columns that sentences and legends quote


def says_head(results: Tables) -> bool:
    """If a user's own name holds the word `unit`, it must stay, and so heads are called units."""
    if unit_name(results) != "head":
        return False
    tables = [rows for rows in results.values() if isinstance(rows, pd.DataFrame)]
    names = {name for rows in tables for c in _NAMED_BY_USERS for name in rows.get(c, ())}
    return not any(_UNIT.search(str(name)) for name in names)


def _said(text: str) -> str:
    return _UNIT.sub(lambda match: "Head" if match[0] == "Unit" else "head", text)


def of_heads(section: Section[Tables]) -> Section[Tables]:
    """The names of figures and measures stay, and so do the cells of tables."""

    def findings(results: Tables) -> Iterator[Finding]:
        for f in filter(None, section.findings(results)):
            yield replace(
                f, sentence=_said(f.sentence), question=_said(f.question), terms=_said(f.terms)
            )

    def listing(number: int, results: Tables) -> Listing:
        made = section.listings[number](results)
        cells = made.cells.rename(columns=lambda name: _said(str(name)))
        return Listing(_said(made.title), cells, [*map(_said, made.caption)])

    return replace(
        section,
        title=_said(section.title),
        plots=[*map(_plot_of_heads, section.plots)],
        findings=findings,
        listings=[partial(listing, number) for number in range(len(section.listings))],
        question=_said(section.question),
        methods=lambda results: map(_said, section.methods(results)),
        absent=_said(section.absent),
    )


def _plot_of_heads(plot: Plot[Tables]) -> Plot[Tables]:
    def draw(rows: pd.DataFrame, labels: Tables) -> Figure:
        figure = plot.draw(rows, labels)
        for ax in figure.axes:
            ax.set(xlabel=_said(ax.get_xlabel()), ylabel=_said(ax.get_ylabel()))
            ax.set_title(_said(ax.get_title("left")))
        for text in (text for legend in figure.legends for text in legend.get_texts()):
            text.set_text(_said(text.get_text()))
        return figure

    return replace(
        plot,
        title=_said(plot.title),
        reading=_said(plot.reading),
        draw=draw,
        absent=_said(plot.absent),
        marks={_said(sentence): condition for sentence, condition in plot.marks.items()},
        remark=lambda results: _said(plot.remark(results)),
    )
