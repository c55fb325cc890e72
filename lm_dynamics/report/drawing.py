"""What the figures of several sections draw: curves over training, and units."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, PowerNorm
from scipy.special import expit

from lm_dynamics.report import look
from lm_dynamics.report.wording import count
from lm_dynamics.store.outputs import METRICS, UNITS
from lm_dynamics.store.results import Results

_MARKS = {"rate_cut": ("rate cut", "-"), "phase": ("run extended", "-.")}
_MOST_MARKERS = 40


def draw_curve(ax: Axes, curve: pd.Series, colour: str, control: str = "", **style: Any) -> None:
    """A real measure is solid, with a dot at each measurement; a control is thin and broken."""
    if curve.empty:
        return
    dotted = len(curve) == 1 or (not control and len(curve) <= _MOST_MARKERS)
    ax.plot(
        curve.index,
        curve.to_numpy(float),
        color=colour,
        linestyle=look.CONTROL_LINE.get(control, "--"),
        linewidth=0.9 if control else 1.3,
        marker=("x" if control else "o") if dotted else "",
        markersize=2.2,
        **style,
    )


def has_steps(results: Results) -> bool:
    """A lone checkpoint that names no step is recorded at step 0, though it is not untrained."""
    return results.kind != "analysis" or results.distinct(METRICS, "step") != [0]


def at_step(results: Results, step: int) -> str:
    return f"at step {count(step)}" if has_steps(results) else "in this checkpoint"


def across_layers(results: Results, metric: str, group: str, control: str = "") -> pd.Series:
    """By layer, the values at the last step at which the top layer has one."""
    last = results.top_curve(metric, group).index.max()
    curves = {n: results.curve(metric, n, group, control) for n in results.metric_layers(metric)}
    return pd.Series({n: curve[last] for n, curve in curves.items() if last in curve}, dtype=float)


def drawn_times(ax: Axes) -> np.ndarray:
    return np.concatenate([[], *(np.asarray(line.get_xdata(), float) for line in ax.lines)])


def step_axis(ax: Axes, results: Results, linear: bool = False) -> None:
    """Scale the x-axis to the curves drawn, and mark each cut of the rate and each extension."""
    look.time_axis(ax, drawn_times(ax), linear)
    for metric, (label, line) in _MARKS.items():
        for step in results.curve(metric).index:
            if step > 0:
                ax.axvline(step, color="#C8C8C8", lw=0.7, ls=line, zorder=0, label=label)


def control_keys(ax: Axes, controls: list[str]) -> None:
    for control in controls:
        line = look.CONTROL_LINE.get(control, "--")
        look.key(ax, f"control: {control.replace('_', ' ')}", linestyle=line, linewidth=0.9)


def studied_units(results: Results, *filled: str) -> pd.DataFrame:
    return results.rows(UNITS, *filled, layer=results.studied_layer)


def logistic(units: pd.DataFrame, positions: np.ndarray) -> np.ndarray:
    """Each unit's fit: (units, positions)."""
    height, k, x0, d = (units[[f"fit_{name}"]].to_numpy(float) for name in ("L", "k", "x0", "d"))
    return height * expit(k * (positions - x0)) + d


def slowness(units: pd.DataFrame) -> pd.Series:
    """The half-time, and infinity for a unit that is too slow to be fitted."""
    return units["half_time"].mask(too_slow(units), np.inf)


def too_slow(units: pd.DataFrame) -> pd.Series:
    """Units that have no fit, and count as long because they outlast the window."""
    return units["half_time"].isna() & (units["speed"] == "long")


def timescale_colours(half_times: Any) -> ScalarMappable:
    # Most units are fast, so a linear scale would paint nearly all of them alike.
    values = np.asarray(half_times, float)
    longest = values[np.isfinite(values)].max(initial=1.0)
    viridis = colormaps["viridis"](np.linspace(0, 0.93, 256))  # its last yellow is lost on white
    colours = ListedColormap(viridis).with_extremes(bad="#DDDDDD")
    return ScalarMappable(PowerNorm(0.5, 0, longest), colours)


def timescale_bar(ax: Axes, colours: ScalarMappable, results: Results, drawn: pd.DataFrame) -> None:
    """The bar ends in an arrow if some of the `drawn` units are too slow to be fitted."""
    ticks = [tick for tick in (0, 1, 2, 5, 10, 20, 40, 60) if tick <= colours.get_clim()[1]]
    extend = "max" if too_slow(drawn).any() else "neither"
    look.colour_bar(ax, colours, half_time_label(results), ticks=ticks, extend=extend)


def half_time_label(results: Results) -> str:
    return f"Half-time ({results.token_name})"


def position_axis(ax: Axes, results: Results) -> None:
    ax.axvline(0, color=look.GREY, linewidth=0.6, linestyle=":")
    ax.set_xlim(results.positions[0], results.positions[-1])
    ax.set_xlabel(f"Position ({results.token_name} from the onset)")


def scatter_units(ax: Axes, units: pd.DataFrame, x: str, y: str) -> None:
    """A dot for each unit, and a mark for each that has a role."""
    plain = units[~units["role"].isin(look.ROLE_MARK)]
    ax.plot(plain[x], plain[y], "o", color="#777777", ms=2.6, mew=0, alpha=0.6)
    for role, (shade, marker) in look.ROLE_MARK.items():
        if not (chosen := units[units["role"] == role]).empty:
            ax.plot(chosen[x], chosen[y], marker, color=shade, ms=4.5, mew=0, label=role)
