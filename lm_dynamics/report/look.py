"""The one look of all figures: colours, panel sizes, axes and legends.

Margins are fixed in inches. A layout engine would measure every label of every figure twice, so
only `fitting.py` measures them, for a user's own width or style.
"""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, get_font_names
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
PURPLE, SKY, INK, GREY = "#CC79A7", "#56B4E9", "#222222", "#999999"
_MORE = ("#332288", "#999933", "#882255", "#44AA99", "#AA4499", "#117733", "#CC6677")  # Tol's
PALETTE = (BLUE, RED, GREEN, PURPLE, ORANGE, SKY, INK, *_MORE)
CONTROL_LINE = {"": "-", "untrained": "--", "misaligned": ":", "shuffled": "-."}
ROLE_MARK = {"controller": (RED, "^"), "integrator": (BLUE, "s")}
DPI = 200

_BAR = 0.72  # inches
_FALLBACK_FONTS = ("Noto Sans CJK JP", "Hiragino Sans", "Microsoft YaHei", "Arial Unicode MS")
_STYLE: dict[str, Any] = {
    "font.size": 8,
    "axes.titlesize": "medium",
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.formatter.useoffset": False,
    **{f"{axis}tick.major.size": 2.5 for axis in "xy"},
    **{f"{axis}tick.major.width": 0.6 for axis in "xy"},
    "lines.linewidth": 1.3,
    "lines.markersize": 3,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.5,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}
_PLAIN_TEXT = {"text.parse_math": False, "text.usetex": False}  # "$" and "%" are ordinary words


class Margins(NamedTuple):
    """Inches around each panel."""

    left: float = 0.72
    right: float = 0.1
    below: float = 0.46
    above: float = 0.28


class ReportFigure(Figure):
    """A figure that shows itself in a notebook, without pyplot."""

    def _repr_png_(self) -> bytes:
        with house_style(users_choices()):
            self.savefig(file := io.BytesIO(), format="png", dpi=DPI // 2)
        return file.getvalue()


def users_choices() -> dict[str, Any]:
    """What the caller's matplotlib style changes. A notebook's backend sets the rest by itself."""
    now, default = dict(dict.items(matplotlib.rcParams)), matplotlib.rcParamsDefault
    aside = ("backend", "interactive", "figure.subplot", "figure.figsize", "figure.dpi", "toolbar")
    return {k: v for k, v in now.items() if not k.startswith(aside) and v != default[k]}


@contextmanager
def house_style(choices: dict[str, Any] | None = None) -> Iterator[None]:
    """Our style in place of the caller's, but for these `choices`, for the length of the block."""
    fonts = ["DejaVu Sans", *sorted(set(_FALLBACK_FONTS).intersection(get_font_names()))]
    choices = choices or {}
    style = _STYLE | ({} if "font.sans-serif" in choices else {"font.family": fonts}) | choices
    fixed: Any = {"figure.autolayout": False, "figure.constrained_layout.use": False} | _PLAIN_TEXT
    with (
        matplotlib.style.context("default"),
        matplotlib.rc_context(style | fixed),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def rendered(figure: Figure, suffix: str, dpi: int = DPI) -> bytes:
    """The figure as a PNG or PDF file. It holds no date, so a redrawn file is the same."""
    file = io.BytesIO()
    with house_style():
        metadata = {"CreationDate": None} if suffix == "pdf" else None
        figure.savefig(file, format=suffix, dpi=dpi, metadata=metadata)
    return file.getvalue()


def panels(
    n: int = 1, columns: int = 0, size: tuple[float, float] = (1.9, 1.6), bar: bool = False
) -> tuple[Figure, list[Axes]]:
    """`n` panels of `size` inches in rows of `columns`, with room for a colour bar if `bar`.

    By default a row has three, but four panels make a square.
    """
    figure, columns = ReportFigure(), min(n, columns or (2 if n == 4 else 3))
    axes = [figure.add_subplot(math.ceil(n / columns), columns, i + 1) for i in range(n)]
    arrange(figure, columns, size, Margins(), bar * _BAR)
    for ax in axes:
        _keep_tick_style(ax)
        ax.locator_params(nbins=6, steps=[1, 2, 5, 10])
        ax.xaxis.set_label_coords(0.5, -0.24 / size[1])
    return figure, axes


def arrange(
    figure: Figure, columns: int, size: tuple[float, float], margins: Margins, bar: float = 0
) -> None:
    """Put the panels in rows, and cut the figure to fit them and `bar` inches on their right."""
    rows, (left, right, below, above) = math.ceil(len(figure.axes) / columns), margins
    width, height = columns * (left + size[0] + right) + bar, rows * (below + size[1] + above)
    grid = figure.add_gridspec(rows, columns)
    for n, ax in enumerate(figure.axes):
        ax.set_subplotspec(grid[n])
    figure.set_size_inches(width, height)
    figure.subplots_adjust(
        left=left / width,
        right=1 - (right + bar) / width,
        bottom=below / height,
        top=1 - above / height,
        wspace=(left + right) / size[0],
        hspace=(below + above) / size[1],
    )


def _keep_tick_style(ax: Axes) -> None:
    """Ticks are made when a figure is drawn, which may be under another style."""
    style: Any = matplotlib.rcParams
    for axis in ("x", "y"):
        ax.tick_params(
            axis,
            labelsize=FontProperties(size=style[f"{axis}tick.labelsize"]).get_size() - 0.5,
            length=style[f"{axis}tick.major.size"],
            width=style[f"{axis}tick.major.width"],
        )


def with_legend(figure: Figure) -> Figure:
    """Grow the figure by one legend above its panels, with each label once."""
    entries: dict[str, Any] = {}
    for ax in figure.axes:
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True):
            entries.setdefault(label, handle)
    figure.legends.clear()
    if not entries:
        return figure
    width, height = figure.get_size_inches()
    points = FontProperties(size=matplotlib.rcParams["legend.fontsize"]).get_size()
    room = max(8, int(120 * width / points - 10))  # characters
    labels = [textwrap.fill(label, room, max_lines=3, placeholder="…") for label in entries]
    place = partial(figure.legend, entries.values(), labels, loc="upper center")
    legend = place(ncols=len(labels))
    if (box := legend.get_window_extent()).width > figure.bbox.width - 0.1 * figure.dpi:
        texts = [text.get_window_extent().width for text in legend.get_texts()]
        column = max(texts) + (box.width - sum(texts)) / len(texts)
        legend.remove()
        legend = place(ncols=max(1, int((figure.bbox.width - 0.1 * figure.dpi) // column)))
    grown = height + legend.get_window_extent().height / figure.dpi + points / 100
    figure.set_size_inches(width, grown)
    margins = figure.subplotpars
    figure.subplots_adjust(bottom=margins.bottom * height / grown, top=margins.top * height / grown)
    for line in legend.get_lines():
        line.set(alpha=1, markersize=np.clip(line.get_markersize(), 3.5, 6))
    return figure


def colour_bar(ax: Axes, colours: ScalarMappable, label: str, **style: Any) -> None:
    width = ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi  # inches
    place = ax.inset_axes((1 + 0.08 / width, 0, 0.09 / width, 1))
    style.setdefault("ticks", MaxNLocator(5, steps=[1, 2, 5, 10]))
    _keep_tick_style(ax.figure.colorbar(colours, cax=place, label=label, **style).ax)


def colour(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def band(ax: Axes, x: Any, low: Any, high: Any, shade: str) -> None:
    ax.fill_between(x, low, high, color=shade, alpha=0.18, linewidth=0)


def key(ax: Axes, label: str, **style: Any) -> None:
    """Add a line to the legend alone."""
    ax.plot([], [], label=label, **{"color": INK, **style})


def from_zero(ax: Axes) -> None:
    """Start the y-axis at 0, and keep a margin above what is drawn."""
    ax.set_ylim(0, 1.07 * ax.dataLim.ymax if ax.dataLim.ymax > 0 else 1)


def zero_line(ax: Axes) -> None:
    ax.axhline(0, color=GREY, linewidth=0.6, zorder=0)


def short(value: float, _position: object = None) -> str:
    """A tick label: 2e-4, 0.5, 20, 3k, 1.2M."""
    value = float(f"{value:.6g}") if abs(value) > 1e-15 else 0  # ticks carry rounding errors
    text = f"{value:.4g}"
    if 0 < abs(value) < 1e-3:
        text = np.format_float_scientific(value, 2, trim="-", exp_digits=1)
    for size, suffix in ((1e3, "k"), (1e6, "M"), (1e9, "G")):
        if abs(value) >= size:
            text = f"{value / size:.4g}{suffix}"
    return text.replace("-", "−")


def log_scale(ax: Axes, which: str) -> None:
    """Make the "x" or "y" axis logarithmic, if what is drawn spans enough for that to help."""
    axis = ax.xaxis if which == "x" else ax.yaxis
    low, high = axis.get_data_interval()
    if low > 0 and high / low >= 8:
        ax.set(**{f"{which}scale": "log"})
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 60 else (1,), numticks=9))
        axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(short))


def time_axis(ax: Axes, more_steps: Any = (), linear: bool = False) -> None:
    """An axis of steps that starts at 0 and turns logarithmic, since most happens early."""
    drawn = [np.asarray(line.get_xdata(), float) for line in ax.lines]
    steps = np.concatenate([more_steps, *drawn])
    positive = steps[steps > 0]
    if not linear and positive.size and positive.max() / positive.min() > 20:
        first, last = np.floor(np.log10([positive.min(), positive.max()])).astype(int)
        first = max(first, min(1, last - 1))  # single steps would fill a long run's axis
        ax.set_xscale("symlog", linthresh=10.0**first, linscale=0.6)
        ax.set_xticks([0, *10.0 ** np.arange(first, last + 1, 1 + (last - first) // 5)])
        ax.xaxis.set_minor_locator(NullLocator())
        ax.set_xlim(-0.2 * 10.0**first, positive.max() * 1.2)
    else:
        ax.set_xlim(*np.array([-0.04, 1.04]) * positive.max(initial=1))
        ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    ax.xaxis.set_major_formatter(FuncFormatter(short))
    ax.set_xlabel("Training step")


def rank_ticks(ax: Axes, units: Any) -> None:
    """Label rows of units from 1, slowest first. Ranks would be taken for the units' numbers."""
    if len(units) <= 16:
        ax.set_yticks(np.arange(1, len(units) + 1), list(map(str, units)))
    else:
        ax.set_yticks([1, len(units)], ["slow", "fast"])


def column_ticks(ax: Axes, steps: Any, most: int = 5) -> None:
    """Label a heat map whose columns are the given training steps."""
    columns = np.arange(len(steps))[:: -math.ceil(len(steps) / most)][::-1]
    ax.set_xticks(columns + 0.5, [f"{steps[i]:,}" for i in columns])
    ax.set_xlabel("Training step")
