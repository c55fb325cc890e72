"""What similarity to the taggers shows, and whether POS or topic is learned first."""

from collections.abc import Iterator
from dataclasses import replace
from math import nan

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_dynamics.analyses.readouts.report import beside_control, readout_gain
from lm_dynamics.analyses.readouts.tables import tagger_name
from lm_dynamics.analyses.similarity import tables, two_models
from lm_dynamics.analyses.similarity.claims import shows_learning, similarity_gain, similarity_rise
from lm_dynamics.analyses.similarity.tables import DIRECTIONS, FIXED_RANK, SIMILARITIES
from lm_dynamics.core.metrics import EMBEDDING
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import (
    LEARNED_WHEN,
    Course,
    Finding,
    Lead,
    Listing,
    Plot,
    Section,
    plot,
)
from lm_dynamics.pipeline.analysis import Logged
from lm_dynamics.pipeline.probes.summary import ProbeSummary, TaggerScores
from lm_dynamics.report import look, pools
from lm_dynamics.report.dashboard import ANY_LAYER
from lm_dynamics.report.drawing import at_step, draw_curves, facets, step_axis
from lm_dynamics.report.gains import LEAST_GAIN, last_value, peak_step
from lm_dynamics.report.layers import layer_axis, which_layers
from lm_dynamics.report.overlays import overlay_plot, overlay_rows, top_panel
from lm_dynamics.report.pools import TRAINING, Compared, Comparison, runs_of
from lm_dynamics.report.probe_curves import by_depth, by_step, draw_layers, name_controls
from lm_dynamics.report.wording import capitalised, count, layer_name, listed, number, percent


def _probes(results: Tables) -> ProbeSummary:
    return results.record(ProbeSummary) or ProbeSummary()


def tagger_table(results: Tables) -> Listing:
    rows = [
        {
            "tagger": tagger_name(name),
            "labels from": tagger.source,
            "accuracy": number(tagger.accuracy, ".1%"),
            "commonest label": number(tagger.majority_baseline, ".1%"),
            "each word's commonest": number(tagger.per_word_baseline, ".1%"),
            "unknown words": number(tagger.unknown_rate, ".1%"),
        }
        for name, tagger in _probes(results).taggers.items()
    ]
    return Listing("The taggers' held-out accuracy, beside two baselines", pd.DataFrame(rows))


def findings(results: Tables) -> Iterator[Finding | None]:
    lengths = {t: len(results.top_curve(FIXED_RANK, t)) for t in results.metric_groups(FIXED_RANK)}
    # Next POS comes last, since it mostly repeats POS.
    taggers = sorted(filter(lengths.get, lengths), key=lambda tagger: tagger == "next_pos")
    said = [_similarity(results, tagger) for tagger in taggers]
    if order := _order(results):
        said.insert(0, order)
    if order or any(length > 1 for length in lengths.values()):
        said[0] = replace(said[0], question=LEARNED_WHEN, lead=Lead.USUAL, figure="timeline")
    yield from (*said, _collapse(results))


def _similarity(results: Tables, tagger: str) -> Finding:
    curve = results.top_curve(FIXED_RANK, tagger)
    last = curve.index[-1]
    course = f"is {number(curve[last])} {at_step(results, last)}"
    if len(curve) > 1:
        peak = f", peaks at {number(curve.max())} (step {count(peak_step(curve))})"
        slips = curve.max() - max(curve.iloc[0], curve[last]) > LEAST_GAIN
        course = f"starts at {number(curve.iloc[0])}{peak * bool(slips)} and ends at "
        course += number(curve[last])
    controls = results.top_curve(FIXED_RANK, tagger, "untrained")
    untrained = controls.get(last, nan)
    chance = results.top_curve(FIXED_RANK, tagger, "misaligned").get(last, nan)
    if pd.notna(untrained) and pd.notna(chance):
        course += f", against {number(untrained)} for an untrained tagger"
        course += f" and {number(chance)} by chance"
    opening = f"The top layer's similarity to the {tagger_name(tagger)} tagger (fixed-rank CCA)"
    gain, verdict, judged = similarity_gain(results, tagger), "", last
    if gain.clear and curve[last] - untrained <= LEAST_GAIN:
        judged = peak_step(curve)
        untrained = controls[judged]
        verdict = (
            f" It led the untrained tagger at step {count(judged)} ({number(curve[judged])} "
            f"against {number(untrained)}), but not at the last step."
        )
    if len(curve) > 1 and not gain.clear:
        verdict = " That is no clear gain from training."
        if similarity_rise(results, tagger).clear and shows_learning(results):
            verdict = (
                " It rises more than those controls do, but does not pass the untrained tagger, "
                "so alone it is no evidence of learning the labels."
            )
    return Finding(
        f"{opening} {course}.{verdict}{_weak_tagger(results, tagger)}",
        f"{tagger}_similarity",
        curve[judged],
        control=untrained,
        sample=_probes(results).words or nan,
        clear=gain.clear,
        step=gain.step,
    )


def _weak_tagger(results: Tables, tagger: str) -> str:
    scores = _probes(results).taggers.get(tagger, TaggerScores())
    accuracy = scores.accuracy
    for baseline, guess in (
        (scores.majority_baseline, "always guessing the commonest label"),
        (scores.per_word_baseline, "giving each word its commonest label"),
    ):
        if accuracy is not None and baseline is not None and accuracy <= baseline:
            against = f"{percent(accuracy)} against {percent(baseline)}"
            return f" That tagger is no better than {guess} ({against})."
    return ""


def _order(results: Tables) -> Finding | None:
    """Read-outs give it if they can, since they are the more direct measure."""
    both = ("pos", "topic")
    pos, topic = alike = [similarity_gain(results, group).step for group in both]
    readouts = [readout_gain(results, group) for group in both]
    if all(len(each.curve) > 1 and 0 in each.curve for each in readouts):
        pos, topic = (each.step for each in readouts)
        courses = (
            f"from {percent(each.curve.iloc[0])} to {percent(each.curve.iloc[-1])} right for "
            f"{tagger_name(group)}{beside_control(results, group)}"
            for group, each in zip(both, readouts, strict=True)
        )
        sentence = "{}: a linear read-out of the top layer goes {}, and {}."
        sentence = sentence.format(_learned(pos, topic), *courses) + _agreement([pos, topic], alike)
    elif any(len(results.top_curve(FIXED_RANK, tagger)) < 2 for tagger in both):
        return None
    elif pos and topic:
        order = "POS comes first" if pos < topic else "Topic comes first"
        sentence = (
            f"{'POS and topic are not told apart in time' if pos == topic else order} in this run: "
            "the top layer's similarity to the taggers has made 90% of its gain by step "
            f"{count(pos)} for POS, and by step {count(topic)} for topic."
        )
    else:
        flat = listed(tagger_name(t) for t, step in zip(both, alike, strict=True) if not step)
        sentence = (
            "This run cannot say whether POS or topic is learned first: similarity to "
            f"{flat} shows no clear gain over its controls."
        )
        return Finding(sentence, "steps_from_pos_to_topic")
    first, lag = min(filter(None, (pos, topic)), default=None), (topic or nan) - (pos or nan)
    return Finding(sentence, "steps_from_pos_to_topic", lag, clear=bool(first), step=first)


def _learned(pos: int | None, topic: int | None) -> str:
    if pos and topic:
        return f"POS is learned by step {count(pos)}, and topic by step {count(topic)}"
    if pos or topic:
        first, other = ("POS", "topic") if pos else ("Topic", "POS")
        return f"{first} is learned by step {count(pos or topic)}, and {other} is not learned yet"
    return "Neither POS nor topic is learned yet"


def _agreement(read_out: list[int | None], alike: list[int | None]) -> str:
    """The two measures agree if they date the same labels, and in the same order."""
    ranks = [pd.Series(steps, dtype=float).rank() for steps in (read_out, alike)]
    if ranks[0].equals(ranks[1]):
        return f" Similarity to the taggers agrees{', but for the steps' * (read_out != alike)}."
    pos, topic = (f"by step {count(step)}" if step else "at no step" for step in alike)
    return (
        " Similarity to the taggers is a less direct measure, and differs: it has "
        f"a clear gain over its controls {pos} for POS, and {topic} for topic."
    )


def _collapse(results: Tables) -> Finding | None:
    layer = results.top_layer("svcca")
    raw, directions = results.curve("svcca", layer, "pos"), results.curve(DIRECTIONS, layer)
    if raw.empty or directions.empty or directions.min() >= directions.iloc[-1] / 2:
        return None
    step = peak_step(-directions)
    if not (raw - raw.iloc[0]).get(step, 0) > LEAST_GAIN:
        return None
    untrained = results.curve("svcca", layer, "pos", "untrained").get(step)
    sentence = (
        f"At step {count(step)} SVCCA keeps only {count(directions.min())} of the top layer's "
        f"directions, against {count(directions.iloc[-1])} at the end. Its raised score for the "
        f"POS tagger there ({number(raw[step])}; untrained tagger {number(untrained)}) is no "
        "evidence of learning POS."
    )
    kept = directions.min()
    return Finding(sentence, "fewest_directions", kept, control=directions.iloc[-1], step=step)


def courses(results: Tables) -> Iterator[Course]:
    for group in results.metric_groups(FIXED_RANK):
        control = "untrained tagger", last_value(results.top_curve(FIXED_RANK, group, "untrained"))
        curve, gain = results.top_curve(FIXED_RANK, group), similarity_gain(results, group)
        yield Course(f"{tagger_name(group)} similarity", curve, gain.step, control=control)


def methods(results: Tables) -> Iterator[str]:
    if taggers := results.metric_groups("svcca"):
        about, probes = _probes(results), results.config.get("probes") or {}
        rank, length, warmup = map(probes.get, ("rank", "passage_words", "warmup"))
        yield (
            f"On {count(about.words)} held-out words, we compared each layer "
            f"with LSTM taggers for {listed(map(tagger_name, taggers))} (Saphra & Lopez, 2018) by "
            "SVCCA (Raghu et al., 2017), PWCCA (Morcos et al., 2018), linear CKA "
            f"(Kornblith et al., 2019) and CCA over {rank or 'a fixed number of'} directions, with "
            "untrained taggers and misaligned passages as controls."
        )
        if length and warmup:
            yield f"Probe passages had up to {length} words, the first {warmup} being a warm-up."
        if about.pos_source:
            yield f"POS labels came from {about.pos_source}."


def _svcca(results: Tables) -> pd.DataFrame:
    return by_step(results, "svcca").query("control == ''")


def _scaled(results: Tables) -> pd.DataFrame:
    rows = _svcca(results).query(f"layer != {EMBEDDING}").sort_values("layer", kind="stable")
    peaks = rows.groupby(["layer", "group"])["value"].transform("max")
    return rows.assign(scaled=rows["value"] / peaks)


def _directions(results: Tables) -> pd.DataFrame:
    return by_step(results, DIRECTIONS)


def _by_depth(results: Tables) -> pd.DataFrame:
    return by_depth(results, *SIMILARITIES)


def _by_tagger(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, ["metric", "group"], columns=min(4, rows["group"].nunique()))
    for ax, (metric, tagger), part in panels:
        draw_layers(ax, part, labels, capitalised(SIMILARITIES[metric]))
        name_controls(ax, part)
        ax.set_title(capitalised(f"{tagger_name(tagger)} tagger"))
    return look.with_legend(figure)


def _draw_taggers(ax: Axes, rows: pd.DataFrame, taggers: pd.Series, x: str, y: str) -> None:
    shades = {tagger: look.colour(n + 2) for n, tagger in enumerate(taggers.unique())}
    draw_curves(ax, rows, "group", shades.__getitem__, lambda t: f"{tagger_name(t)} tagger", x, y)


@plot(
    _by_depth,
    "Similarity by depth",
    "The embedding and every layer, at the last probe. Misaligned passages give chance, and an "
    "untrained tagger shows what word identity alone gives. A few large units can decide SVCCA and "
    "CKA, so trust a pattern more if all the measures show it.",
)
def similarity_by_depth(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, "metric", size=(2.6, 1.6))
    for ax, metric, part in panels:
        _draw_taggers(ax, part, rows["group"], "layer", "value")
        ax.set_ylabel(capitalised(SIMILARITIES[metric]))
        look.from_zero(ax)
        layer_axis(ax)
    name_controls(figure.axes[-1], rows)
    return look.with_legend(figure)


@plot(
    _scaled,
    "SVCCA divided by its maximum",
    "As Saphra and Lopez plot it: the curve that reaches 1 first is the one that peaks first. "
    "Steps are linear here, to show the later part of training.",
    remark=which_layers,
)
def svcca_normalised(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, "layer", size=(2.3, 1.6))
    for ax, layer, part in panels:
        _draw_taggers(ax, part, rows["group"], "step", "scaled")
        ax.set(title=capitalised(layer_name(layer)), ylabel="SVCCA / its maximum")
        step_axis(ax, labels, linear=True)
    return look.with_legend(figure)


@plot(
    _directions,
    "Directions that SVCCA keeps",
    "When activations collapse to a few directions, SVCCA rises against any tagger.",
    remark=which_layers,
)
def svcca_directions(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, (ax,) = look.panels(size=(3.0, 1.6))
    draw_layers(ax, rows, labels, "Principal directions kept")
    return look.with_legend(figure)


def _with_controls(name: str, metrics: list[str], title: str, reading: str) -> Plot[Tables]:
    def table(results: Tables) -> pd.DataFrame:
        return by_step(results, *metrics).query(f"layer != {EMBEDDING}")

    return Plot(name, title, reading, table, _by_tagger, remark=which_layers)


PLOTS = [
    similarity_by_depth,
    _with_controls(
        "fixed_rank_cca",
        [FIXED_RANK],
        "Fixed-rank CCA against its controls",
        "Similarity over the same number of directions at every step. Misaligned passages give "
        "chance. An untrained tagger shows what word identity alone gives: a rise that it shares "
        "need not be about the labels.",
    ),
    Plot(
        "svcca",
        "SVCCA",
        "The mean canonical correlation between a layer and each tagger's hidden state. It depends "
        "on how many directions are kept, so read it with its controls below.",
        _svcca,
        _by_tagger,
        remark=which_layers,
    ),
    svcca_normalised,
    _with_controls(
        "svcca_controls",
        ["svcca"],
        "SVCCA against its controls",
        "A jump that the untrained control shares comes from the layer's activations, not from the "
        "labels.",
    ),
    svcca_directions,
    _with_controls(
        "pwcca_and_cka",
        ["pwcca", "cka"],
        "PWCCA and CKA",
        "Two more measures of the same states. Both give most weight to the directions of most "
        "variance; trust a pattern more if all the measures show it.",
    ),
]
SECTIONS = [
    Section(
        "Similarity to the taggers",
        PLOTS,
        findings,
        [tagger_table],
        question="Do the layers come to resemble the taggers?",
        methods=methods,
        references=[
            "Kornblith, Norouzi, Lee and Hinton (2019). Similarity of Neural Network "
            "Representations Revisited. arXiv:1905.00414.",
            "Morcos, Raghu and Bengio (2018). Insights on Representational Similarity in Neural "
            "Networks with Canonical Correlation. arXiv:1806.05759.",
            "Raghu, Gilmer, Yosinski and Sohl-Dickstein (2017). SVCCA: Singular Vector Canonical "
            "Correlation Analysis for Deep Learning Dynamics and Interpretability. "
            "arXiv:1706.05806.",
            "Saphra and Lopez (2018). Language Models Learn POS First.",
        ],
        courses=courses,
        absent="Similarity to taggers was not measured.",
        kinds=("training", "analysis"),
    ),
    *two_models.SECTIONS,
]


def _compared(comparison: Comparison) -> pd.DataFrame | None:
    probed = comparison.probed()
    panels = [
        top_panel(f"{tagger_name(t)} tagger", capitalised(SIMILARITIES[m]), m, t, "untrained")
        for m in (FIXED_RANK, "svcca")
        for t in dict.fromkeys(tagger for run in runs_of(probed) for tagger in run.metric_groups(m))
    ]
    return overlay_rows(probed, panels)


_HEADLINES = {
    f"last fixed-rank CCA, {name}": (pools.last_value(FIXED_RANK, tagger, control), number)
    for tagger in ("pos", "topic")
    for control in ("", "untrained")
    for name in [tagger_name(tagger) + (control and ", untrained control")]
}
_COMPARED = overlay_plot("compared_similarity", "The top layer against each tagger", _compared)
COMPARED = [Compared(TRAINING, [_COMPARED], headlines=_HEADLINES)]

_CURVES = {
    capitalised(f"{name}, {tagger_name(tagger)}"): f"similarity/{metric}/{tagger}{ANY_LAYER}"
    for metric, name in SIMILARITIES.items()
    for tagger in ("pos", "next_pos", "topic")
}
LOGGED = Logged(
    tables.TABLES, curves={"Similarity to the taggers": _CURVES}, panels=["figures/fixed_rank_cca"]
)
