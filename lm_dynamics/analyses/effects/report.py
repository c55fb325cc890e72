"""Single units' effects on minimal pairs: which units, how slow they are, and since when."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lm_dynamics.analyses.effects.tables import (
    EFFECTS_OVER_TRAINING,
    UNIT_EFFECTS,
    UNIT_PATCHES,
    UNIT_TRACES,
)
from lm_dynamics.analyses.pairs.report import accuracy_axis, cell_name, shortened
from lm_dynamics.analyses.timescales.drawing import half_time_label
from lm_dynamics.analyses.timescales.maps import slowness
from lm_dynamics.analyses.timescales.tables import UNITS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.schema import Table
from lm_dynamics.core.sections import Listing, Section, plot
from lm_dynamics.measures.statistics import ALPHA, holds_since
from lm_dynamics.report import look
from lm_dynamics.report.drawing import draw_curve, step_axis
from lm_dynamics.report.layers import layer_axis
from lm_dynamics.report.wording import count, counted, number, p_value, percent, signed

_MOST_SHOWN = 3  # units that get panels and sentences of their own
_MOST_LABELLED = 8
_LABEL_ROOM = np.array([0.12, 0.06])  # as shares of the two axes
_MOST_LISTED = 50
_UNIT = ["layer", "unit"]

Unit = dict[Any, Any]
"""A row of unit_effects.csv."""


def _confirmed(results: Tables) -> pd.DataFrame:
    return results.rows(UNIT_EFFECTS, confirmed=True).sort_values("change", kind="stable")


def _strongest(results: Tables) -> list[Unit]:
    """The first few confirmed units, each in the condition that it matters most to."""
    return _confirmed(results).drop_duplicates(_UNIT).head(_MOST_SHOWN).to_dict("records")


def _longest(results: Tables, table: Table) -> list[tuple[Unit, pd.DataFrame]]:
    """Those units' rows in a table by word, each for its task with the most words."""
    found = []
    for unit in _strongest(results):
        if not (rows := results.rows(table, layer=unit["layer"], unit=unit["unit"])).empty:
            task = rows["task"].iloc[rows["position"].argmin()]
            found.append((unit | {"task": task}, rows[rows["task"] == task]))
    return found


def _of(results: Tables, table: Table, unit: Unit) -> pd.DataFrame:
    return results.rows(table, **{key: unit[key] for key in (*_UNIT, "task", "condition")})


def _name(unit: Unit) -> str:
    return f"unit {unit['unit']} of layer {unit['layer']}"


def _half_times(results: Tables) -> dict[Any, float]:
    """By layer and unit: infinite if it outlasts the window, and NaN if it has no fit."""
    units = results.rows(UNITS)
    return dict(zip(zip(units["layer"], units["unit"], strict=True), slowness(units), strict=True))


def _is_held_at_mean(results: Tables) -> bool:
    return bool(results.fact("effects", "held_at") == "mean")


def _remark(results: Tables) -> str:
    remark = "A silenced unit is held at its mean. " * _is_held_at_mean(results)
    if results.rows(UNIT_EFFECTS, above_chance=True).empty:
        return f"{remark}The model beats its control in no task, so these changes say little."
    return f"{remark}Only the conditions in which the model beats chance and its control count."


@plot(
    "The effect of silencing each unit",
    "Each dot is one unit, in the condition whose accuracy it lowers most. Red units were chosen "
    "on one half of the pairs and confirmed on the other. Labels give layer:unit.",
    remark=_remark,
)
def unit_effects(results: Tables) -> Figure | None:
    if (rows := results.rows(UNIT_EFFECTS)).empty:
        return None
    rows = rows[rows["above_chance"]] if rows["above_chance"].any() else rows
    units = rows.groupby(_UNIT).agg(change=("change", "min"), confirmed=("confirmed", "any"))
    figure, (ax,) = look.panels(size=(4.2, 2.0))
    units = units.assign(x=_placed(ax, results, units.index), y=100 * units["change"])
    others, found = units[~units["confirmed"]], units[units["confirmed"]].sort_values("y")
    ax.plot(others["x"], others["y"], "o", color="#777777", ms=2.6, mew=0, alpha=0.6)
    ax.plot(found["x"], found["y"], "D", color=look.RED, ms=4, mew=0)
    room, labelled = _LABEL_ROOM * np.ptp(units[["x", "y"]].to_numpy(), axis=0), np.empty((0, 2))
    for row in found.head(_MOST_LABELLED).reset_index().to_dict("records"):
        label, place = f"{row['layer']}:{row['unit']}", (row["x"], row["y"])
        if not (np.abs(labelled - place) <= room).all(1).any():
            ax.annotate(label, place, (4, 0), textcoords="offset points", fontsize=7, va="center")
            labelled = np.vstack([labelled, place])
    ax.margins(x=0.09)
    ax.set_ylabel("Change in accuracy (points)")
    ax.yaxis.set_major_formatter(look.short)
    look.zero_line(ax)
    return figure


def _placed(ax: Axes, results: Tables, units: pd.Index) -> np.ndarray:
    """Each unit's place on the x-axis: by its half-time if there is a map, and else by layer."""
    spread = np.arange(len(units)) * 0.618 % 1 - 0.5
    if not (half_times := _half_times(results)):
        layer_axis(ax)
        return units.get_level_values("layer").to_numpy() + 0.5 * spread
    x = np.array([half_times.get(unit, np.nan) for unit in units])
    end = max(2, x[np.isfinite(x)].max(initial=0))
    marks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(0, end)
    ticks = {tick: look.short(tick) for tick in marks if tick <= end}
    for apart, place, name in ((np.isnan(x), -0.15, "no fit"), (np.isinf(x), 1.18, "longer")):
        if apart.any():
            x[apart], ticks[end * place] = end * (place + 0.06 * spread[apart]), name
    ax.set_xticks(list(ticks), list(ticks.values()))
    ax.set_xlabel(half_time_label(results))
    return x


def _by_word(ax: Axes, rows: pd.DataFrame, value: str, shades: dict[str, str]) -> None:
    """A line and a band for each condition, over the words of an example."""
    for condition, own in rows.groupby("condition", sort=False):
        shade = shades.setdefault(str(condition), look.colour(len(shades)))
        ax.plot(own["position"], own[value], "o-", color=shade, label=shortened(str(condition)))
        look.band(ax, own["position"], own["ci_low"], own["ci_high"], shade)
    words = rows.drop_duplicates("position")
    labels = [shortened(word, 9) for word in words["word"]]
    ax.set_xticks(words["position"], labels, rotation=40, ha="right", rotation_mode="anchor")
    ax.tick_params(axis="x", labelsize=6.5, pad=1)


@plot(
    "The confirmed units, word by word",
    "The mean state and gates after each word of the good sentences, with 95% intervals. The words "
    "are those of one example, and the last is the one at which the pair differs.",
)
def unit_traces(results: Tables) -> Figure | None:
    traced = _longest(results, UNIT_TRACES)
    if not (sites := results.distinct(UNIT_TRACES, "site")):
        return None
    figure, axes = look.panels(len(traced) * len(sites), 3, size=(1.8, 1.05))
    shades: dict[str, str] = {}
    drawn = [(unit, rows, site) for unit, rows in traced for site in sites]
    for ax, (unit, rows, site) in zip(axes, drawn, strict=True):
        _by_word(ax, rows[rows["site"] == site], "mean", shades)
        ax.set(title=f"{unit['layer']}:{unit['unit']}, {shortened(unit['task'], 22)}", ylabel=site)
        ax.yaxis.set_major_formatter(look.short)
    return look.with_legend(figure)


@plot(
    "Patching one unit after one word",
    "The unit is given its value from a sentence that calls for the other answer, such as one "
    "whose subject has the other number. A line rises where the unit alone carries the answer. "
    "The dashed line is the same for random other units of its layer.",
)
def unit_patches(results: Tables) -> Figure | None:
    if not (patched := _longest(results, UNIT_PATCHES)):
        return None
    figure, axes = look.panels(len(patched), size=(3.2 if len(patched) == 1 else 1.9, 1.5))
    shades: dict[str, str] = {}
    for ax, (unit, rows) in zip(axes, patched, strict=True):
        _by_word(ax, rows, "flipped", shades)
        control = rows.groupby("position")["control"].mean()
        draw_curve(ax, control, look.INK, "random", label="other units")
        accuracy_axis(ax, "Answers flipped")
        ax.set_title(f"{unit['layer']}:{unit['unit']}, {shortened(unit['task'], 22)}")
    return look.with_legend(figure)


@plot(
    "When the units take on their part",
    "Accuracy in the unit's strongest condition at each snapshot, on the pairs that did not choose "
    "it. The lines part when the model comes to depend on the unit.",
)
def effects_over_training(results: Tables) -> Figure | None:
    if results.rows(EFFECTS_OVER_TRAINING).empty:
        return None
    units = _strongest(results)
    figure, axes = look.panels(len(units), size=(3.2 if len(units) == 1 else 1.9, 1.5))
    for ax, unit in zip(axes, units, strict=True):
        rows = _of(results, EFFECTS_OVER_TRAINING, unit).set_index("step")
        draw_curve(ax, rows["accuracy"] - rows["change"], look.INK, label="intact")
        draw_curve(ax, rows["accuracy"], look.RED, label="with the unit silenced")
        ax.set_title(f"{unit['layer']}:{unit['unit']}, {shortened(cell_name(unit), 26)}")
        accuracy_axis(ax)
        step_axis(ax, results)
    return look.with_legend(figure)


def findings(results: Tables) -> list[str]:
    if (rows := results.rows(UNIT_EFFECTS)).empty:
        return []
    swept = counted(len(rows.drop_duplicates(_UNIT)), "unit")
    if not rows["above_chance"].any():
        return [
            f"Not one of the {swept} tested can be said to serve the minimal pairs, as the intact "
            "model is not clearly above both chance and its control on any task."
        ]
    if not (units := _strongest(results)):
        worst = -100 * rows.loc[rows["above_chance"], "change"].min()
        return [
            f"The minimal pairs depend on no single one of the {swept} tested: the largest loss of "
            f"accuracy is {number(worst, 'z.0f')} points, and none was confirmed on held-out pairs."
        ]
    found = len(_confirmed(results).drop_duplicates(_UNIT))
    sentences = [_effect(results, unit) for unit in units]
    sentences.insert(
        1, f"Of the {swept} tested, {found:,} {'were' if found > 1 else 'was'} confirmed."
    )
    for describe in (_onset, _flips):
        sentences += filter(None, (describe(results, unit) for unit in units))
    return sentences


def _effect(results: Tables, unit: Unit) -> str:
    half_time = _half_times(results).get((unit["layer"], unit["unit"]), np.nan)
    name = _name(unit) + " (slower than the window)" * (half_time == np.inf)
    if np.isfinite(half_time):
        name += f" (half-time {number(half_time, '.1f')} {results.token_name})"
    action = f"Holding {name} at its mean" if _is_held_at_mean(results) else f"Silencing {name}"
    layer = results.rows(UNIT_EFFECTS, **{key: unit[key] for key in ("layer", "task", "condition")})
    return (
        f"{action} lowers accuracy on the pairs “{cell_name(unit)}” from "
        f"{percent(unit['accuracy'] - unit['change'])} to {percent(unit['accuracy'])}, against "
        f"{percent(layer['accuracy'].median())} for the layer's median unit "
        f"({p_value(unit['p'])} on held-out pairs)."
    )


def _onset(results: Tables, unit: Unit) -> str:
    rows = _of(results, EFFECTS_OVER_TRAINING, unit)
    depends = rows["above_chance"] & (rows["p"] <= ALPHA)
    if (since := holds_since(rows["step"], depends)) is None:
        return ""
    before = rows.loc[rows["step"] < since, "step"]
    return f"The pairs depend on {_name(unit)} from step {count(since)} on" + (
        f", and were not shown to at step {count(before.max())}."
        if len(before)
        else ", which is the first snapshot."
    )


def _flips_clearly(row: pd.Series) -> bool:
    """Whether a row of unit_patches.csv lies above its control, or above 0 if it has none."""
    return bool(row["flipped"] > 0 and row["ci_low"] > np.nan_to_num(row["control"]))


def _flips(results: Tables, unit: Unit) -> str:
    if (rows := _of(results, UNIT_PATCHES, unit)).empty:
        return ""
    best = rows.sort_values("flipped", ascending=False, kind="stable").iloc[0]
    action = f"Patching {_name(unit)} from a sentence that calls for the other answer"
    if not _flips_clearly(best):
        return f"{action} is not shown to flip more answers than other units do."
    return (
        f"{action} flips {percent(best['flipped'])} of the answers where it does most, which is "
        f"{counted(-best['position'], 'word')} before the difference, against "
        f"{percent(best['control'])} for other units."
    )


def confirmed_table(results: Tables) -> Listing:
    half_times, confirmed = _half_times(results), _confirmed(results)
    rows = [
        {
            "layer": count(row["layer"]),
            "unit": str(row["unit"]),
            "half-time": "longer"
            if (half_time := half_times.get((row["layer"], row["unit"]), np.nan)) == np.inf
            else number(half_time, ".1f"),
            "pairs": cell_name(row),
            "intact": percent(row["accuracy"] - row["change"]),
            "silenced": percent(row["accuracy"]),
            "z": signed(row["z"]),
            "held-out test": p_value(row["p"]),
        }
        for row in confirmed.head(_MOST_LISTED).to_dict("records")
    ]
    more = [f"These are the {_MOST_LISTED} largest effects."] * (len(confirmed) > _MOST_LISTED)
    return Listing("Confirmed units", pd.DataFrame(rows), more)


SECTION = Section(
    "Units that the pairs depend on",
    [unit_effects, unit_traces, unit_patches, effects_over_training],
    findings,
    [confirmed_table],
)
SECTIONS = [SECTION]
