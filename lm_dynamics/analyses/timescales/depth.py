"""How much context each layer keeps, beside an untrained model. It opens a deep model's report.

Attention never forgets outright, and the effect of context can grow with depth in an untrained
transformer too. So this rests on the numbers that need no fit, and on their control.
"""

from itertools import groupby

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.timescales.maps import has_learned, window_of
from lm_dynamics.analyses.timescales.tables import CONDITION_CURVES, CURVES, UNITS
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Listing, Section, plot
from lm_dynamics.measures.statistics import Estimate, estimate
from lm_dynamics.report import look
from lm_dynamics.report.drawing import draw_curve
from lm_dynamics.report.layers import is_deep, layer_axis
from lm_dynamics.report.wording import known, listed, number, signed

_LEAST_GAP = 0.02  # a layer's smaller lead over the control is not called one
_LEAST_RISE = 0.05  # the same for the change from the bottom layer to the top
_LABELS = {"area": "Mean area", "retained": "Mean retained"}


def by_trial(results: Tables, measure: str, untrained: bool = False) -> pd.DataFrame:
    """(trials, layers). A column's mean is the layer's, and its spread gives the interval."""
    table, prefix = (CONDITION_CURVES, "untrained_") if untrained else (CURVES, "")
    layers = (
        results.distinct(UNITS, "layer") if is_deep(results) or not results.is_recurrent else []
    )
    found = {layer: results.array(table, f"{prefix}{measure}_{layer}") for layer in layers}
    return pd.DataFrame({n: x for n, x in found.items() if x is not None}).dropna(axis=1)


def _estimates(trials: pd.DataFrame) -> pd.DataFrame:
    rows = [estimate(trials[layer]) for layer in trials]
    return pd.DataFrame(rows, index=trials.columns, columns=Estimate._fields)


@plot(
    "Area and retained in each layer",
    "After a change of context, area is the share of a unit's difference that remains on average "
    "through the shared segment, and retained is the share at its end. Each is a mean over the "
    "layer's units, and bands are 95% intervals over trials. Only the gap to an untrained model "
    "shows what was learned.",
)
def memory_by_depth(results: Tables) -> Figure | None:
    if by_trial(results, "area").empty:
        return None
    figure, axes = look.panels(2, size=(2.8, 1.9))
    for ax, (measure, label) in zip(axes, _LABELS.items(), strict=True):
        for control, shade in (("", look.BLUE), ("untrained", look.ORANGE)):
            found = _estimates(by_trial(results, measure, bool(control))).astype(float)
            draw_curve(ax, found["mean"], shade, control, label=control or "this model")
            look.band(ax, found.index, found["low"], found["high"], shade)
        ax.set_ylabel(label)
        look.from_zero(ax)
        layer_axis(ax)
    return look.with_legend(figure)


def _side(results: Tables, found: Estimate, least: float) -> int:
    """1 if a lead over the control is clearly above zero, -1 if clearly below, and otherwise 0."""
    if abs(found.mean) < least or not has_learned(results):
        return 0
    return int(found.low > 0) - int(found.high < 0)


def findings(results: Tables) -> list[str]:
    own, null = by_trial(results, "area"), by_trial(results, "area", untrained=True)
    sentences = (
        [_rise(results, own, null), _gaps(results, own, null), _retained(results)]
        if len(own)
        else []
    )
    return [sentence for sentence in sentences if sentence]


def _rise(results: Tables, own: pd.DataFrame, null: pd.DataFrame) -> str:
    bottom, top = own.columns[0], own.columns[-1]
    if bottom == top:
        return ""
    sentence = (
        f"Mean area goes from {number(own[bottom].mean())} in layer {bottom} to "
        f"{number(own[top].mean())} in layer {top}"
    )
    if bottom not in null or top not in null:
        return (
            f"{sentence}. With no untrained control, that says nothing of what was learned: "
            "add analysis.untrained=true."
        )
    excess = estimate((own[top] - own[bottom]) - (null[top] - null[bottom]))
    verdict = {
        1: "is greater than the control's",
        -1: "is smaller than the control's",
        0: "does not clearly differ from the control's, so it is no sign of learning",
    }[_side(results, excess, _LEAST_RISE)]
    return (
        f"{sentence}, and in an untrained model from {number(null[bottom].mean())} to "
        f"{number(null[top].mean())}. The gain with depth {verdict} (difference "
        f"{signed(excess.mean)}, 95% interval {signed(excess.low)} to {signed(excess.high)})."
    )


def _gaps(results: Tables, own: pd.DataFrame, null: pd.DataFrame) -> str:
    if null.empty:
        return ""
    gaps = (own - null).dropna(axis=1)
    sides = {
        int(layer): _side(results, estimate(gaps[layer]), _LEAST_GAP) for layer in gaps.columns
    }
    parts = [
        f"{word} in {_ranges(layers)}"
        for side, word in ((1, "larger"), (-1, "smaller"))
        if (layers := [layer for layer in sides if sides[layer] == side])
    ]
    if not parts:
        return "In no layer does the mean area clearly differ from the untrained model's."
    return f"Against the untrained model, mean area is {', and '.join(parts)}."


def _ranges(layers: list[int]) -> str:
    """Such as `layers 0, 1 and 4 to 9`."""
    parts: list[object] = []
    for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0]):
        some = [layer for _, layer in run]
        parts += [f"{some[0]} to {some[-1]}"] if len(some) > 2 else some
    return f"layer{'s' * (len(layers) > 1)} {listed(parts)}"


def _retained(results: Tables) -> str:
    own, null = (by_trial(results, "retained", untrained).mean() for untrained in (False, True))
    top, window = own.index[-1], window_of(results)[-1] + 1
    length = f"{window} shared {results.token_name}"
    if results.token_name != "words" and known(per_word := results.fact("tokens_per_word")):
        length += f" (about {window / per_word:.0f} words)"
    control = f", against {number(null[top])} untrained" if top in null else ""
    return f"After {length}, layer {top} retains {number(own[top])} of the difference{control}."


def depth_table(results: Tables) -> Listing:
    columns = {
        f"{measure}{', untrained' * untrained}": trials.mean().map(lambda x: number(x, ".3f"))
        for measure in _LABELS
        for untrained in (False, True)
        if not (trials := by_trial(results, measure, untrained)).empty
    }
    return Listing(
        "Means over each layer's units", pd.DataFrame(columns).reset_index(names="layer")
    )


SECTION = Section("Memory by depth", [memory_by_depth], findings, [depth_table])
