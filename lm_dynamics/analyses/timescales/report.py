"""The findings and methods of the map, and the report's sections on timescales."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from math import nan

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.timescales import conditions, depth, figures, maps
from lm_dynamics.analyses.timescales.maps import Row, layer_row, studied_units
from lm_dynamics.analyses.timescales.tables import (
    CONDITIONS,
    CORRELATIONS,
    CURVES,
    LAYERS,
    UNITS,
    MapSummary,
)
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import HOW_FAR, Finding, Lead, Listing, Section, plot
from lm_dynamics.report import look
from lm_dynamics.report.gains import UNLEARNED, has_learned
from lm_dynamics.report.layers import site_name, unit_name
from lm_dynamics.report.wording import (
    MISSING,
    condition_name,
    count,
    counted,
    known,
    layer_name,
    listed,
    number,
    percent,
    signed,
)

WHICH = "Which units are slow?"
MEDIAN = "median of all layers"
NAMED, LISTED = 3, 10
_LEAST_LEAD = 0.1  # in area; the slowest units of two untrained models differ by up to this
_SETTING = re.compile(r" \(analysis\.\w+\)")
_RELIABLE = 0.7  # a split-half r below this is flagged
_LEAST_GAP = 0.05  # in r at the onset, beyond the untrained model's gap between layers


def slowest(results: Tables, n: int = NAMED) -> list[Row]:
    return maps.slowest_of_all(results, n).to_dict("records")


def placed(layer: int, unit: int) -> str:
    return f"unit {unit} of layer {layer}"


def question(results: Tables) -> str:
    return "Which units are slow, and since when?" if len(results.about.snapshots) > 1 else WHICH


def _speed(results: Tables, unit: Row) -> str:
    left = f"{percent(unit['retained'])} of the context's effect outlasts the window"
    if not known(unit["half_time"]):
        return f"too slow to fit: {left}"
    half_time = f"half-time {number(unit['half_time'], '.1f')} {results.token_name}"
    return half_time + f", though {left}" * bool(unit["slower_than_window"])


def _slowest_finding(results: Tables) -> Iterator[Finding]:
    """It is clear if the area of one of the slowest units passes all of an untrained model's."""
    if not (units := slowest(results)):
        return
    here = studied_units(results, "slow_rank").query("slow_rank == 1").to_dict("records")
    here = [] if any(unit["layer"] == results.studied_layer for unit in units) else here
    names = [f"{placed(u['layer'], u['unit'])} ({_speed(results, u)})" for u in units + here]
    opening = "units are" if len(units) > 1 else "unit is"
    sentence = f"The model's slowest {opening} {listed(names[: len(units)])}.{_tie(results)}"
    sentence += f" The studied layer's is {names[-1]}." * bool(here) + _controls(results)
    area = max(unit["area"] for unit in units)
    control = results.rows(CONDITIONS, condition="untrained")["area"].max()
    clear = has_learned(results) and bool(area >= control + _LEAST_LEAD)
    if not has_learned(results):
        sentence += UNLEARNED
    elif not clear and known(control):
        sentence += (
            f" That is no clear sign of learning: their largest area, {number(area)}, does not "
            f"pass an untrained unit's, {number(control)}, by {_LEAST_LEAD}."
        )
        if unit_name(results) == "head" and control > area:
            sentence += " A head can be slow untrained, and learn to forget."
    yield Finding(
        sentence,
        "area_of_slowest",
        area,
        control=control,
        clear=clear,
        units=[(unit["layer"], unit["unit"]) for unit in units + here],
        question=question(results),
        lead=Lead.NEEDED,
        terms=_terms(results) if CURVES in results else "",
    )


def _terms(results: Tables) -> str:
    return (
        f"The window is the {maps.window_of(results)[-1] + 1} {results.token_name} after a change "
        "of context. By its half-time a unit has forgotten half of what it forgets in the window. "
        "Its timescale is that, rounded down."
    )


def _controls(results: Tables) -> str:
    controls = []
    if known(median := results.rows(UNITS)["half_time"].median()):
        controls.append(f"the median half-time is {number(median, '.1f')}")
    if len(null := results.rows(CONDITIONS, "slow_rank", condition="untrained")):
        reach = null["half_time"].max(skipna=False)
        speed = f"has a half-time of {reach:.1f}" if known(reach) else "is too slow to fit"
        controls.append(f"an untrained model's slowest unit {speed}")
    return f" For comparison, {', and '.join(controls)}." if controls else ""


def _tie(results: Tables) -> str:
    units = maps.slowest_of_all(results, len(results.rows(UNITS)))
    if (unfitted := units["half_time"].isna().sum()) > 1:
        return f" The {count(unfitted)} units that are too slow to fit are ranked by area."
    first = units.iloc[0]
    if known(first["half_time"]) and (rivals := (units["ci_high"][1:] >= first["ci_low"]).sum()):
        others = "another's" if rivals == 1 else f"those of {count(rivals)} others"
        return f" Which is slowest is not clear: the first one's 95% interval overlaps {others}."
    return ""


def beside_median(by_unit: pd.DataFrame, units: list[tuple[int, int]], name: str) -> pd.DataFrame:
    """As rows, the columns of these layers and units, and the median of all: values of `name`."""
    chosen = pd.DataFrame({placed(*unit): by_unit[unit] for unit in units})
    chosen[MEDIAN] = by_unit.median(axis=1)
    return chosen.melt(var_name="curve", value_name=name, ignore_index=False).reset_index()


def _curves(results: Tables) -> pd.DataFrame | None:
    if CURVES not in results or not (units := [(u["layer"], u["unit"]) for u in slowest(results)]):
        return None
    layers = results.rows(UNITS, "area").groupby("layer")
    curves = pd.concat({n: maps.relative_curves(results, some) for n, some in layers}, axis=1)
    return beside_median(curves.round(4), units, "relative_difference")


@plot(
    _curves,
    "The slowest units",
    "The difference that a change of context leaves in each unit, over its mean before the onset. "
    "From position 0 on, the two runs read the same text.",
)
def slowest_units(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, (ax,) = look.panels(size=(3.3, 1.7))
    for n, (name, curve) in enumerate(rows.groupby("curve", sort=False)):
        style = {"c": look.INK, "ls": "--", "lw": 0.9} if name == MEDIAN else {"c": look.colour(n)}
        ax.plot(curve["position"], curve["relative_difference"], label=name, **style)
    ax.set_ylabel("Relative difference")
    look.from_zero(ax)
    figures.position_axis(ax, rows["position"], labels)
    return look.with_legend(figure)


def slow_table(results: Tables) -> Listing:
    rows = [
        {
            **{name: str(unit[name]) for name in ("layer", "unit")},
            "half-time": number(unit["half_time"]).replace(MISSING, "too slow to fit"),
            "95% interval": f"{number(unit['ci_low'])} to {number(unit['ci_high'])}"
            if known(unit["half_time"], unit["ci_low"])
            else MISSING,
            "area": number(unit["area"]),
            "retained": number(unit["retained"]),
        }
        for unit in slowest(results, LISTED)
    ]
    return Listing("The slowest units of all layers", pd.DataFrame(rows))


def findings(results: Tables) -> Iterator[Finding | None]:
    if (about := results.record(MapSummary)) and (layer := layer_row(results)):
        layers = results.rows(LAYERS, condition=about.condition)
        yield _layer_order(results, layers.dropna(subset=["onset_r_low", "onset_r_high"]))
        yield _shares(results, about, layer)
        yield from (_reliability(layer), _gates(results), _left_out(layers))


def _shares(results: Tables, about: MapSummary, layer: Row) -> Finding:
    name, null = layer_name(layer["layer"]), layer_row(results, "untrained")
    sentence = (
        f"In {name}, {percent(layer['share_short'])} of units have a timescale under "
        f"{about.short_below} {results.token_name} and {percent(layer['share_long'])} "
        f"one of {about.long_from} or more ({count(layer['counted'])} of "
        f"{count(layer['units'])} units counted, {counted(layer['trials'], 'trial')})."
    )
    if null.get("counted"):
        short, long = percent(null["share_short"]), percent(null["share_long"])
        sentence += f" An untrained model of the same shape gives {short} and {long}."
    layers = results.rows(LAYERS, "share_long", condition=about.condition)
    for most in layers.nlargest(1, "share_long").to_dict("records"):
        if most["share_long"] > layer["share_long"]:
            share = percent(most["share_long"])
            sentence += f" The share of long units is highest in layer {most['layer']} ({share})."
    if kinds := _dead_and_counters(layer):
        sentence += f" Layer {layer['layer']} has {kinds}."
    if slower := layer["slower_than_window"]:
        some = counted(slower, "unit")
        sentence += f" In {some} of {name}, over half of the context's effect outlasts the window."
    if not layer["counted"]:
        dead = f": {count(layer['dead'])} are dead" * (layer["dead"] > 0)
        sentence = f"None of the {count(layer['units'])} units of {name} has a timescale{dead}."
    return Finding(
        sentence,
        "share_long",
        layer["share_long"],
        control=null.get("share_long", nan),
        sample=layer["counted"],
        question=question(results),
        lead=Lead.USUAL,
    )


def _dead_and_counters(layer: Row) -> str:
    nouns = {"dead": "dead unit", "counters": "counter"}
    kinds = [counted(int(layer[name]), noun) for name, noun in nouns.items() if layer[name] > 0]
    return " and ".join(kinds)


def _left_out(layers: pd.DataFrame) -> Finding | None:
    totals = layers[["dead", "counters"]].sum()
    if not (kinds := _dead_and_counters(totals.to_dict())):
        return None
    sentence = (
        f"The model has {kinds} in all. A dead unit is constant on the text, and is in no share "
        "or test. A counter seems long only when contexts differ in length, and is not called long."
    )
    return Finding(sentence, "dead_units_and_counters", totals.sum(), sample=layers["units"].sum())


def _layer_order(results: Tables, layers: pd.DataFrame) -> Finding | None:
    """Its value is r at the onset in the bottom layer, less that in the top one."""
    if len(layers) < 2 or depth.is_summed_up(results):
        return None
    rows = layers.to_dict("records")
    null = results.rows(LAYERS, "onset_r", condition="untrained")["onset_r"].tolist()
    values = listed(f"{number(row['onset_r'])} in {layer_name(row['layer'])}" for row in rows)
    measured = f"the states after the true and a random context correlate at {values}"
    gap, control, order = rows[0]["onset_r"] - rows[-1]["onset_r"], nan, ""
    sentence = f"At the first shared token, {measured}. There is no untrained control."
    if len(null) == len(rows):
        control = null[0] - null[-1]
        order = _order(rows, gap - control)
        opening = "Training is not shown to make higher layers depend more, or less, on context"
        opening = f"Higher layers depend {order} on context" if order else opening
        untrained = f"An untrained model gives {listed(map(number, null))}."
        sentence = f"{opening}: at the first shared token, {measured}. {untrained}"
    clear = bool(order) and has_learned(results)
    sentence += UNLEARNED * (bool(order) and not clear)
    finding = Finding(sentence, "onset_gap", gap, control=control, clear=clear)
    return replace(finding, question=HOW_FAR, lead=Lead.SPARE, figure="layer_correlation")


def _order(layers: list[Row], excess: float) -> str:
    """Whether each layer depends clearly `more` on context than the one below, or `less`."""
    # The gaps of two untrained models differ by about 0.6 over the root of their width.
    least = max(_LEAST_GAP, 1.2 / np.sqrt(min(layer["units"] for layer in layers)))
    if excess >= least and all(b["onset_r_high"] < a["onset_r_low"] for a, b in pairwise(layers)):
        return "more"
    is_rising = all(b["onset_r_low"] > a["onset_r_high"] for a, b in pairwise(layers))
    return "less" if is_rising and excess <= -least else ""


def _reliability(layer: Row) -> Finding | None:
    half_time, area = layer["reliability_half_time"], layer["reliability_area"]
    if not known(half_time, area):
        return None
    doubt = " Single units' half-times are therefore noisy: raise analysis.trials."
    sentence = (
        f"Two halves of the trials give maps that agree at r = {signed(half_time)} in half-time "
        f"and {signed(area)} in area.{doubt if half_time < _RELIABLE else ''}"
    )
    return Finding(sentence, "reliability_half_time", half_time, sample=layer["trials"])


def _gates(results: Tables) -> Finding | None:
    where = {"layer": results.studied_layer, "x": "gate_timescale"}
    if not (rows := results.rows(CORRELATIONS, "spearman", **where).to_dict("records")):
        return None
    agreements = listed(
        f"{signed(row['spearman'])} with the measured {row['y']} ({counted(int(row['n']), 'unit')})"
        for row in rows
    )
    sentence = f"The timescale read from the gates has a rank correlation of {agreements}."
    first = rows[0]
    return Finding(sentence, f"gates_against_{first['y']}", first["spearman"], sample=first["n"])


def layer_table(results: Tables) -> Listing:
    rows = [
        {
            "layer": str(row["layer"]),
            **{name: count(row[name]) for name in ("units", "dead", "counters", "fitted")},
            "slower than the window": count(row["slower_than_window"]),
            "short": percent(row["share_short"]),
            "long": percent(row["share_long"]),
            "median half-time": number(row["median_half_time"]),
            "mean area": number(row["mean_area"]),
            "median R²": number(row["median_r_squared"]),
            "split-half r": signed(row["reliability_half_time"]),
        }
        for row in results.rows(LAYERS, condition=maps.main_condition(results)).to_dict("records")
    ]
    return Listing("Each layer's map", pd.DataFrame(rows))


def methods(results: Tables) -> Iterator[str]:
    if not (about := results.record(MapSummary)) or not (trials := results.about.trials):
        return
    settings, tokens = results.config.get("analysis") or {}, results.token_name
    unfitted = ", or if it is too slow to fit" * settings.get("count_slower_than_window", True)
    yield (
        f"We mapped the timescales of each layer's {site_name(results)} (Chien et al., 2021) on "
        f"{counted(trials.count, 'trial')} of the {about.condition} condition. In each, the same "
        f"{about.window[1] + 1} {tokens} were read after the true context and after "
        f"{counted(trials.random_contexts or 0, 'random one')}. A logistic curve was fitted to "
        "each unit's mean absolute difference in z-scores; its half-time is where the fit has "
        f"fallen halfway, and a unit is long from {about.long_from} {tokens} on{unfitted}. A "
        "unit's area is its mean difference in the shared text over that in the context. Units "
        "that were constant on the text were left out of every share and null distribution."
    )
    if trials.filters:
        left = "; ".join(
            f"{count(n)} {_SETTING.sub('', step).replace('and a ', 'with a ')}"
            for step, n in trials.filters
        )
        yield f"The trials were taken from what these filters left in turn: {left}."
    yield (
        f"Every trial was read after the same {count(about.warmup_tokens)} tokens of warm-up, and "
        f"z-scores were taken over {count(about.normalisation_tokens)} tokens of the text."
    )
    if others := [condition_name(name) for name in about.conditions[1:] if name != "untrained"]:
        yield f"The map was repeated in further conditions: {listed(others)}."
    if unit_name(results) == "head":
        yield (
            "A head's difference was the Euclidean norm over its dimensions, divided by its "
            "root-mean-square distance from its mean."
        )
    if settings.get("find_counters"):
        yield (
            "Long units were checked on contexts of equal length, and those that lost over half of "
            "their lasting difference were classed as counters, and not as long."
        )
    if about.resamples:
        yield f"Intervals come from {count(about.resamples)} resamples of the trials."
    if "untrained" in about.conditions:
        contexts = counted(
            about.untrained_contexts or trials.random_contexts or 0, "random context"
        )
        yield f"An untrained model of the same shape was the control, with {contexts} a trial."


_MAP = Section(
    "Timescales",
    figures.PLOTS,
    findings,
    [layer_table],
    question=WHICH,
    methods=methods,
    references=[
        "Chien, Zhang and Honey (2021). Mapping the Timescale Organization of Neural Language "
        "Models. arXiv:2012.06717."
    ],
    absent="No timescales were measured.",
)
_SLOW = Section("Slow units", [slowest_units], _slowest_finding, [slow_table], question=WHICH)
SECTIONS = [depth.SECTION, _MAP, _SLOW, conditions.SECTION]
