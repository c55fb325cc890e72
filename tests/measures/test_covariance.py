import numpy as np
import pytest
import torch

from lm_dynamics.measures.covariance import PrincipalAxes, RunningCovariance, covariance


def test_running_sums_equal_the_direct_covariance_however_the_samples_are_batched():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(500, 4)) + 1e7, rng.normal(size=(500, 3))
    sums = RunningCovariance()
    for rows in np.split(np.arange(500), [1, 8, 300]):
        sums.update(torch.tensor(x[rows]), torch.tensor(y[rows]))
    np.testing.assert_allclose(sums.compute(), np.cov(x.T, y.T, ddof=0)[:4, 4:], atol=1e-9)


def test_constant_and_repeated_units_add_no_direction_in_float32():
    rng = np.random.default_rng(0)
    mixed = rng.normal(size=(2000, 3)) @ rng.normal(size=(3, 10))
    x = torch.tensor(np.c_[mixed, np.full(2000, 0.1)], dtype=torch.float32)
    assert PrincipalAxes.of(covariance(x, x)).rank == 3


@pytest.mark.parametrize(("share", "kept"), [(0.5, 1), (0.9, 2), (0.96, 3), (1.0, 4)])
def test_the_directions_kept_are_the_fewest_that_hold_the_share(share, kept):
    variances = torch.tensor([4.5, 60, 0.5, 35], dtype=torch.float64)
    assert PrincipalAxes.of(variances.diag()).holding(share) == kept
