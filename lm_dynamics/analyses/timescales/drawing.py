"""What several figures of units and their timescales draw."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, PowerNorm

from lm_dynamics.analyses.timescales.maps import array_of, too_slow, window_of
from lm_dynamics.analyses.timescales.tables import CURVES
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
    trials = pd.DataFrame(array_of(results, f"correlation_{layer}", condition))
    if (r := trials.mean()).isna().all():
        return None
    half = 1.96 * trials.sem()
    return pd.DataFrame(
        {"position": window_of(results), "r": r, "ci_low": r - half, "ci_high": r + half}
    )


def draw_layer_curve(ax: Axes, rows: pd.DataFrame, shade: str, **style: Any) -> None:
    ax.plot(rows["position"], rows["r"], color=shade, **style)
    look.band(ax, rows["position"], rows["ci_low"], rows["ci_high"], shade)


def relative_curves(results: Tables, units: pd.DataFrame) -> pd.DataFrame | None:
    """The curves of these units of one layer, each over its mean before the onset."""
    if units.empty or CURVES not in results:
        return None
    x = window_of(results)
    curves = results[CURVES][f"difference_{units['layer'].iloc[0]}"][units["unit"]]
    relative = curves / curves[:, x < 0].mean(1, keepdims=True)
    index = pd.MultiIndex.from_product([units["unit"], x], names=["unit", "position"])
    return pd.DataFrame({"relative_difference": relative.ravel().round(4)}, index).reset_index()


def scatter_units(ax: Axes, units: pd.DataFrame, x: str, y: str) -> None:
    """A dot for each unit, and a mark for each that has a role."""
    plain = units[~units["role"].isin(look.ROLE_MARK)]
    ax.plot(plain[x], plain[y], "o", color="#777777", ms=2.6, mew=0, alpha=0.6)
    for role, (shade, marker) in look.ROLE_MARK.items():
        if not (chosen := units[units["role"] == role]).empty:
            ax.plot(chosen[x], chosen[y], marker, color=shade, ms=4.5, mew=0, label=role)
