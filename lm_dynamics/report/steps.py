"""Drawing curves over training steps."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from lm_dynamics.report import look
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


def step_of_gain(curve: pd.Series, share: float = 0.9) -> int:
    """The first measured step by which a curve has made `share` of its rise to its peak."""
    start = curve.iloc[0]
    return int(curve.index[curve >= start + share * (curve.max() - start)][0])
