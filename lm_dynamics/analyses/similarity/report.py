"""What similarity to the taggers shows, and whether POS or topic is learned first."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf, nan

import pandas as pd

from lm_dynamics.analyses.readouts.claims import readout_gain
from lm_dynamics.analyses.readouts.tables import READOUT, tagger_name
from lm_dynamics.analyses.similarity import figures, two_models
from lm_dynamics.analyses.similarity.claims import similarity_gain, similarity_rise
from lm_dynamics.analyses.similarity.tables import CONTROLS, DIRECTIONS, FIXED_RANK
from lm_dynamics.core.findings import LEARNED_WHEN, Course, Finding, Lead
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Listing, Section
from lm_dynamics.pipeline.probes.summary import ProbeSummary, TaggerScores
from lm_dynamics.report.drawing import at_step
from lm_dynamics.report.gains import LEAST_GAIN, last_value, peak_step
from lm_dynamics.report.wording import count, known, listed, number, percent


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
    curves = {
        tagger: results.top_curve(FIXED_RANK, tagger)
        for tagger in results.metric_groups(FIXED_RANK)
    }
    taggers = [tagger for tagger, curve in curves.items() if len(curve)]
    taggers.sort(key=lambda tagger: tagger == "next_pos")  # it mostly repeats POS
    said = [_similarity(results, tagger) for tagger in taggers]
    if order := _order(results):
        said.insert(0, order)
    if order or any(len(curve) > 1 for curve in curves.values()):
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
    untrained, chance = (
        results.top_curve(FIXED_RANK, tagger, name).get(last, nan) for name in CONTROLS[:2]
    )
    if known(untrained, chance):
        course += (
            f", against {number(untrained)} for an untrained tagger and {number(chance)} by chance"
        )
    opening = f"The top layer's similarity to the {tagger_name(tagger)} tagger (fixed-rank CCA)"
    gain, verdict = similarity_gain(results, tagger), ""
    if len(curve) > 1 and not gain.clear:
        verdict = " That is no clear gain from training."
        if similarity_rise(results, tagger).clear:
            verdict = (
                " It rises more than those controls do, but does not pass the untrained tagger, "
                "so alone it is no evidence of learning the labels."
            )
    return Finding(
        f"{opening} {course}.{verdict}{_weak_tagger(results, tagger)}",
        f"{tagger}_similarity",
        curve[last],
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
    if all(len(curve := results.top_curve(READOUT, group)) > 1 and 0 in curve for group in both):
        return _order_by_readouts(results)
    if any(len(results.top_curve(FIXED_RANK, tagger)) < 2 for tagger in both):
        return None
    steps = {tagger: similarity_gain(results, tagger).step for tagger in both}
    pos, topic = steps.values()
    if pos is None or topic is None:
        flat = listed(tagger_name(tagger) for tagger, step in steps.items() if step is None)
        sentence = (
            "This run cannot say whether POS or topic is learned first: similarity to "
            f"{flat} shows no clear gain over its controls."
        )
        return Finding(sentence, "steps_from_pos_to_topic")
    order = "POS comes first" if pos < topic else "Topic comes first"
    sentence = (
        f"{'POS and topic are not told apart in time' if pos == topic else order} in this run: "
        "the top layer's similarity to the taggers has made 90% of its gain by step "
        f"{count(pos)} for POS, and by step {count(topic)} for topic."
    )
    return _ordered(sentence, pos, topic)


def _ordered(sentence: str, pos: int | None, topic: int | None) -> Finding:
    """It is dated to the first of the two that is learned."""
    step, lag = min(filter(None, (pos, topic)), default=None), (topic or nan) - (pos or nan)
    return Finding(sentence, "steps_from_pos_to_topic", lag, clear=bool(step), step=step)


def _order_by_readouts(results: Tables) -> Finding:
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
        return _ordered(f"{sentence} Similarity to the taggers agrees.", pos, topic)
    like = [f"by step {count(step)}" if step else "at no step" for step in (like_pos, like_topic)]
    sentence += (
        " Similarity to the taggers is a less direct measure, and differs: it has "
        f"a clear gain over its controls {like[0]} for POS, and {like[1]} for topic."
    )
    return _ordered(sentence, pos, topic)


def _first(pos: int | None, topic: int | None) -> int:
    """-1 if POS comes first, 1 if topic does, and 0 if neither."""
    first, second = pos or inf, topic or inf
    return (first > second) - (first < second)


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
        about, rank = _probes(results), (results.config.get("probes") or {}).get("rank")
        yield (
            f"On {count(about.words)} held-out words, we compared each layer "
            f"with LSTM taggers for {listed(map(tagger_name, taggers))} (Saphra & Lopez, 2018) by "
            "SVCCA (Raghu et al., 2017), PWCCA (Morcos et al., 2018), linear CKA "
            f"(Kornblith et al., 2019) and CCA over {rank or 'a fixed number of'} directions, with "
            "untrained taggers and misaligned passages as controls."
        )
        if about.pos_source:
            yield f"POS labels came from {about.pos_source}."


SECTIONS = [
    Section(
        "Similarity to the taggers",
        figures.PLOTS,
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
