"""How much each layer resembles the taggers, over training and against the controls."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_dynamics.analyses.similarity import two_models
from lm_dynamics.core.metrics import EMBEDDING, READOUT
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Listing, Section, plot
from lm_dynamics.report import look
from lm_dynamics.report.drawing import (
    across_layers,
    at_step,
    control_keys,
    draw_curve,
    step_axis,
)
from lm_dynamics.report.gains import (
    FIXED_RANK,
    LEAST_GAIN,
    peak_step,
    similarity_gain,
    similarity_rise,
)
from lm_dynamics.report.layers import drawn_layers, is_deep, layer_axis, which_layers
from lm_dynamics.report.wording import (
    SIMILARITIES,
    capitalised,
    count,
    known,
    layer_name,
    listed,
    number,
    percent,
    tagger_name,
)

CONTROLS = ("untrained", "misaligned", "shuffled")


def tagger_table(results: Tables) -> Listing:
    rows = [
        {
            "tagger": tagger_name(name),
            "labels from": tagger.get("source") or "",
            "accuracy": number(tagger.get("accuracy"), ".1%"),
            "commonest label": number(tagger.get("majority_baseline"), ".1%"),
            "each word's commonest": number(tagger.get("per_word_baseline"), ".1%"),
            "unknown words": number(tagger.get("unknown_rate"), ".1%"),
        }
        for name, tagger in (results.fact("probes", "taggers") or {}).items()
    ]
    return Listing("The taggers' held-out accuracy, beside two baselines", pd.DataFrame(rows))


def top_controls(results: Tables, metric: str, tagger: str) -> dict[str, pd.Series]:
    """The top layer's control curves."""
    curves = {control: results.top_curve(metric, tagger, control) for control in CONTROLS}
    return {control: curve for control, curve in curves.items() if not curve.empty}


def has_readout_order(results: Tables) -> bool:
    """Whether the read-outs' section gives the order of POS and topic, in place of this one."""
    curves = [results.top_curve(READOUT, group) for group in ("pos", "topic")]
    return all(len(curve) > 1 and 0 in curve for curve in curves)


def findings(results: Tables) -> list[str]:
    taggers = [
        t for t in results.metric_groups(FIXED_RANK) if not results.top_curve(FIXED_RANK, t).empty
    ]
    taggers.sort(key=lambda tagger: tagger == "next_pos")  # it mostly repeats POS
    sentences = [
        _order(results) if {"pos", "topic"} <= set(taggers) else "",
        *(_similarity(results, tagger) for tagger in taggers),
        _collapse(results),
    ]
    return [sentence for sentence in sentences if sentence]


def _similarity(results: Tables, tagger: str) -> str:
    curve = results.top_curve(FIXED_RANK, tagger)
    last = curve.index[-1]
    course = f"is {number(curve[last])} {at_step(results, last)}"
    if len(curve) > 1:
        peak = f", peaks at {number(curve.max())} (step {count(peak_step(curve))})"
        slips = curve.max() - max(curve.iloc[0], curve[last]) > LEAST_GAIN
        course = f"starts at {number(curve.iloc[0])}{peak * bool(slips)} and ends at "
        course += number(curve[last])
    controls = {name: c.get(last) for name, c in top_controls(results, FIXED_RANK, tagger).items()}
    if known(chance := controls.get("misaligned"), untrained := controls.get("untrained")):
        course += (
            f", against {number(untrained)} for an untrained tagger and {number(chance)} by chance"
        )
    opening = f"The top layer's similarity to the {tagger_name(tagger)} tagger (fixed-rank CCA)"
    verdict = ""
    if len(curve) > 1 and not similarity_gain(results, tagger).clear:
        verdict = " That is no clear gain from training."
        if similarity_rise(results, tagger).clear:
            verdict = (
                " It rises more than those controls do, but does not pass the untrained tagger, "
                "so alone it is no evidence of learning the labels."
            )
    return f"{opening} {course}.{verdict}{_weak_tagger(results, tagger)}"


def _weak_tagger(results: Tables, tagger: str) -> str:
    scores = results.fact("probes", "taggers", tagger) or {}
    accuracy = scores.get("accuracy")
    for baseline, guess in (
        (scores.get("majority_baseline"), "always guessing the commonest label"),
        (scores.get("per_word_baseline"), "giving each word its commonest label"),
    ):
        if accuracy is not None and baseline is not None and accuracy <= baseline:
            against = f"{percent(accuracy)} against {percent(baseline)}"
            return f" That tagger is no better than {guess} ({against})."
    return ""


def _order(results: Tables) -> str:
    curves = {tagger: results.top_curve(FIXED_RANK, tagger) for tagger in ("pos", "topic")}
    if min(map(len, curves.values())) < 2 or has_readout_order(results):
        return ""
    steps = {tagger: similarity_gain(results, tagger).step for tagger in curves}
    pos, topic = steps.values()
    if pos is None or topic is None:
        flat = listed(tagger_name(tagger) for tagger, step in steps.items() if step is None)
        return (
            "This run cannot say whether POS or topic is learned first: similarity to "
            f"{flat} shows no clear gain over its controls."
        )
    order = "POS comes first" if pos < topic else "Topic comes first"
    return (
        f"{'POS and topic are not told apart in time' if pos == topic else order} in this run: "
        "the top layer's similarity to the taggers has made 90% of its gain by step "
        f"{count(pos)} for POS, and by step {count(topic)} for topic."
    )


def _collapse(results: Tables) -> str:
    layer = results.top_layer("svcca")
    raw, directions = results.curve("svcca", layer, "pos"), results.curve("svcca_directions", layer)
    if raw.empty or directions.empty or directions.min() >= directions.iloc[-1] / 2:
        return ""
    step = peak_step(-directions)
    if not (raw - raw.iloc[0]).get(step, 0) > LEAST_GAIN:
        return ""
    untrained = results.curve("svcca", layer, "pos", "untrained").get(step)
    return (
        f"At step {count(step)} SVCCA keeps only {count(directions.min())} of the top layer's "
        f"directions, against {count(directions.iloc[-1])} at the end. Its raised score for the "
        f"POS tagger there ({number(raw[step])}; untrained tagger {number(untrained)}) is no "
        "evidence of learning POS."
    )


def _draw_layers(ax: Axes, results: Tables, metric: str, tagger: str, controls: bool) -> None:
    for layer, shade in drawn_layers(results, results.metric_layers(metric)).items():
        if controls and layer == EMBEDDING:
            continue
        draw_curve(ax, results.curve(metric, layer, tagger), shade, label=layer_name(layer))
        for control in CONTROLS if controls else ():
            draw_curve(ax, results.curve(metric, layer, tagger, control), shade, control)
    if controls:
        control_keys(ax, list(top_controls(results, metric, tagger)))
    ax.set_title(capitalised(f"{tagger_name(tagger)} tagger"))
    ax.set_ylabel(capitalised(SIMILARITIES[metric]))
    look.from_zero(ax)
    step_axis(ax, results)


def _by_tagger(results: Tables, metrics: list[str], controls: bool = True) -> Figure | None:
    found = [(metric, tagger) for metric in metrics for tagger in results.metric_groups(metric)]
    if not found:
        return None
    figure, axes = look.panels(len(found), columns=min(4, len(results.metric_groups(found[0][0]))))
    for ax, (metric, tagger) in zip(axes, found, strict=True):
        _draw_layers(ax, results, metric, tagger, controls)
    return look.with_legend(figure)


@plot(
    "Similarity by depth",
    "The embedding and every layer, at the last probe. Misaligned passages give chance, and an "
    "untrained tagger shows what word identity alone gives. A few large units can decide SVCCA and "
    "CKA, so trust a pattern more if all the measures show it.",
)
def similarity_by_depth(results: Tables) -> Figure | None:
    taggers = results.metric_groups(FIXED_RANK)
    if not taggers or not is_deep(results):
        return None
    figure, axes = look.panels(len(SIMILARITIES), size=(2.6, 1.6))
    for ax, (metric, name) in zip(axes, SIMILARITIES.items(), strict=True):
        for i, tagger in enumerate(taggers):
            for control in ("", *CONTROLS):
                curve = across_layers(results, metric, tagger, control)
                label = "" if control else f"{tagger_name(tagger)} tagger"
                draw_curve(ax, curve, look.colour(i + 2), control, label=label)
        ax.set_ylabel(capitalised(name))
        look.from_zero(ax)
        layer_axis(ax)
    control_keys(axes[-1], list(top_controls(results, FIXED_RANK, taggers[0])))
    return look.with_legend(figure)


@plot(
    "Fixed-rank CCA against its controls",
    "Similarity over the same number of directions at every step. Misaligned passages give chance. "
    "An untrained tagger shows what word identity alone gives: a rise that it shares need not be "
    "about the labels.",
    remark=which_layers,
)
def fixed_rank_cca(results: Tables) -> Figure | None:
    return _by_tagger(results, [FIXED_RANK])


@plot(
    "SVCCA",
    "The mean canonical correlation between a layer and each tagger's hidden state. It depends on "
    "how many directions are kept, so read it with its controls below.",
    remark=which_layers,
)
def svcca(results: Tables) -> Figure | None:
    return _by_tagger(results, ["svcca"], controls=False)


@plot(
    "SVCCA divided by its maximum",
    "As Saphra and Lopez plot it: the curve that reaches 1 first is the one that peaks first. "
    "Steps are linear here, to show the later part of training.",
    remark=which_layers,
)
def svcca_normalised(results: Tables) -> Figure | None:
    layers = [n for n in drawn_layers(results, results.metric_layers("svcca")) if n != EMBEDDING]
    if not layers:
        return None
    figure, axes = look.panels(len(layers), size=(2.3, 1.6))
    for ax, layer in zip(axes, layers, strict=True):
        for i, tagger in enumerate(results.metric_groups("svcca")):
            curve = results.curve("svcca", layer, tagger)
            label = f"{tagger_name(tagger)} tagger"
            draw_curve(ax, curve / curve.max(), look.colour(i + 2), label=label)
        ax.set(title=capitalised(layer_name(layer)), ylabel="SVCCA / its maximum")
        step_axis(ax, results, linear=True)
    return look.with_legend(figure)


@plot(
    "SVCCA against its controls",
    "A jump that the untrained control shares comes from the layer's activations, not from the "
    "labels.",
    remark=which_layers,
)
def svcca_controls(results: Tables) -> Figure | None:
    return _by_tagger(results, ["svcca"])


@plot(
    "Directions that SVCCA keeps",
    "When activations collapse to a few directions, SVCCA rises against any tagger.",
    remark=which_layers,
)
def svcca_directions(results: Tables) -> Figure | None:
    if not (layers := results.metric_layers("svcca_directions")):
        return None
    figure, (ax,) = look.panels(size=(3.0, 1.6))
    for layer, shade in drawn_layers(results, layers).items():
        curve = results.curve("svcca_directions", layer)
        draw_curve(ax, curve, shade, label=layer_name(layer))
    ax.set_ylabel("Principal directions kept")
    look.from_zero(ax)
    step_axis(ax, results)
    return look.with_legend(figure)


@plot(
    "PWCCA and CKA",
    "Two more measures of the same states. Both give most weight to the directions of most "
    "variance; trust a pattern more if all the measures show it.",
    remark=which_layers,
)
def pwcca_and_cka(results: Tables) -> Figure | None:
    return _by_tagger(results, ["pwcca", "cka"])


SECTION = Section(
    "Similarity to the taggers",
    [
        similarity_by_depth,
        fixed_rank_cca,
        svcca,
        svcca_normalised,
        svcca_controls,
        svcca_directions,
        pwcca_and_cka,
    ],
    findings,
    [tagger_table],
    absent="Similarity to taggers was not measured.",
    kinds=("training", "analysis"),
)
SECTIONS = [SECTION, two_models.SETTLING, two_models.SECTION]
