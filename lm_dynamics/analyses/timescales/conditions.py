"""Each condition against the main one, unit by unit."""

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.timescales.drawing import half_time_label, position_axis, scatter_units
from lm_dynamics.analyses.timescales.maps import layer_row, studied_units
from lm_dynamics.analyses.timescales.report import draw_layer_curve
from lm_dynamics.analyses.timescales.tables import (
    CONDITION_COMPARISON,
    CONDITION_CURVES,
    CONDITIONS,
    CURVES,
)
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Listing, Section, plot
from lm_dynamics.report import look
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
    return [name for name in names if name != results.fact("condition")]


def _comparison(results: Tables, condition: str, measure: str) -> dict[str, float]:
    where = {"reference": results.fact("condition"), "layer": results.studied_layer}
    return results.row(CONDITION_COMPARISON, "r", condition=condition, measure=measure, **where)


def _against_main(results: Tables, measure: str, label: str) -> Figure | None:
    main, pairs = studied_units(results, measure), {}
    for name in [] if main.empty else _others(results):
        other = results.rows(CONDITIONS, measure, condition=name, layer=results.studied_layer)
        both = main.merge(other[["unit", measure]], on="unit", suffixes=("", "_other"))
        if not both.empty:
            pairs[name] = both
    if not pairs:
        return None
    figure, axes = look.panels(len(pairs), size=(1.9, 1.9))
    for ax, (name, both) in zip(axes, pairs.items(), strict=True):
        scatter_units(ax, both, measure, f"{measure}_other")
        top = both[[measure, f"{measure}_other"]].to_numpy().max() or 1.0
        ax.plot([0, top], [0, top], color=look.GREY, linewidth=0.6, zorder=0)
        if row := _comparison(results, name, measure):
            ax.text(0.04, 0.97, f"r = {signed(row['r'])}", transform=ax.transAxes, va="top")
        ax.set_title(f"Layer {results.studied_layer}, {condition_name(name)}")
        ax.set(xlabel=f"{label}, {condition_name(results.fact('condition'))}", ylabel=label)
    return look.with_legend(figure)


@plot(
    "Half-times, condition against condition",
    "Each dot is a unit of the studied layer. Below the diagonal, it forgets sooner than in the "
    "main condition.",
)
def conditions_half_time(results: Tables) -> Figure | None:
    return _against_main(results, "half_time", half_time_label(results))


@plot(
    "Areas, condition against condition",
    "The same without a fit, so with the units that have none.",
)
def conditions_area(results: Tables) -> Figure | None:
    return _against_main(results, "area", "Area")


@plot(
    "The studied layer in each condition",
    "A curve that jumps towards 1 at the onset means that the boundary resets the context. Bands "
    "are 95% intervals over trials.",
)
def conditions_layer_correlation(results: Tables) -> Figure | None:
    layer, others = results.studied_layer, _others(results)
    if not set(others) - {"untrained"}:  # the first figure of the layers has that one
        return None
    curves = {results.fact("condition"): results.array(CURVES, f"correlation_{layer}")}
    for name in others:
        curves[name] = results.array(CONDITION_CURVES, f"{name}_correlation_{layer}")
    drawn = {name: r for name, r in curves.items() if r is not None}
    if not drawn or CURVES not in results:
        return None
    figure, (ax,) = look.panels(size=(4.2, 2.0))
    # A condition keeps its colour on the second text.
    bases = [
        name.replace("second_text", "").strip("_") or results.fact("condition") for name in drawn
    ]
    for base, (name, r) in zip(bases, drawn.items(), strict=True):
        shade = look.GREY if name == "untrained" else look.colour(bases.index(base))
        draw_layer_curve(ax, results, r, shade, condition_name(name))
        ax.lines[-1].set_linestyle("-" if name == base else "--")
    ax.set_ylabel("Intact against other context (r)")
    position_axis(ax, results)
    return look.with_legend(figure)


def findings(results: Tables) -> list[str]:
    sentences, main = [], layer_row(results)
    for name in _others(results):
        row, layer = _comparison(results, name, "half_time"), layer_row(results, name)
        if name == "untrained" or not (layer and main):
            continue
        if not row:
            sentences.append(
                f"The {condition_name(name)} condition cannot be correlated with the main one: "
                "too few units have half-times that vary in both."
            )
            continue
        sentence = (
            f"In the {condition_name(name)} condition the mean half-time is "
            f"{number(row['mean'], '.1f')} {results.token_name}, against "
            f"{number(row['reference_mean'], '.1f')} in the main one, and the two maps "
            f"correlate at r = {signed(row['r'])} ({counted(int(row['n']), 'unit')})."
        )
        if name.endswith("sentence") and known(layer["share_zero"], main["share_zero"]):
            sentence += (
                f" After a full stop {percent(layer['share_zero'])} of units have timescale 0, "
                f"against {percent(main['share_zero'])}."
            )
        sentences.append(sentence)
    return sentences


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
        for name in [results.fact("condition"), *_others(results)]
        if _others(results) and (layer := layer_row(results, name))
    ]
    return Listing(f"Layer {results.studied_layer} in each condition", pd.DataFrame(rows))


SECTION = Section(
    "Conditions",
    [conditions_half_time, conditions_area, conditions_layer_correlation],
    findings,
    [condition_table],
    absent="No further condition was run.",
)
