"""The findings and methods of word-swap windows."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lm_dynamics.analyses.windows import figures
from lm_dynamics.analyses.windows.figures import head_rows, site_title
from lm_dynamics.analyses.windows.tables import WINDOW_LAYERS, WINDOWS, WindowSummary
from lm_dynamics.analyses.windows.verdicts import (
    FLAT,
    LEAST_GAP,
    last_rows,
    layer_rows,
    studied_row,
)
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import HOW_FAR, LEARNED_WHEN, Course, Finding, Lead, Listing, Section
from lm_dynamics.measures.statistics import correlate
from lm_dynamics.measures.windows import FAINTEST, TAIL_FROM, far_from
from lm_dynamics.report.gains import Gain
from lm_dynamics.report.layers import site_name
from lm_dynamics.report.wording import (
    MISSING,
    count,
    counted,
    known,
    layer_ranges,
    listed,
    number,
    percent,
    signed,
)

_Row = dict[Any, Any]
_FITS = {"power_law": "a power law", "exponential": "an exponential"}
_NAMED = 3
_RELIABLE = 0.7


def _lead(results: Tables, lead: Lead) -> Lead | None:
    """A recurrent model's report opens with its map, if it has one."""
    return None if results.is_recurrent and results.about.trials else lead


def findings(results: Tables) -> Iterator[Finding | None]:
    if not (about := results.record(WindowSummary)) or not (row := studied_row(results)):
        return
    layers, heads = last_rows(results), head_rows(results).dropna(subset="far")
    units = results.last_rows(WINDOWS, "far").query(f"layer == {row['layer']}")
    yield _shape(results, about, row)
    yield from (_layers(results, layers), _onset(results))
    if results.about.state != "head":
        yield _farthest(results, about, units, "unit") if row["learned"] else None
        yield _reliability(about, row["reliability"], f"the units of layer {row['layer']}", "unit")
    yield _farthest(results, about, heads, "head") if layers["learned"].any() else None
    yield _reliability(about, about.head_reliability, "the heads of all layers", "head")
    yield _gates(heads if len(heads) else units)


def _shape(results: Tables, about: WindowSummary, row: _Row) -> Finding:
    exponent, low, high = row["exponent"], row["exponent_low"], row["exponent_high"]
    control, tokens = row["untrained_exponent"], results.token_name
    course = f"falls with distance, more like {_FITS[row['better_fit']]} than"
    course += f" {next(name for fit, name in _FITS.items() if fit != row['better_fit'])}"
    sentence = (
        f"In layer {row['layer']}, the effect of a swapped {tokens.removesuffix('s')} "
        f"{'hardly falls with distance' if exponent < FLAT else course}: its exponent is "
        f"{number(exponent)} (95% interval {number(low)} to {number(high)})."
    )
    if not known(control):
        sentence += " An untrained model has no window there to compare it with."
    elif not row["learned"]:
        sentence += f" That shows no clear learning there: untrained, it is {number(control)}."
    else:
        speed = "falls faster" if control > exponent else "falls more slowly"
        shape = "is flat" if control < min(FLAT, exponent) else speed
        sentence += f" In an untrained model the window {shape} ({number(control)})."
    terms = (
        f"A unit's window is its change over the {about.after} {tokens} after a swap, as a share "
        "of its distance between unrelated passages. With an exponent of 0 it is flat, and with 1 "
        "it halves whenever the distance doubles."
    )
    facts = {"control": control, "sample": about.passages, "clear": row["learned"], "terms": terms}
    lead = _lead(results, Lead.FIRST)
    return Finding(sentence, "window_exponent", exponent, low, high, **facts, lead=lead)


def _layers(results: Tables, layers: pd.DataFrame) -> Finding | None:
    if len(layers) < 2:
        return None
    learned = layers[layers["learned"]]
    where = layer_ranges(learned["layer"].tolist()) if len(learned) else "no layer"
    sentence = f"The window's exponent clearly differs from an untrained model's in {where}."
    if len(learned) > 1 and learned["exponent_low"].max() > learned["exponent_high"].min():
        least, most = learned.sort_values("exponent").iloc[[0, -1]].to_dict("records")
        sentence += (
            f" It falls most steeply in layer {most['layer']} ({number(most['exponent'])}) and "
            f"least in layer {least['layer']} ({number(least['exponent'])})."
        )
    facts: _Row = {"sample": len(layers), "clear": len(learned) > 0}
    lead = _lead(results, Lead.USUAL) if len(learned) else None
    return Finding(sentence, "layers_with_learned_windows", len(learned), **facts, lead=lead)


def _onset(results: Tables) -> Finding | None:
    """Its step is that of the first layer to change."""
    rows, layers = layer_rows(results), last_rows(results).dropna(subset="since")
    if layers.empty or rows["step"].nunique() < 2:
        return None
    is_flat = layers["untrained_exponent"] < layers["exponent"].clip(upper=FLAT)
    change = "stop being flat" if is_flat.all() else "lose the shape of an untrained model's"
    remarks = {rows["step"].min(): " (the first snapshot)"}
    steps = [
        f"by step {count(step)}{remarks.get(step, '')} in {layer_ranges(some['layer'].tolist())}"
        for step, some in layers.groupby("since")
    ]
    sentence, first = f"The windows {change} {'; '.join(steps)}.", int(layers["since"].min())
    facts: _Row = {"question": LEARNED_WHEN, "figure": figures.windows_over_training.name}
    facts |= {"lead": _lead(results, Lead.NEEDED), "clear": True, "step": first}
    return Finding(sentence, "windows_learned_by", first, **facts)


def _farthest(
    results: Tables, about: WindowSummary, rows: pd.DataFrame, noun: str
) -> Finding | None:
    """A description, and never clear: height alone shows nothing of what was learned."""
    if len(rows) <= _NAMED:
        return None
    named, is_head = rows.nlargest(_NAMED, "far").to_dict("records"), noun == "head"
    names = listed(
        f"{row['layer']}." * is_head + f"{row['unit']} ({number(row['far'], '.1%')})"
        for row in named
    )
    which = "heads (layer.head)" if is_head else f"units of layer {named[0]['layer']}"
    sentence = (
        f"The {which} that change most {far_from(about.after)} to {about.after} "
        f"{results.token_name} after a swap are {names}, against "
        f"{number(rows['far'].median(), '.1%')} for the median {noun}."
    )
    return Finding(
        sentence,
        f"farthest_{noun}",
        *(named[0][name] for name in ("far", "far_low", "far_high")),
        control=rows["far"].median(),
        units=[(row["layer"], row["unit"]) for row in named],
        kind="head" * is_head,
        lead=_lead(results, Lead.USUAL) if is_head or results.is_recurrent else None,
    )


def _reliability(about: WindowSummary, rho: float | None, ranked: str, noun: str) -> Finding | None:
    if rho is None or not known(rho):
        return None
    doubt = f" The order of single {noun}s is therefore noisy: raise analysis.window_passages."
    sentence = (
        f"Two halves of the passages rank {ranked} by their far window with a correlation of "
        f"{signed(rho)}.{doubt * (rho < _RELIABLE)}"
    )
    return Finding(sentence, f"{noun}_window_reliability", rho, sample=about.passages)


def _gates(units: pd.DataFrame) -> Finding | None:
    if "gate_timescale" not in units:
        return None
    agreement = correlate(units["gate_timescale"], units["time_constant"])
    sentence = (
        f"The timescale read from the gates has a rank correlation of {signed(agreement.spearman)} "
        f"with the window's time constant ({counted(agreement.n, 'unit')})."
    )
    finding = Finding(sentence, "gates_against_windows", agreement.spearman, sample=agreement.n)
    return finding if known(finding.value) else None


def courses(results: Tables) -> Iterator[Course]:
    if not (last := studied_row(results)):
        return
    rows, control = layer_rows(results), last["untrained_exponent"]
    curve = rows[rows["layer"] == last["layer"]].set_index("step")["exponent"].dropna()
    sign = -1 if last["exponent"] < control else 1
    step = Gain(sign * curve, last["learned"]).step
    yield Course("window exponent", curve, step, control=("untrained", control), sign=sign)
    share = (rows["step"] >= rows["since"]).groupby(rows["step"]).mean()
    yield Course("layers with learned windows", share, Gain(share, True).step, percent)


def layer_table(results: Tables) -> Listing:
    rows = [
        {
            "site": site_title(results, site),
            "layer": str(row["layer"]),
            "exponent": number(row["exponent"]),
            "95% interval": f"{number(row['exponent_low'])} to {number(row['exponent_high'])}",
            "untrained": number(row["untrained_exponent"]),
            "near": number(row["near"], ".3f"),
            "far": number(row["far"], ".3f"),
            "far, untrained": number(row["untrained_far"], ".3f"),
            "better fit": row["better_fit"].replace("_", " ") or MISSING,
            "time constant": number(row["time_constant"], ".1f"),
            "split-half correlation": signed(row["reliability"]),
        }
        for site in results.distinct(WINDOW_LAYERS, "site")
        for row in last_rows(results, site).to_dict("records")
    ]
    return Listing("Each layer's mean window", pd.DataFrame(rows))


def methods(results: Tables) -> Iterator[str]:
    if not (about := results.record(WindowSummary)):
        return
    tokens, sites = results.token_name, results.distinct(WINDOW_LAYERS, "site")
    from_start = ", and likewise from its own at step 0" * (0 in results.about.snapshots)
    measured = listed("heads" if site == "head" else site_name(results) for site in sites)
    yield (
        f"We adapted word-swap windows (Skrill & Norman-Haignere, 2023) to each layer's "
        f"{measured}. In each of {count(about.passages)} passages we read {about.before} {tokens}, "
        f"replaced the next by another drawn from the text, and read {about.after} more. A unit's "
        "window is the mean size of its change at each distance, over its mean distance between "
        f"two unrelated passages{'; for a head, these are Euclidean' * ('head' in sites)}. A "
        "layer's window is the mean over its units that were not constant. The exponent is minus "
        "the slope of log window on log distance, with squared errors weighted by 1 / distance, "
        f"and the time constant is that of an exponential from distance {TAIL_FROM} on; values "
        f"under {FAINTEST:.5f} were not fitted. Intervals come from a jackknife over "
        f"{about.groups} groups of passages. A layer's window counted as learned if its exponent "
        f"differed from that of an untrained model, which read {count(about.untrained_passages)} "
        f"of the passages, by at least {LEAST_GAP} and {LEAST_GAP:.0%} of the larger, with "
        f"disjoint intervals{from_start}."
    )


SECTIONS = [
    Section(
        "Word-swap windows",
        figures.PLOTS,
        findings,
        [layer_table],
        question=HOW_FAR,
        methods=methods,
        references=[
            "Skrill and Norman-Haignere (2023). Large Language Models Transition from Integrating "
            "across Position-Yoked, Exponential Windows to Structure-Yoked, Power-Law Windows. "
            "NeurIPS."
        ],
        courses=courses,
    )
]
