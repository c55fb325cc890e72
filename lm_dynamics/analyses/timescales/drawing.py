"""What several figures of units and their timescales draw."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, PowerNorm

from lm_dynamics.analyses.timescales.maps import too_slow, window_of
from lm_dynamics.core.results import Tables
from lm_dynamics.report import look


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
    extend = "max" if too_slow(drawn).any() else "neither"
    look.colour_bar(ax, colours, half_time_label(results), ticks=ticks, extend=extend)


def half_time_label(results: Tables) -> str:
    return f"Half-time ({results.token_name})"


def position_axis(ax: Axes, results: Tables) -> None:
    ax.axvline(0, color=look.GREY, linewidth=0.6, linestyle=":")
    ax.set_xlim(window_of(results)[0], window_of(results)[-1])
    ax.set_xlabel(f"Position ({results.token_name} from the onset)")


def scatter_units(ax: Axes, units: pd.DataFrame, x: str, y: str) -> None:
    """A dot for each unit, and a mark for each that has a role."""
    plain = units[~units["role"].isin(look.ROLE_MARK)]
    ax.plot(plain[x], plain[y], "o", color="#777777", ms=2.6, mew=0, alpha=0.6)
    for role, (shade, marker) in look.ROLE_MARK.items():
        if not (chosen := units[units["role"] == role]).empty:
            ax.plot(chosen[x], chosen[y], marker, color=shade, ms=4.5, mew=0, label=role)
