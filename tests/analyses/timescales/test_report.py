"""The findings, figures and methods of a map."""

import numpy as np
import pandas as pd
import pytest

from lm_dynamics import Results
from lm_dynamics.analyses.timescales import compared, conditions, figures, report
from lm_dynamics.analyses.timescales.maps import logistic
from lm_dynamics.measures.logistic import fit_timescales
from lm_dynamics.report.gains import UNLEARNED
from lm_dynamics.report.pools import Comparison, Pool
from tests.conftest import contents, drawn, findings
from tests.report.invented import SLOW, UNFITTED, invented


def with_summary(tables, **entries):
    return tables | {"summary.json": tables["summary.json"] | entries}


def test_the_report_opens_with_shares_that_a_count_of_the_units_gives(mapped):
    units = mapped["conditions.csv"].query("layer == 1 and speed != ''").groupby("condition")
    long = units["speed"].agg(lambda speeds: (speeds == "long").mean())
    short = (units.get_group("conjunction")["timescale"] < 3).mean()
    shares = findings(mapped, "timescales")["share_long"]
    assert (shares.value, shares.control) == pytest.approx(long[["conjunction", "untrained"]])
    assert shares.lead is not None and not shares.clear
    assert f"{short:.0%}" in shares.sentence and f"{shares.value:.0%}" in shares.sentence


@pytest.mark.parametrize(
    ("null", "gain", "clear"),
    [((0.6, 0.2), 1, False), ((0.2, 0.6), 1, True), ((0.2, 0.6), 0, False)],
)
def test_an_order_of_layers_is_clear_only_beyond_an_untrained_models(mapped, null, gain, clear):
    layers = mapped["layers.csv"].query("condition in ('conjunction', 'untrained')")
    r = pd.Series([0.7, 0.4, *null], layers.index)
    layers = layers.assign(onset_r=r, onset_r_low=r - 0.01, onset_r_high=r + 0.01)
    tables = with_summary(mapped, order_gain=gain) | {"layers.csv": layers}
    gap = findings(tables, "timescales")["onset_gap"]
    assert (gap.value, gap.control) == pytest.approx((0.3, null[0] - null[1]))
    assert gap.clear == clear and (UNLEARNED in gap.sentence) == (not gain)
    assert gap.sentence.startswith("Higher layers depend more") == (null[0] < null[1])


def test_the_slowest_units_are_named_and_those_without_a_fit_go_by_area():
    slowest = findings(invented(layers=1, features=()), "timescales")["area_of_slowest"]
    assert slowest.units == [(0, unit) for unit in (*UNFITTED, SLOW)] and slowest.value == 0.9
    assert "12.0 words" in slowest.sentence and "by area" in slowest.sentence
    assert not slowest.clear  # it has no control


def test_the_slowest_units_are_those_of_any_layer_and_the_studied_layers_follows():
    tables = invented(steps=(0, 10))
    units = tables["units.csv"].dropna(subset="half_time")
    tables["units.csv"] = units.eval("half_time = half_time + 20 * (layer == 0)").assign(
        slow_rank=units.groupby("layer")["half_time"].rank(ascending=False)
    )
    said, lower = findings(tables), units.query("layer == 0").nlargest(3, "half_time")["unit"]
    expected = [(0, unit) for unit in lower]
    assert said["area_of_slowest"].units == [*expected, (1, SLOW)]
    assert f"unit {SLOW} of layer 0 (half-time 32.0" in said["area_of_slowest"].sentence
    assert said["slowest_that_stay_long"].units == expected
    assert said["feature_of_slowest_unit"].units == expected[:1]


@pytest.mark.parametrize(
    ("lead", "gain", "clear"), [(0.2, 1, True), (0.05, 1, False), (0.2, 0, False)]
)
def test_slowness_is_clear_only_beyond_every_untrained_unit(mapped, lead, gain, clear):
    area = findings(mapped, "timescales")["area_of_slowest"].value
    tables = with_summary(mapped, order_gain=gain)
    null = mapped["conditions.csv"]  # whose slowest unit is not in the studied layer
    tables["conditions.csv"] = null.assign(area=(area - lead) * (null["layer"] == 0))
    slowest = findings(tables, "timescales")["area_of_slowest"]
    assert slowest.clear == clear and slowest.value - slowest.control == pytest.approx(lead)
    assert (UNLEARNED in slowest.sentence) == (not gain)


@pytest.mark.parametrize(("low", "is_tie"), [(11, False), (1, True)])
def test_a_slowest_unit_whose_interval_overlaps_others_is_said_to(low, is_tie):
    tables = invented(layers=1, features=())
    units = tables["units.csv"].dropna(subset="half_time")
    units = units.assign(ci_low=units["ci_low"].mask(units["unit"] == SLOW, low))
    slowest = findings(tables | {"units.csv": units}, "timescales")["area_of_slowest"]
    assert ("overlaps" in slowest.sentence) == is_tie


def test_a_condition_is_correlated_with_the_main_one_as_its_figure_shows(mapped):
    _, rows = drawn(mapped, conditions.conditions_half_time)
    units = rows.query("condition == 'shuffled'")
    said = findings(mapped, "timescales")
    assert said["r_with_shuffled"].value == pytest.approx(
        units.half_time.corr(units.half_time_main)
    )
    assert said["r_with_shuffled"].sample == len(units) and "r_with_untrained" not in said


def test_the_methods_give_the_folders_own_settings(mapped):
    paragraph, references = contents(mapped).methods()
    assert all(part in paragraph for part in ("10 trials", "3 random ones", "10 resamples"))
    assert f"same {len(mapped['warmup.jsonl'][0])} tokens of warm-up" in paragraph
    assert "conditions: sentence and shuffled." in paragraph
    for step, left in mapped["summary.json"]["trials"]["filters"]:
        assert f"{left:,} {step.split(' (')[0].replace('and a', 'with a')}" in paragraph
    assert any(reference.startswith("Chien") for reference in references)


def test_the_drawn_fit_is_the_curve_that_was_fitted():
    x = np.arange(-10, 25)
    planted = 0.8 / (1 + np.exp(0.6 * (x - 4))) + 0.1
    np.testing.assert_allclose(
        logistic(fit_timescales(planted[None], 10), x)[0], planted, atol=1e-4
    )


def test_the_distribution_adds_up_to_the_share_that_the_analysis_reports(mapped):
    _, rows = drawn(mapped, figures.timescale_distribution)
    short = rows.query("layer == 1 and model == 'this model' and timescale < 3")["share"].sum()
    assert short == pytest.approx(mapped["summary.json"]["layers"][1]["share_short"])
    np.testing.assert_allclose(rows.groupby(["layer", "model"])["share"].sum(), 1)


def test_the_slowest_units_curve_is_on_top_of_the_heat_map_and_first_in_its_figure(mapped):
    slowest = mapped["units.csv"].query("layer == 1 and slow_rank == 1")["unit"].item()
    curve = mapped["curves.npz"]["difference_1"][slowest]
    top_row = drawn(mapped, figures.sorted_curves)[0].axes[1].images[0].get_array()[0]
    top = mapped | {"units.csv": mapped["units.csv"].query("layer == 1")}
    first = drawn(top, report.slowest_units)[1]["relative_difference"][:35]
    np.testing.assert_allclose([top_row, first], [curve / curve[:10].mean()] * 2, atol=1e-4)


def test_a_comparisons_curve_meets_the_share_of_long_units_despite_counters(mapped):
    units = mapped["units.csv"].query("layer == 1").head(4)
    units = units.assign(
        speed=["short", "long", "long", "counter"],
        half_time=[1.5, 9.0, np.nan, np.nan],
        timescale=[1, 9, np.nan, np.nan],
        slow_rank=[3, 2, 1, np.nan],
    )
    run = Results(mapped | {"units.csv": units})
    (plot,) = compared.SECTIONS[1].plots
    rows = plot.table(Comparison([Pool("analysis", "lstm", {}, {"a": run})]))
    at_least = rows[rows["measure"].str.startswith("Units")].set_index("x")["mean"]
    assert at_least[[1, 7, 10]].tolist() == [75, 50, 25]
