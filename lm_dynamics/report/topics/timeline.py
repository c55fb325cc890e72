"""One timeline of all that was measured over training.

A measure counts as gaining by the rule of its own section, so that the two never disagree.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.claims.gains import (
    CORRELATION,
    FIXED_RANK,
    LEAST_GAIN,
    context_gain,
    correlation_gain,
    readout_gain,
    rise,
    similarity_gain,
)
from lm_dynamics.claims.pairs import against_control
from lm_dynamics.claims.timescales import has_learned
from lm_dynamics.report import look
from lm_dynamics.report.page import Listing, Section, plot
from lm_dynamics.report.topics import pairs
from lm_dynamics.report.topics.over_training import layer_course
from lm_dynamics.report.wording import (
    MISSING,
    capitalised,
    count,
    known,
    listed,
    number,
    percent,
    signed,
    tagger_name,
)
from lm_dynamics.store.metrics import READOUT
from lm_dynamics.store.outputs import EFFECTIVE_CONTEXT, OVER_TRAINING
from lm_dynamics.store.results import Results

_LEAST_IN_LOSS = _LEAST_IN_AREA = 0.1
_SLIP = 0.25  # the peak is quoted if this share of the gain is lost again
_LONGEST_NAME = 32


@dataclass(frozen=True)
class Course:
    """One measure by step."""

    name: str
    curve: pd.Series
    step: int | None
    """From which it keeps 90% of its gain. None if that is not clear."""
    form: Callable[[Any], str] = number
    control: tuple[str, Any] = ("", None)
    """Its name, and its value at the last step."""
    sign: int = 1
    """-1 if lower is better."""

    @property
    def rising(self) -> pd.Series:
        return self.sign * self.curve

    @property
    def gains(self) -> bool:
        return self.step is not None

    @property
    def values(self) -> str:
        first, peak, last = self.rising.iloc[0], self.rising.max(), self.rising.iloc[-1]
        slips = self.gains and peak - last > _SLIP * (peak - first)
        return " → ".join(self.form(self.sign * v) for v in (first, *[peak] * bool(slips), last))

    @property
    def against(self) -> str:
        name, value = self.control
        return f"{name} {self.form(value)}" if known(value) else ""

    @property
    def label(self) -> str:
        label = f"{capitalised(self.name[-_LONGEST_NAME:])}: {self.values}"
        label += f" ({self.against})" * bool(self.against)
        return label if self.gains else f"{label}, no clear gain"


def courses(results: Results) -> list[Course]:
    """In the order in which they gain. Those that do not come last."""
    found = [
        course
        for source in (_loss, _labels, _concentration, _pairs, _memory)
        for course in source(results)
        if len(course.curve) > 1
    ]
    return sorted(found, key=lambda course: (course.step is None, course.step))


def _last(curve: pd.Series) -> float | None:
    return curve.iloc[-1] if len(curve) else None


def _loss(results: Results) -> Iterator[Course]:
    held_out = results.rows(EFFECTIVE_CONTEXT, "loss").set_index("step")["loss"].sort_index()
    training = results.curve("train_loss")
    name, loss = ("training loss", training) if len(training) else ("loss on the text", held_out)
    yield Course(name, loss, rise(-loss, _LEAST_IN_LOSS).step, sign=-1)


def _labels(results: Results) -> Iterator[Course]:
    for group in results.metric_groups(READOUT):
        control = "commonest label", _last(results.top_curve(READOUT, group, "majority"))
        curve, gain = results.top_curve(READOUT, group), readout_gain(results, group)
        if 0 in curve:  # its gain is judged against the untrained model
            yield Course(f"{tagger_name(group)} read-out", curve, gain.step, percent, control)
    for group in results.metric_groups(FIXED_RANK):
        control = "untrained tagger", _last(results.top_curve(FIXED_RANK, group, "untrained"))
        curve, gain = results.top_curve(FIXED_RANK, group), similarity_gain(results, group)
        yield Course(f"{tagger_name(group)} similarity", curve, gain.step, number, control)


def _concentration(results: Results) -> Iterator[Course]:
    rho = results.top_curve(CORRELATION, "all")
    control = "decoder rows", _last(results.top_curve(CORRELATION, "all", "decoder_row"))
    yield Course("frequency correlation", rho, correlation_gain(results).step, signed, control)


def _pairs(results: Results) -> Iterator[Course]:
    rows = against_control(results)
    control = "context-free", _last(rows["control"])
    yield Course("minimal pairs", rows["accuracy"], pairs.rise_step(results), percent, control)


def _memory(results: Results) -> Iterator[Course]:
    def step(curve: pd.Series, least: float) -> int | None:
        """The maps of two untrained models can differ by more than `least`."""
        return rise(curve, least).step if has_learned(results) else None

    area = layer_course(results, "mean_area", results.studied_layer)
    yield Course(f"mean area of layer {results.studied_layer}", area, step(area, LEAST_GAIN))
    # The mean hides a few slow units. Each step has its own largest, so there is no hindsight.
    units = results.rows(OVER_TRAINING, "area", layer=results.studied_layer)
    largest = units.groupby("step")["area"].max()
    control = "mean", _last(area)
    yield Course("largest area of a unit", largest, step(largest, _LEAST_IN_AREA), number, control)
    if np.isfinite((context := context_gain(results)).curve).all():
        yield Course("effective context", context.curve, context.step, count)


def findings(results: Results) -> list[str]:
    if len(found := courses(results)) < 2:
        return []
    by_step = {
        step: listed(course.name for course in some)
        for step, some in groupby(found, lambda course: course.step)
    }
    flat = by_step.pop(None, None)
    order = "; ".join(f"{names} by step {count(step)}" for step, names in by_step.items())
    sentences = [
        order and f"The measures make 90% of their gain in this order: {order}.",
        flat and f"There is no clear gain, over the first step and the controls, in {flat}.",
    ]
    return [" ".join(filter(None, sentences))]


@plot(
    "Every measure over training",
    "Each curve is scaled to its own range, with better upwards. Its dot is the step from which "
    "it keeps 90% of the gain. The numbers are its first and last values, with any clear peak "
    "between, and its control at the end. Similarity is to a tagger, the frequency correlation is "
    "that of gradient concentration, and area is how much of its context a unit keeps.",
)
def timeline(results: Results) -> Figure | None:
    found = courses(results)
    if len(found) < 2 or not found[0].gains:
        return None
    heights = pd.Series([0.42 if course.gains else 0.17 for course in found])  # inches
    width = max(3.3, 0.057 * max(len(course.label) for course in found) - 0.45)  # 3.3 fits a phone
    figure, (ax,) = look.panels(size=(width, heights.sum()))
    figure.subplots_adjust(left=0.05, top=1 - 0.05 / figure.get_figheight())
    for course, top in zip(found, heights - heights.cumsum(), strict=True):
        shade, place = look.INK if course.gains else "#666666", ax.get_yaxis_transform()
        ax.text(0.01, top - 0.1, course.label, color=shade, size=7.5, va="center", transform=place)
        if (step := course.step) is not None:
            floor = top - 0.41
            y = floor + 0.21 * (course.rising - course.rising.min()) / np.ptp(
                course.rising.to_numpy()
            )
            ax.fill_between(y.index, floor, y, color=look.BLUE, alpha=0.2, linewidth=0)
            ax.plot(y, color=look.BLUE, linewidth=1)
            ax.plot(step, y[step], "o", color=look.RED, ms=4.5, mew=0)
    look.time_axis(ax, [step for course in found for step in course.curve.index])
    ax.grid(axis="x", color="#EEEEEE", linewidth=0.6)
    ax.set(ylim=(-heights.sum() - 0.03, 0), yticks=[], ylabel="Measure", axisbelow=True)
    return figure


def timeline_table(results: Results) -> Listing:
    rows = [
        {
            "measure": course.name,
            "90% of its gain by step": count(course.step) if course.gains else "no clear gain",
            "values": course.values,
            "control at the end": course.against or MISSING,
        }
        for course in courses(results)
    ]
    return Listing("The measures in order", pd.DataFrame(rows if len(rows) > 1 else []))


SECTION = Section("Timeline", [timeline], findings, [timeline_table])
