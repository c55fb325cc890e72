"""The figures of the map: how fast each layer and each unit forgets its context."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap, Normalize, PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lm_dynamics.analyses.timescales import maps
from lm_dynamics.analyses.timescales.tables import CONDITIONS, CURVES, UNITS, MapSummary
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import plot
from lm_dynamics.report import look
from lm_dynamics.report.drawing import facets
from lm_dynamics.report.layers import drawn_layers, which_layers
from lm_dynamics.report.wording import known, layer_name, number

UnitTable = Callable[[Tables, pd.DataFrame], pd.DataFrame]
_NO_FITS = "No unit's curve could be fitted."
_FIT = ["unit", "half_time", "fit_L", "fit_k", "fit_x0", "fit_d"]


def timescale_colours(half_times: Any) -> ScalarMappable:
    # Most units are fast, so a linear scale would paint nearly all of them alike.
    values = np.asarray(half_times, float)
    longest = values[np.isfinite(values)].max(initial=1.0)
    viridis = colormaps["viridis"](np.linspace(0, 0.93, 256))  # its last yellow is lost on white
    colours = ListedColormap(viridis).with_extremes(bad="#DDDDDD")
    return ScalarMappable(PowerNorm(0.5, 0, longest), colours)


def timescale_bar(ax: Axes, colours: ScalarMappable, results: Tables, drawn: pd.DataFrame) -> None:
    """The bar ends in an arrow if some of the `drawn` units are too slow to be fitted."""
    ticks = [tick for tick in (0, 1, 2, 5, 10, 20, 40, 60) if tick <= colours.get_clim()[1]]
    extend = "max" if maps.too_slow(drawn).any() else "neither"
    look.colour_bar(ax, colours, half_time_label(results), ticks=ticks, extend=extend)


def half_time_label(results: Tables) -> str:
    return f"Half-time ({results.token_name})"


def position_axis(ax: Axes, positions: Any, labels: Tables) -> None:
    ax.axvline(0, color=look.GREY, linewidth=0.6, linestyle=":")
    ax.set_xlim(np.min(positions), np.max(positions))
    ax.set_xlabel(f"Position ({labels.token_name} from the onset)")


def stacked(parts: Mapping[Any, pd.DataFrame | None], *names: str) -> pd.DataFrame | None:
    """One table, whose first columns hold the parts' keys. None if no part has rows."""
    filled = {key: rows for key, rows in parts.items() if rows is not None and len(rows)}
    return pd.concat(filled, names=list(names)).reset_index(list(names)) if filled else None


def layer_curve(results: Tables, layer: int, condition: str = "") -> pd.DataFrame | None:
    """By position, a layer's mean r with its 95% interval over trials."""
    trials = pd.DataFrame(maps.array_of(results, f"correlation_{layer}", condition))
    if (r := trials.mean()).isna().all():
        return None
    half = 1.96 * trials.sem()
    columns = {"position": maps.window_of(results), "r": r, "ci_low": r - half, "ci_high": r + half}
    return pd.DataFrame(columns)


def draw_layer_curve(ax: Axes, rows: pd.DataFrame, shade: str, **style: Any) -> None:
    ax.plot(rows["position"], rows["r"], color=shade, **style)
    look.band(ax, rows["position"], rows["ci_low"], rows["ci_high"], shade)


def scatter_units(ax: Axes, units: pd.DataFrame, x: str, y: str) -> None:
    """A dot for each unit, and a mark for each that has a role."""
    plain = units[~units["role"].isin(look.ROLE_MARK)]
    ax.plot(plain[x], plain[y], "o", color="#777777", ms=2.6, mew=0, alpha=0.6)
    for role, (shade, marker) in look.ROLE_MARK.items():
        if not (chosen := units[units["role"] == role]).empty:
            ax.plot(chosen[x], chosen[y], marker, color=shade, ms=4.5, mew=0, label=role)


def _by_layer(order: str, table: UnitTable) -> Callable[[Tables], pd.DataFrame | None]:
    """`table` for each drawn layer, of the units that have a value in `order`, sorted by it."""

    def rows(results: Tables) -> pd.DataFrame | None:
        layers = drawn_layers(results, results.distinct(UNITS, "layer", order))
        units = {n: results.rows(UNITS, order, layer=n).sort_values(order) for n in layers}
        return stacked({n: table(results, units[n]) for n in layers if CURVES in results}, "layer")

    return rows


def _shares(results: Tables) -> pd.DataFrame | None:
    """A unit that is too slow to fit has an infinite timescale."""
    if not (about := results.record(MapSummary)):
        return None
    null = results.rows(CONDITIONS, condition="untrained")
    measured = [*results.distinct(UNITS, "timescale"), *null["timescale"].dropna()]
    bins = pd.Index([*np.arange(max([about.long_from, *measured]) + 1), np.inf], name="timescale")

    def shares(units: pd.DataFrame, layer: int) -> pd.DataFrame | None:
        if (units := units[(units["speed"] != "") & (units["layer"] == layer)]).empty:
            return None
        counts = units["timescale"].mask(maps.too_slow(units), np.inf).value_counts()
        return (counts.reindex(bins, fill_value=0) / len(units)).reset_index(name="share")

    models = {"this model": results.rows(UNITS), "untrained": null}
    layers = drawn_layers(results, results.distinct(UNITS, "layer", "slow_rank"))
    parts = {(n, model): shares(units, n) for n in layers for model, units in models.items()}
    return stacked(parts, "layer", "model")


@plot(
    _shares,
    "The timescale distribution",
    "A unit's timescale is how many tokens its difference takes to fall halfway, rounded down.",
    marks={
        "The outline is an untrained model of the same shape.": "model == 'untrained'",
        "Units too slow to fit stand apart at the right.": "timescale == inf and share > 0",
    },
    absent=_NO_FITS,
    remark=which_layers,
)
def timescale_distribution(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, "layer", size=(2.3, 1.6))
    edges = np.arange(rows["timescale"].nunique()) - 0.5
    ticks, apart = np.arange(0, len(edges) - 1, 1 + len(edges) // 6), 1.1 * len(edges) - 0.5
    for ax, layer, part in panels:
        (*shares, beyond), *null = (each.tolist() for _, each in part.groupby("model")["share"])
        ax.stairs(shares, edges, fill=True, color=look.BLUE, label="this model")
        ax.set_xticks(ticks)
        if beyond:
            ax.bar(apart, beyond, 1, fc="w", ec=look.BLUE, hatch="//////", label="too slow to fit")
        for *theirs, slower in null:
            ax.stairs(theirs, edges, color=look.ORANGE, lw=1.1, label="untrained")
            if slower:
                ax.stairs([slower], [apart - 0.5, apart + 0.5], color=look.ORANGE, lw=1.1)
        if beyond or any(each[-1] for each in null):
            ax.set_xticks([*ticks, apart], [*map(str, ticks), "more"])
        ax.set(title=f"Layer {layer}", ylabel="Share of units")
        ax.set_xlabel(f"Timescale ({labels.token_name})")
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    return look.with_legend(figure)


def _layer_curves(results: Tables) -> pd.DataFrame | None:
    layers = drawn_layers(results, results.distinct(UNITS, "layer"))
    parts = {(n, c): layer_curve(results, n, c) for n in layers for c in ("", "untrained")}
    return stacked(parts, "layer", "control")


@plot(
    _layer_curves,
    "How each layer converges",
    "Two runs read different contexts and then, from position 0, the same tokens. The later a "
    "layer's correlation nears 1, the longer it holds context. Bands are 95% intervals over "
    "trials.",
    remark=which_layers,
)
def layer_correlation(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, (ax,) = look.panels(size=(3.4, 1.9))
    for layer, shade in drawn_layers(labels, rows["layer"].unique()).items():
        curves = rows[rows["layer"] == layer]
        draw_layer_curve(ax, curves.query("control == ''"), shade, label=layer_name(layer))
        if len(null := curves.query("control != ''")):
            ax.plot(null["position"], null["r"], "--", color=shade, lw=0.9)
    if (rows["control"] != "").any():
        look.key(ax, "untrained", linestyle="--", linewidth=0.9)
    ax.set_ylabel("Intact against random context (r)")
    position_axis(ax, rows["position"], labels)
    return look.with_legend(figure)


def _examples(results: Tables) -> pd.DataFrame | None:
    """Each unit's curve with its standard error, beside its fit and its half-time's interval."""
    units = maps.studied_units(results, "half_time").sort_values("half_time")
    if units.empty or CURVES not in results:
        return None
    ranks = sorted({round(share * (len(units) - 1)) for share in (0.1, 0.5, 0.9, 1)})
    chosen = units.iloc[ranks][[*_FIT, "ci_low", "ci_high"]]
    rows = chosen.merge(pd.Series(maps.window_of(results), name="position"), how="cross")
    for name in ("difference", "error"):
        rows[name] = results[CURVES][f"{name}_{results.studied_layer}"][chosen["unit"]].ravel()
    return rows


@plot(
    _examples,
    "Example units",
    "The units at the 10th, 50th and 90th percentile of half-time, and the slowest fitted one. "
    "The half-time is where the fit has fallen halfway from position 0 to the window's end.",
    absent=_NO_FITS,
)
def example_units(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, "unit", columns=2, size=(2.5, 1.4))
    fine = np.linspace(rows["position"].min(), rows["position"].max(), 200)
    for ax, unit, part in panels:
        x, y, half = part["position"], part["difference"], 1.96 * part["error"]
        half_time, low, high = part[["half_time", "ci_low", "ci_high"]].iloc[0]
        ax.plot(x, y, "o", color=look.BLUE, ms=2.2, mew=0, label="measured (95% band)")
        look.band(ax, x, y - half, y + half, look.BLUE)
        ax.plot(
            fine, maps.logistic(part, fine)[0], color=look.INK, linewidth=1, label="logistic fit"
        )
        ax.axvline(half_time, color=look.RED, linewidth=1, label="half-time")
        title = f"Unit {unit}: half-time {number(half_time, '.1f')}"
        if known(low, high):
            ax.axvspan(low, high, color=look.RED, alpha=0.18, linewidth=0)
            title += f" ({number(low, '.1f')} to {number(high, '.1f')})"
        ax.set(title=title, ylabel="Difference (z-scores)", ylim=(0, None))
        position_axis(ax, x, labels)
    return look.with_legend(figure)


def _fits(results: Tables, units: pd.DataFrame) -> pd.DataFrame:
    first, *_, last = maps.window_of(results)
    return units[[*_FIT, "speed"]].assign(first_position=first, last_position=last)


@plot(
    _by_layer("half_time", _fits),
    "All fitted curves",
    "One line for each unit that could be fitted, coloured by its half-time. Slow units are drawn "
    "on top.",
    absent=_NO_FITS,
    remark=which_layers,
)
def fitted_curves(rows: pd.DataFrame, labels: Tables) -> Figure:
    colours = timescale_colours(rows["half_time"])
    first, last = rows[["first_position", "last_position"]].iloc[0]
    x = np.linspace(first, last, 2 * (last - first + 1))
    figure, panels = facets(rows, "layer", size=(2.3, 1.8), bar=True)
    for ax, layer, units in panels:
        lines = [np.column_stack([x, y]) for y in maps.logistic(units, x)]
        shades = colours.to_rgba(units["half_time"].to_numpy(), alpha=0.75)
        ax.add_collection(LineCollection(lines, colors=shades, linewidths=0.5))
        ax.autoscale_view()
        ax.set(title=f"Layer {layer}", ylabel="Fitted difference (z-scores)", ylim=(0, None))
        position_axis(ax, x, labels)
    timescale_bar(ax, colours, labels, rows)
    return figure


def _curves(results: Tables, units: pd.DataFrame) -> pd.DataFrame:
    curves = maps.relative_curves(results, units).round(4).unstack()
    return pd.DataFrame({"relative_difference": curves}).reset_index()


@plot(
    _by_layer("slow_rank", _curves),
    "Every unit's curve",
    "One row for each unit that has a timescale or outlasts the window, the slowest at the top. "
    "Each is over its mean before the onset, and stays bright while the unit remembers.",
    absent=_NO_FITS,
    remark=which_layers,
)
def sorted_curves(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, "layer", size=(2.3, 2.0), bar=True)
    scale = Normalize(0, 1.2)
    for ax, layer, part in panels:
        units, x = part["unit"].unique(), part["position"].unique()
        grid = part["relative_difference"].to_numpy().reshape(len(units), len(x))
        extent = (x[0] - 0.5, x[-1] + 0.5, len(units) + 0.5, 0.5)
        image = ax.imshow(grid, "magma", scale, aspect="auto", interpolation="none", extent=extent)
        ax.set(title=f"Layer {layer}", ylabel="Units")
        look.rank_ticks(ax, units)
        position_axis(ax, x, labels)
    look.colour_bar(ax, image, "Relative difference")
    return figure


def _other_measures(results: Tables) -> pd.DataFrame:
    units = maps.studied_units(results, "half_time")
    return units[["unit", "role", "half_time", "area", "gate_timescale"]]


def _gate_remark(results: Tables) -> str:
    remark = "The gate timescale, −1 / ln(mean gate), needs no trials."
    return "" if maps.studied_units(results, "gate_timescale").empty else remark


@plot(
    _other_measures,
    "Other measures against the half-time",
    "A unit's area is its mean difference after the onset over that before: it needs no fit, and "
    "sees a slow tail that the half-time can miss. Each dot is a fitted unit of the studied layer.",
    remark=_gate_remark,
)
def second_opinions(rows: pd.DataFrame, labels: Tables) -> Figure:
    names = {"area": "Area", "gate_timescale": f"Gate timescale ({labels.token_name})"}
    measures = [y for y in names if rows[y].notna().any()]
    figure, axes = look.panels(len(measures), size=(2.3, 1.8))
    for ax, y in zip(axes, measures, strict=True):
        scatter_units(ax, rows.dropna(subset=y), "half_time", y)
        ax.set(title=f"Layer {labels.studied_layer}", xlabel=half_time_label(labels))
        ax.set_ylabel(names[y])
        if y == "gate_timescale":
            look.log_scale(ax, "y")
    return look.with_legend(figure)


PLOTS = [
    *(timescale_distribution, layer_correlation, example_units),
    *(fitted_curves, sorted_curves, second_opinions),
]
