"""Whether and since when a model recalls its context, and which heads look where."""

from collections.abc import Iterator
from math import nan

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.recall.tables import (
    CONTROL,
    ERROR,
    GAIN,
    HEADS,
    LOSS,
    TOP_HEAD,
    RecallSummary,
)
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Course, Finding, Section, plot
from lm_dynamics.pipeline.analysis import Logged
from lm_dynamics.report import look
from lm_dynamics.report.drawing import at_step, control_keys, draw_curves, metric_rows, step_axis
from lm_dynamics.report.gains import Gain, has_learned, last_value, over_control, prominence
from lm_dynamics.report.layers import draw_head_map
from lm_dynamics.report.pools import TRAINING, Compared, Headlines
from lm_dynamics.report.wording import count, listed, number, percent

_LEAST_NATS, _LEAST_ATTENTION = 0.1, 0.2
_KINDS = {"previous_token": "previous-token", "induction": "induction"}
_MOST_NAMED = 5


def recall_gain(results: Tables) -> Gain:
    control, margin = results.curve(GAIN, control=CONTROL), 2 * results.curve(ERROR)
    return over_control(results.curve(GAIN), control.clip(lower=0), margin, _LEAST_NATS)


def _head_control(results: Tables, kind: str) -> float:
    """For the previous token, what a head gives it that attends evenly."""
    if kind == "induction":
        return last_value(results.curve(TOP_HEAD, None, kind, CONTROL))
    about = results.record(RecallSummary)
    return float(np.mean(1 / np.arange(2, 2 * about.length + 1))) if about else nan


def _head_gain(results: Tables, kind: str) -> Gain:
    curve, control = results.curve(TOP_HEAD, None, kind), _head_control(results, kind)
    return over_control(curve, control, least=_LEAST_ATTENTION)


def _verdict(results: Tables, gain: Gain) -> tuple[bool, str]:
    """Whether a measure that leads its control was learned, and a sentence on when."""
    if gain.step:
        return True, f" It had made 90% of its gain by step {count(gain.step)}."
    if len(gain.curve) > 1 and 0 in gain.curve:
        return False, " That is no clear rise since step 0."
    about, second = results.record(RecallSummary), last_value(results.curve(LOSS, None, "second"))
    # No untrained model predicts random tokens better than a guess does.
    is_trained = bool(about and second < about.chance - _LEAST_NATS)
    if is_trained or (results.about.order_gain is not None and has_learned(results)):
        return True, ""
    return False, " Without step 0 or another sign of learning, this may be chance."


def _recall(results: Tables) -> Finding | None:
    gain, about = recall_gain(results), results.record(RecallSummary)
    if gain.curve.empty or not about:
        return None
    last, value = gain.curve.index[-1], last_value(gain.curve)
    control = last_value(results.curve(GAIN, control=CONTROL))
    margin = 2 * last_value(results.curve(ERROR))
    leads = value - max(control, 0) > max(margin, _LEAST_NATS)
    clear, verdict = _verdict(results, gain) if leads else (False, " That is no clear recall.")
    first, second = (last_value(results.curve(LOSS, None, copy)) for copy in ("first", "second"))
    start = f", {number(gain.curve[0])} at step 0" if last and 0 in gain.curve else ""
    sentence = (
        f"On reading {about.length} random tokens again, the loss {at_step(results, last)} goes "
        f"from {number(first)} to {number(second)} nats: a gain of {number(value)} "
        f"({number(control)} if other tokens follow{start})."
    )
    return Finding(
        sentence + verdict,
        GAIN,
        value,
        value - margin,
        value + margin,
        control=control,
        sample=about.sequences,
        clear=clear,
        step=gain.step,
        lead=prominence(results, clear),
    )


def _heads(results: Tables, kind: str) -> Finding | None:
    gain, control = _head_gain(results, kind), _head_control(results, kind)
    heads = results.last_rows(HEADS)
    if gain.curve.empty or heads.empty:
        return None
    value, name = last_value(gain.curve), _KINDS[kind]
    against = "if other tokens follow" if kind == "induction" else "if it attended evenly"
    start = (
        f" and {percent(gain.curve[0])} at step 0" * (len(gain.curve) > 1)
        if 0 in gain.curve
        else ""
    )
    beside = f"{percent(control)} {against}{start}"
    units, clear = [], False
    if value - control > _LEAST_ATTENTION:
        clear, verdict = _verdict(results, gain)
        leads = heads[kind] - (heads["induction_control"] if kind == "induction" else control)
        top = heads[(leads > _LEAST_ATTENTION) & (heads[kind] >= value / 2)]
        rows = top.nlargest(_MOST_NAMED, kind)[["layer", "unit", kind]].to_numpy()
        units = [(int(layer), int(head)) for layer, head, _ in rows]
        named = [f"{layer:.0f}.{head:.0f} ({percent(share)})" for layer, head, share in rows]
        sentence = (
            f"The strongest {name} {'heads are' if len(named) > 1 else 'head is'} {listed(named)}, "
            f"as layer.head with its share of attention. The top share compares with "
            f"{beside}.{verdict}"
        )
    else:
        sentence = f"There is no clear {name} head: the top share is {percent(value)} ({beside})."
    return Finding(
        sentence,
        f"{kind}_head",
        value,
        control=control,
        sample=len(heads),
        units=units,
        kind="head",
        lead=prominence(results, clear) if units else None,
        clear=clear,
        step=gain.step,
    )


def courses(results: Tables) -> Iterator[Course]:
    if 0 in (gain := recall_gain(results)).curve:
        control = "other tokens", last_value(results.curve(GAIN, control=CONTROL))
        yield Course("recall in context", gain.curve, gain.step, control=control)
    for kind, name in _KINDS.items():
        if 0 in (gain := _head_gain(results, kind)).curve:
            against = "other tokens" if kind == "induction" else "even attention"
            control = against, _head_control(results, kind)
            yield Course(f"top {name} head", gain.curve, gain.step, percent, control)


def methods(results: Tables) -> Iterator[str]:
    if not (about := results.record(RecallSummary)):
        return
    tokens = (
        f"{count(about.common_tokens)} {'first' if about.source == 'vocabulary' else 'commonest'}"
    )
    yield (
        f"To measure recall (Olsson et al., 2022), {about.sequences} sequences of {about.length} "
        f"tokens, drawn with{'out' * (about.common_tokens >= 2 * about.length)} replacement from "
        f"the {tokens} tokens of the {about.source}, were each read twice. The gain is the mean "
        "loss on the first copy less that on the second, each without its first token, and had to "
        f"exceed step 0 and a control of two different sequences by {_LEAST_NATS} nats and two "
        "standard errors."
    )
    if len(results.rows(HEADS)):
        yield (
            "A head's previous-token score is its mean attention to the token before, and its "
            "induction score that from the second copy to the token after the earlier copy. The "
            f"top score had to exceed step 0 and its control by {_LEAST_ATTENTION}."
        )


def _gains(results: Tables) -> pd.DataFrame | None:
    rows = metric_rows(results, GAIN, TOP_HEAD)[["step", "metric", "group", "control", "value"]]
    is_gain = (rows["metric"] == GAIN) & (rows["control"] == "")
    margin = 2 * rows["step"].map(results.curve(ERROR)).where(is_gain)
    rows = rows.assign(ci_low=rows["value"] - margin, ci_high=rows["value"] + margin)
    return rows if rows["step"].nunique() > 1 else None


@plot(
    _gains,
    "Recall over training",
    "How far the loss falls when random tokens are read a second time, with two standard errors of "
    "its lead over the control, in which other tokens follow.",
    remark=lambda results: "Beside it, the top score of any head." * bool(len(results.rows(HEADS))),
)
def recall(rows: pd.DataFrame, labels: Tables) -> Figure:
    parts = [part for _, part in rows.groupby("metric", sort=False)]
    figure, axes = look.panels(len(parts), size=(2.5, 1.7) if len(parts) == 1 else (1.9, 1.6))
    shades, names = {"": look.BLUE, "previous_token": look.GREEN}, _KINDS | {"": "recall"}
    for ax, part, label in zip(axes, parts, ["Gain (nats)", "Share of attention"], strict=False):
        draw_curves(ax, part, "group", lambda kind: shades.get(kind, look.RED), names.__getitem__)
        ax.set_ylabel(label)
        low, high = ax.get_ylim()
        ax.set_ylim(min(low, -0.02), max(high, 2 * _LEAST_NATS))  # so that noise looks flat
        step_axis(ax, labels)
    control_keys(axes[-1], [CONTROL])
    return look.with_legend(figure)


def _last_heads(results: Tables) -> pd.DataFrame:
    return results.last_rows(HEADS)


@plot(
    _last_heads,
    "Previous-token and induction heads",
    "The share of each head's attention that goes to the token before, and to the token after the "
    "earlier copy of the present one, at the last snapshot.",
)
def attention_heads(rows: pd.DataFrame, _: Tables) -> Figure:
    figure, axes = look.panels(2, columns=1, size=(1.8, 1.4), bar=True)
    for ax, (kind, name) in zip(axes, _KINDS.items(), strict=True):
        draw_head_map(ax, rows, kind, "Share of attention", vmin=0, vmax=1, cmap="Blues")
        ax.set_title(name.capitalize())
    return figure


SECTIONS = [
    Section(
        "Recall in context",
        [recall, attention_heads],
        lambda results: [_recall(results), *(_heads(results, kind) for kind in _KINDS)],
        question="Does the model copy from its context?",
        methods=methods,
        references=["Olsson et al. (2022). In-context Learning and Induction Heads."],
        courses=courses,
        kinds=("training", "analysis"),
    )
]
_HEADLINES: Headlines = {
    "last recall gain": (lambda run: last_value(run.curve(GAIN)), number),
    "the same, other tokens": (lambda run: last_value(run.curve(GAIN, control=CONTROL)), number),
}
COMPARED = [Compared(TRAINING, headlines=_HEADLINES)]
_CURVES = {"Recall gain (nats)": f"recall/{GAIN}.*"}
LOGGED = Logged([HEADS], curves={"Recall": _CURVES}, panels=["figures/recall", "tables/heads"])
