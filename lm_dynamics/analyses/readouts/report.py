"""When a read-out has gained, and what the report and the study say of read-outs."""

from collections.abc import Iterator
from math import hypot, inf, nan
from operator import itemgetter

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lm_dynamics.analyses.readouts.tables import READOUT, READOUT_ERROR, ReadoutSummary, tagger_name
from lm_dynamics.core.metrics import EMBEDDING
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Course, Finding, Section, plot
from lm_dynamics.pipeline.claims import Followed, Gate, Measured
from lm_dynamics.report import look
from lm_dynamics.report.drawing import at_step, control_keys, facets
from lm_dynamics.report.gains import LEAST_GAIN, Gain, outgrows
from lm_dynamics.report.layers import which_layers
from lm_dynamics.report.probe_curves import by_step, curve_rows, draw_layers
from lm_dynamics.report.wording import capitalised, count, listed, percent

_CONTROLS = {
    "step 0": "at step 0",
    "embedding": "from the embedding",
    "commonest label": "for the commonest label",
    "permuted labels": "with permuted labels",
}


def readout_gain(run: Tables, group: str) -> Gain:
    """It must lead step 0, the commonest label and permuted labels, and gain more than those."""
    curve, errors = run.top_curve(READOUT, group), run.top_curve(READOUT_ERROR, group)
    if len(curve) < 2 or 0 not in curve:
        return Gain(curve, False)
    majority, permuted = (run.top_curve(READOUT, group, name) for name in ("majority", "permuted"))
    baseline = max([curve[0], *majority, *permuted.tail(1)])
    error = hypot(*(errors.get(step, inf) for step in (0, curve.index[-1])))
    leads = bool(curve.iloc[-1] - baseline > max(2 * error, LEAST_GAIN))
    return Gain(curve, leads and outgrows(curve, permuted))


def _topic_readout(run: Tables) -> pd.Series:
    return run.top_curve(READOUT, "topic")


def _topic_gain(run: Tables) -> Measured | None:
    curve = _topic_readout(run)
    return Measured(curve.iloc[-1], curve[0]) if len(curve) > 1 and 0 in curve.index else None


TOPIC = Gate(
    "gate-topic",
    "a topic read-out clearly above step 0's",
    _topic_gain,
    lambda run, _: readout_gain(run, "topic").clear,
)
PARTS = [
    TOPIC,
    Followed("topic read-out", _topic_readout, lambda run: readout_gain(run, "topic").reached(0.5)),
]


def _controls(results: Tables, group: str) -> dict[str, float]:
    """At the last step."""
    curves = {
        "embedding": results.curve(READOUT, EMBEDDING, group),
        "commonest label": results.top_curve(READOUT, group, "majority"),
        "permuted labels": results.top_curve(READOUT, group, "permuted"),
    }
    last = results.top_curve(READOUT, group).index.max()
    return {name: curve[last] for name, curve in curves.items() if last in curve}


def _strongest(results: Tables, group: str) -> tuple[str, float]:
    return max(_controls(results, group).items(), key=itemgetter(1), default=("", nan))


def beside_control(results: Tables, group: str) -> str:
    name, value = _strongest(results, group)
    return f" ({percent(value)} {_CONTROLS[name]})" if name else ""


def _accuracy(results: Tables, group: str) -> Finding | None:
    if (curve := results.top_curve(READOUT, group)).empty:
        return None
    last = curve.index[-1]
    controls = ({"step 0": curve[0]} if last and 0 in curve else {}) | _controls(results, group)
    beside = ", ".join(f"{percent(v)} {_CONTROLS[name]}" for name, v in controls.items())
    sentence = (
        f"A linear read-out of the top layer gets {percent(curve[last])} of {tagger_name(group)} "
        f"labels right {at_step(results, last)}{f' ({beside})' if beside else ''}."
    )
    if step := readout_gain(results, group).step:
        sentence += f" It had made 90% of its gain by step {count(step)}."
    elif last and 0 in curve:
        sentence += " That is no clear gain over step 0 and these controls."
    margin = 2 * results.top_curve(READOUT_ERROR, group).get(last, nan)
    # The embedding is trained too, so a gain need not beat it.
    if controls.pop("embedding", nan) > curve[last] - LEAST_GAIN and step:
        sentence += " That is no clear lead over the word alone, so it shows no use of context."
    about = results.record(ReadoutSummary)
    return Finding(
        sentence,
        f"{group}_readout",
        curve[last],
        curve[last] - margin,
        curve[last] + margin,
        control=max(controls.values(), default=nan),
        sample=about.scored_words if about else nan,
        clear=bool(step),
        step=step,
    )


def courses(results: Tables) -> Iterator[Course]:
    for group in results.metric_groups(READOUT):
        control = _strongest(results, group)
        if 0 in (gain := readout_gain(results, group)).curve:  # it is judged against step 0
            yield Course(f"{tagger_name(group)} read-out", gain.curve, gain.step, percent, control)


def methods(results: Tables) -> Iterator[str]:
    if labels := results.metric_groups(READOUT):
        yield (
            f"Ridge read-outs of {listed(map(tagger_name, labels))} were scored on held-out "
            "passages, beside the commonest label and labels permuted by word type "
            f"(Hewitt & Liang, 2019){', or for topic by passage' * ('topic' in labels)}. A label "
            "counted as learned if its read-out led step 0 and both controls by two points and "
            "two standard errors, and gained two points more than that of permuted labels."
        )


def _accuracies(results: Tables) -> pd.DataFrame:
    keys = ["step", "layer", "group", "control"]
    errors = curve_rows(results, READOUT_ERROR).set_index(keys)["value"].rename("error")
    rows = by_step(results, READOUT).join(errors, keys)
    margin = 2 * rows.pop("error")
    return rows.assign(ci_low=rows["value"] - margin, ci_high=rows["value"] + margin)


@plot(
    _accuracies,
    "Linear read-outs against their controls",
    "The accuracy of a ridge classifier on passages that it was not fitted on, with two standard "
    "errors. Step 0 is the untrained model, which can be a strong baseline. Labels are permuted "
    "by word, which shows what word identity alone gives, or for topic by passage.",
    remark=which_layers,
)
def readouts(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, "group", size=(2.3, 1.6))
    for ax, group, part in panels:
        is_majority = part["control"] == "majority"
        draw_layers(ax, part[~is_majority], labels, "Read-out accuracy")
        for share in part["value"][is_majority].head(1):
            ax.axhline(share, color=look.INK, linestyle=":", linewidth=0.9, label="commonest label")
        control_keys(ax, ["permuted"])
        ax.set_title(capitalised(tagger_name(group)))
        ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        look.from_zero(ax)
    return look.with_legend(figure)


SECTIONS = [
    Section(
        "Linear read-outs",
        [readouts],
        lambda results: (_accuracy(results, group) for group in results.metric_groups(READOUT)),
        question="Which labels can be read out of the model?",
        methods=methods,
        references=[
            "Hewitt and Liang (2019). Designing and Interpreting Probes with Control Tasks. "
            "arXiv:1909.03368."
        ],
        courses=courses,
        kinds=("training", "analysis"),
    )
]
