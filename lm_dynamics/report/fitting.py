"""Fitting a drawn figure to a phone, or to a user's own width and style."""

import textwrap
from itertools import pairwise
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import Collection
from matplotlib.colors import to_rgba, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.text import Text

from lm_dynamics.report import look

PHONE = 4.3  # inches that a phone can show, with labels that can still be read
_NARROWEST, _GAP = 1.25, 0.06  # inches: of a panel beside another, and around every label


def _panel(figure: Figure) -> tuple[int, float, float]:
    """How many panels a row has, and their width and height in inches."""
    place: Any = figure.axes[0].get_subplotspec()
    width, height = place.get_position(figure).size * figure.get_size_inches()
    return place.get_gridspec().ncols, width, height


def stacked(figure: Figure) -> bool:
    """Put the panels of a saved figure that is too wide for a phone under each other, and narrow
    them if each alone is too wide and has no text in it. False if it was left as it was.

    They keep their height and margins, so nothing need be measured.
    """
    if not isinstance(figure, look.ReportFigure) or figure.get_figwidth() <= PHONE:
        return False
    (columns, width, height), edges = _panel(figure), figure.subplotpars
    left, right = figure.get_figwidth() * np.array([edges.left, 1 - edges.right])
    if not any(ax.texts for ax in figure.axes):
        width, before = min(width, max(PHONE - left - right, _NARROWEST)), width
        for ax in figure.axes:  # saving has fixed the label's place, as a share of the panel
            x, y = ax.yaxis.label.get_position()
            ax.yaxis.set_label_coords(x * before / width, y)
    elif columns == 1:
        return False
    below = edges.bottom * figure.get_figheight()
    above = max(edges.hspace * height - below, look.Margins().above)
    look.arrange(figure, 1, (width, height), look.Margins(left, right, below, above))
    look.with_legend(figure)
    return True


def fitted(figure: Figure, width: float) -> Figure:
    """Make it `width` inches wide: as many panels in a row as fit, and margins to suit the labels.

    Type keeps its size. Long labels are wrapped, and ticks that would touch are turned upright.
    """
    renderer, (columns, across, height) = FigureCanvasAgg(figure).get_renderer(), _panel(figure)
    scale = max(1, matplotlib.rcParams["font.size"] / 8)
    height *= scale
    look.arrange(figure, columns, (across, height), look.Margins())
    for _ in range(3):  # the labels depend on a panel's width, and that on the labels
        for ax in figure.axes:
            _fit_labels(ax, renderer)
        margins = look.Margins(*np.max([_margins(ax, renderer) for ax in figure.axes], axis=0))
        sides = margins.left + margins.right
        columns = max(1, min(columns, int(width // (sides + _NARROWEST * scale))))
        across = max(width / columns - sides, 0.2 * width)
        look.arrange(figure, columns, (across, height), margins)
    return look.with_legend(figure)


def _margins(ax: Axes, renderer: Any) -> list[float]:
    whole: Any = ax.get_tightbbox(renderer)
    panel = ax.get_position(original=True).transformed(ax.figure.transFigure)
    beyond = panel.x0 - whole.x0, whole.x1 - panel.x1, panel.y0 - whole.y0, whole.y1 - panel.y1
    return [max(0, pixels) / ax.figure.dpi + _GAP for pixels in beyond]


def _fit_labels(ax: Axes, renderer: Any) -> None:
    titles = [child for child in ax.get_children() if isinstance(child, Text)]
    for label in (ax.xaxis.label, *(title for title in titles if title not in ax.texts)):
        _wrap(label, ax.bbox.width + 0.2 * ax.figure.dpi, renderer)
    for label in (ax.yaxis.label, *(bar.yaxis.label for bar in ax.child_axes)):
        _wrap(label, ax.bbox.height + 0.2 * ax.figure.dpi, renderer)
    for _ in range(30):  # texts that run across the panel shrink with it, in steps, being hinted
        if all(text.get_window_extent(renderer).width < 0.97 * ax.bbox.width for text in ax.texts):
            break
        for text in ax.texts:
            text.set_fontsize(0.95 * text.get_fontproperties().get_size())
    ticks = [tick for tick in ax.get_xticklabels() if tick.get_visible() and tick.get_text()]
    boxes = sorted((tick.get_window_extent(renderer) for tick in ticks), key=lambda box: box.x0)
    if any(one.x1 + 2 > other.x0 for one, other in pairwise(boxes)):
        for tick in ticks:
            tick.set(rotation=90, rotation_mode="default", ha="center", va="top")
        ax.tick_params("x", labelrotation=90)
    lowest = min([ax.bbox.y0, *(tick.get_window_extent(renderer).y0 for tick in ticks)])
    ax.xaxis.set_label_coords(0.5, (lowest - ax.bbox.y0 - 0.04 * ax.figure.dpi) / ax.bbox.height)


def _wrap(label: Text, room: float, renderer: Any) -> None:
    box, words = label.get_window_extent(renderer), label.get_text()
    length = box.height if label.get_rotation() == 90 else box.width
    if words and length > room:
        characters = int(max(map(len, words.splitlines())) * room / length)
        label.set_text(textwrap.fill(words, max(characters, 8), break_long_words=False))


def recoloured(figure: Figure, choices: dict[str, Any]) -> None:
    """Put the colours of a user's style in place of our palette and our ink."""
    cycle = choices["axes.prop_cycle"].by_key().get("color") if "axes.prop_cycle" in choices else []
    series = [shade for shade in look.PALETTE if shade != look.INK]
    pairs = [*zip(series, cycle or [], strict=False), (look.INK, choices.get("text.color"))]
    theirs = {to_rgba(old)[:3]: to_rgba(new)[:3] for old, new in pairs if new is not None}
    kinds: dict[Any, tuple[str, ...]] = {
        Line2D: ("markerfacecolor", "markeredgecolor", "color"),
        Text: ("color",),
        Patch: ("facecolor", "edgecolor"),
        Collection: ("facecolor", "edgecolor"),
    }
    for kind, parts in kinds.items() if theirs else ():
        for artist, part in ((each, part) for each in set(figure.findobj(kind)) for part in parts):
            old = to_rgba_array(getattr(artist, f"get_{part}")())
            if any(tuple(shade[:3]) in theirs for shade in old):
                new = [(*theirs.get(tuple(shade[:3]), shade[:3]), shade[3]) for shade in old]
                artist.set(**{part: new if kind is Collection else new[0]})
