"""The map of timescales: how fast each layer and each unit forgets its context."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lm_dynamics.analyses.timescales.drawing import (
    half_time_label,
    position_axis,
    scatter_units,
    timescale_bar,
    timescale_colours,
)
from lm_dynamics.analyses.timescales.maps import (
    correlation_row,
    has_learned,
    layer_row,
    logistic,
    studied_units,
    too_slow,
    window_of,
)
from lm_dynamics.analyses.timescales.tables import (
    CONDITION_CURVES,
    CONDITIONS,
    CURVES,
    LAYERS,
    UNITS,
)
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Listing, Section, plot
from lm_dynamics.report import look
from lm_dynamics.report.layers import drawn_layers, is_deep, which_layers
from lm_dynamics.report.wording import (
    capitalised,
    count,
    counted,
    known,
    layer_name,
    listed,
    number,
    percent,
    signed,
)

_RELIABLE = 0.7  # a split-half r below this is flagged
_LEAST_GAP = 0.05  # in r at the onset, beyond the untrained model's gap between layers


def main_layers(results: Tables) -> list[dict[Any, Any]]:
    """The main condition's rows of layers.csv."""
    return results.rows(LAYERS, condition=results.fact("condition")).to_dict("records")


def findings(results: Tables) -> list[str]:
    if not (layer := layer_row(results)):
        return []
    sentences = [
        _shares(results, layer),
        layer_order(results),
        _reliability(layer),
        _gates(results),
        _left_out(results),
    ]
    return [sentence for sentence in sentences if sentence]


def _shares(results: Tables, layer: dict[str, Any]) -> str:
    name = layer_name(layer["layer"])
    if not layer["counted"]:
        dead = f": {count(layer['dead'])} are dead" * (layer["dead"] > 0)
        return f"None of the {count(layer['units'])} units of {name} has a timescale{dead}."
    sentence = (
        f"In {name}, {percent(layer['share_short'])} of units have a timescale under "
        f"{results.fact('short_below')} {results.token_name} and {percent(layer['share_long'])} "
        f"one of {results.fact('long_from')} or more ({count(layer['counted'])} of "
        f"{count(layer['units'])} units counted, {counted(layer['trials'], 'trial')})."
    )
    if (null := layer_row(results, "untrained")) and null["counted"]:
        sentence += (
            f" An untrained model of the same shape gives {percent(null['share_short'])} and "
            f"{percent(null['share_long'])}."
        )
    if kinds := _dead_and_counters(layer):
        sentence += f" The layer has {kinds}."
    if slower := layer["slower_than_window"]:
        sentence += (
            f" In {counted(slower, 'unit')}, over half of the context's effect outlasts the window."
        )
    return sentence


def _dead_and_counters(layer: dict[Any, Any]) -> str:
    nouns = {"dead": "dead unit", "counters": "counter"}
    kinds = [counted(int(layer[name]), noun) for name, noun in nouns.items() if layer[name] > 0]
    return " and ".join(kinds)


def _left_out(results: Tables) -> str:
    layers = pd.DataFrame(main_layers(results))
    if not (kinds := _dead_and_counters(layers[["dead", "counters"]].sum().to_dict())):
        return ""
    return (
        f"The model has {kinds} in all. A dead unit is constant on the text, and is in no share "
        "or test. A counter seems long only when contexts differ in length, and is not called long."
    )


def learned_order(results: Tables) -> int:
    """1 if higher layers depend more on context, clearly beyond the control; -1 if less."""
    layers = main_layers(results)
    null = results.rows(LAYERS, "onset_r", condition="untrained")["onset_r"].tolist()
    if len(null) != len(layers) or not has_learned(results):
        return 0
    excess = layers[0]["onset_r"] - layers[-1]["onset_r"] - (null[0] - null[-1])
    # The gaps of two untrained models differ by about 0.6 over the root of their width.
    least = max(_LEAST_GAP, 1.2 / np.sqrt(min(layer["units"] for layer in layers)))
    if excess >= least and all(b["onset_r_high"] < a["onset_r_low"] for a, b in pairwise(layers)):
        return 1
    is_rising = all(b["onset_r_low"] > a["onset_r_high"] for a, b in pairwise(layers))
    return -int(is_rising and excess <= -least)


def layer_order(results: Tables) -> str:
    layers = [row for row in main_layers(results) if known(row["onset_r_low"], row["onset_r_high"])]
    if len(layers) < 2 or is_deep(results) or not results.is_recurrent:  # see depth.py
        return ""
    values = listed(f"{number(row['onset_r'])} in {layer_name(row['layer'])}" for row in layers)
    measured = f"the states after the true and a random context correlate at {values}"
    null = results.rows(LAYERS, "onset_r", condition="untrained")["onset_r"]
    if len(null) != len(layers):
        return f"At the first shared token, {measured}. There is no untrained control."
    opening = {
        1: "Higher layers depend more on context",
        -1: "Higher layers depend less on context",
        0: "The layers show no learned order of dependence on context",
    }[learned_order(results)]
    return (
        f"{opening}: at the first shared token, {measured}. An untrained model gives "
        f"{listed(map(number, null))}."
    )


def _reliability(layer: dict[str, Any]) -> str:
    half_time, area = layer["reliability_half_time"], layer["reliability_area"]
    if not known(half_time, area):
        return ""
    doubt = " Single units' half-times are therefore noisy: raise analysis.trials."
    return (
        f"Two halves of the trials give maps that agree at r = {signed(half_time)} in half-time "
        f"and {signed(area)} in area.{doubt if half_time < _RELIABLE else ''}"
    )


def _gates(results: Tables) -> str:
    agreements = [
        f"{signed(row['spearman'])} with the measured {y} ({counted(int(row['n']), 'unit')})"
        for y in ("timescale", "area")
        if (row := correlation_row(results, "gate_timescale", y, "spearman"))
    ]
    if not agreements:
        return ""
    return f"The timescale read from the gates has a rank correlation of {listed(agreements)}."


def layer_table(results: Tables) -> Listing:
    rows = [
        {
            "layer": str(row["layer"]),
            "units": count(row["units"]),
            "dead": count(row["dead"]),
            "counters": count(row["counters"]),
            "fitted": count(row["fitted"]),
            "slower than the window": count(row["slower_than_window"]),
            "short": percent(row["share_short"]),
            "long": percent(row["share_long"]),
            "median half-time": number(row["median_half_time"]),
            "mean area": number(row["mean_area"]),
            "median R²": number(row["median_r_squared"]),
            "split-half r": signed(row["reliability_half_time"]),
        }
        for row in main_layers(results)
    ]
    return Listing("Each layer's map", pd.DataFrame(rows))


_NO_FITS = "No unit's curve could be fitted."
_DIFFERENCE = "Difference (z-scores)"


def draw_layer_curve(ax: Axes, results: Tables, r: np.ndarray, shade: str, label: str) -> None:
    """The mean of `r` (trials, positions), with its 95% interval over trials."""
    trials = pd.DataFrame(r)
    mean, half = trials.mean(), 1.96 * trials.sem()
    ax.plot(window_of(results), mean, color=shade, label=label)
    look.band(ax, window_of(results), mean - half, mean + half, shade)


@plot(
    "The timescale distribution",
    "A unit's timescale is how many tokens its difference takes to fall halfway, rounded down. "
    "The outline is an untrained model of the same shape; a hatched bar at the right holds units "
    "too slow to fit.",
    _NO_FITS,
    which_layers,
)
def timescale_distribution(results: Tables) -> Figure | None:
    if not (layers := drawn_layers(results, results.distinct(UNITS, "layer", "slow_rank"))):
        return None
    untrained = results.rows(CONDITIONS, "timescale", condition="untrained")
    longest = max([*results.distinct(UNITS, "timescale"), *untrained["timescale"]], default=0)
    edges = np.arange(max(longest, results.fact("long_from") or 0) + 2) - 0.5
    figure, axes = look.panels(len(layers), size=(2.3, 1.6))
    for ax, layer in zip(axes, layers, strict=True):
        units = _counted(results.rows(UNITS, layer=layer))
        ax.stairs(_histogram(units, edges), edges, fill=True, color=look.BLUE, label="this model")
        ticks = np.arange(0, len(edges) - 1, 1 + len(edges) // 6)
        ax.set_xticks(ticks)
        if beyond := too_slow(units).mean():
            apart = edges[-1] + 1 + len(edges) / 10
            ax.bar(
                apart, beyond, 1, fc="white", ec=look.BLUE, hatch="//////", label="too slow to fit"
            )
            ax.set_xticks([*ticks, apart], [*map(str, ticks), "more"])
        null = _counted(results.rows(CONDITIONS, condition="untrained", layer=layer))
        if not null.empty:
            ax.stairs(_histogram(null, edges), edges, color=look.ORANGE, lw=1.1, label="untrained")
        ax.set(title=capitalised(layer_name(layer)), ylabel="Share of units")
        ax.set_xlabel(f"Timescale ({results.token_name})")
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    return look.with_legend(figure)


def _counted(units: pd.DataFrame) -> pd.DataFrame:
    return units[units["speed"] != ""]


def _histogram(units: pd.DataFrame, edges: np.ndarray) -> np.ndarray:
    return np.histogram(units["timescale"].dropna(), edges)[0] / len(units)


@plot(
    "How each layer converges",
    "Two runs read different contexts and then, from position 0, the same tokens. The later a "
    "layer's correlation nears 1, the longer it holds context. Bands are 95% intervals over "
    "trials.",
    remark=which_layers,
)
def layer_correlation(results: Tables) -> Figure | None:
    layers = drawn_layers(results, results.distinct(UNITS, "layer"))
    curves = {layer: results.array(CURVES, f"correlation_{layer}") for layer in layers}
    drawn = {layer: r for layer, r in curves.items() if r is not None and np.isfinite(r).any()}
    if not drawn:
        return None
    figure, (ax,) = look.panels(size=(3.4, 1.9))
    for layer, r in drawn.items():
        draw_layer_curve(ax, results, r, layers[layer], layer_name(layer))
        null = results.array(CONDITION_CURVES, f"untrained_correlation_{layer}")
        if null is not None:
            mean = pd.DataFrame(null).mean()
            ax.plot(window_of(results), mean, "--", color=layers[layer], lw=0.9)
    if results.array(CONDITION_CURVES, "untrained_correlation_0") is not None:
        look.key(ax, "untrained", linestyle="--", linewidth=0.9)
    ax.set_ylabel("Intact against random context (r)")
    position_axis(ax, results)
    return look.with_legend(figure)


@plot(
    "Example units",
    "The units at the 10th, 50th and 90th percentile of half-time, and the slowest fitted one. "
    "The half-time is where the fit has fallen halfway from position 0 to the window's end.",
    _NO_FITS,
)
def example_units(results: Tables) -> Figure | None:
    units, layer = studied_units(results, "half_time"), results.studied_layer
    difference = results.array(CURVES, f"difference_{layer}")
    error = results.array(CURVES, f"error_{layer}")
    if units.empty or difference is None or error is None:
        return None
    ranks = sorted({round(share * (len(units) - 1)) for share in (0.1, 0.5, 0.9, 1)})
    chosen = units.sort_values("half_time").iloc[ranks]
    figure, axes = look.panels(len(chosen), columns=2, size=(2.5, 1.4))
    x = window_of(results)
    fine = np.linspace(x[0], x[-1], 200)
    for ax, unit, fit in zip(axes, chosen.to_dict("records"), logistic(chosen, fine), strict=True):
        y, half = difference[unit["unit"]], 1.96 * error[unit["unit"]]
        ax.plot(x, y, "o", color=look.BLUE, ms=2.2, mew=0, label="measured (95% band)")
        look.band(ax, x, y - half, y + half, look.BLUE)
        ax.plot(fine, fit, color=look.INK, linewidth=1, label="logistic fit")
        ax.axvline(unit["half_time"], color=look.RED, linewidth=1, label="half-time")
        title = f"Unit {unit['unit']}: half-time {number(unit['half_time'], '.1f')}"
        if known(low := unit["ci_low"], high := unit["ci_high"]):
            ax.axvspan(low, high, color=look.RED, alpha=0.18, linewidth=0)
            title += f" ({number(low, '.1f')} to {number(high, '.1f')})"
        ax.set(title=title, ylabel=_DIFFERENCE, ylim=(0, None))
        position_axis(ax, results)
    return look.with_legend(figure)


@plot(
    "All fitted curves",
    "One line for each unit that could be fitted, coloured by its half-time. Slow units are drawn "
    "on top.",
    _NO_FITS,
    which_layers,
)
def fitted_curves(results: Tables) -> Figure | None:
    layers = drawn_layers(results, results.distinct(UNITS, "layer", "half_time"))
    if not layers or CURVES not in results:
        return None
    colours = timescale_colours(results.rows(UNITS, "half_time")["half_time"])
    x = np.linspace(window_of(results)[0], window_of(results)[-1], 2 * len(window_of(results)))
    figure, axes = look.panels(len(layers), size=(2.3, 1.8), bar=True)
    for ax, layer in zip(axes, layers, strict=True):
        units = results.rows(UNITS, "half_time", layer=layer).sort_values("half_time")
        lines = [np.column_stack([x, y]) for y in logistic(units, x)]
        shades = colours.to_rgba(units["half_time"].to_numpy(), alpha=0.75)
        ax.add_collection(LineCollection(lines, colors=shades, linewidths=0.5))
        ax.autoscale_view()
        ax.set(title=capitalised(layer_name(layer)), ylabel=f"Fitted {_DIFFERENCE.lower()}")
        ax.set_ylim(bottom=0)
        position_axis(ax, results)
    timescale_bar(axes[-1], colours, results, units)
    return figure


@plot(
    "Every unit's curve",
    "One row for each unit that has a timescale or outlasts the window, the slowest at the top. "
    "Each is over its mean before the onset, and stays bright while the unit remembers.",
    _NO_FITS,
    which_layers,
)
def sorted_curves(results: Tables) -> Figure | None:
    layers = drawn_layers(results, results.distinct(UNITS, "layer", "slow_rank"))
    if not layers or CURVES not in results:
        return None
    x = window_of(results)
    figure, axes = look.panels(len(layers), size=(2.3, 2.0), bar=True)
    for ax, layer in zip(axes, layers, strict=True):
        order = results.rows(UNITS, "slow_rank", layer=layer).sort_values("slow_rank")["unit"]
        curves = results[CURVES][f"difference_{layer}"][order]  # (units, positions)
        image = ax.imshow(
            curves / curves[:, x < 0].mean(1, keepdims=True),
            cmap="magma",
            vmin=0,
            vmax=1.2,
            aspect="auto",
            interpolation="none",
            extent=(x[0] - 0.5, x[-1] + 0.5, len(order) + 0.5, 0.5),
        )
        ax.set(title=capitalised(layer_name(layer)), ylabel="Units")
        look.rank_ticks(ax, order)
        position_axis(ax, results)
    look.colour_bar(axes[-1], image, "Relative difference")
    return figure


def _gate_remark(results: Tables) -> str:
    if studied_units(results, "gate_timescale").empty:
        return ""
    return "The gate timescale, −1 / ln(mean gate), needs no trials."


@plot(
    "Other measures against the half-time",
    "A unit's area is its mean difference after the onset over that before: it needs no fit, and "
    "sees a slow tail that the half-time can miss. Each dot is a fitted unit of the studied layer.",
    remark=_gate_remark,
)
def second_opinions(results: Tables) -> Figure | None:
    labels = {"area": "Area", "gate_timescale": f"Gate timescale ({results.token_name})"}
    found = [y for y in labels if not studied_units(results, "half_time", y).empty]
    if not found:
        return None
    figure, axes = look.panels(len(found), size=(2.3, 1.8))
    for ax, y in zip(axes, found, strict=True):
        scatter_units(ax, studied_units(results, "half_time", y), "half_time", y)
        ax.set(xlabel=half_time_label(results), ylabel=labels[y])
        ax.set_title(capitalised(layer_name(results.studied_layer)))
        if y == "gate_timescale":
            look.log_scale(ax, "y")
    return look.with_legend(figure)


SECTION = Section(
    "Timescales",
    [
        timescale_distribution,
        layer_correlation,
        example_units,
        fitted_curves,
        sorted_curves,
        second_opinions,
    ],
    findings,
    [layer_table],
    absent="No timescales were measured.",
)
