"""Strong projections, the core of their graph, and the map of outgoing weights."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch
from matplotlib.ticker import MaxNLocator

from lm_dynamics.analyses.connectivity.claims import most_projecting
from lm_dynamics.analyses.connectivity.tables import EDGES, PROFILE
from lm_dynamics.analyses.timescales.drawing import scatter_units, timescale_bar, timescale_colours
from lm_dynamics.analyses.timescales.maps import (
    correlation_row,
    has_learned,
    slowness,
    studied_units,
    too_slow,
)
from lm_dynamics.analyses.timescales.tables import UNITS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Section, plot
from lm_dynamics.measures.statistics import ALPHA
from lm_dynamics.report import look
from lm_dynamics.report.wording import (
    correlation,
    count,
    counted,
    known,
    listed,
    number,
    p_value,
    percent,
    signed,
)

_MOST_NAMED = 12


def findings(results: Tables) -> list[str]:
    if not (found := results.fact("connectivity")):
        return []
    sentences = [
        _controllers(found),
        _projections_by_timescale(results),
        _integrators(found),
        _counts(found),
        _targets(results),
    ]
    return [sentence for sentence in sentences if sentence]


def _named(units: list[int], role: str) -> str:
    numbers = f" ({listed(units)})" if len(units) <= _MOST_NAMED else ""
    return counted(len(units), role) + numbers


def _controllers(found: dict[str, Any]) -> str:
    layer, core = f"Layer {found['layer']}", found["core"]
    if not core["k"]:
        return f"{layer} has no controllers: no strong projection joins two of its units."
    test = f"k = {core['k']}, against at most {max(core['null_k'])} for shuffled weights"
    if not found["controllers"]:
        return (
            f"{layer} has no controllers: its main core is not clearly denser than chance "
            f"({test}; {p_value(core['p'])})."
        )
    sentence = (
        f"{layer} has {_named(found['controllers'], 'controller')}, a core that is denser than "
        f"chance ({test}; {p_value(core['p'])})."
    )
    theirs, whole = found["controller_timescales"], found["layer_timescales"]
    if known(theirs["share_short"], whole["share_short"]):
        sentence += (
            f" Of them, {percent(1 - theirs['share_short'])} have medium or long timescales, "
            f"against {percent(1 - whole['share_short'])} of the layer."
        )
    if edge := found["periphery_test"]:
        where = "further" if edge["p"] < ALPHA else "not clearly further"
        sentence += f" They lie {where} from the map's centre than others ({p_value(edge['p'])})."
    return sentence


def _counts(found: dict[str, Any]) -> str:
    chance = [row["chance"] for row in found["counts"] if row["z"] == found["z"]]
    expected = [f"about {count(n)}" if n >= 1 else "fewer than 1" for n in chance]
    return (
        f"At z = {found['z']:g}{' (chosen from the data)' * found['z_chosen']}, the layer has "
        f"{counted(found['strong_projections'], 'strong projection')}"
        + (f"; Gaussian weights would give {expected[0]}." if chance else ".")
        + (
            f" That leaves out its {counted(dead, 'dead unit')}."
            if (dead := found.get("dead"))
            else ""
        )
    )


def is_related(results: Tables, row: dict[Any, Any]) -> bool:
    """Whether a row of correlations.csv is clear. One untrained model in twenty has p < .05."""
    return bool(row["p"] < ALPHA) and has_learned(results)


def _projections_by_timescale(results: Tables) -> str:
    fitted = correlation_row(results, "strong_projections", "timescale", "r", "p")
    area = correlation_row(results, "strong_projections", "area", "r", "p")
    if not (row := fitted or area):
        return ""
    measure = "timescale" if fitted else "area"
    opening = f"The number of strong projections shows no clear relation to {measure}"
    if is_related(results, row):
        slower = "Slower units" if fitted else "Units of larger area"
        opening = f"{slower} have {'more' if row['r'] > 0 else 'fewer'} strong projections"
    sentence = f"{opening} ({correlation(row)}, {p_value(row['p'])})."
    if fitted and area:
        sentence += f" With area for timescale, r = {signed(area['r'])} ({p_value(area['p'])})."
    return sentence


def _targets(results: Tables) -> str:
    tied, targets = most_projecting(results)
    theirs, whole = targets["half_time"].mean(), studied_units(results)["half_time"].mean()
    if not tied or not known(theirs, whole):
        return ""
    opening = f"Unit {tied[0]} projects most,"
    if len(tied) > 1:
        each = counted(results.fact("connectivity", "most_projecting", "count"), "projection")
        opening = (
            f"No one unit projects most: {_named(tied, 'unit')} tie, with {each} each. "
            "Together they project"
        )
    return (
        f"{opening} to {counted(len(targets), 'unit')} with a mean half-time of "
        f"{number(theirs, '.1f')} (the layer's is {number(whole, '.1f')})."
    )


def _tie(results: Tables) -> str:
    if len(tied := most_projecting(results)[0]) < 2:
        return ""
    return f"It is only the first, by number, of {len(tied)} units that tie."


def _integrators(found: dict[str, Any]) -> str:
    if not (test := found["integrator_test"]):
        return "There are no integrators: too few units, or too few with a timescale, to test."
    if not found["integrators"] and test["p"] < ALPHA:
        return "There are no integrators: even the slowest units are short."
    if not found["integrators"]:
        return (
            "There are no integrators: the slowest units are not clearly more central "
            f"({p_value(test['p'])})."
        )
    sentence = (
        f"The slowest units are more central than others ({p_value(test['p'])}), which gives "
        f"{_named(found['integrators'], 'integrator')}."
    )
    if known(r := found["distance_norm_r"]):
        sentence += (
            f" Distance from the centre goes with the size of a unit's weights at r = {signed(r)}"
            f"{', so central largely means weakly connected' * (r > 0.7)}."
        )
    return sentence


_NO_PROJECTIONS = "The studied layer has no strong projections."
_MOST_ARROWS = 150  # beyond this, arrowheads only blot the picture


@plot(
    "Strong projections by timescale",
    "Each dot is a unit: how many of its outgoing weights stand out from its others, against how "
    "long it remembers. Whole numbers are jittered. Units too slow to fit stand apart, and are "
    "left out of the left r; the area includes them.",
    _NO_PROJECTIONS,
)
def projections_by_timescale(results: Tables) -> Figure | None:
    if studied_units(results).empty or not results.fact("connectivity", "strong_projections"):
        return None
    figure, axes = look.panels(2, size=(2.5, 1.8))
    labels = {"timescale": f"Timescale ({results.token_name})", "area": "Area"}
    for ax, (measure, label) in zip(axes, labels.items(), strict=True):
        units = studied_units(results)
        if measure == "timescale":
            units = units.assign(timescale=_timescale_places(ax, units))
        units = units.dropna(subset=measure)
        # Both are whole numbers, so hundreds of units would hide behind one dot.
        across, up = np.random.default_rng(0).uniform(-0.22, 0.22, (2, len(units)))
        x = units[measure] + across * (measure == "timescale")
        scatter_units(ax, units.assign(x=x, y=units["strong_projections"] + up), "x", "y")
        ax.set(xlabel=label, ylabel=f"Strong projections (|z| > {results.fact('z'):g})")
        ax.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        if row := correlation_row(results, "strong_projections", measure, "r", "p"):
            ax.set_title(f"r = {signed(row['r'])}, {p_value(row['p'])}")
    return look.with_legend(figure)


def _timescale_places(ax: Axes, units: pd.DataFrame) -> pd.Series:
    """Where each unit goes on `ax`. Integrators are often too slow to fit, and must still show."""
    longest = int(units["timescale"].fillna(0).max())
    stride = 1 + longest // 5
    ticks = {place: str(place) for place in range(0, longest + 1, stride)}
    if too_slow(units).any():
        ticks[longest + stride] = "more"
    ax.set_xticks(list(ticks), list(ticks.values()))
    return units["timescale"].mask(too_slow(units), longest + stride)


@plot(
    "Projections and core against chance",
    "Left: strong projections at each threshold, beside what Gaussian weights would give. Right: "
    "the main core counts as controllers only if its k exceeds that of shuffled weights.",
    "No weight is strong at any of the thresholds.",
)
def connectivity_against_chance(results: Tables) -> Figure | None:
    counts = results.fact("connectivity", "counts") or []
    if not any(row["count"] for row in counts):
        return None
    core = results.fact("connectivity", "core")
    figure, axes = look.panels(2 if core["k"] else 1, size=(2.5, 1.6))
    table, x = pd.DataFrame(counts), np.arange(len(counts))
    for column, offset, shade, label in (
        ("count", -0.2, look.BLUE, "this model"),
        ("chance", 0.2, look.GREY, "chance"),
    ):
        bars = axes[0].bar(x + offset, table[column], 0.38, color=shade, label=label)
        labels = ["< 1" if 0 < value < 1 else count(value) for value in table[column]]
        axes[0].bar_label(bars, labels, fontsize=7, padding=1)
    axes[0].set_xticks(x, [f"{z:g}" for z in table["z"]])
    axes[0].set(xlabel="Threshold (|z|)", ylabel="Strong projections")
    axes[0].set_ylim(0, 1.15 * max(1, table["count"].max(), table["chance"].max()))
    if core["k"]:
        ks, shuffles = np.unique(core["null_k"], return_counts=True)
        axes[1].bar(ks, shuffles, 0.6, color=look.GREY)
        axes[1].axvline(core["k"], color=look.BLUE, linewidth=2)
        axes[1].set_xlim(min(ks[0], core["k"]) - 1, max(ks[-1], core["k"]) + 1)
        axes[1].xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes[1].set(title=p_value(core["p"]), xlabel="k of the main core", ylabel="Shuffles")
    return look.with_legend(figure)


@plot(
    "The most projecting unit",
    "Its weight to the gates of every unit of the layer, with the targets in order from fast to "
    "slow. Strong projections are those beyond the dashed lines.",
    _NO_PROJECTIONS,
    _tie,
)
def outgoing_profile(results: Tables) -> Figure | None:
    profile, units = results.rows(PROFILE, "z"), studied_units(results)
    if profile.empty or units.empty:
        return None
    order = units.sort_values("slow_rank", ascending=False, na_position="first")["unit"]
    place, z = pd.Series(np.arange(len(order)), order), results.fact("z")
    gates = results.distinct(PROFILE, "gate")
    figure, axes = look.panels(len(gates), size=(2.9, 1.6))
    reach = 1.1 * max(z, profile["z"].abs().max())
    for ax, gate in zip(axes, gates, strict=True):
        rows = profile[profile["gate"] == gate]
        x, y = place[rows["target"]].to_numpy(), rows["z"].to_numpy()
        ax.vlines(x, 0, y, color="#777777", linewidth=0.5)
        ax.plot(x[abs(y) > z], y[abs(y) > z], "o", color=look.RED, label="strong projection")
        ax.hlines([-z, z], 0, len(order), color=look.INK, linewidth=0.6, linestyle="--")
        if unranked := units["slow_rank"].isna().sum():
            ax.axvspan(-0.5, unranked - 0.5, color="#E8E8E8", lw=0, zorder=0, label="no timescale")
        ax.set(title=f"Unit {rows['source'].iloc[0]}, {gate} weights", ylim=(-reach, reach))
        ax.set(xlabel="Target units", ylabel="Weight (z-score)")
        ax.set_xticks([min(unranked, len(order) - 2), len(order) - 1], ["fast", "slow"])
    return look.with_legend(figure)


@plot(
    "The core",
    "The controllers and the strong connections among them, coloured by half-time. An arrow runs "
    "from a unit to a gate that it drives.",
    "There are no controllers.",
)
def core_graph(results: Tables) -> Figure | None:
    units = results.rows(UNITS, layer=results.studied_layer, role="controller")
    edges = results.rows(EDGES, "weight", layer=results.studied_layer, in_core=True)
    if units.empty or edges.empty:
        return None
    half_times = slowness(units).set_axis(units["unit"]).sort_values()
    angles = np.pi / 2 - 2 * np.pi * np.arange(len(units)) / len(units)
    ring = pd.DataFrame({"x": np.cos(angles), "y": np.sin(angles)}, half_times.index)
    figure, (ax,) = look.panels(size=(2.9, 2.9), bar=True)
    _draw_arrows(ax, ring, edges)
    colours = timescale_colours(slowness(studied_units(results)))
    size = min(130, 3000 / len(units))
    ax.scatter(ring["x"], ring["y"], size, colours.to_rgba(half_times.to_numpy()), zorder=3)
    for unit, x, y in ring.itertuples() if len(units) <= 50 else ():
        ax.text(1.19 * x, 1.17 * y, str(unit), ha="center", va="center", fontsize=7)
    k = results.fact("connectivity", "core", "k")
    ax.set(xlim=(-1.3, 1.3), ylim=(-1.3, 1.3), title=f"{len(units)} controllers, k = {k}")
    ax.set_axis_off()
    timescale_bar(ax, colours, results, units)
    return look.with_legend(figure)


def _draw_arrows(ax: Axes, places: pd.DataFrame, edges: pd.DataFrame) -> None:
    for label, shade, chosen in (
        ("positive weight", look.RED, edges[edges["weight"] > 0]),
        ("negative weight", look.BLUE, edges[edges["weight"] <= 0]),
    ):
        segments = _segments(places, chosen)
        if segments:
            look.key(ax, label, color=shade, linewidth=0.9)
        if len(edges) > _MOST_ARROWS:
            ax.add_collection(LineCollection(segments, colors=shade, linewidths=0.3, alpha=0.5))
            continue
        # Curved, so that the two directions between a pair do not hide each other.
        for (x0, y0), (x1, y1) in segments:
            arrow = FancyArrowPatch(
                (x0, y0), (x1, y1), arrowstyle="-|>", connectionstyle="arc3,rad=0.1", shrinkB=6
            )
            arrow.set(color=shade, linewidth=0.7, mutation_scale=6)
            ax.add_artist(arrow)


def _segments(places: pd.DataFrame, edges: pd.DataFrame) -> list[np.ndarray]:
    """Each edge as (2 ends, 2 coordinates)."""
    return list(np.stack([places.loc[edges[end]] for end in ("source", "target")], axis=1))


@plot(
    "The map of outgoing weights",
    "Units that project alike lie close together (metric MDS). Lines are the layer's largest "
    "weights, which make the graph that the core is found in, and are orange between "
    "controllers. Distance from the centre is mostly the size of a unit's weights, so central "
    "means weakly connected. Pale grey units have no timescale; the colour bar's arrow is for "
    "those too slow to fit.",
)
def mds_map(results: Tables) -> Figure | None:
    units = studied_units(results, "map_x", "map_y")
    if units.empty or not units["map_x"].any():
        return None
    units = units.assign(slowness=slowness(units))
    units = units.sort_values("slowness", na_position="first")
    figure, (ax,) = look.panels(size=(3.5, 3.5), bar=True)
    edges = results.rows(EDGES, layer=results.studied_layer)
    if not edges.empty:
        places = units.set_index("unit")[["map_x", "map_y"]]
        for in_core, shade, width in ((False, "#C4C4C4", 0.35), (True, look.RED, 0.5)):
            segments = _segments(places, edges[edges["in_core"] == in_core])
            ax.add_collection(LineCollection(segments, colors=shade, linewidths=width, zorder=1))
    colours = timescale_colours(units["slowness"])
    shades = colours.to_rgba(units["slowness"].to_numpy())
    size = 22 if len(units) < 300 else 11
    ax.scatter(units["map_x"], units["map_y"], size, shades, ec=look.INK, lw=0.2, zorder=2)
    for role, (shade, marker) in look.ROLE_MARK.items():
        if not (chosen := units[units["role"] == role]).empty:
            x, y = chosen["map_x"], chosen["map_y"]
            ax.plot(x, y, marker, color=shade, mfc="none", ms=10, mew=0.9, label=role)
    stress = results.fact("connectivity", "mds_stress")
    ax.set_title(f"Layer {results.studied_layer}" + (f", stress {stress:.2f}" if stress else ""))
    ax.set(xlabel="MDS dimension 1", ylabel="MDS dimension 2")
    ax.set_aspect("equal", adjustable="datalim")
    timescale_bar(ax, colours, results, units)
    return look.with_legend(figure)


SECTION = Section(
    "Connectivity",
    [projections_by_timescale, connectivity_against_chance, outgoing_profile, core_graph, mds_map],
    findings,
    absent="Connectivity was not measured.",
)
SECTIONS = [SECTION]
