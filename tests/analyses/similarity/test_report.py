import numpy as np
import pandas as pd
import pytest
from pytest import approx

from lm_dynamics.analyses.similarity.report import PLOTS
from lm_dynamics.core.sections import LEARNED_WHEN, Lead
from tests.analyses.similarity.curves import EARLY, FALLING, FLAT, LATE, STEPS, readout, similarity
from tests.conftest import contents, drawn, findings

ORDER = "steps_from_pos_to_topic"
PLOT = {plot.name: plot for plot in PLOTS}


@pytest.mark.parametrize(("pos", "topic", "lag"), [(EARLY, LATE, 990), (LATE, EARLY, -990)])
def test_the_order_of_pos_and_topic_follows_the_curves(made_up, pos, topic, lag):
    order = findings(made_up(similarity("pos", pos) | similarity("topic", topic)))[ORDER]
    assert (order.value, order.step, order.clear) == (lag, 10, True)
    assert (order.question, order.lead) == (LEARNED_WHEN, Lead.USUAL)
    assert order.sentence.startswith("POS" if lag > 0 else "Topic") and "1,000" in order.sentence


@pytest.mark.parametrize(
    "topic",
    [
        similarity("topic", FLAT),
        similarity("topic", LATE, chance=0.2),
        similarity("topic", LATE, untrained=(0, 0, 0.05, 0.1)),
        similarity("topic", LATE, untrained=(0.3,) * 4),
    ],
)
def test_no_order_is_claimed_for_a_curve_that_is_flat_or_like_a_control(made_up, topic):
    said = findings(made_up(similarity("pos", EARLY) | topic), "similarity")
    assert [name for name, finding in said.items() if finding.clear] == ["pos_similarity"]
    assert np.isnan(said[ORDER].value)


@pytest.mark.parametrize(
    ("topic", "like", "lag", "agrees"),
    [
        (readout("topic", FALLING), similarity("topic", FLAT), np.nan, True),
        (readout("topic", FALLING), similarity("topic", LATE), np.nan, False),
        (readout("topic", FALLING), similarity("topic", LATE, (0.3,) * 4), np.nan, True),
        (readout("topic", LATE, 0.05), similarity("topic", FLAT), np.nan, True),
        (readout("topic", LATE), similarity("topic", LATE), 990, True),
        (readout("topic", LATE), similarity("topic", EARLY), 990, False),
    ],
)
def test_one_finding_gives_the_order_from_read_outs_and_says_if_similarity_agrees(
    made_up, topic, like, lag, agrees
):
    tables = made_up(readout("pos", EARLY) | similarity("pos", EARLY) | topic | like)
    (order,) = (each for each in contents(tables).findings if each.measure == ORDER)
    assert (order.value, order.step) == approx((lag, 10), nan_ok=True)
    assert "20% to 40%" in order.sentence and ("agrees" in order.sentence) == agrees


def test_topic_alone_is_learned_if_permuted_tags_gain_as_much_as_pos(made_up):
    order = findings(made_up(readout("pos", EARLY, permuted=EARLY) | readout("topic", LATE)))[ORDER]
    assert order.step == 1000 and order.sentence.startswith("Topic")


def test_a_rise_that_stays_under_the_untrained_tagger_is_told_apart_from_none(made_up):
    rising, flat = (
        findings(made_up(similarity("topic", curve, (0.3,) * 4)))["topic_similarity"]
        for curve in (LATE, FLAT)
    )
    assert (rising.value, rising.control, rising.clear) == (0.2, 0.3, False)
    assert "rises" in rising.sentence and "rises" not in flat.sentence


def test_a_gain_that_is_lost_again_has_the_numbers_of_its_peak(made_up):
    curves = similarity("pos", (0.2, 0.6, 0.3, 0.25), (0.3,) * 4)
    finding = findings(made_up(curves))["pos_similarity"]
    assert (finding.clear, finding.value, finding.control) == (True, 0.6, 0.3)
    assert "0.60 against 0.30" in finding.sentence


def likeness(values, chance=0.05):
    rows = pd.DataFrame({"step": STEPS, "value": values, "control": ""})
    rows = pd.concat([rows, rows.assign(value=chance, control="misaligned")])
    return rows.assign(layer=0, other_layer=0, metric="fixed_rank_cca")


@pytest.mark.parametrize(
    ("values", "measure", "step"),
    [
        ((0.3, 0.5, 0.95, 1), "settled_layers", 100),
        ((1, 1, 1, 1), "unchanged_layers", None),
        ((0.3, 0.31, 0.3, 1), "unsettled_layers", None),
    ],
)
def test_layers_settle_only_if_they_change_and_do_so_before_the_last_step(values, measure, step):
    tables = {
        "self_similarity.csv": likeness(values),
        "summary.json": {"kind": "analysis", "widths": [8]},
    }
    (finding,) = findings(tables, "similarity").values()
    assert (finding.measure, finding.value, finding.step) == (measure, 1, step)


@pytest.mark.parametrize(("chance", "is_alike"), [(0.05, True), (0.3, False)])
def test_two_models_are_alike_only_above_chance(chance, is_alike):
    rows = likeness([0.9, 0.9, 0.9, 0.3], chance)
    said = findings({"similarity.csv": rows, "summary.json": {"kind": "analysis"}}, "similarity")
    (finding,) = said.values()
    assert (finding.value, finding.control, finding.lead) == (0.3, chance, Lead.NEEDED)
    assert ("most like" in finding.sentence) == is_alike


def test_an_svcca_peak_that_comes_with_a_collapse_is_flagged(made_up):
    curves = {("svcca", 1, "pos"): {0: 0.2, 19: 0.48, 500: 0.3}}
    few, many = (
        findings(made_up(curves | {("svcca_directions", 1): {0: 100, 19: kept, 500: 110}})).get(
            "fewest_directions"
        )
        for kept in (3, 90)
    )
    assert (few.value, few.control, few.step, many) == (3, 110, 19, None)


@pytest.mark.parametrize(("accuracy", "is_weak"), [(0.3, True), (0.9, False)])
def test_a_tagger_no_better_than_its_baseline_is_flagged(made_up, accuracy, is_weak):
    scores = {"accuracy": accuracy, "majority_baseline": 0.1, "per_word_baseline": 0.4}
    tables = made_up(similarity("ner", EARLY), probes={"taggers": {"ner": scores}})
    assert ("30% against 40%" in findings(tables)["ner_similarity"].sentence) == is_weak


def test_a_curve_is_the_tables_values_and_its_scaled_form_peaks_at_one(training):
    chosen = "metric == 'svcca' and group == 'pos' and layer == 1 and control == ''"
    values = training["metrics.csv"].query(chosen)["value"]
    figure, _ = drawn(training, PLOT["svcca"])
    line = next(line for line in figure.axes[0].lines if line.get_label() == "layer 1")
    assert line.get_xydata().T.tolist() == [[0, 5, 30], values.tolist()]
    _, rows = drawn(training, PLOT["svcca_normalised"])
    assert rows.query(chosen)["scaled"].tolist() == approx((values / values.max()).tolist())


def test_one_snapshot_of_a_deep_model_is_drawn_by_depth_alone(made_up):
    curves = {("fixed_rank_cca", layer, "pos"): {0: layer / 10} for layer in range(6)}
    tables = made_up(curves, kind="analysis", widths=[4] * 6)
    ((plot, rows, _),) = contents(tables).figures()
    assert plot.name == "similarity_by_depth" and rows["layer"].tolist() == list(range(6))
