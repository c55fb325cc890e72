import warnings
from contextlib import suppress
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import brentq, curve_fit

from lm_dynamics.core.errors import DataError
from lm_dynamics.measures.logistic import fit_timescales, half_time_intervals, layer_means_by_trial

X = np.arange(-10.0, 25.0)


def logistic(x, L, k, x0, d):
    return L / (1 + np.exp(np.minimum(-k * (x - x0), 500))) + d


def fitted(unit, x=X):
    return logistic(x, unit.fit_L, unit.fit_k, unit.fit_x0, unit.fit_d)


def scipy_least_error(curve):
    """The least that curve_fit ever sees: it gives up in the valley towards an exponential."""
    errors = []

    def watched(x, *parameters):
        y = logistic(x, *parameters)
        errors.append(((y - curve) ** 2).sum())
        return y

    for k, x0 in product((-0.1, -0.6, -4), (-9, -2, 0.5, 6, 18)):
        with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
            curve_fit(watched, X, curve, (1, k, x0, 0), maxfev=400)
    return np.nanmin(errors)


@pytest.fixture(scope="module")
def published(shared_data):
    return np.load(shared_data / "published" / "word_lstm_difference_curves.npy")


def test_the_published_curves_give_the_published_timescales(published):
    units = fit_timescales(published, onset=10)
    kept = units[650:].query("excluded == ''")
    assert 635 <= len(kept) <= 642
    assert round((kept.timescale < 3).mean(), 2) == 0.69
    assert round((kept.timescale >= 7).mean(), 2) == 0.13
    assert units.timescale[[775, 987, 1149]].tolist() == [3, 3, 7]


def test_the_published_curves_with_the_largest_areas_are_the_excluded_ones(published):
    largest = fit_timescales(published[650:], onset=10).nlargest(11, "area")
    assert (largest.excluded == "fit rises").all()
    assert largest.slower_than_window.all()


def test_no_start_of_scipy_beats_the_fit_of_published_curves(published):
    curves = published[::45]
    for curve, unit in zip(curves, fit_timescales(curves, 10).itertuples(), strict=True):
        assert ((fitted(unit) - curve) ** 2).sum() <= scipy_least_error(curve) * 1.0001


def test_no_start_of_scipy_beats_the_fit_of_noisy_curves_with_two_drops():
    rng = np.random.default_rng(0)
    drops = rng.uniform([0.2, -3, -6, 0], [1, -0.1, 20, 0.2], (25, 2, 4))
    curves = [sum(logistic(X, *drop) for drop in two) + rng.normal(0, 0.05, 35) for two in drops]
    for curve, unit in zip(curves, fit_timescales(curves, 10).itertuples(), strict=True):
        error = ((fitted(unit) - curve) ** 2).sum()
        assert error <= scipy_least_error(curve) * 1.0001
        assert unit.r_squared == pytest.approx(1 - error / (35 * curve.var()))


@pytest.mark.parametrize("truth", [(1, -0.8, 3.3, 0.1), (2, -0.2, -6, 0), (0.5, -2, 14.5, 1)])
@pytest.mark.parametrize(("onset", "end"), [(10, 24), (33, 79)])
def test_a_logistic_is_recovered_with_its_halfway_crossing(truth, onset, end):
    curve = logistic(np.arange(-onset, end + 1), *truth)
    unit = fit_timescales([curve], onset).iloc[0]
    halfway = (curve[onset] + curve[-1]) / 2
    crossing = brentq(lambda x: logistic(x, *truth) - halfway, 0, end)
    assert [unit.fit_L, unit.fit_k, unit.fit_x0, unit.fit_d] == pytest.approx(truth, abs=1e-3)
    assert unit.half_time == pytest.approx(crossing, abs=1e-3)
    assert unit.timescale == int(crossing)
    assert unit.area == pytest.approx(curve[onset:].mean() / curve[:onset].mean())
    assert unit.retained == pytest.approx(curve[-1] / curve[:onset].mean())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("curve", "reason"),
    [
        (0 * X, "no difference before the onset"),
        (X > 3, "no difference before the onset"),
        (logistic(X, 1, 0.5, 4, 1), "fit rises"),
        (0 * X + 1, "cannot be fitted"),
        (np.where(X == 5, np.nan, 30 - X), "cannot be fitted"),
        (np.where(X == 5, np.inf, 30 - X), "cannot be fitted"),
    ],
)
def test_an_excluded_unit_has_a_reason_and_no_timescale(curve, reason):
    units = fit_timescales([curve, 30 - X], onset=10)
    assert units.excluded.tolist() == [reason, ""]
    assert units.timescale.isna().tolist() == [True, False]


@pytest.mark.parametrize("fall", [0, -4, -9])
def test_a_curve_that_has_fallen_by_the_onset_has_timescale_zero(fall):
    assert fit_timescales([np.less(X, fall)], onset=10).timescale[0] == 0


def test_half_times_depend_on_neither_scale_nor_array_type():
    curves = np.stack([logistic(X, 1, -0.5, x0, 0.1) for x0 in (0.5, 4, 9)])
    scaled = torch.tensor(curves * 1e-8, requires_grad=True)
    columns = ["timescale", "half_time", "area", "retained", "excluded"]
    expected = fit_timescales(curves, 10)[columns]
    assert expected.notna().all(axis=None)
    pd.testing.assert_frame_equal(fit_timescales(scaled, np.int64(10))[columns], expected)


@pytest.mark.parametrize(
    ("curves", "onset", "cause"),
    [
        (X, 10, r"has shape \(35,\)"),
        ([X], 0, "onset=0 leaves"),
        ([X], 34, "onset=34 leaves"),
        ([X], 2.5, r"onset=2\.5"),
        ("a", 1, "not an array of numbers"),
    ],
)
def test_curves_that_cannot_be_meant_are_refused(curves, onset, cause):
    with pytest.raises(DataError, match=cause):
        fit_timescales(curves, onset)


def test_an_interval_is_as_wide_as_half_times_scatter_between_samples():
    rng = np.random.default_rng(0)
    by_trial = logistic(X, 1, -0.6, 5, 0.1) + rng.normal(0, 0.3, (60, 150, 35))
    low, high, failed = half_time_intervals(by_trial.astype(np.float32), 10, 200, rng)
    half_times = fit_timescales(by_trial.mean(0), 10).half_time
    assert (high - low).mean() == pytest.approx(2 * 1.96 * half_times.std(), rel=0.15)
    assert ((low < half_times) & (half_times < high)).all()
    assert not failed.any()


def test_the_interval_of_a_sudden_drop_holds_the_half_time_of_any_steep_fit():
    rng = np.random.default_rng(0)
    by_trial = logistic(X, 1, -35, -0.03, 0) * rng.uniform(0.9, 1.1, (30, 1, 35))
    (low,), (high,), _ = half_time_intervals(by_trial.astype(np.float32), 10, 50, rng)
    assert low <= np.log(2) / 40 < 0.04 <= high < 1


def test_refits_that_fail_are_counted_and_give_no_interval():
    by_trial = np.stack([X + 11, 30 - X])[None].repeat(12, 0).astype(np.float32)
    low, _, failed = half_time_intervals(by_trial, 10, 20, np.random.default_rng(0))
    assert failed.tolist() == [1, 0]
    assert np.isnan(low).tolist() == [True, False]


def test_the_spread_of_trials_parts_is_the_error_of_a_layers_mean_over_repeated_experiments():
    rng, falling = np.random.default_rng(0), np.array([1, 1, 0.6, 0.3, 0.2])

    def experiment():
        """Units move together, since trials differ in size and in how much lingers."""
        lingering = 1 + rng.normal(0, 0.2, (40, 1, 1)) * (np.arange(5) >= 2)
        curves = falling * lingering * rng.gamma(4, size=(40, 1, 1)) * rng.gamma(9, size=(40, 6, 5))
        curves[:, 0] = 0  # a constant unit has no area
        return curves

    curves = experiment()
    means = fit_timescales(curves.mean(0), 2)[["area", "retained"]].mean()
    np.testing.assert_allclose(np.mean(layer_means_by_trial(curves, 2), axis=1), means)
    parts = np.array([layer_means_by_trial(experiment(), 2) for _ in range(400)])
    errors = parts.std(2, ddof=1).mean(0) / np.sqrt(40)
    np.testing.assert_allclose(errors, parts.mean(2).std(0), rtol=0.1)
