import numpy as np
import pytest
from scipy import stats

from lm_dynamics.measures.statistics import (
    contrast,
    correlate,
    estimate,
    estimate_difference,
    rank_p,
    share_lost,
)

pytestmark = pytest.mark.filterwarnings("error")
A, B = np.random.default_rng(0).normal(size=(2, 30))


def test_the_interval_of_a_mean_is_students():
    expected = (A.mean(), *stats.ttest_1samp(A, 0).confidence_interval())
    assert estimate([*A, np.nan]) == pytest.approx(expected)


def test_the_interval_of_a_share_covers_the_true_one_19_times_in_20():
    intact, noise = np.random.default_rng(1).normal(0.1, 0.2, (2, 1000, 200))
    left = 0.8 * intact - 0.5 * noise  # its mean is 0.03
    shares, low, high = np.array([*map(share_lost, intact, left)]).T
    assert np.median(shares) == pytest.approx(0.7, abs=0.01)
    assert np.mean((low < 0.7) & (high > 0.7)) == pytest.approx(0.95, abs=0.02)
    assert np.isnan(share_lost(-intact[0], left[0])).all()


def test_a_contrast_is_the_unpaired_t_and_the_pooled_d():
    expected = stats.ttest_ind(A, B[:20] + 1)
    assert contrast(A, B[:20] + 1)[:2] == pytest.approx((expected.statistic, expected.pvalue))
    assert contrast([1, 2, 3], [3, 4, 5]).cohens_d == pytest.approx(-2)


def test_a_correlation_drops_incomplete_pairs_and_has_fishers_interval():
    measured, r = correlate([*A, np.nan], [*(A + B), 5]), np.corrcoef(A, A + B)[0, 1]
    interval = np.tanh(np.arctanh(r) + np.array([-1.959964, 1.959964]) / np.sqrt(27))
    assert measured[:4] == pytest.approx((30, r, *interval))
    assert correlate(A, np.exp(A)).spearman == pytest.approx(1)


def test_what_the_data_leave_undefined_is_nan():
    undefined = [
        *estimate([]),
        *estimate([1])[1:],
        *contrast([0, 0], [0, 0]),
        *contrast(A, []),
        *correlate(A, np.ones(30))[1:],
        *correlate([], [])[1:],
    ]
    assert np.isnan(undefined).all()


def test_a_rank_counts_ties_and_the_observation_against_itself():
    assert rank_p(5, [1] * 99) == 0.01
    assert rank_p(5, [5, 6, 1]) == 0.75


def test_tests_against_a_constant_sample_equal_the_textbook_formulas():
    # Against a constant, Welch's interval is the other sample's own: t(.975, 2) = 4.302653.
    margin = 4.302653 / np.sqrt(3)
    assert estimate_difference([1, 2, 3], [1, 1]) == pytest.approx((1, 1 - margin, 1 + margin))
    assert estimate_difference([3, 3], [1, 1]) == (2, 2, 2)
    # The pooled variance is 1, and with two degrees of freedom p = 1 - t / sqrt(2 + t²).
    assert contrast([1, 3], [0, 0]) == pytest.approx((2, 1 - 2 / np.sqrt(6), 2))
