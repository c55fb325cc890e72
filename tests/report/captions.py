"""What a caption's words promise of its figure, as far as a program can see."""

import re

import numpy as np
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgb
from matplotlib.patches import FancyArrowPatch

from lm_dynamics.report.look import RED


def broken_promises(caption, figure):
    """The words of the caption that speak of something which is not drawn."""
    axes = figure.axes
    lines = [x for ax in axes for x in ax.lines if np.isfinite(x.get_xydata()).all(1).any()]
    shapes = [x for ax in axes for x in ax.collections if any(map(len, x.get_paths()))]
    rules = [x for x in shapes if isinstance(x, LineCollection)]
    styles = {x.get_linestyle() for x in lines} | {"--" for x in rules if x.get_linestyle()[0][1]}
    colours = {to_rgb(x.get_color()) for x in lines} | {to_rgb(x.get_color()[0]) for x in rules}
    bars = [bar for ax in axes for bar in ax.child_axes]
    hollow = [x for x in lines if x.get_markerfacecolor() in ("none", "white")]
    drawn = {
        "dashed": "--" in styles,
        "dotted": ":" in styles,
        "broken lines?": styles & {"--", ":", "-."},
        "grey (lines|dots|bars)": any(0.4 < r == g == b < 1 for r, g, b in colours),
        "red|orange": to_rgb(RED) in colours,
        "a band|bands": any(isinstance(x, PolyCollection) for x in shapes),
        "ring|(open|hollow) dot": hollow
        or any(len(x.get_offsets()) and not len(x.get_facecolor()) for x in shapes),
        "labels give": any(ax.texts for ax in axes),
        "colour bar": bars,
        "colour bar's arrow": any(bar.patches for bar in bars),
        "an arrow": any(figure.findobj(FancyArrowPatch)),
        "outline": any(not patch.get_fill() for ax in axes for patch in ax.patches),
        "on the (left|right)|panels": len(axes) > 1,
    }
    return [
        said[0]
        for words, is_drawn in drawn.items()
        if not is_drawn and (said := re.search(rf"\b({words})\b", caption, re.IGNORECASE))
    ]
