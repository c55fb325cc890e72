"""Saving figures as PNG and PDF files, and as the pictures of a page."""

import io
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from fontTools import subset
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from lm_dynamics.report.look import DPI, house_style
from lm_dynamics.store.folders import atomic_write

_COMMON = frozenset([*map(chr, range(32, 127)), *"−–…×²·≥≤√ρΔ✓✗→\n"])


@dataclass(frozen=True)
class Picture:
    """A figure as a page carries it. WebP takes a third of a PNG's space."""

    webp: bytes
    pdf: bytes
    inches: tuple[float, float]


def save_figures(figures: Mapping[str, Figure], folder: Path) -> dict[str, Picture]:
    """Write NAME.png and NAME.pdf. It changes the figures, so they are of no use afterwards."""
    if not figures:
        return {}
    with (
        house_style(),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary,
        ThreadPoolExecutor(1) as encoder,  # Pillow lets the next figure be drawn meanwhile
    ):
        font = Path(temporary, "DejaVuSans.ttf")
        font.write_bytes(_small_font())
        pictures = {}
        for name, figure in figures.items():
            image, pdf = _drawn(figure), _pdf(figure, font)
            pictures[name] = encoder.submit(_encoded, image, pdf, folder, name)
        return {name: picture.result() for name, picture in pictures.items()}


def save(path: Path, content: bytes) -> None:
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)


def _drawn(figure: Figure) -> Image.Image:
    figure.set_dpi(DPI)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def _pdf(figure: Figure, font: Path) -> bytes:
    """Of a figure that has been drawn. It holds no date, so a redrawn file is the same."""
    for ax in figure.axes:  # placing a label measures every tick's, so keep the place that it has
        label = ax.yaxis.label
        place = label.get_transform().transform(label.get_position())
        ax.yaxis.set_label_coords(*ax.transAxes.inverted().transform(place))
    for text in figure.findobj(Text):
        is_plain = text.get_fontweight() == text.get_fontstyle() == "normal"
        if is_plain and _COMMON.issuperset(text.get_text()):
            text.get_fontproperties().set_file(font)
    file = io.BytesIO()
    figure.savefig(file, format="pdf", dpi=DPI, metadata={"CreationDate": None})
    return file.getvalue()


@cache
def _small_font() -> bytes:
    """DejaVu Sans with only the common characters.

    Each PDF embeds its own subset of a font. Cutting that from the whole of DejaVu Sans takes as
    long as all the rest of the figure.
    """
    options = subset.Options(layout_features=[], legacy_kern=True, hinting=False, name_IDs=[0, 6])
    options.drop_tables += ["FFTM", "GDEF", "GPOS", "GSUB", "MATH"]
    subsetter, file = subset.Subsetter(options), io.BytesIO()
    subsetter.populate(text="".join(_COMMON))
    whole = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    with subset.load_font(str(whole), options, dontLoadGlyphNames=True) as font:
        subsetter.subset(font)
        font.save(file)
    return file.getvalue()


def _encoded(image: Image.Image, pdf: bytes, folder: Path, name: str) -> Picture:
    png, webp = io.BytesIO(), io.BytesIO()
    image.save(png, "PNG", dpi=(DPI, DPI), compress_level=3)
    image.save(webp, "WEBP", quality=88, method=0)
    save(folder / f"{name}.png", png.getvalue())
    save(folder / f"{name}.pdf", pdf)
    return Picture(webp.getvalue(), pdf, (image.width / DPI, image.height / DPI))
