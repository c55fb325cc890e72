"""When a model comes closest to each n-gram model, and when it outgrows it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import nan

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.ngrams.tables import (
    CORRELATION,
    LEAD,
    ORDERS,
    PERMUTATIONS,
    UNIFORM,
    NgramSummary,
    control_of,
)
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Course, Finding, Section, plot
from lm_dynamics.measures.ngram import DISCOUNT
from lm_dynamics.measures.statistics import holds_since
from lm_dynamics.pipeline.analysis import Logged
from lm_dynamics.report import look
from lm_dynamics.report.drawing import at_step, draw_curves, metric_rows, step_axis
from lm_dynamics.report.gains import Gain, last_value, over_control, peak_step, prominence, to_peak
from lm_dynamics.report.pools import TRAINING, Compared, Headlines
from lm_dynamics.report.wording import count, listed, number

_NAMES = {1: "unigram", 2: "bigram", 3: "trigram", 5: "5-gram"}
_LEAST_LEAD = 0.1  # nats a token
_ALREADY = 0.9


def _curve(results: Tables, order: int, control: str = "") -> pd.Series:
    return results.curve(CORRELATION, None, str(order), control)


def approach(results: Tables, order: int) -> Gain:
    """Up to its peak. There the model must also predict better than a guess and than at step 0."""
    rising, lead = to_peak(_curve(results, order)), results.curve(LEAD, None, UNIFORM)
    predicts = over_control(lead.reindex(rising.index), 0.0, least=_LEAST_LEAD).clear
    control = _curve(results, order, control_of(order))
    return Gain(rising, predicts and over_control(rising, control).clear)


def _peak(results: Tables, order: int) -> int | None:
    return peak_step(gain.curve) if (gain := approach(results, order)).clear else None


def _outgrown(results: Tables, order: int) -> int | None:
    lead = results.curve(LEAD, None, str(order))
    is_clear = over_control(lead, 0.0).clear and lead[0] <= 0
    return holds_since(lead.index, lead > 0) if is_clear else None


def _starts_as_unigram(results: Tables) -> str:
    config, start = results.training_config, _curve(results, 1).get(0, nan)
    is_set = config.get("optimizer", {}).get("decoder_bias") == "unigram" and not config.get("init")
    if is_set:
        cause = "The decoder's bias started at the log unigram"
    elif start > _ALREADY and len(_curve(results, 1)) > 1:
        cause = "The model is close to the unigram model already at step 0"
    else:
        return ""
    return f"{cause}, so it skips the unigram phase."


def _of_order(results: Tables, order: int) -> Finding:
    curve, name, step = _curve(results, order), _NAMES[order], _peak(results, order)
    last = curve.index[-1]
    value, control = curve[step or last], _curve(results, order, control_of(order))[step or last]
    against = "with frequencies permuted" if order == 1 else "for the unigram model"
    beside = f"{number(control)} {against}"
    if 0 in curve and last:
        beside = f"{number(curve[0])} at step 0, {beside}"
    if step:
        when = f"peaks at step {count(step)}, at" if step < last else "is highest at the end, at"
    else:
        when = f"{at_step(results, last)} is"
    parts = [f"The correlation with the {name} model {when} {number(value)} ({beside})."]
    if skips := _starts_as_unigram(results) * (order == 1):
        parts.append(skips)
    elif not step and len(curve) > 1:
        lack = (
            "It has no clear peak over these." if 0 in curve else "No peak is dated without step 0."
        )
        parts.append(lack)
    if since := _outgrown(results, order):
        parts.append(f"From step {count(since)}, the model's loss is below that one's.")
    about = results.record(NgramSummary)
    return Finding(
        " ".join(parts),
        f"{order}_gram_correlation",
        value,
        control=control,
        sample=about.tokens if about else nan,
        clear=bool(step),
        step=step,
    )


def findings(results: Tables) -> Iterator[Finding]:
    orders = [order for order in ORDERS if len(_curve(results, order))]
    if peaks := {order: step for order in orders if (step := _peak(results, order))}:
        last = _curve(results, orders[0]).index[-1]
        early = [f"the {_NAMES[n]} model at step {count(s)}" for n, s in peaks.items() if s < last]
        late = [_NAMES[order] for order, step in peaks.items() if step == last]
        parts = [_starts_as_unigram(results)]
        if early:
            parts.append(f"The model's predictions come closest to those of {listed(early)}.")
        if late:
            models = f"the {listed(late)} model{'s' * (len(late) > 1)}"
            parts.append(f"The model is most like {models} at the last step, {count(last)}.")
        terms = "An n-gram model predicts a token from counts of what followed the n − 1 before it."
        sentence = " ".join(filter(None, parts))
        yield Finding(
            sentence,
            "ngram_phases",
            len(peaks),
            clear=True,
            lead=prominence(results, True),
            terms=terms,
        )
    closest = max(orders, key=lambda order: last_value(_curve(results, order)), default=0)
    for order in orders:
        lead = prominence(results, False) if order == closest and not peaks else None
        yield replace(_of_order(results, order), lead=lead)


def courses(results: Tables) -> Iterator[Course]:
    """A higher order is dated by what it adds to its control, since that alone rises early."""
    for order in ORDERS:
        curve, control = _curve(results, order), _curve(results, order, control_of(order))
        if 0 not in curve:
            continue
        if order == 1:
            against = "permuted", last_value(control)
            yield Course("unigram correlation", curve, approach(results, 1).step, control=against)
        else:
            excess = (curve - control).clip(lower=0)
            step = Gain(to_peak(excess), approach(results, order).clear).step
            yield Course(f"{_NAMES[order]} r beyond unigrams", excess, step)


def methods(results: Tables) -> Iterator[str]:
    if about := results.record(NgramSummary):
        yield (
            f"On {count(about.tokens)} known held-out tokens, in windows of {about.window} whose "
            "first quarter was not scored, we took the Pearson correlation of the model's "
            f"log-probabilities with those of n-gram models of order {listed(ORDERS)} (Chang & "
            f"Bergen, 2022), counted in {count(about.training_tokens)} training tokens with "
            f"interpolated Kneser-Ney smoothing (discount {DISCOUNT}). A peak had to exceed by "
            "0.02 both step 0 and the unigram model's own correlation (for unigrams, the highest "
            f"of {PERMUTATIONS} permutations of the frequencies), with a loss {_LEAST_LEAD} nats "
            "below both step 0's and a uniform guess's."
        )


def _correlations(results: Tables) -> pd.DataFrame | None:
    rows = metric_rows(results, CORRELATION)[["step", "group", "control", "value"]]
    if rows["step"].nunique() < 2:
        return None
    rows = rows.rename(columns={"group": "order"}).astype({"order": int})
    peaks = rows["order"].map({order: _peak(results, order) or nan for order in ORDERS})
    return rows.assign(peak=(rows["step"] == peaks) & (rows["control"] == ""))


@plot(
    _correlations,
    "Likeness to n-gram models",
    "The correlation of the model's log-probabilities of held-out tokens with those of each n-gram "
    "model. A broken line is the control: the unigram model's own "
    "correlation, or for unigrams the highest with permuted frequencies.",
    marks={"A ring marks a clear peak.": "peak"},
)
def ngram_phases(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, (ax,) = look.panels(size=(2.5, 1.9))
    draw_curves(ax, rows, "order", lambda n: look.colour(ORDERS.index(n)), _NAMES.__getitem__)
    peaks = rows[rows["peak"]]
    shades = [look.colour(ORDERS.index(order)) for order in peaks["order"]]
    ax.scatter(peaks["step"], peaks["value"], 36, facecolors="none", edgecolors=shades, zorder=3)
    ax.set_ylabel("Correlation (r)")
    step_axis(ax, labels)
    look.key(ax, "control", linestyle="--", linewidth=0.9)
    return look.with_legend(figure)


SECTIONS = [
    Section(
        "N-gram phases",
        [ngram_phases],
        findings,
        question="When is the model like an n-gram model?",
        methods=methods,
        references=["Chang and Bergen (2022). Word Acquisition in Neural Language Models."],
        courses=courses,
        kinds=("training", "analysis"),
    )
]
_HEADLINES: Headlines = {
    f"step closest to the {name} model": (partial(_peak, order=order), count)
    for order, name in _NAMES.items()
}
COMPARED = [Compared(TRAINING, headlines=_HEADLINES)]
_CURVES = {
    "Correlation with n-gram models": f"ngrams/{CORRELATION}/.*",
    "Lead over n-gram models (nats)": f"ngrams/{LEAD}/.*",
}
LOGGED = Logged(curves={"N-gram phases": _CURVES}, panels=["figures/ngram_phases"])
