"""What a report needs to know of a model's layers: their kind, and which of many to draw."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from lm_dynamics.core.metrics import EMBEDDING
from lm_dynamics.core.results import Tables
from lm_dynamics.report import look
from lm_dynamics.report.wording import listed

MOST_DRAWN = 4
_BLOCK_SITES = {"block": "block output", "mlp": "MLP activation", "head": "head output"}
_MOST_NUMBERED = 16


def site_name(results: Tables) -> str:
    state = results.about.state or ""
    return _BLOCK_SITES.get(state, f"{state} state")


def unit_name(results: Tables) -> str:
    """What a unit of the studied site is called."""
    return "head" if results.about.state == "head" else "unit"


def is_deep(results: Tables) -> bool:
    """Whether it has too many layers for each to get a line or a panel."""
    return len(results.about.widths) > MOST_DRAWN


def _spread(results: Tables) -> list[int]:
    """From the bottom to the top. The studied layer replaces the nearest of those between."""
    having = np.flatnonzero(results.about.widths)  # a hybrid's layer may have no heads
    layers = having[
        np.linspace(0, len(having) - 1, min(len(having), MOST_DRAWN)).round().astype(int)
    ]
    if len(having) > MOST_DRAWN and results.studied_layer not in layers:
        layers[1 + np.abs(layers[1:-1] - results.studied_layer).argmin()] = results.studied_layer
    return sorted(layers.tolist())


def drawn_layers(results: Tables, layers: Iterable[int]) -> dict[int, str]:
    """Those of `layers` that are drawn, each with the colour that it has in every figure."""
    shades = {EMBEDDING: look.GREY} | {n: look.colour(i) for i, n in enumerate(_spread(results))}
    return {layer: shades[layer] for layer in layers if layer in shades}


def which_layers(results: Tables) -> str:
    """A remark for the caption of a figure that uses `drawn_layers`."""
    depth, layers = len(results.about.widths), _spread(results)
    return f"Of the {depth} layers, only {listed(layers)} are drawn." if is_deep(results) else ""


def layer_axis(ax: Axes) -> None:
    ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda n, _: f"{n:.0f}" if n >= 0 else "emb."))
    ax.set_xlabel("Layer")


def draw_head_map(ax: Axes, rows: pd.DataFrame, column: str, label: str, **style: Any) -> None:
    """A cell at (`unit`, `layer`) for each row, and a colour bar, for which `ax` must have room.

    `style` is for `imshow`, such as `cmap` and `norm`. Where a layer has no such head, it is blank.
    """
    grid = np.full((int(rows["layer"].max()) + 1, int(rows["unit"].max()) + 1), np.nan)
    grid[rows["layer"].astype(int), rows["unit"].astype(int)] = rows[column]
    image = ax.imshow(grid, origin="lower", aspect="auto", interpolation="none", **style)
    for axis, n in zip((ax.yaxis, ax.xaxis), grid.shape, strict=True):
        bins = n if n <= _MOST_NUMBERED else 6
        axis.set_major_locator(MaxNLocator(bins, integer=True, min_n_ticks=1))
    ax.set(xlabel="Head", ylabel="Layer")
    look.colour_bar(ax, image, label)
