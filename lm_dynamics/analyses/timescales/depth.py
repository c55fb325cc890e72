"""How much context each layer keeps, beside an untrained model. It opens a deep model's report.

Attention never forgets outright, and the effect of context can grow with depth in an untrained
transformer too. So this rests on the numbers that need no fit, and on their control.
"""

from collections.abc import Iterator
from functools import partial
from math import nan

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.timescales.maps import array_of, window_of
from lm_dynamics.analyses.timescales.tables import CONDITIONS, UNITS, MapSummary
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import HOW_FAR, Finding, Lead, Listing, Section, plot
from lm_dynamics.measures.statistics import Estimate, estimate
from lm_dynamics.report import look
from lm_dynamics.report.drawing import draw_curve, facets
from lm_dynamics.report.gains import doubt_if_unlearned
from lm_dynamics.report.layers import draw_head_map, is_deep, layer_axis, unit_name
from lm_dynamics.report.wording import layer_ranges, number, signed

_LEAST_GAP = 0.02  # a layer's smaller lead over the control is not called one
_LEAST_RISE = 0.05  # the same for the change from the bottom layer to the top


def is_summed_up(results: Tables) -> bool:
    return is_deep(results) or not results.is_recurrent


def by_trial(results: Tables, measure: str, control: str = "") -> pd.DataFrame:
    """(trials, layers). A column's mean is the layer's, and its spread gives the interval."""
    layers = results.distinct(UNITS, "layer") if is_summed_up(results) else []
    means = {layer: array_of(results, f"{measure}_{layer}", control) for layer in layers}
    return pd.DataFrame({n: x for n, x in means.items() if x is not None}).dropna(axis=1)


def _means(results: Tables) -> pd.DataFrame:
    rows = [
        (measure, control, layer, *estimate(trials))
        for measure in ("area", "retained")
        for control in ("", "untrained")
        for layer, trials in by_trial(results, measure, control).items()
    ]
    return pd.DataFrame(rows, columns=["measure", "control", "layer", "mean", "ci_low", "ci_high"])


@plot(
    _means,
    "Area and retained in each layer",
    "After a change of context, area is the share of a unit's difference that remains on average "
    "through the shared segment, and retained is the share at its end. Each is a mean over the "
    "layer's units, and bands are 95% intervals over trials.",
    marks={"Only the gap to the untrained model shows what was learned.": "control != ''"},
)
def memory_by_depth(rows: pd.DataFrame, _: Tables) -> Figure:
    figure, panels = facets(rows, "measure", size=(2.8, 1.9))
    for ax, measure, part in panels:
        for control, means in part.set_index("layer").groupby("control"):
            shade = look.ORANGE if control else look.BLUE
            draw_curve(ax, means["mean"], shade, str(control), label=control or "this model")
            look.band(ax, means.index, means["ci_low"], means["ci_high"], shade)
        ax.set_ylabel(f"Mean {measure}")
        look.from_zero(ax)
        layer_axis(ax)
    return look.with_legend(figure)


def _head_areas(results: Tables) -> pd.DataFrame | None:
    if unit_name(results) != "head":
        return None
    null = results.rows(CONDITIONS, "area", condition="untrained").assign(
        model="An untrained model"
    )
    rows = pd.concat([results.rows(UNITS, "area").assign(model="This model"), null])
    return rows[["model", "layer", "unit", "area"]]


@plot(
    _head_areas,
    "The area of every head",
    "The share of a head's difference that remains, on average, through the shared segment. A "
    "head that is dead or only counts tokens is blank.",
)
def head_areas(rows: pd.DataFrame, _: Tables) -> Figure:
    figure, panels = facets(rows, "model", columns=1, size=(2.2, 1.7), bar=True)
    for ax, model, part in panels:
        draw_head_map(ax, part, "area", "Area", vmin=0, vmax=rows["area"].max())
        ax.set_title(model)
    return figure


def _side(lead: Estimate, least: float) -> int:
    """1 if a lead over the control is clearly above zero, -1 if clearly below, and otherwise 0."""
    if abs(lead.mean) < least:
        return 0
    return int(lead.low > 0) - int(lead.high < 0)


def findings(results: Tables) -> Iterator[Finding]:
    areas, null = by_trial(results, "area"), by_trial(results, "area", "untrained")
    said = [_rise(areas, null)] if areas.shape[1] > 1 else []
    for finding in said + ([_gaps((areas - null).dropna(axis=1))] if len(null) else []):
        yield doubt_if_unlearned(finding, results)
    if len(areas):
        yield _retained(results)


def _rise(areas: pd.DataFrame, null: pd.DataFrame) -> Finding:
    """Its value is the gain from the bottom layer to the top, less the control's."""
    bottom, top = areas.columns[[0, -1]]
    finding = partial(Finding, measure="excess_gain_with_depth", sample=len(areas))
    finding = partial(finding, lead=Lead.USUAL, figure=memory_by_depth.name)
    sentence = (
        f"Mean area goes from {number(areas[bottom].mean())} in layer {bottom} to "
        f"{number(areas[top].mean())} in layer {top}"
    )
    if bottom not in null or top not in null:
        return finding(
            f"{sentence}. With no untrained control, that says nothing of what was learned: "
            "add analysis.untrained=true."
        )
    mean, low, high = excess = estimate(areas[top] - areas[bottom] - (null[top] - null[bottom]))
    side = _side(excess, _LEAST_RISE)
    verdict = f"is {'greater' if side > 0 else 'smaller'} than the control's"
    if not side:
        near = f"is within {_LEAST_RISE} of" if low * high > 0 else "does not clearly differ from"
        verdict = f"{near} the control's, so it is no sign of learning"
    sentence += (
        f", and in an untrained model from {number(null[bottom].mean())} to "
        f"{number(null[top].mean())}. The gain with depth {verdict} (difference "
        f"{signed(mean)}, 95% interval {signed(low)} to {signed(high)})."
    )
    return finding(sentence, value=mean, ci_low=low, ci_high=high, control=0, clear=side != 0)


def _gaps(gaps: pd.DataFrame) -> Finding:
    sides = pd.Series({n: _side(estimate(gaps[n]), _LEAST_GAP) for n in gaps}, dtype=int)
    parts = ", and ".join(
        f"{word} in {layer_ranges(layers)}"
        for side, word in ((1, "larger"), (-1, "smaller"))
        if (layers := sides.index[sides == side].tolist())
    )
    sentence = "In no layer does the mean area clearly differ from the untrained model's."
    sentence = f"Against the untrained model, mean area is {parts}." if parts else sentence
    count = sides.abs().sum()
    return Finding(sentence, "layers_unlike_untrained", count, sample=len(sides), clear=bool(parts))


def _retained(results: Tables) -> Finding:
    means, null = (by_trial(results, "retained", control).mean() for control in ("", "untrained"))
    top, window, about = means.index[-1], window_of(results)[-1] + 1, results.record(MapSummary)
    length = f"{window} shared {results.token_name}"
    if results.token_name != "words" and about and about.tokens_per_word:
        length += f" (about {window / about.tokens_per_word:.0f} words)"
    sentence = f"After {length}, layer {top} retains {number(means[top])} of the difference"
    sentence += f", against {number(null[top])} untrained." if top in null else "."
    return Finding(sentence, "retained_in_top_layer", means[top], control=null.get(top, nan))


def depth_table(results: Tables) -> Listing:
    means = _means(results).set_index("layer")
    columns = {
        f"{measure}{', untrained' * bool(control)}": rows["mean"].map(lambda x: number(x, ".3f"))
        for (measure, control), rows in means.groupby(["measure", "control"])
    }
    cells = pd.DataFrame(columns).reset_index(names="layer")
    return Listing("Means over each layer's units", cells)


SECTION = Section(
    "Memory by depth", [memory_by_depth, head_areas], findings, [depth_table], question=HOW_FAR
)
