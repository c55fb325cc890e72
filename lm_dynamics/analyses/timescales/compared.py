"""Maps in a comparison. Different architectures get common axes: relative depth, and words."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.timescales import maps
from lm_dynamics.analyses.timescales.maps import layer_row, window_of
from lm_dynamics.analyses.timescales.tables import CONDITIONS, CURVES
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Finding, Lead, Listing, plot
from lm_dynamics.report import look
from lm_dynamics.report.gains import LEAST_GAIN
from lm_dynamics.report.layers import site_name
from lm_dynamics.report.overlays import MARKS, Panel, overlaid, overlay_plot, overlay_rows
from lm_dynamics.report.pools import (
    ANALYSED,
    Compared,
    Comparison,
    Pool,
    Reading,
    ahead,
    for_each_pool,
    runs_of,
)
from lm_dynamics.report.wording import count, figures, known, listed, number, percent

Labels = tuple[str, str]
_AREA, _RETAINED = ("Over {words} words", "Mean area"), ("After {words} words", "Mean retained")
_BOTTOM, _TOP = ((f"{end} layer", "Share of the difference left") for end in ("Bottom", "Top"))
_VIEWS: dict[str, Callable[[pd.DataFrame], pd.Series]] = {  # of the table of `remaining`
    "area": lambda table: table.mean(),
    "retained": lambda table: table.iloc[-1],
    "bottom": lambda table: table.iloc[:, 0],
    "top": lambda table: table.iloc[:, -1],
}


def _fingerprint(run: Tables) -> str | None:
    return trials.fingerprint if (trials := run.about.trials) else None


def _architectures(comparison: Comparison) -> tuple[list[Pool], int]:
    """The pools with a map that can be put in words, unless all are of one architecture; and the
    most whole words that each one's shared segment holds."""
    pools = [
        pool
        for pool in comparison.of("analysis")
        if all(CURVES in r and CONDITIONS in r and r.tokens_per_word for r in pool.runs.values())
    ]
    if len({(r.about.cell, r.about.level, len(r.about.widths)) for r in runs_of(pools)}) < 2:
        return [], 0
    lengths = [(window_of(run)[-1] + 1) / (run.tokens_per_word or 1) for run in runs_of(pools)]
    return pools, max(1, int(min(lengths)))


def remaining(run: Tables, words: int, untrained: bool = False) -> pd.DataFrame:
    """The share of its difference that a unit has left, on average: by words read, and by depth.

    It is interpolated between tokens, at the text's mean number of tokens to a word.
    """
    condition = "untrained" if untrained else maps.main_condition(run)
    read, depth, columns = np.arange(1, words + 1), len(run.about.widths), {}
    ends = np.maximum(read * (run.tokens_per_word or 1) - 1, 0)  # the position of a word's end
    for _, units in run.rows(CONDITIONS, "area", condition=condition).groupby("layer"):
        mean = maps.relative_curves(run, units, condition).mean(axis=1)
        columns[(units["layer"].iloc[0] + 1) / depth] = np.interp(ends, mean.index, mean)
    return pd.DataFrame(columns, index=read, dtype=float)


def _viewed(run: Tables, words: int, view: str, untrained: bool = False) -> pd.Series:
    table = remaining(run, words, untrained)
    return pd.Series(dtype=float) if table.empty else _VIEWS[view](table)


def _side_by_side(comparison: Comparison, x_label: str, **views: Labels) -> pd.DataFrame | None:
    """A panel for each view, given its title and the label of its y-axis."""
    (pools, words), panels = _architectures(comparison), []
    for view, (title, label) in views.items():
        curve = partial(_viewed, words=words, view=view)
        control = "untrained", partial(curve, untrained=True)
        panels.append(Panel(title.format(words=words), label, curve, control, x_label))
    return overlay_rows(pools, panels)


@plot(
    partial(_side_by_side, x_label="Relative depth", area=_AREA, retained=_RETAINED),
    "Memory against relative depth",
    "Layer L of n is at depth (L + 1) / n. Area and retained are taken over the same number of "
    "words for every model, whatever its tokens.",
    marks=MARKS,
)
def side_by_side_depth(rows: pd.DataFrame, _: Comparison) -> Figure:
    for ax in (figure := overlaid(rows)).axes:
        ax.set_xlim(0, 1.04)
        look.from_zero(ax)
    return figure


@plot(
    partial(_side_by_side, x_label="Shared words read", bottom=_BOTTOM, top=_TOP),
    "Memory against distance",
    "The share of its difference that a unit has left, on average. Tokens are turned into words "
    "at each model's mean number of tokens to a word.",
    marks=MARKS,
)
def side_by_side_distance(rows: pd.DataFrame, _: Comparison) -> Figure:
    for ax in (figure := overlaid(rows)).axes:
        ax.locator_params("x", integer=True)
        look.from_zero(ax)
    return figure


def _top(words: int, measure: str, untrained: bool = False) -> Reading:
    return lambda run: _viewed(run, words, measure, untrained).get(1.0)


def _most_kept(pools: list[Pool], words: int) -> Finding:
    """An untrained model has an area too, so the largest counts only if training added to it."""
    area, untrained = _top(words, "area"), _top(words, "area", untrained=True)
    leader, clear = ahead({pool.name: pool.values(area) for pool in pools}) or ("", False)
    sentence, value = "No model's top layer has the largest area in every seed.", np.nan
    for pool in (pool for pool in pools if pool.name == leader):
        value, doubt = pool.mean(area), ", though there are too few seeds to rule out chance"
        if not value > pool.mean(untrained) + LEAST_GAIN:
            clear, doubt = False, ", but it is not shown to be more than an untrained one's"
        sentence = f"The top layer of {leader} has the largest area{doubt * (not clear)}."
    sites = {pool.name: site_name(pool.first) for pool in pools}
    if len(set(sites.values())) > 1:
        named = listed(f"{site}s in {name}" for name, site in sites.items())
        sentence += f" This sets different things against each other: {named}."
    terms = (
        "Area is the share of the difference between two contexts that a unit keeps, averaged "
        f"over the next {words} words: 0 if it forgets at once, and 1 if it forgets nothing."
    )
    return Finding(sentence, "largest_area", value, clear=clear, lead=Lead.NEEDED, terms=terms)


def _top_areas(comparison: Comparison) -> Iterator[Finding]:
    pools, words = _architectures(comparison)
    area, untrained = _top(words, "area"), _top(words, "area", untrained=True)
    if pools:
        yield _most_kept(pools, words)
    for pool in pools:
        control, against = pool.mean(untrained), f", against {pool.spread(untrained, number)}"
        sentence = f"For {pool.label}, the top layer's mean area over {words} words is "
        sentence += pool.spread(area, number)
        sentence += f"{against} untrained." if known(control) else ". It has no untrained control."
        yield Finding(sentence, "top_area", pool.mean(area), control=control, sample=len(pool.runs))
    if len(sets := set(map(_fingerprint, runs_of(pools)))) > 1:
        sentence = (
            "The trials or their windows differ. To read the same sentences, give every analysis "
            "one stimuli.jsonl: analysis.condition=stimuli analysis.stimuli=FILE"
        )
        yield Finding(sentence, "sets_of_trials", len(sets))


def _top_layers(comparison: Comparison) -> Listing:
    pools, words = _architectures(comparison)
    columns: dict[str, tuple[Reading, Callable[[Any], str]]] = {
        "layers": (lambda run: len(run.about.widths), count),
        "trials": (lambda run: run.about.trials and run.about.trials.count, count),
        "tokens to a word": (lambda run: run.tokens_per_word, figures),
    }
    for measure in ("area", "retained"):
        columns[measure] = _top(words, measure), number
        columns[f"{measure}, untrained"] = _top(words, measure, untrained=True), number
    rows = [[pool.label, *(pool.spread(*each) for each in columns.values())] for pool in pools]
    return Listing(f"The top layer, over {words} words", pd.DataFrame(rows, columns=["", *columns]))


def _share_at_least(run: Tables) -> pd.Series:
    """The percentage of counted units with at least each timescale. A counter has none."""
    if (units := maps.studied_units(run).query("speed != ''")).empty or CURVES not in run:
        return pd.Series(dtype=float)
    slowness, bounds = maps.slowness(units), np.arange(window_of(run)[-1] + 1)
    return pd.Series([100 * (slowness >= bound).mean() for bound in bounds], bounds)


def _layer_curve(run: Tables) -> pd.Series:
    r = run.array(CURVES, f"correlation_{run.studied_layer}")
    return pd.Series(dtype=float) if r is None else pd.DataFrame(r, columns=window_of(run)).mean()


def _timescale_rows(comparison: Comparison) -> pd.DataFrame | None:
    pools = comparison.of("analysis")
    time = " or ".join(sorted({run.token_name for run in runs_of(pools)}))
    panels = [
        Panel("", "Units at least this slow (%)", _share_at_least, x_label=f"Timescale ({time})"),
        Panel("", "Intact against random context (r)", _layer_curve, x_label=f"Position ({time})"),
    ]
    return overlay_rows(pools, panels)


def _studied(column: str) -> Reading:
    return lambda run: layer_row(run).get(column)


def _long_units(comparison: Comparison) -> Iterator[Finding]:
    pools, share = comparison.of("analysis"), _studied("share_long")
    return for_each_pool(pools, "share_long", "the share of long units", share, percent)


_TITLE = "Timescales of the studied layer"
_READING = "The higher the left curve, the slower the units."
SECTIONS = [
    Compared(
        "Side by side",
        [side_by_side_depth, side_by_side_distance],
        _top_areas,
        [_top_layers],
        question="How do the architectures differ in memory?",
    ),
    Compared(
        ANALYSED,
        [overlay_plot("compared_timescales", _TITLE, _timescale_rows, _READING)],
        _long_units,
        question="How many of their units are slow?",
        headlines={
            "long units": (_studied("share_long"), percent),
            "short units": (_studied("share_short"), percent),
            "median half-time": (_studied("median_half_time"), number),
            "r at the onset": (_studied("onset_r"), number),
        },
        must_agree={"were measured on different trials: their timescales": _fingerprint},
    ),
]
