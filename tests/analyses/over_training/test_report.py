"""The findings, figures and courses of a series of maps."""

import pandas as pd
import pytest

from lm_dynamics import Results
from lm_dynamics.analyses.over_training import report
from lm_dynamics.analyses.over_training.tables import OVER_TRAINING_LAYERS
from tests.conftest import drawn, findings
from tests.report.invented import SLOW, invented

STEPS = (0, 10, 100, 1000)


def test_each_slow_unit_has_the_step_from_which_it_stays_long():
    tables = invented(steps=STEPS, features=())
    history = tables["over_training.csv"]
    tables["units.csv"] = tables["units.csv"].query("layer == 0")  # which is not the studied one

    def check(expected):
        rings = drawn(tables, report.slowest_over_training)[1].query("stays_long")
        assert dict(zip(rings["curve"], rings["step"], strict=True)) == {
            f"{unit} of layer 0": step for unit, step in expected.items()
        }
        stay = findings(tables, "over_training")["slowest_that_stay_long"]
        assert (stay.value, stay.sample) == (len(expected), 3)
        assert stay.step == min(expected.values())
        assert all(f" step {step:,}" in stay.sentence for step in expected.values())

    check({"unit 9": 0, "unit 4": 0, "unit 7": 100})
    history.loc[(history["unit"] == 9) & (history["step"] == 100), "speed"] = "short"
    history.loc[history["unit"] == 4, "speed"] = "short"
    check({"unit 9": 1000, "unit 7": 100})


def test_the_timeline_has_the_step_at_which_a_single_unit_turns_slow():
    tables = invented(steps=STEPS, features=())
    history = tables["over_training.csv"]
    history["area"] = 0.1 + 0.8 * ((history["unit"] == SLOW) & (history["step"] >= 100))
    _, largest = report.courses(Results(tables))
    assert largest.step == 100 and largest.curve.tolist() == pytest.approx([0.1, 0.1, 0.9, 0.9])
    tables["summary.json"]["order_gain"] = 0.0  # as in a series of untrained models
    assert [course.step for course in report.courses(Results(tables))] == [None, None]


@pytest.mark.parametrize(("width", "first"), [(12, ["9", "4"]), (40, ["slow", "fast"])])
def test_a_heat_maps_ticks_are_unit_numbers_or_words_and_never_ranks(width, first):
    figure, _ = drawn(invented(width=width, steps=STEPS, features=()), report.units_over_training)
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()][:2] == first


def test_a_map_settles_only_before_the_last_of_several_checkpoints():
    def settling(r, since):
        settled = [{"layer": 0, "half_time": since, "area": since}]
        series = {"steps": list(r), "settled": settled, "controllers": []}
        rows = pd.DataFrame({"step": list(r), "layer": 0, "final_r_area": r.values()})
        tables = {
            "summary.json": {"kind": "analysis", "over_training": series},
            "over_training_layers.csv": rows.reindex(columns=OVER_TRAINING_LAYERS.names),
        }
        return findings(tables, "over_training").get("r_with_final_map")

    assert settling({9: 1.0}, 9) is None
    late, early = settling({0: 0.1, 5: 0.7, 9: 1.0}, 9), settling({0: 0.1, 5: 0.95, 9: 1.0}, 5)
    assert (late.value, late.step, early.value, early.step) == (0.7, None, 0.95, 5)
    assert "step 5" in late.sentence and "+0.70" in late.sentence


def test_the_core_is_drawn_once_there_are_projections(series):
    def with_projections(each_step):
        layers = series["over_training_layers.csv"].eval(f"strong_projections = {each_step} * step")
        return series | {"over_training_layers.csv": layers}

    none, some = map(with_projections, (0, 1))
    assert drawn(none, report.core_over_training) is None
    assert drawn(some, report.core_over_training)[1]["strong_projections"].tolist() == [0, 5, 30]
    assert [len(report.lack_of_core(Results(each)).caption) for each in (none, some)] == [1, 0]
