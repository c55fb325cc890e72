import numpy as np
import pytest
from scipy import stats

from lm_dynamics.measures.frequency_correlation import frequency_correlation


def test_it_equals_scipy_over_the_defined_types():
    rng = np.random.default_rng(0)
    frequencies = rng.zipf(1.5, 200).astype(float)  # many ties
    values = np.log(frequencies) + rng.normal(size=200)
    values[:10] = np.nan
    assert frequency_correlation(values, frequencies) == pytest.approx(
        (
            stats.spearmanr(values[10:], frequencies[10:]).statistic,
            stats.pearsonr(values[10:], np.log(frequencies[10:])).statistic,
            190,
        )
    )


def test_a_correlation_that_runs_through_length_is_partialled_out():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 12, 3000).astype(float)
    frequencies = np.exp(12 - lengths + rng.normal(size=3000))
    values = -lengths + rng.normal(size=3000)
    assert frequency_correlation(values, frequencies).spearman > 0.8
    found = frequency_correlation(values, frequencies, lengths)
    r = stats.spearmanr(np.c_[values, frequencies, lengths]).statistic
    textbook = (r[0, 1] - r[0, 2] * r[1, 2]) / np.sqrt((1 - r[0, 2] ** 2) * (1 - r[1, 2] ** 2))
    assert found.spearman == pytest.approx(textbook)
    assert abs(found.pearson) < 0.05


@pytest.mark.parametrize(
    ("values", "frequencies"),
    [([0.1] * 5, [1, 2, 3, 4, 5]), ([1, 2, 3, 4], [7] * 4), ([1, 2], [3, 4]), ([], [])],
)
def test_a_constant_side_or_two_types_give_no_correlation(values, frequencies):
    found = frequency_correlation(np.array(values, float), np.array(frequencies, float))
    assert np.isnan([found.spearman, found.pearson]).all()
    assert found.types == len(values)
