"""When slow units and controllers appear, over a series of checkpoints."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lm_dynamics.analyses.over_training.tables import (
    OVER_TRAINING,
    OVER_TRAINING_LAYERS,
    SeriesSummary,
)
from lm_dynamics.analyses.timescales import figures, report
from lm_dynamics.analyses.timescales.maps import slowness
from lm_dynamics.analyses.timescales.tables import MapSummary
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Course, Finding, Lead, Listing, Section, plot
from lm_dynamics.measures.statistics import holds_since
from lm_dynamics.report import look
from lm_dynamics.report.drawing import draw_curve, draw_curves, facets, step_axis
from lm_dynamics.report.gains import has_learned, rise
from lm_dynamics.report.layers import drawn_layers, which_layers
from lm_dynamics.report.overlays import Panel, overlay_plot, overlay_rows
from lm_dynamics.report.pools import ANALYSED, Compared, Comparison
from lm_dynamics.report.wording import (
    capitalised,
    count,
    counted,
    layer_name,
    listed,
    percent,
    signed,
)

_LEAST_IN_AREA = 0.1
_LABELS = {
    "share_long": "Share of long units",
    "mean_area": "Mean area",
    "final_r_area": "Area against the final map (r)",
}


def layer_course(results: Tables, column: str, layer: int | None = None) -> pd.Series:
    """One column of over_training_layers.csv by step, for the studied layer by default."""
    layer = results.studied_layer if layer is None else layer
    rows = results.rows(OVER_TRAINING_LAYERS, column, layer=layer)
    return rows.set_index("step")[column].sort_index()


def _by_unit(results: Tables, column: str) -> pd.DataFrame:
    """(steps, layers and units)."""
    return results.rows(OVER_TRAINING).pivot(index="step", columns=["layer", "unit"], values=column)


def _long_since(results: Tables, n: int = report.NAMED) -> dict[tuple[int, int], int | None]:
    """For the slowest units, the snapshot from which each is long at every one, to the last."""
    is_long = _by_unit(results, "speed") == "long"
    units = [(u["layer"], u["unit"]) for u in report.slowest(results, n) if len(is_long) > 1]
    return {unit: holds_since(is_long.index, is_long[unit]) for unit in units}


def _outlasting(results: Tables, layer: int) -> pd.Series:
    """The share of counted units that are slower than the window, by step."""
    slower, total = (layer_course(results, c, layer) for c in ("slower_than_window", "counted"))
    return (slower / total.where(total > 0)).dropna()


def _layer_courses(results: Tables) -> pd.DataFrame | None:
    parts = {}
    for column in (c for c in _LABELS if results.rows(OVER_TRAINING_LAYERS, c)[c].any()):
        for layer in drawn_layers(results, results.distinct(OVER_TRAINING_LAYERS, "layer")):
            parts[column, layer, ""] = layer_course(results, column, layer)
            if column == "share_long":
                parts[column, layer, "slower than the window"] = _outlasting(results, layer)
    rows = {key: curve.reset_index(name="value") for key, curve in parts.items()}
    return figures.stacked(rows, "measure", "layer", "control")


@plot(
    _layer_courses,
    "Timescales over training",
    "The same trials at every checkpoint.",
    marks={
        "Dashed are the units that keep over half of their difference to the window's end: their "
        "half-times say little.": "control != ''",
        "The map has settled once r with the final one stays near 1.": "measure == 'final_r_area'",
    },
    remark=which_layers,
)
def timescales_over_training(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, "measure")
    for ax, measure, part in panels:
        draw_curves(ax, part, "layer", drawn_layers(labels, part["layer"]).__getitem__, layer_name)
        if measure == "share_long":
            look.key(ax, "slower than the window", linestyle="--", linewidth=0.9)
            ax.set_ylim(-0.002, max(0.05, ax.get_ylim()[1]))
            ax.yaxis.set_major_formatter(PercentFormatter(1))
        ax.set_ylabel(_LABELS[measure])
        step_axis(ax, labels)
    return look.with_legend(figure)


def _slowest_areas(results: Tables) -> pd.DataFrame | None:
    if not (since := _long_since(results)):
        return None
    rows = report.beside_median(_by_unit(results, "area"), list(since), "area")
    starts = rows["curve"].map({report.placed(*unit): step for unit, step in since.items()})
    return rows[["curve", "step", "area"]].assign(stays_long=rows["step"] == starts)


@plot(
    _slowest_areas,
    "The slowest units over training",
    "A unit's area is the share of a changed context's effect that remains, on average, through "
    "the shared text.",
    marks={"A ring marks the snapshot from which the unit stays long.": "stays_long"},
)
def slowest_over_training(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, (ax,) = look.panels(size=(3.3, 1.7))
    for n, (name, curve) in enumerate(rows.set_index("step").groupby("curve", sort=False)):
        shade, control = (look.INK, "median") if name == report.MEDIAN else (look.colour(n), "")
        draw_curve(ax, curve["area"], shade, control, label=name)
        ax.plot(curve["area"][curve["stays_long"]], "o", color=shade, mfc="none", ms=7)
    ax.set_ylabel("Area")
    look.from_zero(ax)
    step_axis(ax, labels)
    return look.with_legend(figure)


def _half_times(results: Tables) -> pd.DataFrame | None:
    """The last step's rows come first, from the slowest unit down."""
    rows = results.rows(OVER_TRAINING, layer=results.studied_layer)
    rows = rows.sort_values(["step", "slow_rank"], ascending=[False, True])
    return rows[["step", "unit", "half_time", "speed"]] if slowness(rows).notna().any() else None


@plot(
    _half_times,
    "Each unit over training",
    "One row for each unit of the studied layer, in order of its final half-time, and one column "
    "for each checkpoint, so time is not to scale.",
    marks={"Grey means no timescale at that step.": "half_time.isna() and speed != 'long'"},
    absent="No unit has a timescale at any checkpoint.",
)
def units_over_training(rows: pd.DataFrame, labels: Tables) -> Figure:
    table = slowness(rows.set_index(["unit", "step"])).unstack().loc[rows["unit"].unique()]
    colours = figures.timescale_colours(table)
    figure, (ax,) = look.panels(size=(4.4, 2.2), bar=True)
    extent = (0, table.shape[1], len(table) + 0.5, 0.5)
    # As bytes, since NumPy warns when it converts floats that were sent to the second process.
    shades = colours.to_rgba(table.to_numpy(float), bytes=True)
    ax.imshow(shades, aspect="auto", interpolation="none", extent=extent)
    look.column_ticks(ax, table.columns, most=9)
    ax.set(title=f"Layer {labels.studied_layer}", ylabel="Units, by final half-time")
    look.rank_ticks(ax, table.index)
    figures.timescale_bar(ax, colours, labels, rows)
    return figure


def _core(results: Tables) -> pd.DataFrame | None:
    rows = results.rows(OVER_TRAINING_LAYERS, "controllers", layer=results.studied_layer)
    rows = rows[["step", "strong_projections", "controllers", "final_controllers"]]
    return rows.sort_values("step") if rows["strong_projections"].any() else None


@plot(
    _core,
    "The core over training",
    "All checkpoints use the last one's z.",
    remark=lambda results: (
        "Where the two lines on the right part, the core holds units that later leave it."
        if layer_course(results, "controllers").any()
        else "No checkpoint has controllers."
    ),
)
def core_over_training(rows: pd.DataFrame, labels: Tables) -> Figure:
    rows = rows.set_index("step")
    figure, axes = look.panels(1 + bool(rows["controllers"].any()), size=(2.5, 1.6))
    draw_curve(axes[0], rows["strong_projections"], look.INK)
    for ax in axes[1:]:
        draw_curve(ax, rows["controllers"], look.BLUE, label="controllers at that step")
        final = rows["final_controllers"]
        draw_curve(ax, final, look.RED, label="of those, controllers at the end")
    for ax, label in zip(axes, ("Strong projections", "Units"), strict=False):
        top = max(1, ax.get_ylim()[1])
        ax.set(ylabel=label, ylim=(-0.03 * top, top))
        ax.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        step_axis(ax, labels)
    return look.with_legend(figure)


def findings(results: Tables) -> Iterator[Finding | None]:
    yield from (_appeared(results), _long_units(results))
    if series := results.record(SeriesSummary):
        yield from (_settled(results, series), _joined(series))


def _appeared(results: Tables) -> Finding | None:
    """Its value is how many of the slowest units end long, and its step the earliest of theirs."""
    if not (since := _long_since(results)) or not (about := results.record(MapSummary)):
        return None
    first, *_, last = sorted(results.distinct(OVER_TRAINING, "step"))
    long, parts = f"long (a timescale of {about.long_from} or more)", list[str]()
    steps = sorted(step for step in since.values() if step is not None)
    for step in dict.fromkeys(steps):
        some = [unit for unit in since if since[unit] == step]
        when = f"from step {count(step)}" + " (the first snapshot)" * (step == first)
        when = f"only at the last snapshot, step {count(step)}" if step == last else when
        parts.append(f"{_units(some)} {'long' if parts else long} {when}")
    if rest := [unit for unit in since if since[unit] is None]:
        parts.append(f"{_units(rest)} not long")
    none = f"None of the slowest units is {long} at the last snapshot, step {count(last)}."
    return Finding(
        capitalised("; ".join(parts)) + "." if steps else none,
        "slowest_that_stay_long",
        len(steps),
        sample=len(since),
        step=min(steps, default=None),
        units=list(since),
        question=report.question(results),
        lead=Lead.NEEDED,
        figure=slowest_over_training.name,
    )


def _units(units: list[tuple[int, int]]) -> str:
    return f"{listed(report.placed(*unit) for unit in units)} {'are' if units[1:] else 'is'}"


def _long_units(results: Tables) -> Finding | None:
    if len(share := layer_course(results, "share_long")) < 2:
        return None
    name = layer_name(results.studied_layer)
    first, last = (f"{percent(share.iloc[i])} at step {count(share.index[i])}" for i in (0, -1))
    sentence = f"The share of long units in {name} goes from {first} to {last}"
    if share.max() > max(share.iloc[0], share.iloc[-1]):
        peak = share.idxmax()
        sentence += f", and is highest at step {count(peak)} ({percent(share.max())})"
        if slower := _outlasting(results, results.studied_layer).get(peak):
            sentence += f", when {percent(slower)} are slower than the window"
    if not share.any():
        sentence = f"At none of {len(share)} checkpoints does {name} have a long unit"
    if (counters := layer_course(results, "counters")).any():
        sentence += (
            f". Units that only count tokens are not called long: at step "
            f"{count(counters.idxmax())} it has {count(counters.max())}"
        )
    return Finding(f"{sentence}.", "final_share_long", share.iloc[-1], control=share.iloc[0])


def _settled(results: Tables, series: SeriesSummary) -> Finding | None:
    step = next((row.area for row in series.settled if row.layer == results.studied_layer), None)
    if step is None or len(r := layer_course(results, "final_r_area")) < 2:
        return None
    if step == r.index[-1]:
        sentence = (
            f"The studied layer's areas have not settled: at step {count(r.index[-2])} they "
            f"correlate with the last at only r = {signed(r.iloc[-2])}."
        )
        return Finding(sentence, "r_with_final_map", r.iloc[-2])
    sentence = (
        f"From step {count(step)} on, the studied layer's areas are at r ≥ 0.9 with its last."
    )
    return Finding(sentence, "r_with_final_map", r[r.index >= step].min(), step=step)


def _joined(series: SeriesSummary) -> Finding | None:
    if not (since := [row.since_step for row in series.controllers]):
        return None
    first, last = count(min(since)), count(max(since))
    when = f"at step {first}" if first == last else f"between steps {first} and {last}"
    sentence = f"The final {counted(len(since), 'controller')} joined the core for good {when}."
    if min(since) == series.steps[-1]:
        sentence = f"No final controller was in the core at the checkpoint before step {last}."
    return Finding(sentence, "final_controllers", len(since), step=max(since))


def long_table(results: Tables) -> Listing:
    since = _long_since(results, report.LISTED)
    rows = [(*map(str, unit), count(step)) for unit, step in since.items()]
    return Listing("Slowest units", pd.DataFrame(rows, columns=["layer", "unit", "long from step"]))


def lack_of_core(results: Tables) -> Listing:
    """It stands in for that figure, but only where the model could have had a core."""
    lacks = results.is_recurrent and OVER_TRAINING_LAYERS in results and _core(results) is None
    reason = "No checkpoint has a strong projection, or connectivity was not measured."
    return Listing(core_over_training.title, pd.DataFrame(), [reason] * lacks)


def courses(results: Tables) -> Iterator[Course]:
    # The mean hides a few slow units. Each step has its own largest, so there is no hindsight.
    mean = layer_course(results, "mean_area")
    largest = _by_unit(results, "area").max(axis=1).dropna()
    steps = rise(mean).step, rise(largest, _LEAST_IN_AREA).step
    if not has_learned(results):  # two untrained models' maps can differ by more than those gains
        steps = None, None
    yield Course(f"mean area of layer {results.studied_layer}", mean, steps[0])
    control = "studied layer's mean", mean.iloc[-1] if len(mean) else None
    yield Course("largest area of a unit", largest, steps[1], control=control)


def _compared_rows(comparison: Comparison) -> pd.DataFrame | None:
    panels = [
        Panel("", "Long units (%)", lambda run: 100 * layer_course(run, "share_long")),
        Panel("", "Mean area", lambda run: layer_course(run, "mean_area")),
        Panel("", "Core's k", lambda run: layer_course(run, "core_k")),
    ]
    return overlay_rows(comparison.of("analysis"), panels)


_PLOT = overlay_plot("compared_over_training", "Timescales over training", _compared_rows)
_SECTION = Section(
    "Over training",
    [timescales_over_training, slowest_over_training, units_over_training, core_over_training],
    findings,
    [long_table, lack_of_core],
    question="When do slow units and controllers appear?",
    courses=courses,
)
SECTIONS, COMPARED = [_SECTION], [Compared(ANALYSED, [_PLOT])]
