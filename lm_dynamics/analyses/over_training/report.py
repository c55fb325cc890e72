"""When slow units and controllers appear, over a series of checkpoints."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lm_dynamics.analyses.over_training.tables import OVER_TRAINING, OVER_TRAINING_LAYERS
from lm_dynamics.analyses.timescales.drawing import timescale_bar, timescale_colours
from lm_dynamics.analyses.timescales.maps import slowness
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Section, plot
from lm_dynamics.report import look
from lm_dynamics.report.drawing import draw_curve, step_axis
from lm_dynamics.report.layers import drawn_layers, which_layers
from lm_dynamics.report.wording import count, counted, known, layer_name, percent, signed


def layer_course(results: Tables, column: str, layer: int) -> pd.Series:
    """One column of over_training_layers.csv for a layer, by step."""
    return (
        results.rows(OVER_TRAINING_LAYERS, column, layer=layer)
        .set_index("step")[column]
        .sort_index()
    )


def _outlasting(results: Tables, layer: int) -> pd.Series:
    """The share of counted units that are slower than the window, by step."""
    slower, all_counted = (
        layer_course(results, c, layer) for c in ("slower_than_window", "counted")
    )
    return (slower / all_counted.where(all_counted > 0)).dropna()


@plot(
    "Timescales over training",
    "The same trials at every checkpoint. Dashed, if any unit is long, are the units that keep "
    "over half of their difference to the window's end: their half-times say little. On the right, "
    "the map has settled once its correlation with the final one stays near 1.",
    remark=which_layers,
)
def timescales_over_training(results: Tables) -> Figure | None:
    labels = {
        "share_long": "Share of long units",
        "mean_area": "Mean area",
        "final_r_area": "Area against the final map (r)",
    }
    columns = [name for name in labels if results.rows(OVER_TRAINING_LAYERS, name)[name].any()]
    if not columns:
        return None
    figure, axes = look.panels(len(columns))
    layers = drawn_layers(results, results.distinct(OVER_TRAINING_LAYERS, "layer"))
    for ax, column in zip(axes, columns, strict=True):
        for layer, shade in layers.items():
            course = layer_course(results, column, layer)
            draw_curve(ax, course, shade, label=layer_name(layer))
            if column == "share_long":
                draw_curve(ax, _outlasting(results, layer), shade, "window")
        if column == "share_long":
            look.key(ax, "slower than the window", linestyle="--", linewidth=0.9)
            ax.set_ylim(-0.002, max(0.05, ax.get_ylim()[1]))
            ax.yaxis.set_major_formatter(PercentFormatter(1))
        ax.set_ylabel(labels[column])
        step_axis(ax, results)
    return look.with_legend(figure)


@plot(
    "Each unit over training",
    "One row for each unit of the studied layer, in order of its final half-time, and one column "
    "for each checkpoint, so time is not to scale. Grey means no timescale at that step.",
    "No unit has a timescale at any checkpoint.",
)
def units_over_training(results: Tables) -> Figure | None:
    units = results.rows(OVER_TRAINING, layer=results.studied_layer)
    if slowness(units).isna().all():
        return None
    table = units.assign(slowness=slowness(units)).pivot(
        index="unit", columns="step", values="slowness"
    )
    final = units[units["step"] == table.columns[-1]].sort_values("slow_rank")
    table = table.loc[final["unit"]]
    colours = timescale_colours(table)
    figure, (ax,) = look.panels(size=(4.4, 2.2), bar=True)
    extent = (0, table.shape[1], len(table) + 0.5, 0.5)
    # As bytes, since NumPy warns when it converts floats that were sent to the second process.
    shades = colours.to_rgba(table.to_numpy(float), bytes=True)
    ax.imshow(shades, aspect="auto", interpolation="none", extent=extent)
    look.column_ticks(ax, table.columns, most=9)
    ax.set(title=f"Layer {results.studied_layer}", ylabel="Units, by final half-time")
    look.rank_ticks(ax, table.index)
    timescale_bar(ax, colours, results, units)
    return figure


@plot(
    "The core over training",
    "All checkpoints use the last one's z.",
    "No checkpoint has a strong projection, or connectivity was not measured.",
    lambda results: (
        "Where the two lines on the right part, the core holds units that later leave it."
        if layer_course(results, "controllers", results.studied_layer).any()
        else "No checkpoint has controllers."
    ),
)
def core_over_training(results: Tables) -> Figure | None:
    layer = results.studied_layer
    controllers = layer_course(results, "controllers", layer)
    strong = layer_course(results, "strong_projections", layer)
    if controllers.empty or not strong.any():
        return None
    figure, axes = look.panels(1 + bool(controllers.any()), size=(2.5, 1.6))
    draw_curve(axes[0], strong, look.INK)
    for ax in axes[1:]:
        draw_curve(ax, controllers, look.BLUE, label="controllers at that step")
        final = layer_course(results, "final_controllers", layer)
        draw_curve(ax, final, look.RED, label="of those, controllers at the end")
    for ax, label in zip(axes, ("Strong projections", "Units"), strict=False):
        top = max(1, ax.get_ylim()[1])
        ax.set(ylabel=label, ylim=(-0.03 * top, top))
        ax.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        step_axis(ax, results)
    return look.with_legend(figure)


def findings(results: Tables) -> list[str]:
    sentences = [_long_units(results), _settled(results), _joined(results)]
    return [sentence for sentence in sentences if sentence]


def _long_units(results: Tables) -> str:
    share = layer_course(results, "share_long", results.studied_layer)
    if len(share) < 2:
        return ""
    name = layer_name(results.studied_layer)
    counters, aside = layer_course(results, "counters", results.studied_layer), ""
    if counters.any():
        aside = (
            f" Units that only count tokens are not called long: at step "
            f"{count(counters.idxmax())} it has {count(counters.max())}."
        )
    if not share.any():
        return f"At none of {len(share)} checkpoints does {name} have a long unit.{aside}"
    first, last = (f"{percent(share.iloc[i])} at step {count(share.index[i])}" for i in (0, -1))
    sentence = f"The share of long units in {name} goes from {first} to {last}"
    if share.max() > max(share.iloc[0], share.iloc[-1]):
        peak = share.idxmax()
        sentence += f", and is highest at step {count(peak)} ({percent(share.max())})"
        if slower := _outlasting(results, results.studied_layer).get(peak):
            sentence += f", when {percent(slower)} are slower than the window"
    return f"{sentence}.{aside}"


def _settled(results: Tables) -> str:
    settled = results.fact("over_training", "settled") or []
    steps = [row["area"] for row in settled if row["layer"] == results.studied_layer]
    r = layer_course(results, "final_r_area", results.studied_layer)
    if not steps or not known(steps[0]) or len(r) < 2:
        return ""
    if steps[0] == r.index[-1]:
        return (
            f"The map of areas has not settled: at step {count(r.index[-2])} it still correlates "
            f"with the final one at only r = {signed(r.iloc[-2])}."
        )
    return f"From step {count(steps[0])} on, the map of areas is at r ≥ 0.9 with the final one."


def _joined(results: Tables) -> str:
    if not (controllers := results.fact("over_training", "controllers")):
        return ""
    since = [row["since_step"] for row in controllers]
    first, last = count(min(since)), count(max(since))
    when = f"at step {first}" if first == last else f"between steps {first} and {last}"
    if min(since) == results.fact("over_training", "steps")[-1]:
        return f"No final controller was in the core at the checkpoint before step {last}."
    return f"The final {counted(len(since), 'controller')} joined the core for good {when}."


SECTION = Section(
    "Over training",
    [timescales_over_training, units_over_training, core_over_training],
    findings,
)
SECTIONS = [SECTION]
