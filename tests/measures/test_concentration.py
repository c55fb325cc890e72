import numpy as np
import pytest
import torch
from scipy import stats

from lm_dynamics.measures.concentration import concentration, frequency_correlation


def test_concentration_runs_from_one_over_root_d_to_one():
    measured = concentration(np.array([[2, -2, 2, -2], [0, 0, -7, 0], [3, 4, 0, 0]]))
    assert measured == pytest.approx([0.5, 1.0, 5 / 7])


def test_it_is_the_ratio_of_norms_over_the_last_axis():
    x = np.random.default_rng(0).normal(size=(3, 5, 7))
    expected = np.linalg.norm(x, 2, axis=-1) / np.linalg.norm(x, 1, axis=-1)
    np.testing.assert_allclose(concentration(x), expected)
    np.testing.assert_allclose(concentration(x[::-1]), expected[::-1])
    torch.testing.assert_close(concentration(torch.tensor(x)), torch.tensor(expected))


def test_a_zero_vector_is_undefined():
    assert np.isnan(concentration([[0.0, 0.0], [1.0, 0.0]])).tolist() == [True, False]


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_scale_does_not_matter_even_at_the_ends_of_float32(scale):
    assert concentration(torch.tensor([3.0, 4.0]) * scale).item() == pytest.approx(5 / 7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int64])
def test_narrow_and_integer_tensors_are_measured_in_float32(dtype):
    assert concentration(torch.tensor([3, 4], dtype=dtype)).item() == pytest.approx(5 / 7)


def test_one_vector_gives_a_plain_number():
    assert round(concentration([3, 4]), 3) == 0.714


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
    measured = frequency_correlation(values, frequencies, lengths)
    r = stats.spearmanr(np.c_[values, frequencies, lengths]).statistic
    textbook = (r[0, 1] - r[0, 2] * r[1, 2]) / np.sqrt((1 - r[0, 2] ** 2) * (1 - r[1, 2] ** 2))
    assert measured.spearman == pytest.approx(textbook)
    assert abs(measured.pearson) < 0.05


@pytest.mark.parametrize(
    ("values", "frequencies"),
    [([0.1] * 5, [1, 2, 3, 4, 5]), ([1, 2, 3, 4], [7] * 4), ([1, 2], [3, 4]), ([], [])],
)
def test_a_constant_side_or_two_types_give_no_correlation(values, frequencies):
    measured = frequency_correlation(np.array(values, float), np.array(frequencies, float))
    assert np.isnan([measured.spearman, measured.pearson]).all()
    assert measured.types == len(values)
