import numpy as np
import pytest
from scipy import stats

from lm_dynamics.measures import effects


@pytest.mark.parametrize(("right", "total"), [(0, 7), (7, 7), (31, 80)])
def test_wilsons_interval_is_scipys(right, total):
    expected = stats.binomtest(right, total).proportion_ci(method="wilson")
    assert effects.wilson(right, total) == pytest.approx((right / total, *expected))


def test_no_trials_give_no_accuracy():
    assert np.isnan(effects.wilson(np.array([0]), np.array([0]))).all()


def test_holm_steps_down_and_never_falls():
    assert effects.holm(np.array([0.04, 0.01, 0.03, 0.6])) == pytest.approx([0.09, 0.04, 0.09, 0.6])


def test_only_pairs_that_change_count_in_the_test_of_harm():
    intact = np.arange(20) < 12
    silenced = np.array([np.arange(20) < 7, intact])
    silenced[0, -1] = True  # five lost and one gained
    assert effects.harm_p(intact, silenced) == pytest.approx([7 / 64, 1])


def test_a_preference_for_one_answer_does_not_beat_chance():
    right, wrong, half = np.ones(200, bool), np.zeros(50, bool), np.arange(200) % 2 == 0
    assert effects.beats_chance([right, wrong], 0.1) == [False, False]
    assert effects.beats_chance([right, half], 0.1) == [True, False]


def test_a_unit_stands_out_only_if_most_do_less_harm():
    assert effects.stand_out(np.array([0, 0, -0.02, -0.4]), 0.1).tolist() == [0, 0, 0, 1]
    assert not effects.stand_out(np.linspace(-0.4, -0.3, 20), 0.1).any()
