"""The findings and figures on strong projections, controllers and integrators."""

from collections.abc import Iterator
from math import nan

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch
from matplotlib.ticker import MaxNLocator

from lm_dynamics.analyses.connectivity.claims import most_projecting, threshold
from lm_dynamics.analyses.connectivity.tables import EDGES, PROFILE, ConnectivitySummary
from lm_dynamics.analyses.timescales import maps
from lm_dynamics.analyses.timescales.figures import scatter_units, timescale_bar, timescale_colours
from lm_dynamics.analyses.timescales.maps import correlation_row, studied_units
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Finding, Lead, Section, plot
from lm_dynamics.measures.statistics import ALPHA
from lm_dynamics.report import look, wording
from lm_dynamics.report.drawing import facets
from lm_dynamics.report.gains import UNLEARNED, has_learned
from lm_dynamics.report.wording import count, counted, known, number, p_value, percent, signed

_NO_PROJECTIONS = "The studied layer has no strong projections."
_MOST_ARROWS = 150  # beyond this, arrowheads only blot the picture
_UNIT = ["unit", "role", "speed", "half_time"]
_MOST_NAMED = 12
_TOO_SLOW = "half_time.isna() and speed == 'long'"


def findings(results: Tables) -> Iterator[Finding | None]:
    if about := results.record(ConnectivitySummary):
        yield (controllers := _controllers(about, has_learned(results)))
        yield _correlation(results, controllers.lead)
        yield from (_integrators(about, has_learned(results)), _counts(about))
        yield _targets(results, about)


def _named(units: list[int], role: str, layer: int) -> tuple[str, list[tuple[int, int]]]:
    """The words for some units, and those of them that the words name."""
    if not 0 < len(units) <= _MOST_NAMED:
        return counted(len(units), role), []
    return f"{counted(len(units), role)} ({wording.listed(units)})", [(layer, n) for n in units]


def _controllers(about: ConnectivitySummary, is_learned: bool) -> Finding:
    core, (names, units) = about.core, _named(about.controllers, "controller", about.layer)
    chance, clear = max(core.null_k), bool(about.controllers) and is_learned
    test = f"k = {core.k}, against at most {chance} for shuffled weights; {p_value(core.p)}"
    if not core.k:
        has = "no controllers: no strong projection joins two of its units."
    elif not about.controllers:
        has = f"no controllers: its main core is not clearly denser than chance ({test})."
    else:
        has = f"{names}, a core that is denser than chance ({test})."
    theirs, whole = about.controller_timescales, about.layer_timescales
    if theirs and known(theirs.share_short, whole.share_short):
        has += (
            f" Of them, {percent(1 - theirs.share_short)} have medium or long timescales, "
            f"against {percent(1 - whole.share_short)} of the layer."
        )
    if edge := about.periphery_test:
        where = "further" if edge.p < ALPHA else "not clearly further"
        has += f" They lie {where} from the map's centre than others ({p_value(edge.p)})."
    return Finding(
        f"Layer {about.layer} has {has}{UNLEARNED * (bool(about.controllers) and not clear)}",
        "core_k",
        core.k,
        control=chance,
        clear=clear,
        units=units,
        lead=Lead.USUAL if clear else Lead.SPARE,
        figure="core_graph" if about.controllers else "connectivity_against_chance",
    )


def _counts(about: ConnectivitySummary) -> Finding:
    chance = next((row.chance for row in about.counts if row.z == about.z), nan)
    sentence = (
        f"At z = {about.z:g}{' (chosen from the data)' * about.z_chosen}, the layer has "
        f"{counted(about.strong_projections, 'strong projection')}; Gaussian weights would give "
        f"{'fewer than 1' if chance < 1 else f'about {count(chance)}'}."
    )
    if about.dead:
        sentence += f" That leaves out its {counted(about.dead, 'dead unit')}."
    return Finding(sentence, "strong_projections", about.strong_projections, control=chance)


def _correlation(results: Tables, lead: Lead | None) -> Finding | None:
    fitted = correlation_row(results, "strong_projections", "timescale", "r", "p")
    area = correlation_row(results, "strong_projections", "area", "r", "p")
    if not (row := fitted or area):
        return None
    opening = f"The number of strong projections shows no clear relation to {row['y']}"
    if is_related := bool(row["p"] < ALPHA):
        slower = "Slower units" if fitted else "Units of larger area"
        opening = f"{slower} have {'more' if row['r'] > 0 else 'fewer'} strong projections"
    sentence = f"{opening} ({wording.correlation(row)}, {p_value(row['p'])})."
    if fitted and area:
        sentence += f" With area for timescale, r = {signed(area['r'])} ({p_value(area['p'])})."
    clear = is_related and has_learned(results)
    sentence += UNLEARNED * (is_related and not clear)
    measure, r = f"projections_{row['y']}_r", (row["r"], row["ci_low"], row["ci_high"])
    return Finding(sentence, measure, *r, sample=row["n"], clear=clear, lead=lead)


def _targets(results: Tables, about: ConnectivitySummary) -> Finding | None:
    tied, targets = most_projecting(results)
    theirs, whole = targets["half_time"].mean(), studied_units(results)["half_time"].mean()
    if not about.most_projecting or not known(theirs, whole):
        return None
    opening, (names, units) = f"Unit {tied[0]} projects most,", _named(tied, "unit", about.layer)
    if len(tied) > 1:
        each = counted(about.most_projecting.count, "projection")
        opening = f"No one unit projects most: {names} tie, with {each} each. Together they project"
    sentence = (
        f"{opening} to {counted(len(targets), 'unit')} with a mean half-time of "
        f"{number(theirs, '.1f')} (the layer's is {number(whole, '.1f')})."
    )
    measure = "targets_half_time"
    return Finding(sentence, measure, theirs, control=whole, sample=len(targets), units=units)


def _integrators(about: ConnectivitySummary, is_learned: bool) -> Finding:
    test = about.integrator_test
    names, units = _named(about.integrators, "integrator", about.layer)
    clear, sentence = bool(units) and is_learned, "There are no integrators: "
    if not test:
        sentence += "too few units, or too few with a timescale, to test."
    elif test.p >= ALPHA:
        sentence += f"the slowest units are not clearly more central ({p_value(test.p)})."
    elif not units:
        sentence += "even the slowest units are short."
    else:
        sentence = (
            f"The slowest units are more central than others ({p_value(test.p)}), which gives "
            f"{names}.{UNLEARNED * (not clear)}"
        )
    if units and known(r := about.distance_norm_r):
        sentence += (
            f" Distance from the centre goes with the size of a unit's weights at r = {signed(r)}"
            f"{', so central largely means weakly connected' * (r > 0.7)}."
        )
    return Finding(sentence, "integrators", len(about.integrators), clear=clear, units=units)


def methods(results: Tables) -> Iterator[str]:
    if about := results.record(ConnectivitySummary):
        yield (
            f"A recurrent weight of layer {about.layer} counted as a strong projection beyond "
            f"|z| = {about.z:g}{', which was chosen from the data' * about.z_chosen}, and "
            "the main k-core of the largest weights as controllers if its k beat that of "
            f"{len(about.core.null_k)} shuffles at p ≤ 0.05."
        )
        if about.integrator_test:
            yield (
                "The slowest other units, unless short, counted as integrators if a permutation "
                "test put their outgoing weights nearer the layer's mean than random units'."
            )


def _unit_counts(results: Tables) -> pd.DataFrame | None:
    if not (about := results.record(ConnectivitySummary)) or not about.strong_projections:
        return None
    units = studied_units(results)[[*_UNIT, "timescale", "area", "strong_projections"]]
    for measure in ("timescale", "area"):
        row = correlation_row(results, "strong_projections", measure, "r", "p")
        units = units.assign(**{f"{measure}_{name}": row.get(name, np.nan) for name in "rp"})
    return units.assign(threshold=about.z)


@plot(
    _unit_counts,
    "Strong projections by timescale",
    "Each dot is a unit: how many of its outgoing weights stand out from its others, against how "
    "long it remembers. Whole numbers are jittered.",
    marks={"Units too slow to fit stand apart on the left, and are not in its r.": _TOO_SLOW},
    absent=_NO_PROJECTIONS,
)
def projections_by_timescale(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, axes = look.panels(2, size=(2.5, 1.8))
    rows, first = rows.assign(timescale=_timescale_places(axes[0], rows)), rows.iloc[0]
    names = {"timescale": f"Timescale ({labels.token_name})", "area": "Area"}
    for ax, (measure, name) in zip(axes, names.items(), strict=True):
        units = rows.dropna(subset=measure)
        # Both are whole numbers, so hundreds of units would hide behind one dot.
        across, up = np.random.default_rng(0).uniform(-0.22, 0.22, (2, len(units)))
        x = units[measure] + across * (measure == "timescale")
        scatter_units(ax, units.assign(x=x, y=units["strong_projections"] + up), "x", "y")
        ax.set(xlabel=name, ylabel=f"Strong projections (|z| > {first['threshold']:g})")
        ax.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        if known(r := first[f"{measure}_r"]):
            ax.set_title(f"r = {signed(r)}, {p_value(first[f'{measure}_p'])}")
    return look.with_legend(figure)


def _timescale_places(ax: Axes, units: pd.DataFrame) -> pd.Series:
    """Where each unit goes on `ax`. Integrators are often too slow to fit, and must still show."""
    longest = int(units["timescale"].fillna(0).max())
    stride = 1 + longest // 5
    ticks = {place: str(place) for place in range(0, longest + 1, stride)}
    if maps.too_slow(units).any():
        ticks[longest + stride] = "more"
    ax.set_xticks(list(ticks), list(ticks.values()))
    return units["timescale"].mask(maps.too_slow(units), longest + stride)


def _against_chance(results: Tables) -> pd.DataFrame | None:
    """A row for each threshold, and then one for each k that some shuffles have."""
    if not (about := results.record(ConnectivitySummary)) or not any(c.count for c in about.counts):
        return None
    ks, shuffles = np.unique(about.core.null_k if about.core.k else [], return_counts=True)
    null = {"shuffled_k": ks, "shuffles": shuffles, "k": about.core.k, "p": about.core.p}
    return pd.concat([pd.DataFrame(map(dict, about.counts)), pd.DataFrame(null)])


@plot(
    _against_chance,
    "Projections and core against chance",
    "Strong projections at each threshold, beside what Gaussian weights would give.",
    marks={
        "On the right, the main core counts as controllers only if its k exceeds that of shuffled "
        "weights.": "k.notna()"
    },
    absent="No weight is strong at any of the thresholds.",
)
def connectivity_against_chance(rows: pd.DataFrame, labels: Tables) -> Figure:
    counts, null = rows.dropna(subset="z"), rows.dropna(subset="k")
    figure, axes = look.panels(2 if len(null) else 1, size=(2.5, 1.6))
    x = np.arange(len(counts))
    for column, offset, shade, label in (
        ("count", -0.2, look.BLUE, "this model"),
        ("chance", 0.2, look.GREY, "chance"),
    ):
        bars = axes[0].bar(x + offset, counts[column], 0.38, color=shade, label=label)
        heights = ["< 1" if 0 < value < 1 else count(value) for value in counts[column]]
        axes[0].bar_label(bars, heights, fontsize="small", padding=1)
    axes[0].set_xticks(x, [f"{z:g}" for z in counts["z"]])
    axes[0].set(xlabel="Threshold (|z|)", ylabel="Strong projections")
    axes[0].set_ylim(0, 1.15 * max(counts["count"].max(), counts["chance"].max()))
    if len(null):
        ks, (k, p) = null["shuffled_k"], null[["k", "p"]].iloc[0]
        axes[1].bar(ks, null["shuffles"], 0.6, color=look.GREY)
        axes[1].axvline(k, color=look.BLUE, linewidth=2)
        axes[1].set_xlim(min(k, *ks) - 1, max(k, *ks) + 1)
        axes[1].xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes[1].set(title=p_value(p), xlabel="k of the main core", ylabel="Shuffles")
    return look.with_legend(figure)


def _profile(results: Tables) -> pd.DataFrame:
    """A row for each gate of each target, from fast to slow. A dead target has no z."""
    profile = results.rows(PROFILE, "z")[["source", "gate", "target", "z"]]
    units = studied_units(results).sort_values("slow_rank", ascending=False, na_position="first")
    targets = units[["unit", "slow_rank"]].rename(columns={"unit": "target"})
    places = profile[["source", "gate"]].drop_duplicates().merge(targets, how="cross")
    return places.merge(profile, how="left").assign(threshold=threshold(results))


def _tie(results: Tables) -> str:
    tied = len(most_projecting(results)[0])
    return f"It is only the first, by number, of {tied} units that tie." * (tied > 1)


@plot(
    _profile,
    "The most projecting unit",
    "Its weight to the gates of every unit of the layer, with the targets in order from fast to "
    "slow. Strong projections are those beyond the dashed lines.",
    absent=_NO_PROJECTIONS,
    remark=_tie,
)
def outgoing_profile(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, ["source", "gate"], size=(2.9, 1.6))
    z = rows["threshold"].iloc[0]
    reach = 1.1 * max(z, rows["z"].abs().max())
    for ax, (source, gate), targets in panels:
        x, y = np.arange(len(targets)), targets["z"].to_numpy()
        ax.vlines(x, 0, y, color="#777777", linewidth=0.5)
        ax.plot(x[abs(y) > z], y[abs(y) > z], "o", color=look.RED, label="strong projection")
        ax.hlines([-z, z], 0, len(x), color=look.INK, linewidth=0.6, linestyle="--")
        if unranked := targets["slow_rank"].isna().sum():
            ax.axvspan(-0.5, unranked - 0.5, color="#E8E8E8", lw=0, zorder=0, label="no timescale")
        ax.set(title=f"Unit {source}, {gate} weights", ylim=(-reach, reach))
        ax.set(xlabel="Target units", ylabel="Weight (z-score)")
        ax.set_xticks([min(unranked, len(x) - 2), len(x) - 1], ["fast", "slow"])
    return look.with_legend(figure)


def _core(results: Tables) -> pd.DataFrame | None:
    """A row for each controller, and then one for each edge between two."""
    layer = studied_units(results)
    units = layer.loc[layer["role"] == "controller", [*_UNIT, "core_number"]]
    edges = results.rows(EDGES, "weight", layer=results.studied_layer, in_core=True)
    if units.empty or edges.empty:
        return None
    units = units.assign(longest_in_layer=layer["half_time"].max())  # the colours end there
    return pd.concat([units, edges[["source", "target", "weight"]]])


@plot(
    _core,
    "The core",
    "The controllers and the strong connections among them, coloured by half-time.",
    marks={
        "An arrow runs from a unit to a gate that it drives.": f"source.count() <= {_MOST_ARROWS}"
    },
    absent="There are no controllers.",
)
def core_graph(rows: pd.DataFrame, labels: Tables) -> Figure:
    units, edges = rows.dropna(subset="unit"), rows.dropna(subset="source")
    half_times = maps.slowness(units).set_axis(units["unit"].astype(int)).sort_values()
    angles = np.pi / 2 - 2 * np.pi * np.arange(len(units)) / len(units)
    ring = pd.DataFrame({"x": np.cos(angles), "y": np.sin(angles)}, half_times.index)
    figure, (ax,) = look.panels(size=(2.9, 2.9), bar=True)
    _draw_arrows(ax, ring, edges)
    colours, size = timescale_colours(units["longest_in_layer"]), min(130, 3000 / len(units))
    ax.scatter(ring["x"], ring["y"], size, colours.to_rgba(half_times.to_numpy()), zorder=3)
    for unit, x, y in ring.itertuples() if len(units) <= 50 else ():
        ax.text(1.19 * x, 1.17 * y, str(unit), ha="center", va="center", fontsize="small")
    title = f"{len(units)} controllers, k = {count(units['core_number'].max())}"
    ax.set(xlim=(-1.3, 1.3), ylim=(-1.3, 1.3), title=title)
    ax.set_axis_off()
    timescale_bar(ax, colours, labels, units)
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
        for start, end in segments:
            arrow = FancyArrowPatch(start, end, connectionstyle="arc3,rad=0.1", shrinkB=6)
            arrow.set(arrowstyle="-|>", color=shade, linewidth=0.7, mutation_scale=6)
            ax.add_artist(arrow)


def _segments(places: pd.DataFrame, edges: pd.DataFrame) -> list[np.ndarray]:
    """Each edge as (2 ends, 2 coordinates)."""
    return list(np.stack([places.loc[edges[end]] for end in ("source", "target")], axis=1))


def _map(results: Tables) -> pd.DataFrame | None:
    """A row for each unit, and then one for each edge."""
    units = studied_units(results, "map_x", "map_y")[[*_UNIT, "map_x", "map_y"]]
    edges = results.rows(EDGES, layer=results.studied_layer)[["source", "target", "in_core"]]
    return pd.concat([units, edges]) if units["map_x"].any() else None


@plot(
    _map,
    "The map of outgoing weights",
    "Units that project alike lie close together (metric MDS). Distance from the centre is mostly "
    "the size of a unit's weights, so central means weakly connected.",
    marks={
        "Lines are the layer's largest weights, in which the core is sought.": "source.notna()",
        "They are orange between controllers.": "in_core == True",
        "Pale grey units have no timescale.": "unit >= 0 and half_time.isna() and speed != 'long'",
        "The colour bar's arrow is for units too slow to fit.": _TOO_SLOW,
    },
)
def mds_map(rows: pd.DataFrame, labels: Tables) -> Figure:
    units, edges = rows.dropna(subset="unit"), rows.dropna(subset="source")
    units = units.assign(slowness=maps.slowness(units)).sort_values("slowness", na_position="first")
    figure, (ax,) = look.panels(size=(3.5, 3.5), bar=True)
    places = units.set_index("unit")[["map_x", "map_y"]]
    for in_core, chosen in edges.groupby("in_core"):
        shade, width = (look.RED, 0.5) if in_core else ("#C4C4C4", 0.35)
        segments = _segments(places, chosen)
        ax.add_collection(LineCollection(segments, colors=shade, lw=width, zorder=1))
    colours = timescale_colours(units["slowness"])
    shades = colours.to_rgba(units["slowness"].to_numpy())
    size = 22 if len(units) < 300 else 11
    ax.scatter(units["map_x"], units["map_y"], size, shades, ec=look.INK, lw=0.2, zorder=2)
    for role, (shade, marker) in look.ROLE_MARK.items():
        if not (chosen := units[units["role"] == role]).empty:
            x, y = chosen["map_x"], chosen["map_y"]
            ax.plot(x, y, marker, color=shade, mfc="none", ms=10, mew=0.9, label=role)
    stress = (about := labels.record(ConnectivitySummary)) and about.mds_stress
    ax.set_title(f"Layer {labels.studied_layer}" + (f", stress {stress:.2f}" if stress else ""))
    ax.set(xlabel="MDS dimension 1", ylabel="MDS dimension 2")
    ax.set_aspect("equal", adjustable="datalim")
    timescale_bar(ax, colours, labels, units)
    return look.with_legend(figure)


SECTIONS = [
    Section(
        "Connectivity",
        [
            projections_by_timescale,
            connectivity_against_chance,
            outgoing_profile,
            core_graph,
            mds_map,
        ],
        findings,
        question="Do some units form a core?",
        methods=methods,
        absent="Connectivity was not measured.",
    )
]
