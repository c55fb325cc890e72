"""One timeline of all that was measured over training. Each section judges its own measures."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import groupby

import numpy as np
import pandas as pd
from matplotlib import rcParams
from matplotlib.figure import Figure

from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import LEARNED_WHEN, Course, Finding, Lead, Listing, Plot, Section
from lm_dynamics.report import look
from lm_dynamics.report.wording import MISSING, capitalised, count, known, listed

_SLIP = 0.25  # the peak is quoted if this share of the gain is lost again
_LONGEST_NAME = 32
_NO_GAIN = "no clear gain"
_READING = (
    "Each curve is scaled to its own range, with better upwards. Its dot is the step from which "
    "it keeps 90% of the gain. The numbers are its first and last values, with any clear peak "
    "between, and any control at the end."
)
_TERMS = {
    "Similarity is to a tagger.": "measure.str.endswith('similarity')",
    "The frequency correlation is gradient concentration's.": "measure == 'frequency correlation'",
    "Area is how much of its context a unit keeps.": "measure.str.contains('area of')",
}


def _in_order(sections: Sequence[Section[Tables]], results: Tables) -> list[Course]:
    """The measures come in the order in which they gain, and those that do not come last."""
    courses = [course for section in sections for course in section.courses(results)]
    courses = [each for each in courses if len(each.curve) > 1 and np.isfinite(each.curve).all()]
    courses.sort(key=lambda course: (course.step is None, course.step))
    return courses if len(courses) > 1 else []


def timeline_section(sections: Sequence[Section[Tables]], results: Tables) -> Section[Tables]:
    courses, title = cache(partial(_in_order, sections, results)), "Every measure over training"
    return Section(
        "Timeline",
        [Plot("timeline", title, _READING, lambda _: _rows(courses()), _draw, marks=_TERMS)],
        lambda _: _findings(courses()),
        [lambda _: _listing(courses())],
        question=LEARNED_WHEN,
        kinds=("training", "analysis"),
    )


def _values(course: Course) -> str:
    rising = course.sign * course.curve
    first, peak, last = rising.iloc[0], rising.max(), rising.iloc[-1]
    slips = course.step is not None and bool(peak - last > _SLIP * (peak - first))
    return " → ".join(course.form(course.sign * v) for v in (first, *[peak] * slips, last))


def _against(course: Course) -> str:
    name, value = course.control
    return f"{name} {course.form(value)}" if known(value) else ""


def _findings(courses: Sequence[Course]) -> Iterator[Finding]:
    if not courses:
        return
    groups = groupby(courses, lambda course: course.step)
    by_step = {step: listed(course.name for course in some) for step, some in groups}
    flat = by_step.pop(None, None)
    order = "; ".join(f"{names} by step {count(step)}" for step, names in by_step.items())
    sentences = [
        order and f"The measures make 90% of their gain in this order: {order}.",
        flat and f"There is no clear gain, over the first step and the controls, in {flat}.",
    ]
    sentence, gaining = " ".join(filter(None, sentences)), sum(c.step is not None for c in courses)
    measure, sample = "measures_that_gain", len(courses)
    yield Finding(sentence, measure, gaining, sample=sample, clear=gaining > 0, lead=Lead.SPARE)


def _rows(courses: Sequence[Course]) -> pd.DataFrame | None:
    if not courses or courses[0].step is None:
        return None
    tables = []
    for course in courses:
        label = f"{capitalised(course.name[-_LONGEST_NAME:])}: {_values(course)}"
        label += f" ({_against(course)})" * bool(_against(course))
        rising = (course.sign * course.curve).to_numpy(float)
        table = {"measure": course.name, "step": course.curve.index, "value": course.curve.array}
        table["scaled"] = (rising - rising.min()) / (np.ptp(rising) or 1)
        table["gained_by"] = np.nan if course.step is None else course.step
        table["label"] = label + f", {_NO_GAIN}" * (course.step is None)
        tables.append(pd.DataFrame(table))
    return pd.concat(tables)


def _draw(rows: pd.DataFrame, _: Tables) -> Figure:
    measures = rows.drop_duplicates("measure").set_index("measure")
    heights = measures["gained_by"].notna().map({True: 0.42, False: 0.17})  # inches
    width = max(3.3, 0.057 * measures["label"].str.len().max() - 0.45)  # 3.3 fits a phone
    figure, (ax,) = look.panels(size=(width, heights.sum()))
    figure.subplots_adjust(left=0.05, top=1 - 0.05 / figure.get_figheight())
    for name, top in zip(measures.index, heights - heights.cumsum(), strict=True):
        label, step = measures["label"][name], measures["gained_by"][name]
        shade, place = look.INK if known(step) else "#666666", ax.get_yaxis_transform()
        size = rcParams["font.size"] - 0.5  # as the ticks' labels
        ax.text(0.01, top - 0.1, label, color=shade, size=size, va="center", transform=place)
        if known(step):
            floor = top - 0.41
            y = floor + 0.21 * rows[rows["measure"] == name].set_index("step")["scaled"]
            ax.fill_between(y.index, floor, y, color=look.BLUE, alpha=0.2, linewidth=0)
            ax.plot(y, color=look.BLUE, linewidth=1)
            ax.plot(step, y[int(step)], "o", color=look.RED, ms=4.5, mew=0)
    look.time_axis(ax, rows["step"])
    ax.grid(axis="x", color="#EEEEEE", linewidth=0.6)
    ax.set(ylim=(-heights.sum() - 0.03, 0), yticks=[], ylabel="Measure", axisbelow=True)
    return figure


def _listing(courses: Sequence[Course]) -> Listing:
    rows = [
        (c.name, _NO_GAIN if c.step is None else count(c.step), _values(c), _against(c) or MISSING)
        for c in courses
    ]
    columns = ["measure", "90% of its gain by step", "values", "control at the end"]
    return Listing("The measures in order", pd.DataFrame(rows, columns=columns))
