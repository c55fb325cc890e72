import re

import pandas as pd
import pytest

from lm_dynamics.report.findings import findings

RHO = "gradient_frequency_correlation"
STEPS = (0, 10, 100, 1000)


def said(tables):
    return " ".join(findings(tables))


def similarity(tagger, values, untrained=(0.3,) * 4, chance=0.05):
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
    assert "need not be about the labels" not in text
    assert "Topic comes first" in said(
        made_up(similarity("pos", LATE) | similarity("topic", EARLY))
    )


@pytest.mark.parametrize(
    "topic", [similarity("topic", (0.2,) * 4), similarity("topic", LATE, chance=0.2)]
)
def test_no_order_is_claimed_for_a_curve_that_is_flat_or_at_chance(made_up, topic):
    text = said(made_up(similarity("pos", EARLY) | topic))
    assert "cannot say" in text
    assert "comes first" not in text


def test_a_rise_that_the_untrained_control_shares_is_flagged(made_up):
    text = said(made_up(similarity("pos", EARLY, untrained=EARLY) | similarity("topic", LATE)))
    assert "For POS the untrained control gains" in text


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


def test_an_analysis_opens_with_shares_that_a_count_of_its_units_gives(study):
    units = study["units.csv"].query("layer == 1 and speed != ''")
    short = (units["timescale"] < 3).mean()
    assert f"In layer 1, {short:.0%} of units have a timescale under 3 words" in findings(study)[0]
    assert "An untrained model" in findings(study)[0]
    assert "5 controllers (2, 5, 11, 17 and 23)" in findings(study)[1]


def test_an_ablation_with_few_matched_groups_is_inconclusive(study):
    sentences = [sentence for sentence in findings(study) if sentence.startswith("Silencing")]
    assert len(sentences) == len(study["ablation.csv"]) > 0
    assert all(sentence.endswith("inconclusive.") for sentence in sentences)


def test_a_series_speaks_of_training_probes_and_the_other_model(series):
    text = said(series)
    for phrase in ("no controllers", "long unit", "POS tagger", "the other's", "final selves"):
        assert phrase in text


def test_no_missing_table_or_value_breaks_a_sentence(training, study, series):
    for tables in (training, study, series):
        for name, table in tables.items():
            variants = [{key: value for key, value in tables.items() if key != name}]
            if isinstance(table, pd.DataFrame) and name != "metrics.csv":
                variants.append(tables | {name: table.iloc[:0]})
            if tables is series and name in study:
                continue
            for variant in variants:
                assert not re.search(r"\b(nan|None|inf)\b|–", said(variant)), name
