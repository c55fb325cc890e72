"""The questions that a page answers first, each from the leading findings of some sections."""

import re
from dataclasses import replace

from lm_dynamics.report.comparison import Comparison
from lm_dynamics.report.page import Answer, Section, Subject
from lm_dynamics.report.topics import (
    ablation,
    claims,
    compared,
    concentration,
    conditions,
    connectivity,
    context,
    custom,
    depth,
    effects,
    features,
    learning,
    pairs,
    questions,
    readouts,
    side_by_side,
    slow_units,
    taggers,
    timeline,
    timescales,
    two_models,
)
from lm_dynamics.report.wording import figures, known
from lm_dynamics.store.outputs import CURVES, UNIT_EFFECTS
from lm_dynamics.store.results import Results

MOST = 5
_NEEDED, _USUAL, _SPARE = range(3)  # a positive result, or what the user asked for, is needed
_UNIT = re.compile(
    r"unit (?P<unit>\d+) of layer (?P<layer>\d+)|layer (?P<of>\d+), unit (?P<its>\d+)"
)


def _answer(question: str, subject: Subject, *sources: tuple[Section[Subject], int]) -> Answer:
    """From the first few findings of each section, with the first of their figures."""
    said = [(section, found) for section, n in sources if (found := section.findings(subject)[:n])]
    return Answer(
        question,
        [sentence for _, found in said for sentence in found],
        [plot.name for section, _ in said for plot in section.plots],
        [section.title for section, _ in said],
    )


def _showing(answer: Answer, *names: str) -> Answer:
    """The answer, with these figures preferred to its others."""
    return replace(answer, figures=[*names, *answer.figures])


def _chosen(*ranked: tuple[int, Answer]) -> list[Answer]:
    """Those of the best ranks that have something to say, in the order given."""
    filled = [(rank, answer) for rank, answer in ranked if answer.sentences]
    kept = sorted(range(len(filled)), key=lambda i: filled[i][0])[:MOST]
    return [filled[i][1] for i in sorted(kept)]


def answers(results: Results) -> list[Answer]:
    frequency = _answer(
        "Are frequent words' gradients more concentrated?", results, (concentration.SECTION, 1)
    )
    grammar = _answer("Does it prefer grammatical sentences?", results, (pairs.SECTION, 2))
    own = _answer("What did your probes find?", results, (custom.PROBES, 2))
    if results.kind != "analysis":
        frequency = _showing(frequency, "frequency_correlation_by_class")
        return _chosen(
            *(
                (_USUAL, each)
                for each in (_trained(results), _when(results), frequency, grammar, own)
            )
        )
    core = _answer("Do some units form a core?", results, (connectivity.SECTION, 2))
    return _chosen(
        (_USUAL, _when(results)),
        (_USUAL, _how_far(results)),
        (_NEEDED, _slow(results)),
        (_NEEDED, _function(results)),
        (_NEEDED if ablation.notable(results) else _USUAL, _harm(results)),
        (_SPARE if results.fact("pairs", "built_in") else _NEEDED, grammar),
        (_NEEDED, _answer("How alike are the two models?", results, (two_models.SECTION, 1))),
        (_USUAL, _showing(core, "core_graph", "connectivity_against_chance"))
        if results.fact("connectivity", "controllers")
        else (_SPARE, _showing(core, "connectivity_against_chance")),
        (_SPARE, _other_conditions(results)),
        (_SPARE, own),
        (_SPARE, frequency),
    )


def _trained(results: Results) -> Answer:
    answer = _answer("How well does it predict?", results, (learning.SECTION, 1))
    curve = results.curve("valid_perplexity")
    if len(curve) < 2 or not known(first := curve.iloc[0]):
        return answer
    start = f"At step {curve.index[0]:,}, its validation perplexity was {figures(first)}."
    return replace(answer, sentences=[*answer.sentences, start])


def _when(results: Results) -> Answer:
    if not timeline.SECTION.findings(results):
        return Answer("", [])
    order = readouts.SECTION if taggers.has_readout_order(results) else taggers.SECTION
    answer = _answer("What was learned when?", results, (order, 1), (timeline.SECTION, 1))
    return _showing(answer, "timeline")


def _how_far(results: Results) -> Answer:
    question = "How far back does the model look?"
    answer = _answer(question, results, (depth.SECTION, 1), (context.SECTION, 2))
    if answer.sentences or not (sentence := timescales.layer_order(results)):
        return answer
    return Answer(question, [sentence], ["layer_correlation"], [timescales.SECTION.title])


def _slow(results: Results) -> Answer:
    question = "Which units are slow?"
    if len(slow_units.SECTION.findings(results)) > 1:
        question = "Which units are slow, and since when?"
    answer = _answer(question, results, (slow_units.SECTION, 2), (timescales.SECTION, 1))
    units = [(unit["layer"], unit["unit"]) for unit in slow_units.slowest(results)]
    terms = slow_units.glossary(results) if CURVES in results else ""
    return replace(_showing(answer, "slowest_over_training"), units=units, terms=terms)


def _function(results: Results) -> Answer:
    """A unit that the pairs need is rare, so it comes first, with the step since which they do."""
    question, tracked = "What do units do?", (features.SECTION, 2)
    if results.rows(UNIT_EFFECTS, confirmed=True).empty:
        answer = _showing(
            _answer(question, results, tracked, (effects.SECTION, 1)), "features_over_training"
        )
    else:
        answer = _answer(question, results, (effects.SECTION, 2), tracked)
        first, *rest = answer.sentences
        since = [said for said in effects.SECTION.findings(results) if " from step " in said]
        answer = replace(answer, sentences=[first, *since[:1], *rest])
    named = _UNIT.finditer(" ".join(answer.sentences))
    units = [(int(m["layer"] or m["of"]), int(m["unit"] or m["its"])) for m in named]
    return replace(answer, units=list(dict.fromkeys(units)))


def _harm(results: Results) -> Answer:
    said = max(1, ablation.notable(results))
    question = "Does any group of units matter more than others?"
    answer = _answer(question, results, (ablation.SECTION, said))
    answer = replace(answer, sentences=[*answer.sentences, *ablation.the_rest(results, said)])
    return _showing(answer, "ablation_fixed", "ablation_matched")


def _other_conditions(results: Results) -> Answer:
    """The untrained model is a condition too, but it is the other answers' control."""
    is_asked = len(set(results.fact("conditions") or ()) - {"untrained"}) > 1
    question = "Do the timescales hold in other conditions?"
    return _answer(question, results, (conditions.SECTION, 2 * is_asked))


def comparison_answers(comparison: Comparison) -> list[Answer]:
    asked = {
        "How do the architectures differ in memory?": side_by_side.SECTION,
        "How well did each model learn?": compared.TRAINING,
        "How many of their units are slow?": compared.ANALYSES,
        "Do the papers' claims hold?": claims.SECTION,
        "What do slow units have to do with what is learned?": questions.SECTION,
        "What else differs between them?": compared.RUNS,
    }
    every = len(comparison.pools)  # a sentence for each, so that none is passed over
    return _chosen(*((_USUAL, _answer(q, comparison, (s, every))) for q, s in asked.items()))
