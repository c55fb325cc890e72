"""Single units' effects on minimal pairs: which units, how slow they are, and since when."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lm_dynamics.analyses.effects import tables
from lm_dynamics.analyses.effects.tables import EFFECTS_OVER_TRAINING, UNIT_EFFECTS, UNIT_PATCHES
from lm_dynamics.analyses.pairs.report import accuracy_axis, cell_name, shortened
from lm_dynamics.analyses.pairs.tables import PairSummary
from lm_dynamics.analyses.timescales.figures import half_time_label
from lm_dynamics.analyses.timescales.maps import slowness
from lm_dynamics.analyses.timescales.tables import UNITS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.schema import Table
from lm_dynamics.core.sections import WHAT_UNITS_DO, Finding, Lead, Listing, Section, plot
from lm_dynamics.measures.effects import LEAST_LEAD, wilson
from lm_dynamics.measures.statistics import ALPHA, holds_since
from lm_dynamics.report import look
from lm_dynamics.report.drawing import draw_curve, facets, step_axis
from lm_dynamics.report.layers import layer_axis, unit_name
from lm_dynamics.report.wording import count, counted, number, p_value, percent, signed

_MOST_SHOWN = 3  # units that get panels and sentences of their own
_MOST_LABELLED = 8
_LABEL_ROOM = np.array([0.12, 0.06])  # as shares of the two axes
_MOST_LISTED = 50
_UNIT = ["layer", "unit"]
_PLACE = [*_UNIT, "task", "condition"]

Unit = dict[Any, Any]
"""A row of unit_effects.csv."""


def _with_half_times(results: Tables, rows: pd.DataFrame) -> pd.DataFrame:
    """A unit's is infinite if it outlasts the window, and NaN if it has no fit."""
    units = results.rows(UNITS).set_index(_UNIT)
    return rows.join(slowness(units).rename("half_time"), _UNIT)


def _confirmed(results: Tables) -> pd.DataFrame:
    rows = results.rows(UNIT_EFFECTS, confirmed=True).sort_values("change", kind="stable")
    return _with_half_times(results, rows)


def _strongest(results: Tables) -> pd.DataFrame:
    """The first few confirmed units, each in the condition that it matters most to."""
    return _confirmed(results).drop_duplicates(_UNIT).head(_MOST_SHOWN)


def _in_longest_task(table: Table, results: Tables) -> pd.DataFrame:
    """Those units' rows in a table by word, each for its task with the most words."""
    rows = _strongest(results)[_UNIT].merge(results.rows(table))
    return rows.merge(rows.loc[rows.groupby(_UNIT)["position"].idxmin(), [*_UNIT, "task"]])


def _name(unit: Unit) -> str:
    return f"unit {unit['unit']} of layer {unit['layer']}"


def _among(results: Tables) -> str:
    """Where a unit must stand out."""
    return "model" if unit_name(results) == "head" else "layer"


def _is_held_at_mean(results: Tables) -> bool:
    return (about := results.record(tables.EffectSummary)) is not None and about.held_at == "mean"


def _remark(results: Tables) -> str:
    remark = "A silenced unit is held at its mean. " * _is_held_at_mean(results)
    if results.rows(UNIT_EFFECTS, above_chance=True).empty:
        return f"{remark}The model beats its control in no task, so these changes say little."
    return f"{remark}Only the conditions in which the model beats chance and its control count."


def _worst_changes(results: Tables) -> pd.DataFrame:
    rows = results.rows(UNIT_EFFECTS)
    rows = rows[rows["above_chance"]] if rows["above_chance"].any() else rows
    units = rows.groupby(_UNIT, as_index=False).agg({"change": "min", "confirmed": "any"})
    return _with_half_times(results, units) if len(results.rows(UNITS)) else units


@plot(
    _worst_changes,
    "The effect of silencing each unit",
    "Each dot is one unit, in the condition whose accuracy it lowers most.",
    marks={
        "Red units were chosen on one half of the pairs and confirmed on the other. Labels give "
        "layer:unit.": "confirmed"
    },
    remark=_remark,
)
def unit_effects(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, (ax,) = look.panels(size=(4.2, 2.0))
    units = rows.assign(x=_placed(ax, rows, labels), y=100 * rows["change"])
    others, red = units[~units["confirmed"]], units[units["confirmed"]].sort_values("y")
    ax.plot(others["x"], others["y"], "o", color="#777777", ms=2.6, mew=0, alpha=0.6)
    ax.plot(red["x"], red["y"], "D", color=look.RED, ms=4, mew=0)
    room, labelled = _LABEL_ROOM * np.ptp(units[["x", "y"]].to_numpy(), axis=0), np.empty((0, 2))
    for row in red.head(_MOST_LABELLED).to_dict("records"):
        label, place = f"{row['layer']}:{row['unit']}", (row["x"], row["y"])
        if not (np.abs(labelled - place) <= room).all(1).any():
            ax.annotate(label, place, (4, 0), textcoords="offset points", size="small", va="center")
            labelled = np.vstack([labelled, place])
    ax.margins(x=0.09)
    ax.set_ylabel("Change in accuracy (points)")
    ax.yaxis.set_major_formatter(look.short)
    look.zero_line(ax)
    return figure


def _placed(ax: Axes, units: pd.DataFrame, labels: Tables) -> np.ndarray:
    """Each unit's place on the x-axis: by its half-time if there is a map, and else by layer."""
    spread = np.arange(len(units)) * 0.618 % 1 - 0.5
    if "half_time" not in units:
        layer_axis(ax)
        return units["layer"].to_numpy(float) + 0.5 * spread
    x = units["half_time"].to_numpy(float, copy=True)
    end = max(2, x[np.isfinite(x)].max(initial=0))
    marks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(0, end)
    ticks = {tick: look.short(tick) for tick in marks if tick <= end}
    for apart, place, name in ((np.isnan(x), -0.15, "no fit"), (np.isinf(x), 1.18, "longer")):
        if apart.any():
            x[apart], ticks[end * place] = end * (place + 0.06 * spread[apart]), name
    ax.set_xticks(list(ticks), list(ticks.values()))
    ax.set_xlabel(half_time_label(labels))
    return x


def _title(rows: pd.DataFrame, pairs: str, longest: int) -> str:
    return f"{rows['layer'].iloc[0]}:{rows['unit'].iloc[0]}, {shortened(pairs, longest)}"


def _unit_panels(rows: pd.DataFrame) -> tuple[Figure, list[tuple[Axes, Any, pd.DataFrame]]]:
    return facets(rows, _UNIT, size=(3.2 if rows.groupby(_UNIT).ngroups == 1 else 1.9, 1.5))


def _by_word(ax: Axes, rows: pd.DataFrame, value: str, shades: dict[str, str]) -> None:
    """A line and a band for each condition, over the words of an example."""
    for condition, line in rows.groupby("condition", sort=False):
        shade = shades.setdefault(str(condition), look.colour(len(shades)))
        ax.plot(line["position"], line[value], "o-", color=shade, label=shortened(str(condition)))
        look.band(ax, line["position"], line["ci_low"], line["ci_high"], shade)
    ax.set_title(_title(rows, rows["task"].iloc[0], 22))
    words = rows.drop_duplicates("position")
    labels = [shortened(word, 9) for word in words["word"]]
    ax.set_xticks(words["position"], labels, rotation=40, ha="right", rotation_mode="anchor")
    ax.tick_params(axis="x", labelsize="small", pad=1)


@plot(
    partial(_in_longest_task, tables.UNIT_TRACES),
    "The confirmed units, word by word",
    "The mean of what each panel names, after each word of the good sentences, with 95% "
    "intervals. The words are those of one example, and the last is where the pair differs.",
)
def unit_traces(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, [*_UNIT, "site"], columns=3, size=(1.8, 1.05))
    shades: dict[str, str] = {}
    for ax, (*_, site), part in panels:
        _by_word(ax, part, "mean", shades)
        ax.set_ylabel("output length" if site == "head" else site)
        ax.yaxis.set_major_formatter(look.short)
    return look.with_legend(figure)


@plot(
    partial(_in_longest_task, UNIT_PATCHES),
    "Patching one unit after one word",
    "The unit is given its value from a sentence that calls for the other answer, such as one "
    "whose subject has the other number. A line rises where the unit alone carries the answer.",
    marks={"The dashed line is the same for random other units of its layer.": "control.notna()"},
)
def unit_patches(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = _unit_panels(rows)
    shades: dict[str, str] = {}
    for ax, _, part in panels:
        _by_word(ax, part, "flipped", shades)
        control = part.groupby("position")["control"].mean().dropna()
        draw_curve(ax, control, look.INK, "random", label="other units")
        accuracy_axis(ax, "Answers flipped")
    return look.with_legend(figure)


def _over_training(results: Tables) -> pd.DataFrame:
    rows = _strongest(results)[_PLACE].merge(results.rows(EFFECTS_OVER_TRAINING))
    intact = rows["accuracy"] - rows["change"]
    return rows[[*_PLACE, "step"]].assign(intact=intact, silenced=rows["accuracy"])


@plot(
    _over_training,
    "When the units take on their part",
    "Accuracy in the unit's strongest condition at each snapshot, on the pairs that did not choose "
    "it. The lines part when the model comes to depend on the unit.",
)
def effects_over_training(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = _unit_panels(rows.set_index("step"))
    for ax, _, part in panels:
        draw_curve(ax, part["intact"], look.INK, label="intact")
        draw_curve(ax, part["silenced"], look.RED, label="with the unit silenced")
        ax.set_title(_title(part, cell_name(part.iloc[0].to_dict()), 26))
        accuracy_axis(ax)
        step_axis(ax, labels)
    return look.with_legend(figure)


def findings(results: Tables) -> Iterator[Finding | None]:
    if (rows := results.rows(UNIT_EFFECTS)).empty:
        return
    swept, confirmed = (len(each.drop_duplicates(_UNIT)) for each in (rows, _confirmed(results)))
    tested = f"the {counted(swept, 'unit')} tested"
    if not rows["above_chance"].any():
        sentence = (
            f"Not one of {tested} can be said to serve the minimal pairs, as the intact "
            "model is not clearly above both chance and its control on any task."
        )
    elif not confirmed:
        worst = -100 * rows.loc[rows["above_chance"], "change"].min()
        sentence = (
            f"The minimal pairs depend on no single one of {tested}: the largest loss of "
            f"accuracy is {number(worst, 'z.0f')} points, and none was confirmed on held-out pairs."
        )
    else:
        sentence = f"Of {tested}, the pairs are confirmed to depend on {confirmed:,}."
    lead, clear = Lead.FIRST if confirmed else Lead.NEEDED, confirmed > 0
    total = Finding(sentence, "confirmed_units", confirmed, sample=swept, clear=clear, lead=lead)
    units = _strongest(results).to_dict("records")
    effects = [_effect(results, unit) for unit in units]
    onsets = list(filter(None, (_onset(results, unit) for unit in units)))
    yield from (replace(first, lead=lead, figure="unit_effects") for first in effects[:1])
    yield from (total, *effects[1:], *(replace(first, lead=lead) for first in onsets[:1]))
    yield from (*onsets[1:], *(_flips(results, unit) for unit in units))


def _about(unit: Unit, clear: bool = True) -> Callable[..., Finding]:
    return partial(Finding, units=[(unit["layer"], unit["unit"])], clear=clear)


def _effect(results: Tables, unit: Unit) -> Finding:
    name = _name(unit) + " (slower than the window)" * (unit["half_time"] == np.inf)
    if np.isfinite(unit["half_time"]):
        name += f" (half-time {number(unit['half_time'], '.1f')} {results.token_name})"
    action = f"Holding {name} at its mean" if _is_held_at_mean(results) else f"Silencing {name}"
    peers = results.rows(UNIT_EFFECTS, task=unit["task"], condition=unit["condition"])
    peers = peers[peers["layer"] == unit["layer"]] if _among(results) == "layer" else peers
    accuracy, median = unit["accuracy"], peers["accuracy"].median()
    sentence = (
        f"{action} lowers accuracy on the pairs “{cell_name(unit)}” from "
        f"{percent(accuracy - unit['change'])} to {percent(accuracy)}, against {percent(median)} "
        f"for the {_among(results)}'s median unit ({p_value(unit['p'])} on held-out pairs)."
    )
    said = _about(unit)
    return said(sentence, "accuracy_without_unit", accuracy, control=median, sample=unit["pairs"])


def _onset(results: Tables, unit: Unit) -> Finding | None:
    rows = results.rows(EFFECTS_OVER_TRAINING, **{key: unit[key] for key in _PLACE})
    if (since := holds_since(rows["step"], rows["above_chance"] & (rows["p"] <= ALPHA))) is None:
        return None
    before = rows.loc[rows["step"] < since, "step"]
    sentence = f"The pairs depend on {_name(unit)} from step {count(since)} on, "
    ending = f"and were not shown to at step {count(before.max())}."
    sentence += ending if len(before) else "which is the first snapshot."
    return _about(unit)(sentence, "onset_of_dependence", since, step=since)


def _flips(results: Tables, unit: Unit) -> Finding | None:
    """It is clear if its interval lies above the control's on as many pairs. No control is 0."""
    if (rows := results.rows(UNIT_PATCHES, **{key: unit[key] for key in _PLACE})).empty:
        return None
    best = rows.sort_values("flipped", ascending=False, kind="stable").iloc[0]
    flipped, low, high, control, pairs = best[["flipped", "ci_low", "ci_high", "control", "pairs"]]
    # The few other units often flip nothing, which one flip, at the best of the words, would beat.
    least = max(float(wilson(np.nan_to_num(control) * pairs, pairs)[2]), LEAST_LEAD)
    sentence = f"Patching {_name(unit)} from a sentence that calls for the other answer " + (
        f"flips {percent(flipped)} of the answers where it does most, which is "
        f"{counted(-best['position'], 'word')} before the difference, against "
        f"{percent(control)} for other units."
        if (clear := bool(low > least))
        else "is not shown to flip more answers than other units do."
    )
    said = _about(unit, clear)
    return said(sentence, "flipped", flipped, low, high, control=control, sample=pairs)


def methods(results: Tables) -> Iterator[str]:
    if about := results.record(tables.EffectSummary):
        drop = results.config.get("analysis", {}).get("effect_drop")
        among = f" (of {count(about.units)} live ones)" * (about.swept_units < about.units)
        scored = results.record(PairSummary)
        drawn = ", drawn at random without repeats" * bool(scored and about.pairs < scored.pairs)
        yield (
            f"Each of {counted(about.swept_units, 'unit')}{among} was held at "
            f"{'the mean' if about.held_at == 'mean' else 'zero'} alone on "
            f"{counted(about.pairs, 'pair')}{drawn} (Lakretz et al., 2019). Where the intact "
            "model beat chance and its control, a unit was chosen on half of the pairs if it was "
            f"an outlier in its {_among(results)}"
            f"{f' and cost {100 * drop:g} points of accuracy' if drop else ''}, and confirmed on "
            "the other half by McNemar's exact test with Holm's correction, if its effect on the "
            "margins was more than a shift of that preference."
        )
    if patched := len(results.rows(UNIT_PATCHES).drop_duplicates(_UNIT)):
        yield (
            f"We patched {counted(patched, 'confirmed unit')}, one word at a time, from sentences "
            "that call for the other answer, on held-out pairs that the intact model got right, "
            "with unconfirmed units as the control."
        )


def confirmed_table(results: Tables) -> Listing:
    rows = (confirmed := _confirmed(results)).head(_MOST_LISTED)
    cells: dict[str, Any] = {
        "half-time": ["longer" if np.isinf(x) else number(x, ".1f") for x in rows["half_time"]],
        "pairs": list(map(cell_name, rows.to_dict("records"))),
        "intact": (rows["accuracy"] - rows["change"]).map(percent),
        "silenced": rows["accuracy"].map(percent),
        "z": rows["z"].map(signed),
        "held-out test": rows["p"].map(p_value),
    }
    more = [f"These are the {_MOST_LISTED} largest effects."] * (len(confirmed) > _MOST_LISTED)
    return Listing("Confirmed units", rows[_UNIT].astype(str).assign(**cells), more)


SECTIONS = [
    Section(
        "Units that the pairs depend on",
        [unit_effects, unit_traces, unit_patches, effects_over_training],
        findings,
        [confirmed_table],
        question=WHAT_UNITS_DO,
        methods=methods,
        references=[
            "Lakretz, Kruszewski, Desbordes, Hupkes, Dehaene and Baroni (2019). The Emergence of "
            "Number and Syntax Units in LSTM Language Models. arXiv:1903.07435."
        ],
    )
]
