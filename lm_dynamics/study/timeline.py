"""Who learns what when: every measure over training, for each model, pooled over its seeds."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import inf, nan
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses import ANALYSES
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Course, Finding, Lead, Listing, Plot, Section
from lm_dynamics.pipeline.analysis import imported
from lm_dynamics.report import look, training
from lm_dynamics.report.gains import LEAST_GAIN
from lm_dynamics.report.overlays import (
    Panel,
    on_one_clock,
    overlay_plot,
    overlay_rows,
)
from lm_dynamics.report.pools import Comparison, Pool, ahead, runs_of
from lm_dynamics.report.wording import MISSING, capitalised, known, listed

_SECTIONS = [training.SECTION, *(s for each in ANALYSES for s in imported(each.sections))]
_SPREAD = ("median", "min", "max")
_TERMS = (
    "A measure is learned by the snapshot from which it keeps 90% of a gain that beats its first "
    "snapshot and its controls. A model is first, or highest, only if each of its seeds is ahead "
    "of every seed of the others, and is set against the next best. Square brackets give the "
    "range over seeds."
)
_SEEDS = ["pool", "model", "measure", "folder", "gained_by", "last"]


def _courses(run: Tables) -> dict[str, Course]:
    courses = (course for section in _SECTIONS for course in section.courses(run))
    return {course.name: course for course in courses if len(course.curve.dropna()) > 1}


class _Timeline:
    """A run and an analysis of its snapshots are one model. Where both have a measure, the run's
    is taken."""

    def __init__(self, comparison: Comparison) -> None:
        self.pools = comparison.pools
        self._measured = {id(run): _courses(run) for run in runs_of(self.pools)}
        self.courses = {k: v for each in self._measured.values() for k, v in each.items()}
        rows = [
            (n, pool.name, name, folder, nan if c.step is None else c.step, c.curve.iloc[-1])
            for n, pool in enumerate(self.pools)
            for folder, run in pool.runs.items()
            for name, c in self._measured[id(run)].items()
        ]
        seeds = pd.DataFrame(rows, columns=_SEEDS).astype({"gained_by": float})
        self._taken = seeds.groupby(["model", "measure"])["pool"].min().to_dict()
        seeds = seeds[seeds["pool"] == seeds.groupby(["model", "measure"])["pool"].transform("min")]
        seeds = on_one_clock(self.pools, seeds, "gained_by")
        order = seeds.groupby("measure", sort=False)["gained_by"].median().fillna(inf)
        self.seeds = seeds.sort_values("measure", key=lambda names: names.map(order), kind="stable")
        """For each seed and measure, when it made 90% of a clear gain, and its last value."""

    def curve(self, name: str, run: Tables) -> pd.Series:
        n, pool = next((n, p) for n, p in enumerate(self.pools) if _holds(p, run))
        course = self._measured[id(run)].get(name)
        is_taken = course is not None and self._taken[pool.name, name] == n
        return course.curve.replace(inf, nan).dropna() if course and is_taken else pd.Series()

    def when(self, seeds: pd.DataFrame) -> str:
        """Of one model and measure."""
        if (gained := seeds["gained_by"].dropna()).empty:
            return "no clear gain"
        middle, low, high = (look.short(float(f"{gained.agg(f):.2g}")) for f in _SPREAD)
        remarks = [f"{low} to {high}"] * (low != high)
        remarks += [f"{len(gained)} of {len(seeds)} seeds"] * (len(gained) < len(seeds))
        unit = "{} tokens" if seeds["against"].iloc[0].startswith("Tokens") else "step {}"
        return unit.format(middle) + (f" [{'; '.join(remarks)}]" if remarks else "")

    def end(self, seeds: pd.DataFrame) -> str:
        form, last = self.courses[seeds["measure"].iloc[0]].form, seeds["last"]
        spread = f" [{form(last.min())} to {form(last.max())}]" * (last.nunique() > 1)
        return form(last.mean()) + spread if last.abs().lt(inf).all() else MISSING


def _holds(pool: Pool, run: Tables) -> bool:
    return any(run is each for each in pool.runs.values())


def _findings(timeline: _Timeline, _: Comparison) -> Iterator[Finding]:
    seeds = timeline.seeds
    if seeds["measure"].nunique() < 2:
        return
    yield from (differences := list(_differences(timeline)))
    for model, own in seeds.groupby("model", sort=False):
        measures = {str(name): rows for name, rows in own.groupby("measure", sort=False)}
        times = {name: rows["gained_by"].median() for name, rows in measures.items()}
        gaining = sorted((name for name in times if known(times[name])), key=times.__getitem__)
        together = groupby(gaining, lambda name: timeline.when(measures[name]))  # noqa: B023
        order = "; ".join(f"{listed(names)} by {when}" for when, names in together)
        said = [f"the measures make 90% of their gain in this order: {order}"] * bool(order)
        if flat := [name for name in measures if name not in gaining]:
            said.append(f"there is no clear gain in {listed(flat)}")
        sentence = f"For {model}, {'. '.join([said[0], *map(capitalised, said[1:])])}."
        about: dict[str, Any] = {"sample": len(measures), "clear": bool(gaining)}
        about["lead"] = None if differences else Lead.USUAL  # the figure shows each one's order
        yield Finding(sentence, "measures_that_gain", len(gaining), **about)


def _differences(timeline: _Timeline) -> Iterator[Finding]:
    """Losses are left to the finding on perplexity, which knows when they can be compared."""
    shared = [
        (str(name), seeds)
        for name, seeds in timeline.seeds.groupby("measure", sort=False)
        if seeds["model"].nunique() > 1 and timeline.courses[str(name)].sign > 0
    ]
    if shared:
        earliness = [(name, s.assign(score=-s["gained_by"].fillna(inf))) for name, s in shared]
        first = _contest(earliness, timeline.when, 0, "is first")
        yield replace(first, measure="learns_first", terms=_TERMS)
    if shared and len({run.about.level for run in runs_of(timeline.pools)}) == 1:
        heights = [(name, seeds.assign(score=seeds["last"])) for name, seeds in shared]
        highest = _contest(heights, timeline.end, LEAST_GAIN, "ends highest")
        yield replace(highest, measure="ends_highest")


def _contest(
    measures: list[tuple[str, pd.DataFrame]],
    form: Callable[[pd.DataFrame], str],
    margin: float,
    verb: str,
) -> Finding:
    """A model wins if each of its seeds gains, and has a higher `score` than all other seeds."""
    wins: dict[str, list[str]] = {}
    clear = True
    for name, seeds in measures:
        models = {str(model): rows for model, rows in seeds.groupby("model", sort=False)}
        scores = {model: list(rows["score"]) for model, rows in models.items()}
        leader, is_enough = ahead(scores) or ("", False)
        if leader and (own := models.pop(leader))["gained_by"].notna().all():
            second = max(models.values(), key=lambda rows: rows["score"].median())
            if own["score"].median() > second["score"].median() + margin:
                wins.setdefault(leader, []).append(f"{name} ({form(own)} against {form(second)})")
                clear &= is_enough
    said = [f"{model} {verb} on {listed(won)}." for model, won in wins.items()]
    said += ["There are too few seeds to rule out chance."] * (not clear)
    sentence = " ".join(said) or f"No model {verb} on any measure in every seed."
    count, clear = sum(map(len, wins.values())), clear and bool(wins)
    return Finding(sentence, value=count, sample=len(measures), clear=clear, lead=Lead.NEEDED)


def _rows(timeline: _Timeline, _: Comparison) -> pd.DataFrame | None:
    by = ["measure", "pool", "model", "against"]
    times = timeline.seeds.groupby(by, sort=False)["gained_by"]
    rows = times.agg(
        median="median", low="min", high="max", gaining="count", seeds="size"
    ).reset_index()
    return rows if rows["measure"].nunique() > 1 and rows["gaining"].any() else None


def _draw(rows: pd.DataFrame, _: Comparison) -> Figure:
    measures, models = (list(dict.fromkeys(rows[name])) for name in ("measure", "model"))
    colours = rows.groupby("model")["pool"].min().map(look.colour)
    band = 0.15 + 0.075 * len(models)  # inches, for a measure's name and its models
    figure, (ax,) = look.panels(size=(3.3, band * len(measures)))
    figure.subplots_adjust(left=0.07, top=1 - 0.05 / figure.get_figheight())
    place = ax.get_yaxis_transform()
    for n, name in enumerate(measures):
        ax.axhspan(n * band, (n + 1) * band, color=look.GREY, alpha=0.1 * (n % 2), linewidth=0)
        ax.text(0.01, n * band + 0.02, capitalised(name), size="small", va="top", transform=place)
    for row in rows.to_dict("records"):
        y = band * measures.index(row["measure"]) + 0.165 + 0.075 * models.index(row["model"])
        shade = colours[row["model"]]
        if known(row["median"]):
            face = shade if row["gaining"] == row["seeds"] else "white"
            ax.plot([row["low"], row["high"]], [y, y], color=shade)
            ax.plot(row["median"], y, "o", color=shade, mfc=face, ms=4)
        else:
            ax.scatter(0.98, y, s=12, c=shade, marker="x", linewidths=0.9, transform=place)
    for model in models:
        look.key(ax, model, color=colours[model], marker="o")
    look.time_axis(ax)
    if rows["median"].isna().any():  # the crosses stand beyond the axis of time
        look.key(ax, "no clear gain", marker="x", linestyle="")
        ax.set_xlim(right=ax.transData.inverted().transform(ax.transAxes.transform((1.07, 0)))[0])
    ax.set(ylim=(band * len(measures), 0), yticks=[], ylabel="Measure")
    ax.set_xlabel(rows["against"].iloc[0])
    return look.with_legend(figure)


def _curves(timeline: _Timeline, _: Comparison) -> pd.DataFrame | None:
    names = [name for name in timeline.seeds["measure"].unique() if timeline.courses[name].sign > 0]
    panels = [Panel("", capitalised(name), partial(timeline.curve, name)) for name in names]
    return overlay_rows(timeline.pools, panels)


def _listing(timeline: _Timeline, _: Comparison) -> Listing:
    rows = [
        (*key, timeline.when(seeds), timeline.end(seeds))
        for key, seeds in timeline.seeds.groupby(["measure", "model"], sort=False)
    ]
    columns = ["measure", "model", "90% of its gain by", "at the end"]
    return Listing("Each measure of each model", pd.DataFrame(rows, columns=columns))


def timeline_section(comparison: Comparison) -> Section[Comparison]:
    timeline = _Timeline(comparison)
    reading, rows = "A dot is when a measure has made 90% of its gain.", partial(_rows, timeline)
    marks = {
        "It is the median over seeds.": "seeds > 1",
        "A line is their range.": "high > low",
        "A hollow dot means that only some seeds gain clearly.": "0 < gaining < seeds",
        "A cross at the right means no clear gain.": "gaining == 0",
    }
    plots: list[Plot[Comparison]] = [
        Plot("compared_timeline", "Who learns what when", reading, rows, _draw, marks=marks),
        overlay_plot("compared_measures", "Each measure", partial(_curves, timeline)),
    ]
    findings, listing = partial(_findings, timeline), partial(_listing, timeline)
    return Section("Timeline", plots, findings, [listing], question="Who learns what when?")
