import re

import numpy as np
import pandas as pd
import pytest

from lm_dynamics.analyses.ablation import report as ablation
from lm_dynamics.analyses.over_training.tables import OVER_TRAINING_LAYERS
from lm_dynamics.analyses.similarity import two_models
from lm_dynamics.analyses.timescales import report as timescales
from lm_dynamics.api.results import Results
from lm_dynamics.report.answers import answers
from lm_dynamics.report.writing import findings

RHO = "gradient_frequency_correlation"
STEPS = (0, 10, 100, 1000)


def said(tables):
    return " ".join(findings(tables))


def similarity(tagger, values, untrained=(0.15,) * 4, chance=0.05):
    curves = {"": values, "untrained": untrained, "misaligned": (chance,) * 4}
    return {
        ("fixed_rank_cca", 1, tagger, control): dict(zip(STEPS, curve, strict=True))
        for control, curve in curves.items()
    }


EARLY, LATE = (0.2, 0.45, 0.45, 0.4), (0.1, 0.1, 0.15, 0.2)


@pytest.mark.parametrize(
    ("rho", "types", "verdict"),
    [(0.3, 1000, "rises with"), (-0.3, 1000, "falls with"), (0.3, 20, "no clear correlation")],
)
def test_a_correlation_is_claimed_only_if_its_interval_leaves_out_zero(
    made_up, rho, types, verdict
):
    curves = {(RHO, 1, "all"): {9: rho}, (f"{RHO}_types", 1, "all"): {9: types}}
    text = said(made_up(curves | {(RHO, 1, "all", "decoder_row"): {9: 0.25}}))
    assert verdict in text
    assert "rows alone give +0.25" in text


def test_the_order_of_pos_and_topic_follows_the_curves(made_up):
    text = said(made_up(similarity("pos", EARLY) | similarity("topic", LATE)))
    assert "POS comes first" in text
    assert "by step 10 for POS, and by step 1,000 for topic" in text
    assert "Topic comes first" in said(
        made_up(similarity("pos", LATE) | similarity("topic", EARLY))
    )


@pytest.mark.parametrize(
    "topic",
    [
        similarity("topic", (0.2,) * 4),
        similarity("topic", LATE, chance=0.2),
        similarity("topic", LATE, untrained=(0, 0, 0.05, 0.1)),
    ],
)
def test_no_order_is_claimed_for_a_curve_that_is_flat_or_like_a_control(made_up, topic):
    text = said(made_up(similarity("pos", EARLY) | topic))
    assert "cannot say" in text and text.count("no clear gain from training") == 1
    assert "comes first" not in text


def readout(group, values, error=0.01, permuted=(0.1,) * 4):
    curves = {("readout_accuracy", 1, group, ""): values}
    curves["readout_accuracy", 1, group, "majority"] = (0.11,) * 4
    curves["readout_accuracy", 1, group, "permuted"] = permuted
    curves["readout_standard_error", 1, group, ""] = (error,) * 4
    return {key: dict(zip(STEPS, curve, strict=True)) for key, curve in curves.items()}


FALLING, FLAT = (0.19, 0.2, 0.15, 0.13), (0.2,) * 4


@pytest.mark.parametrize(
    ("topic", "error", "like", "opening", "ending"),
    [
        (FALLING, 0.01, FLAT, "and topic is not learned yet", "agrees."),
        (
            FALLING,
            0.01,
            LATE,
            "and topic is not learned yet",
            "for POS, and by step 1,000 for topic.",
        ),
        (LATE, 0.05, FLAT, "and topic is not learned yet", "agrees."),
        (LATE, 0.01, LATE, "and topic by step 1,000", "agrees."),
        (LATE, 0.01, EARLY, "and topic by step 1,000", "for POS, and by step 10 for topic."),
    ],
)
def test_one_sentence_gives_the_order_from_read_outs_and_similarity(
    made_up, topic, error, like, opening, ending
):
    curves = readout("pos", EARLY) | readout("topic", topic, error)
    found = findings(made_up(curves | similarity("pos", EARLY) | similarity("topic", like)))
    assert found[1].startswith(f"POS is learned by step 10, {opening}")
    assert "from 20% to 40% right for POS" in found[1] and found[1].endswith(ending)
    assert not re.search("comes first|cannot say", " ".join(found))


def test_a_read_out_is_not_called_learned_without_step_0_or_if_permuted_labels_gain_as_much(
    made_up,
):
    curves = readout("pos", EARLY, permuted=EARLY) | readout("topic", LATE)
    assert "Topic is learned by step 1,000, and POS is not learned" in said(made_up(curves))
    later = {key: {s: v for s, v in curve.items() if s} for key, curve in curves.items()}
    assert "40% of POS labels right" in said(made_up(later)) and "learned" not in said(
        made_up(later)
    )


def test_similarity_that_stays_under_the_untrained_tagger_is_not_called_a_gain(made_up):
    curves = similarity("pos", EARLY) | similarity("topic", LATE, untrained=(0.3,) * 4)
    text = said(made_up(curves | readout("pos", EARLY) | readout("topic", FALLING)))
    assert "Similarity to the taggers agrees" in text and "does not pass the untrained" in text
    assert re.search(r"no clear gain[^.]* topic similarity", text)


def correlations(rho, rows):
    curves = {(RHO, 1, group): dict(enumerate(rho)) for group in ("all", "open")}
    curves |= {
        (f"{RHO}_types", *key[1:]): dict.fromkeys(curve, 1000) for key, curve in curves.items()
    }
    curves |= {(RHO, 1, "all", "decoder_row"): dict(enumerate(rows))}
    return curves | {("train_loss",): {0: 9, 1: 5}}


def test_the_highest_of_many_chance_correlations_is_no_finding(made_up):
    for noise in np.random.default_rng(0).normal(0, 1000**-0.5, (10, 20)):
        text = said(made_up(correlations(noise, 0 * noise)))
        assert not re.search("rises with|falls with|highest at|correlation by step", text)


@pytest.mark.parametrize(
    ("rho", "rows", "is_correlated", "is_clear"),
    [
        ((0, 0.4), (0, 0), True, True),
        ((0, 0.4), (0, 0.4), True, False),
        ((0.4, 0.4), (0, 0), False, False),
    ],
)
def test_a_correlation_must_beat_step_0_and_the_decoders_rows(
    made_up, rho, rows, is_correlated, is_clear
):
    text = said(made_up(correlations(rho, rows)))
    assert ("rises with" in text) == is_correlated
    assert ("may explain it" in text) == (is_correlated and not is_clear)
    assert ("frequency correlation by step 1" in text) == is_clear


def test_an_early_peak_that_passes_does_not_date_a_read_out(made_up):
    curves = readout("pos", (0.2, 0.6, 0.3, 0.6)) | readout("topic", FLAT)
    assert "POS is learned by step 1,000" in said(made_up(curves))


def likeness(values, chance=0.05):
    rows = pd.DataFrame({"step": STEPS, "value": values, "control": ""})
    rows = pd.concat([rows, rows.assign(value=chance, control="misaligned")])
    return rows.assign(layer=0, other_layer=0, metric="fixed_rank_cca")


@pytest.mark.parametrize(
    ("values", "phrase"),
    [
        ((0.3, 0.5, 0.95, 1), "final selves by step 100"),
        ((1, 1, 1, 1), "already their final selves"),
        ((0.3, 0.31, 0.3, 1), "had not come 90%"),
    ],
)
def test_layers_settle_only_if_they_change_and_do_so_before_the_last_step(values, phrase):
    (sentence,) = two_models.SETTLING.findings(Results({"self_similarity.csv": likeness(values)}))
    assert phrase in sentence


@pytest.mark.parametrize(("chance", "is_alike"), [(0.05, True), (0.3, False)])
def test_two_models_are_alike_only_above_chance(chance, is_alike):
    results = Results({"similarity.csv": likeness([0.3] * 4, chance)})
    assert ("is most like" in two_models.SECTION.findings(results)[0]) == is_alike


def test_an_svcca_peak_that_comes_with_a_collapse_is_flagged(made_up):
    curves = {("svcca", 1, "pos"): {0: 0.2, 19: 0.48, 500: 0.3}}
    for kept, flagged in ((3, True), (90, False)):
        directions = {("svcca_directions", 1): {0: 100, 19: kept, 500: 110}}
        assert ("no evidence of learning POS" in said(made_up(curves | directions))) == flagged


def test_a_tagger_no_better_than_its_baseline_is_flagged(made_up):
    for accuracy, flagged in ((0.3, True), (0.9, False)):
        scores = {"accuracy": accuracy, "majority_baseline": 0.1, "per_word_baseline": 0.4}
        tables = made_up(similarity("ner", EARLY), probes={"taggers": {"ner": scores}})
        assert "the ner tagger" in said(tables)
        assert ("no better than" in said(tables)) == flagged


def test_a_training_run_opens_with_its_perplexity(training):
    summary = training["summary.json"]
    assert f"30 steps ({summary['tokens']:,} tokens)" in findings(training)[0]
    assert f"{summary['test_perplexity']:.3g} on the test split" in findings(training)[0]


def test_an_analysis_opens_with_shares_that_a_count_of_its_units_gives(mapped):
    units = mapped["units.csv"].query("layer == 1 and speed != ''")
    short = (units["timescale"] < 3).mean()
    opening = [sentence for answer in answers(Results(mapped)) for sentence in answer.sentences]
    (shares,) = (sentence for sentence in opening if sentence.startswith("In layer 1,"))
    assert f"In layer 1, {short:.0%} of units have a timescale under 3 words" in shares
    assert "An untrained model" in shares
    headlines = " ".join(findings(mapped)[:6])
    assert "5 controllers (2, 5, 11, 17 and 23)" in headlines
    assert f"The slowest unit of layer 1, unit {units.set_index('slow_rank').unit[1]}," in headlines


def ablated(table):
    return ablation.findings(Results({"ablation.csv": table}))


def test_an_ablation_with_few_groups_is_inconclusive(mapped):
    table = mapped["ablation.csv"].assign(rank=[4, 3, 2, 1], matched_verdict="inconclusive")
    unranked = table.assign(fixed_rank=None, verdict="inconclusive", is_matched=True)
    for sentence, others in zip(ablated(unranked), ["None", 1, 2, 3], strict=True):
        assert f" {others} of 4 groups with weights as large did as much harm, but a" in sentence
    few = table.assign(fixed_groups=9, fixed_rank=1, verdict="inconclusive")
    assert "None of 9 groups of that size did as much harm, but a verdict" in ablated(few)[0]


HURTS, NO_MORE = "hurts more than {} groups", "no more than {} groups"


@pytest.mark.parametrize(
    ("random", "matched", "first", "second"),
    [
        (HURTS, HURTS, "stands out: none of 99", "weights does not explain it: 2 of 99"),
        (HURTS, NO_MORE, "stands out: none of 99", "weights may explain it: 2 of 99"),
        (HURTS, "inconclusive", "stands out: none of 99", "cannot be told apart from weight size"),
        (NO_MORE, HURTS, "within the range", "weights, though, the harm is unusual: 2 of 99"),
        (NO_MORE, NO_MORE, "within the range", None),
        (NO_MORE, "inconclusive", "within the range", None),
    ],
)
def test_an_ablation_answers_both_questions(mapped, random, matched, first, second):
    table = mapped["ablation.csv"].assign(
        fixed_rank=1, verdict=random.format("random"), is_matched=matched != "inconclusive"
    )
    sentence = ablated(
        table.assign(matched_groups=99, rank=3, matched_verdict=matched.format("matched"))
    )[0]
    assert first in sentence and (second in sentence if second else "weight" not in sentence)


def test_the_headlines_cover_both_taggers_and_make_room_for_a_users_probe(made_up):
    curves = similarity("pos", EARLY) | similarity("next_pos", EARLY) | similarity("topic", LATE)
    curves |= {(RHO, 1, group): {0: 0.0, 9: 0.3} for group in ("all", "open")}
    curves |= {("gradient_concentration", 1, "all"): {0: 0.1, 9: 0.2}, ("rate_cut",): {5: 1.0}}
    expected = ["trained for", "for POS, and by step 1,000 for topic", "word's frequency"]
    for own, fourth in (({}, "in this order"), ({("sparsity",): {9: 0.5}}, "sparsity is 0.5")):
        headlines = findings(made_up(curves | own))[:6]
        assert all(p in s for p, s in zip([*expected, fourth], headlines, strict=False)), headlines
        assert "open-class" in " ".join(headlines)


def test_the_word_read_is_reported_beside_the_word_predicted(made_up):
    curves = {(RHO, 1, "all"): {9: 0.3}, (f"input_{RHO}", 1, "all"): {9: -0.1}}
    assert "For the word read it ends at −0.10." in findings(made_up(curves))[1]


def test_a_perplexity_is_tied_to_the_weights_that_gave_it(made_up):
    curves = {("valid_perplexity",): {10: 90.0}}
    scores = {"steps": 25, "valid_perplexity": 90.0, "test_perplexity": 80.0}
    scores["best"] = {"step": 5, "valid_perplexity": 70.0, "test_perplexity": 60.0}
    stopped = said(made_up(curves, status="interrupted", **scores))
    assert stopped.endswith("Its last validation perplexity was 90, at step 10.")
    finished = said(made_up(curves, status="finished", **scores))
    assert finished.endswith("best.ckpt, from step 5, has 70 and 60.")


@pytest.mark.parametrize(
    ("null", "gain", "is_claimed"),
    [((0.6, 0.2), 1, False), ((0.2, 0.6), 1, True), ((0.2, 0.6), 0, False)],
)
def test_an_order_of_layers_is_claimed_only_beyond_an_untrained_models(
    mapped, null, gain, is_claimed
):
    layers = mapped["layers.csv"].query("condition in ('conjunction', 'untrained')")
    r = pd.Series([0.7, 0.4, *null], layers.index)
    layers = layers.assign(onset_r=r, onset_r_low=r - 0.01, onset_r_high=r + 0.01)
    summary = mapped["summary.json"] | {"order_gain": gain}
    results = Results(mapped | {"layers.csv": layers, "summary.json": summary})
    assert timescales.findings(results)[1].startswith("Higher layers depend more") == is_claimed


def test_an_ablations_means_are_of_the_tokens_that_gave_its_rank(mapped):
    means = {
        "delta_p": -0.01,
        "random_delta_p": -0.02,
        "subset_delta_p": -0.04,
        "fixed_delta_p": -0.03,
    }
    for sentence in ablated(mapped["ablation.csv"].assign(**means)):
        assert re.findall(r"−\d", sentence) == ["−4", "−3"]


def test_one_checkpoint_is_not_called_unsettled():
    def tables(steps, r):
        settled = {"steps": steps, "settled": [{"layer": 0, "area": steps[-1]}]}
        return {
            "summary.json": {"kind": "analysis", "over_training": settled},
            "over_training_layers.csv": pd.DataFrame(
                {"step": steps, "layer": 0, "final_r_area": r}
            ).reindex(columns=OVER_TRAINING_LAYERS.names),
        }

    assert said(tables([9], [1.0])) == ""
    assert "step 5 it still correlates with the final one at only r = +0.70" in said(
        tables([0, 5, 9], [0.1, 0.7, 1.0])
    )


def test_a_series_speaks_of_training_probes_and_the_other_model(series):
    text = said(series)
    for phrase in ("no controllers", "long unit", "POS tagger", "the other's", "final selves"):
        assert phrase in text


def test_no_missing_table_or_value_breaks_a_sentence(training, mapped, series):
    for tables in (training, mapped, series):
        for name, table in tables.items():
            variants = [{key: value for key, value in tables.items() if key != name}]
            if isinstance(table, pd.DataFrame) and name != "metrics.csv":
                variants.append(tables | {name: table.iloc[:0]})
            if tables is series and name in mapped:
                continue
            for variant in variants:
                text = said(variant)
                assert text and not re.search(r"\b(nan|None(?! of)|inf)\b|–", text), name
