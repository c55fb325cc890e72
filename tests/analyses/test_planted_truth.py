"""Networks built by hand, whose timescales, core and useless units are known."""

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

HALF_LIVES = np.random.default_rng(0).permutation(np.geomspace(0.5, 9, 96)).tolist()
CORE, USELESS = [4, 11, 30, 52, 77, 90], [2, 40, 41]


@pytest.fixture(scope="module")
def planted(analyse, plant):
    model = plant(HALF_LIVES, CORE, USELESS)
    return analyse(model, trials=40, connectivity=True, resamples=30, ablate=USELESS)


def test_the_order_of_the_timescales_is_recovered(planted):
    units = planted["units.csv"]
    assert spearmanr(units.half_time, HALF_LIVES).statistic >= 0.95
    assert spearmanr(units.timescale, HALF_LIVES).statistic >= 0.95
    assert spearmanr(units.area, HALF_LIVES).statistic >= 0.95
    assert planted["layers.csv"].reliability_half_time[0] > 0.9
    assert units.half_time.between(units.ci_low, units.ci_high).all()


def test_gate_timescales_are_those_of_the_forget_gates(planted):
    expected = np.array(HALF_LIVES) / np.log(2)
    assert planted["units.csv"].gate_timescale.to_numpy() == pytest.approx(expected, rel=0.02)


def test_exactly_the_planted_core_are_controllers(planted):
    summary = planted["summary.json"]["connectivity"]
    assert planted["units.csv"].query("role == 'controller'").unit.tolist() == CORE
    assert (summary["z"], summary["core"]["k"], summary["core"]["p"]) == (4, 10, 0.01)
    assert planted["edges.csv"].in_core.sum() == 30
    assert summary["periphery_test"]["p"] < 0.001
    unit = summary["most_projecting"]["unit"]
    assert summary["most_projecting"]["targets"] == [other for other in CORE if other != unit]
    assert planted["profile.csv"].source.tolist() == [unit] * 2 * 96


def test_ablating_useless_units_changes_nothing(planted):
    rows = planted["ablation.csv"].set_index(["group", "tokens"])
    assert abs(rows.loc["named", ["delta_p", "delta_log_p"]].to_numpy()).max() < 1e-7
    assert abs(rows.loc["controller", "delta_log_p"]).min() > 1e-3


def test_slow_units_with_weak_weights_are_integrators(analyse, plant):
    model, slowest = plant(HALF_LIVES), np.argsort(HALF_LIVES)[-20:]
    with torch.no_grad():
        model.network.cells[0].rnn.weight_hh_l0[:, slowest] *= 0.2
    tables = analyse(model, connectivity=True, passages=0)
    units = tables["units.csv"]
    central = units.nsmallest(13, "slow_rank").nsmallest(10, "distance_from_centre").unit
    assert set(units.query("role == 'integrator'").unit) == set(central) < set(slowest)
    assert tables["summary.json"]["connectivity"]["slowest"] == []


def test_slow_units_with_strong_weights_are_only_the_slowest(analyse, plant):
    model = plant(HALF_LIVES)
    with torch.no_grad():
        model.network.cells[0].rnn.weight_hh_l0[:, np.argsort(HALF_LIVES)[-20:]] *= 1.2
    tables = analyse(model, connectivity=True)
    units = tables["units.csv"]
    assert "integrator" not in set(units.role)
    slowest = sorted(units.nlargest(10, "half_time").unit)
    assert tables["summary.json"]["ablation"]["groups"]["slowest"] == slowest
