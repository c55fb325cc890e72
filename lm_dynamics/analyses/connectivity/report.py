"""The findings on strong projections, controllers and integrators."""

from collections.abc import Iterator
from math import nan

from lm_dynamics.analyses.connectivity.claims import most_projecting
from lm_dynamics.analyses.connectivity.figures import PLOTS
from lm_dynamics.analyses.connectivity.tables import ConnectivitySummary
from lm_dynamics.analyses.timescales.maps import correlation_row, has_learned, studied_units
from lm_dynamics.core.findings import Finding, Lead
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Section
from lm_dynamics.measures.statistics import ALPHA
from lm_dynamics.report import wording
from lm_dynamics.report.wording import count, counted, known, number, p_value, percent, signed

_MOST_NAMED = 12
UNLEARNED = " The model makes no use of the order of tokens, though, so this may be chance."
"""Follows a test that was passed by such a model. One untrained model in twenty has p < .05."""


def findings(results: Tables) -> Iterator[Finding | None]:
    if about := results.record(ConnectivitySummary):
        yield (controllers := _controllers(about, has_learned(results)))
        yield _projections_by_timescale(results, controllers.lead)
        yield from (_integrators(about, has_learned(results)), _counts(about))
        yield _targets(results, about)


def _named(units: list[int], role: str, layer: int) -> tuple[str, list[tuple[int, int]]]:
    """The words for some units, and those of them that the words name."""
    if not 0 < len(units) <= _MOST_NAMED:
        return counted(len(units), role), []
    return f"{counted(len(units), role)} ({wording.listed(units)})", [(layer, n) for n in units]


def _controllers(about: ConnectivitySummary, is_learned: bool) -> Finding:
    core, (names, units) = about.core, _named(about.controllers, "controller", about.layer)
    chance, clear = max(core.null_k), bool(about.controllers) and is_learned
    test = f"k = {core.k}, against at most {chance} for shuffled weights; {p_value(core.p)}"
    if not core.k:
        has = "no controllers: no strong projection joins two of its units."
    elif not about.controllers:
        has = f"no controllers: its main core is not clearly denser than chance ({test})."
    else:
        has = f"{names}, a core that is denser than chance ({test})."
    theirs, whole = about.controller_timescales, about.layer_timescales
    if theirs and known(theirs.share_short, whole.share_short):
        has += (
            f" Of them, {percent(1 - theirs.share_short)} have medium or long timescales, "
            f"against {percent(1 - whole.share_short)} of the layer."
        )
    if edge := about.periphery_test:
        where = "further" if edge.p < ALPHA else "not clearly further"
        has += f" They lie {where} from the map's centre than others ({p_value(edge.p)})."
    return Finding(
        f"Layer {about.layer} has {has}{UNLEARNED * (bool(about.controllers) and not clear)}",
        "core_k",
        core.k,
        control=chance,
        clear=clear,
        units=units,
        lead=Lead.USUAL if clear else Lead.SPARE,
        figure="core_graph" if about.controllers else "connectivity_against_chance",
    )


def _counts(about: ConnectivitySummary) -> Finding:
    chance = next((row.chance for row in about.counts if row.z == about.z), nan)
    sentence = (
        f"At z = {about.z:g}{' (chosen from the data)' * about.z_chosen}, the layer has "
        f"{counted(about.strong_projections, 'strong projection')}; Gaussian weights would give "
        f"{'fewer than 1' if chance < 1 else f'about {count(chance)}'}."
    )
    if about.dead:
        sentence += f" That leaves out its {counted(about.dead, 'dead unit')}."
    return Finding(sentence, "strong_projections", about.strong_projections, control=chance)


def _projections_by_timescale(results: Tables, lead: Lead | None) -> Finding | None:
    fitted = correlation_row(results, "strong_projections", "timescale", "r", "p")
    area = correlation_row(results, "strong_projections", "area", "r", "p")
    if not (row := fitted or area):
        return None
    opening = f"The number of strong projections shows no clear relation to {row['y']}"
    if clear := bool(row["p"] < ALPHA) and has_learned(results):
        slower = "Slower units" if fitted else "Units of larger area"
        opening = f"{slower} have {'more' if row['r'] > 0 else 'fewer'} strong projections"
    sentence = f"{opening} ({wording.correlation(row)}, {p_value(row['p'])})."
    if fitted and area:
        sentence += f" With area for timescale, r = {signed(area['r'])} ({p_value(area['p'])})."
    measure, r = f"projections_{row['y']}_r", (row["r"], row["ci_low"], row["ci_high"])
    return Finding(sentence, measure, *r, sample=row["n"], clear=clear, lead=lead)


def _targets(results: Tables, about: ConnectivitySummary) -> Finding | None:
    tied, targets = most_projecting(results)
    theirs, whole = targets["half_time"].mean(), studied_units(results)["half_time"].mean()
    if not about.most_projecting or not known(theirs, whole):
        return None
    opening, (names, units) = f"Unit {tied[0]} projects most,", _named(tied, "unit", about.layer)
    if len(tied) > 1:
        each = counted(about.most_projecting.count, "projection")
        opening = f"No one unit projects most: {names} tie, with {each} each. Together they project"
    sentence = (
        f"{opening} to {counted(len(targets), 'unit')} with a mean half-time of "
        f"{number(theirs, '.1f')} (the layer's is {number(whole, '.1f')})."
    )
    measure = "targets_half_time"
    return Finding(sentence, measure, theirs, control=whole, sample=len(targets), units=units)


def _integrators(about: ConnectivitySummary, is_learned: bool) -> Finding:
    test = about.integrator_test
    names, units = _named(about.integrators, "integrator", about.layer)
    clear, sentence = bool(units) and is_learned, "There are no integrators: "
    if not test:
        sentence += "too few units, or too few with a timescale, to test."
    elif test.p >= ALPHA:
        sentence += f"the slowest units are not clearly more central ({p_value(test.p)})."
    elif not units:
        sentence += "even the slowest units are short."
    else:
        sentence = (
            f"The slowest units are more central than others ({p_value(test.p)}), which gives "
            f"{names}.{UNLEARNED * (not clear)}"
        )
    if units and known(r := about.distance_norm_r):
        sentence += (
            f" Distance from the centre goes with the size of a unit's weights at r = {signed(r)}"
            f"{', so central largely means weakly connected' * (r > 0.7)}."
        )
    return Finding(sentence, "integrators", len(about.integrators), clear=clear, units=units)


def methods(results: Tables) -> Iterator[str]:
    if about := results.record(ConnectivitySummary):
        yield (
            f"A recurrent weight of layer {about.layer} counted as a strong projection beyond "
            f"|z| = {about.z:g}{', which was chosen from the data' * about.z_chosen}, and "
            "the main k-core of the largest weights as controllers if its k beat that of "
            f"{len(about.core.null_k)} shuffles at p ≤ 0.05."
        )
        if about.integrator_test:
            yield (
                "The slowest other units, unless short, counted as integrators if a permutation "
                "test put their outgoing weights nearer the layer's mean than random units'."
            )


SECTIONS = [
    Section(
        "Connectivity",
        PLOTS,
        findings,
        question="Do some units form a core?",
        methods=methods,
        absent="Connectivity was not measured.",
    )
]
