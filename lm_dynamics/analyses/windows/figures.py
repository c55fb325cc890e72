"""The figures of word-swap windows."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from lm_dynamics.analyses.windows.tables import (
    HEAD_WINDOWS,
    UNTRAINED,
    WINDOW_CURVES,
    WINDOW_LAYERS,
    WINDOWS,
)
from lm_dynamics.analyses.windows.verdicts import layer_rows
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import plot
from lm_dynamics.measures.windows import FAINTEST
from lm_dynamics.report import look
from lm_dynamics.report.drawing import control_keys, draw_curves, facets, step_axis
from lm_dynamics.report.layers import (
    draw_head_map,
    drawn_layers,
    layer_axis,
    site_name,
    which_layers,
)
from lm_dynamics.report.wording import capitalised, layer_name

CHANGE, EXPONENT = "Relative change", "Exponent of the window"
_SIZE = 2.5, 1.8


def head_rows(results: Tables) -> pd.DataFrame:
    return results.last_rows(WINDOWS if results.about.state == "head" else HEAD_WINDOWS)


def site_title(results: Tables, site: object) -> str:
    return "Heads" if site == "head" else capitalised(site_name(results))


def log_log(ax: Axes, rows: pd.DataFrame, x: str, y: str) -> None:
    """A control that falls much faster leaves the panel, which would otherwise be mostly empty."""
    real = rows[y][rows["control"] == ""]
    ax.set(xscale="log", yscale="log")
    ax.set_ylim(max(rows[y].min(), real.min() / 10) / 1.3, rows[y].max() * 1.4)
    low, high = ax.get_ylim()
    ax.set_xticks([2**n for n in range(int(rows[x].max()).bit_length())])
    subs = (1, 2, 5) if high < 30 * low else (1, 3) if high < 1000 * low else (1,)
    ax.yaxis.set_major_locator(LogLocator(subs=subs, numticks=9))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(look.short)
        axis.set_minor_locator(NullLocator())


def _drawn(rows: pd.DataFrame, results: Tables) -> pd.DataFrame:
    return rows[rows["layer"].isin(drawn_layers(results, rows["layer"].unique()))]


def _curves(results: Tables) -> pd.DataFrame | None:
    rows = _drawn(results.last_rows(WINDOW_CURVES), results)
    rows = rows[(rows["distance"] > 0) & (rows["window"] > FAINTEST)]
    return rows[rows["site"].isin(rows["site"][rows["control"] == ""])]


@plot(
    _curves,
    "Word-swap windows by layer",
    "How much a layer's units change, on average, after one token is swapped. At 1 they would be "
    "as far apart as in unrelated passages. Both axes are logarithmic, so a power law is straight. "
    "Bands are 95% intervals over passages. Compare each line's slope with its control's, and not "
    "its height.",
    remark=which_layers,
)
def swap_windows(rows: pd.DataFrame, labels: Tables) -> Figure:
    colours = drawn_layers(labels, rows["layer"].unique())
    figure, panels = facets(rows, "site", size=_SIZE)
    for ax, site, part in panels:
        draw_curves(ax, part, "layer", colours.__getitem__, layer_name, "distance", "window")
        log_log(ax, part, "distance", "window")
        distance = f"{capitalised(labels.token_name)} after the swap"
        ax.set(title=site_title(labels, site), xlabel=distance, ylabel=CHANGE)
    control_keys(ax, [UNTRAINED])
    return look.with_legend(figure)


def _exponents(rows: pd.DataFrame, *more: str) -> pd.DataFrame:
    rows = rows.rename(columns={"exponent_low": "ci_low", "exponent_high": "ci_high"})
    return rows[["step", "site", "layer", "exponent", "ci_low", "ci_high", *more]]


def _by_depth(results: Tables) -> pd.DataFrame | None:
    rows = _exponents(results.last_rows(WINDOW_LAYERS, "exponent"), "control")
    return rows if rows["layer"].nunique() > 2 else None


@plot(
    _by_depth,
    "The shape of the window in each layer",
    "The exponent is how steeply a layer's mean window falls with distance: 0 is flat, and at 1 it "
    "halves whenever the distance doubles. Bands are 95% intervals over passages.",
)
def windows_by_depth(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, (ax,) = look.panels(size=_SIZE)
    colours = {site: look.colour(n) for n, site in enumerate(rows["site"].unique())}
    name = lambda site: site_title(labels, site)  # noqa: E731
    draw_curves(ax, rows, "site", colours.__getitem__, name, "layer", "exponent")
    look.zero_line(ax)
    ax.set_ylabel(EXPONENT)
    layer_axis(ax)
    control_keys(ax, [UNTRAINED])
    return look.with_legend(figure)


def _heads(results: Tables) -> pd.DataFrame | None:
    rows = head_rows(results)[["layer", "unit", "far", "exponent"]]
    return rows if (rows["far"] > FAINTEST).any() else None


@plot(
    _heads,
    "The window of each head",
    "Far is a head's mean change over the second half of the distances. "
    "The exponent is how steeply its window falls. A head that reaches far back is bright in both "
    "maps.",
    marks={"Where there is no value, the map is blank.": "far.isna() or exponent.isna()"},
)
def windows_of_heads(rows: pd.DataFrame, _: Tables) -> Figure:
    figure, (top, bottom) = look.panels(2, 1, size=(2.0, 1.5), bar=True)
    draw_head_map(top, rows, "far", "Far", vmin=0)
    draw_head_map(bottom, rows, "exponent", "Exponent", cmap="viridis_r")
    return figure


def _over_training(results: Tables) -> pd.DataFrame | None:
    if len(results.distinct(WINDOW_LAYERS, "step", "exponent")) < 2:
        return None
    rows = pd.concat(layer_rows(results, site) for site in results.distinct(WINDOW_LAYERS, "site"))
    return _exponents(_drawn(rows, results), "untrained_exponent", "since")


@plot(
    _over_training,
    "Windows over training",
    "The exponent of each layer's mean window, with its 95% interval: 0 is flat.",
    marks={
        "A ring marks the step from which it clearly differs from the control.": "step == since"
    },
    remark=which_layers,
)
def windows_over_training(rows: pd.DataFrame, labels: Tables) -> Figure:
    colours = drawn_layers(labels, rows["layer"].unique())
    figure, panels = facets(rows, "site", size=_SIZE)
    for ax, site, part in panels:
        null = part.assign(exponent=part["untrained_exponent"], control=UNTRAINED)
        both = pd.concat([part.assign(control=""), null.drop(columns="ci_low")])
        draw_curves(ax, both, "layer", colours.__getitem__, layer_name, y="exponent")
        for row in part[part["step"] == part["since"]].to_dict("records"):
            ax.plot(row["step"], row["exponent"], "o", mfc="none", c=colours[row["layer"]], ms=7)
        ax.set(title=site_title(labels, site), ylabel=EXPONENT)
        look.zero_line(ax)
        step_axis(ax, labels)
    control_keys(ax, [UNTRAINED])
    return look.with_legend(figure)


PLOTS = [swap_windows, windows_by_depth, windows_of_heads, windows_over_training]
