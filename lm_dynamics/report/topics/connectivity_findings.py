"""Projections, controllers and integrators, in sentences."""

from typing import Any

from lm_dynamics.measures.statistics import ALPHA
from lm_dynamics.report.wording import (
    correlation,
    count,
    counted,
    known,
    listed,
    number,
    p_value,
    percent,
    signed,
)
from lm_dynamics.store.results import Results

_MOST_NAMED = 12


def findings(results: Results) -> list[str]:
    if not (found := results.fact("connectivity")):
        return []
    sentences = [
        _controllers(found),
        _projections_by_timescale(results),
        _integrators(found),
        _counts(found),
        _targets(found),
    ]
    return [sentence for sentence in sentences if sentence]


def _named(units: list[int], role: str) -> str:
    numbers = f" ({listed(units)})" if len(units) <= _MOST_NAMED else ""
    return counted(len(units), role) + numbers


def _controllers(found: dict[str, Any]) -> str:
    layer, core = f"Layer {found['layer']}", found["core"]
    if not core["k"]:
        return f"{layer} has no controllers: no strong projection joins two of its units."
    test = f"k = {core['k']}, against at most {max(core['null_k'])} for shuffled weights"
    if not found["controllers"]:
        return (
            f"{layer} has no controllers: its main core is not clearly denser than chance "
            f"({test}; {p_value(core['p'])})."
        )
    sentence = (
        f"{layer} has {_named(found['controllers'], 'controller')}, a core that is denser than "
        f"chance ({test}; {p_value(core['p'])})."
    )
    theirs, whole = found["controller_timescales"], found["layer_timescales"]
    if known(theirs["share_short"], whole["share_short"]):
        sentence += (
            f" Of them, {percent(1 - theirs['share_short'])} have medium or long timescales, "
            f"against {percent(1 - whole['share_short'])} of the layer."
        )
    if edge := found["periphery_test"]:
        where = "further" if edge["p"] < ALPHA else "not clearly further"
        sentence += f" They lie {where} from the map's centre than others ({p_value(edge['p'])})."
    return sentence


def _counts(found: dict[str, Any]) -> str:
    chance = [row["chance"] for row in found["counts"] if row["z"] == found["z"]]
    expected = [f"about {count(n)}" if n >= 1 else "fewer than 1" for n in chance]
    return (
        f"At z = {found['z']:g}{' (chosen from the data)' * found['z_chosen']}, the layer has "
        f"{counted(found['strong_projections'], 'strong projection')}"
        + (f"; Gaussian weights would give {expected[0]}." if chance else ".")
    )


def _projections_by_timescale(results: Results) -> str:
    where = {"layer": results.studied_layer, "x": "strong_projections"}
    fitted = results.row("correlations.csv", "r", "p", y="timescale", **where)
    area = results.row("correlations.csv", "r", "p", y="area", **where)
    if not (row := fitted or area):
        return ""
    measure = "timescale" if fitted else "area"
    opening = f"The number of strong projections shows no clear relation to {measure}"
    if row["p"] < ALPHA:
        slower = "Slower units" if fitted else "Units of larger area"
        opening = f"{slower} have {'more' if row['r'] > 0 else 'fewer'} strong projections"
    sentence = f"{opening} ({correlation(row)}, {p_value(row['p'])})."
    if fitted and area:
        sentence += f" With area for timescale, r = {signed(area['r'])} ({p_value(area['p'])})."
    return sentence


def _targets(found: dict[str, Any]) -> str:
    if not (unit := found["most_projecting"]):
        return ""
    theirs, whole = unit["target_timescales"], found["layer_timescales"]
    if not known(theirs["mean_half_time"], whole["mean_half_time"]):
        return ""
    return (
        f"Unit {unit['unit']} projects most, to {counted(len(unit['targets']), 'unit')} with a "
        f"mean half-time of {number(theirs['mean_half_time'], '.1f')} (the layer's is "
        f"{number(whole['mean_half_time'], '.1f')})."
    )


def _integrators(found: dict[str, Any]) -> str:
    if not (test := found["integrator_test"]):
        return "There are no integrators: too few units, or too few with a timescale, to test."
    if not found["integrators"]:
        return (
            "There are no integrators: the slowest units are not clearly more central "
            f"({p_value(test['p'])})."
        )
    sentence = (
        f"The slowest units are more central than others ({p_value(test['p'])}), which gives "
        f"{_named(found['integrators'], 'integrator')}."
    )
    if known(r := found["distance_norm_r"]):
        sentence += (
            f" Distance from the centre goes with the size of a unit's weights at r = {signed(r)}"
            f"{', so central largely means weakly connected' * (r > 0.7)}."
        )
    return sentence
