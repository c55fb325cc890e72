"""Linear read-outs over training, and what they and the taggers say about what is learned first."""

import math

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lm_dynamics.analyses.similarity.report import has_readout_order
from lm_dynamics.core.metrics import EMBEDDING, READOUT, READOUT_ERROR
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Section, plot
from lm_dynamics.report import look
from lm_dynamics.report.drawing import at_step, control_keys, draw_curve, step_axis
from lm_dynamics.report.gains import readout_gain, similarity_gain
from lm_dynamics.report.layers import drawn_layers, which_layers
from lm_dynamics.report.wording import capitalised, count, layer_name, percent, tagger_name


def findings(results: Tables) -> list[str]:
    groups = [g for g in results.metric_groups(READOUT) if not results.top_curve(READOUT, g).empty]
    order = [_order(results)] if has_readout_order(results) else []
    return order + [_accuracy(results, group) for group in groups]


def _order(results: Tables) -> str:
    pos, topic = (readout_gain(results, group).step for group in ("pos", "topic"))
    like_pos, like_topic = (similarity_gain(results, group).step for group in ("pos", "topic"))
    if pos and topic:
        verdict = f"POS is learned by step {count(pos)}, and topic by step {count(topic)}"
    elif pos or topic:
        first, other = ("POS", "topic") if pos else ("Topic", "POS")
        verdict = (
            f"{first} is learned by step {count(pos or topic)}, and {other} is not learned yet"
        )
    else:
        verdict = "Neither POS nor topic is learned yet"
    courses = (
        f"from {percent(curve.iloc[0])} to {percent(curve.iloc[-1])}"
        for curve in (results.top_curve(READOUT, group) for group in ("pos", "topic"))
    )
    sentence = "{}: a linear read-out of the top layer goes {} right for POS, and {} for topic."
    sentence = sentence.format(verdict, *courses)
    same_gains = (bool(pos), bool(topic)) == (bool(like_pos), bool(like_topic))
    if same_gains and _first(pos, topic) == _first(like_pos, like_topic):
        return f"{sentence} Similarity to the taggers agrees."
    like = [f"by step {count(step)}" if step else "at no step" for step in (like_pos, like_topic)]
    return (
        f"{sentence} Similarity to the taggers is a less direct measure, and differs: it has "
        f"a clear gain over its controls {like[0]} for POS, and {like[1]} for topic."
    )


def _first(pos: int | None, topic: int | None) -> int:
    """-1 if POS comes first, 1 if topic does, and 0 if neither."""
    first, second = pos or math.inf, topic or math.inf
    return (first > second) - (first < second)


def _accuracy(results: Tables, group: str) -> str:
    curve = results.top_curve(READOUT, group)
    last = curve.index[-1]
    controls = {
        "at step 0": curve.get(0) if last else None,
        "from the embedding": results.curve(READOUT, EMBEDDING, group).get(last),
        "for the commonest label": results.top_curve(READOUT, group, "majority").get(last),
        "with permuted labels": results.top_curve(READOUT, group, "permuted").get(last),
    }
    beside = ", ".join(f"{percent(v)} {name}" for name, v in controls.items() if v is not None)
    sentence = (
        f"A linear read-out of the top layer gets {percent(curve[last])} of {tagger_name(group)} "
        f"labels right {at_step(results, last)}{f' ({beside})' if beside else ''}."
    )
    if not last or 0 not in curve:
        return sentence
    if (step := readout_gain(results, group).step) is None:
        return f"{sentence} That is no clear gain over step 0 and these controls."
    return f"{sentence} It had made 90% of its gain by step {count(step)}."


@plot(
    "Linear read-outs against their controls",
    "The accuracy of a ridge classifier on passages that it was not fitted on, with two standard "
    "errors. Step 0 is the untrained model, which can be a strong baseline. Labels are permuted "
    "by word, which shows what word identity alone gives, or for topic by passage.",
    remark=which_layers,
)
def readouts(results: Tables) -> Figure | None:
    if not (groups := results.metric_groups(READOUT)):
        return None
    figure, axes = look.panels(len(groups), size=(2.3, 1.6))
    for ax, group in zip(axes, groups, strict=True):
        for layer, shade in drawn_layers(results, results.metric_layers(READOUT)).items():
            curve = results.curve(READOUT, layer, group)
            margin: pd.Series = 2 * results.curve(READOUT_ERROR, layer, group).reindex(curve.index)
            look.band(ax, curve.index, curve - margin, curve + margin, shade)
            draw_curve(ax, curve, shade, label=layer_name(layer))
            draw_curve(ax, results.curve(READOUT, layer, group, "permuted"), shade, "permuted")
        majority = results.top_curve(READOUT, group, "majority")
        for share in majority[:1]:
            ax.axhline(share, color=look.INK, linestyle=":", linewidth=0.9, label="commonest label")
        control_keys(ax, ["permuted"])
        ax.set(title=capitalised(tagger_name(group)), ylabel="Read-out accuracy")
        ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        look.from_zero(ax)
        step_axis(ax, results)
    return look.with_legend(figure)


SECTION = Section("Linear read-outs", [readouts], findings, kinds=("training", "analysis"))
SECTIONS = [SECTION]
