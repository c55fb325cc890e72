"""Saving figures as PNG and PDF files, and as the pictures of a page."""

import gc
import io
import os
import signal
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from multiprocessing import current_process
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from fontTools import subset
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from lm_dynamics.core.folders import atomic_write
from lm_dynamics.report.fitting import stacked
from lm_dynamics.report.look import DPI, ReportFigure, house_style

_PIXELS_PER_INCH = 122  # on the page, so that all figures' labels are of one size
_PHONE_DPI = 150
_COMMON = frozenset([*map(chr, range(32, 127)), *"−–…×²·≥≤√ρΔ✓✗→\n"])
_second: ContextVar[tuple[Any, Future[Any]] | None] = ContextVar("second process", default=None)


@dataclass(frozen=True)
class Picture:
    """A drawn figure. A page carries the WebP, which takes a third of the PNG's space."""

    webp: bytes
    pdf: bytes
    size: tuple[int, ...]
    """Its width and height on the page."""
    narrow: "Picture | None" = None
    """The same with its panels narrower or under each other, if it is too wide for a phone."""
    caption: str = ""


class StoredFigure(ReportFigure):
    """One that a user's code has drawn before. It shows its PNG, and is saved as it was stored."""

    def __init__(self, png: bytes, pdf: bytes) -> None:
        self.image, self.pdf = Image.open(io.BytesIO(png)).convert("RGB"), pdf
        super().__init__(figsize=(self.image.width / DPI, self.image.height / DPI))
        self.add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[]).imshow(self.image)


def save_figures(figures: Iterable[tuple[str, Figure]], folder: Path) -> dict[str, Picture]:
    """Write NAME.png and NAME.pdf. It changes the figures, so they are of no use afterwards.

    A second process takes some of them, from when it has started. Nothing waits for it to start.
    """
    waiting: deque[tuple[str, Figure]] = deque()
    sent: dict[str, Future[Picture]] = {}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary,
        second_process() as (pool, started),
    ):
        font = Path(temporary, "DejaVuSans.ttf")
        font.write_bytes(_small_font())

        def send() -> None:
            is_ready = started.done() and not started.exception()
            while is_ready and sum(not f.done() for f in sent.values()) < min(2, len(waiting)):
                name, figure = waiting.popleft()
                sent[name] = pool.submit(_saved, figure, folder / name, font)

        for named in figures:
            waiting.append(named)
            send()
        pictures = {}
        while waiting:
            name, figure = waiting.pop()
            pictures[name] = _saved(figure, folder / name, font)
            send()
        return pictures | {name: picture.result() for name, picture in sent.items()}


@contextmanager
def second_process() -> Iterator[tuple[Any, Future[Any]]]:
    """A pool, and a future that is done once it can draw: never, where one core must do.

    It takes a second to start, so a caller may open it early. Blocks within get the same one.
    """
    if _second.get() or os.environ.get("OMP_NUM_THREADS") == "1" or current_process().daemon:
        yield _second.get() or (None, Future())
        return
    # Unlike multiprocessing's, loky's workers do not run the user's script again.
    from joblib.externals import loky

    pool = loky.ProcessPoolExecutor(1, timeout=60, env={"OMP_NUM_THREADS": "1"})
    try:
        _second.set(second := (pool, pool.submit(_start) if loky.cpu_count() > 1 else Future()))
        yield second
    finally:
        _second.set(None)
        pool.shutdown(kill_workers=True)


def _start() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the first process answers Ctrl-C
    gc.freeze()


def _drawn(figure: Figure, dpi: int = DPI) -> Image.Image:
    figure.set_dpi(dpi)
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


def _saved(figure: Figure, path: Path, font: Path) -> Picture:
    narrow = None
    if isinstance(figure, StoredFigure):
        image, pdf = figure.image, figure.pdf
    else:
        with house_style({"text.hinting": "no_hinting"}):  # slow, and of no use at such a dpi
            image, pdf = _drawn(figure), _pdf(figure, font)
            narrow = _picture(_drawn(figure, _PHONE_DPI), _PHONE_DPI) if stacked(figure) else None
    with atomic_write(path.with_suffix(".png")) as file:
        image.save(file, dpi=(DPI, DPI), compress_level=3)
    with atomic_write(path.with_suffix(".pdf")) as file:
        file.write_bytes(pdf)
    return replace(_picture(image, DPI), pdf=pdf, narrow=narrow)


def _picture(image: Image.Image, dpi: int) -> Picture:
    image.save(webp := io.BytesIO(), "WEBP", quality=80, method=0)
    size = tuple(round(pixels / dpi * _PIXELS_PER_INCH) for pixels in image.size)
    return Picture(webp.getvalue(), b"", size)
