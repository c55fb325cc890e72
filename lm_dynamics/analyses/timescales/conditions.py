"""Each condition against the main one, unit by unit."""

from collections.abc import Iterator
from functools import partial
from math import nan

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.timescales import figures, maps
from lm_dynamics.analyses.timescales.maps import layer_row, main_condition
from lm_dynamics.analyses.timescales.tables import CONDITION_COMPARISON, CONDITIONS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Finding, Lead, Listing, Section, plot
from lm_dynamics.report import look
from lm_dynamics.report.drawing import facets
from lm_dynamics.report.wording import (
    condition_name,
    count,
    counted,
    known,
    number,
    percent,
    signed,
)


def _others(results: Tables) -> list[str]:
    names = results.distinct(CONDITIONS, "condition")
    return [name for name in names if name != main_condition(results)]


def _comparison(results: Tables, condition: str, measure: str) -> dict[str, float]:
    where = {"reference": main_condition(results), "layer": results.studied_layer}
    return results.row(CONDITION_COMPARISON, "r", condition=condition, measure=measure, **where)


def _beside_main(results: Tables, measure: str) -> pd.DataFrame | None:
    main = maps.studied_units(results, measure)[["unit", "role", measure]]
    parts = {}
    for name in _others(results):
        other = maps.condition_units(results, name, measure)[["unit", measure]]
        r = _comparison(results, name, measure).get("r", nan)
        parts[name] = main.merge(other, on="unit", suffixes=("_main", "")).assign(r=r)
    return figures.stacked(parts, "condition")


def _against_main(rows: pd.DataFrame, labels: Tables, measure: str, label: str) -> Figure:
    figure, panels = facets(rows, "condition", size=(1.9, 1.9))
    for ax, name, units in panels:
        figures.scatter_units(ax, units, f"{measure}_main", measure)
        top = units[[f"{measure}_main", measure]].to_numpy().max() or 1.0
        ax.plot([0, top], [0, top], color=look.GREY, linewidth=0.6, zorder=0)
        if known(r := units["r"].iloc[0]):
            ax.text(0.04, 0.97, f"r = {signed(r)}", transform=ax.transAxes, va="top")
        ax.set_title(f"Layer {labels.studied_layer}, {condition_name(name)}")
        ax.set(xlabel=f"{label}, {condition_name(main_condition(labels))}", ylabel=label)
    return look.with_legend(figure)


@plot(
    partial(_beside_main, measure="half_time"),
    "Half-times, condition against condition",
    "Each dot is a unit of the studied layer. Below the diagonal, it forgets sooner than in the "
    "main condition.",
)
def conditions_half_time(rows: pd.DataFrame, labels: Tables) -> Figure:
    return _against_main(rows, labels, "half_time", figures.half_time_label(labels))


@plot(
    partial(_beside_main, measure="area"),
    "Areas, condition against condition",
    "Each dot is a unit of the studied layer. An area needs no fit, so units without one are here.",
)
def conditions_area(rows: pd.DataFrame, labels: Tables) -> Figure:
    return _against_main(rows, labels, "area", "Area")


def _layer_curves(results: Tables) -> pd.DataFrame | None:
    if set(_others(results)) <= {"untrained"}:  # which the figure of all layers has
        return None
    names, layer = results.distinct(CONDITIONS, "condition"), results.studied_layer
    return figures.stacked({c: figures.layer_curve(results, layer, c) for c in names}, "condition")


@plot(
    _layer_curves,
    "The studied layer in each condition",
    "A curve that jumps towards 1 at the onset means that the boundary resets the context. Bands "
    "are 95% intervals over trials.",
)
def conditions_layer_correlation(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, (ax,) = look.panels(size=(4.2, 2.0))
    names = rows["condition"].unique()
    # A condition keeps its colour on the second text.
    bases = [name.replace("second_text", "").strip("_") or main_condition(labels) for name in names]
    for name, base in zip(names, bases, strict=True):
        shade = look.GREY if name == "untrained" else look.colour(bases.index(base))
        style = {"label": condition_name(name), "linestyle": "-" if name == base else "--"}
        figures.draw_layer_curve(ax, rows[rows["condition"] == name], shade, **style)
    ax.set_ylabel("Intact against other context (r)")
    figures.position_axis(ax, rows["position"], labels)
    return look.with_legend(figure)


def findings(results: Tables) -> Iterator[Finding]:
    """The untrained model is a condition too, but it is the other findings' control."""
    main = layer_row(results)
    names = [c for c in _others(results) if c != "untrained" and main and layer_row(results, c)]
    for n, name in enumerate(names):
        row, layer = _comparison(results, name, "half_time"), layer_row(results, name)
        sentence = (
            f"In the {condition_name(name)} condition the mean half-time is "
            f"{number(row['mean'], '.1f')} {results.token_name}, against "
            f"{number(row['reference_mean'], '.1f')} in the main one, and the two maps "
            f"correlate at r = {signed(row['r'])} ({counted(int(row['n']), 'unit')})."
            if row
            else f"The {condition_name(name)} condition cannot be correlated with the main one: "
            "too few units have half-times that vary in both."
        )
        if row and name.endswith("sentence") and known(layer["share_zero"], main["share_zero"]):
            sentence += (
                f" After a full stop {percent(layer['share_zero'])} of units have timescale 0, "
                f"against {percent(main['share_zero'])}."
            )
        r, low, high, units = (row.get(column, nan) for column in ("r", "ci_low", "ci_high", "n"))
        lead = Lead.SPARE if n < 2 else None
        yield Finding(sentence, f"r_with_{name}", r, low, high, sample=units, lead=lead)


def condition_table(results: Tables) -> Listing:
    rows = [
        {
            "condition": condition_name(name),
            "trials": count(layer["trials"]),
            "units counted": count(layer["counted"]),
            "short": percent(layer["share_short"]),
            "long": percent(layer["share_long"]),
            "median half-time": number(layer["median_half_time"]),
            "mean area": number(layer["mean_area"]),
            "r with main, half-time": signed(_comparison(results, name, "half_time").get("r")),
            "r with main, area": signed(_comparison(results, name, "area").get("r")),
        }
        for name in [main_condition(results), *_others(results)]
        if _others(results) and (layer := layer_row(results, name))
    ]
    return Listing(f"Layer {results.studied_layer} in each condition", pd.DataFrame(rows))


SECTION = Section(
    "Conditions",
    [conditions_half_time, conditions_area, conditions_layer_correlation],
    findings,
    [condition_table],
    question="Do the timescales hold in other conditions?",
    absent="No further condition was run.",
)
