import math

import numpy as np
import pytest
import torch

from lm_dynamics.core.errors import DataError, SettingError
from lm_dynamics.measures.covariance import PrincipalAxes, covariance
from lm_dynamics.measures.similarity import ViewPair, svcca


def pair(x, y):
    x, y = torch.tensor(x), torch.tensor(y)
    directions = PrincipalAxes.of(covariance(x, x)), PrincipalAxes.of(covariance(y, y))
    return ViewPair(*directions, covariance(x, y), len(x))


def all_scores(x, y):
    both = pair(x, y)
    return [both.svcca(0.99), both.fixed_rank_cca(3), both.pwcca(), both.cka()]


def leading(x, rank):
    return np.linalg.svd(x - x.mean(0), full_matrices=False)[0][:, :rank]


@pytest.fixture
def views():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 7)) * np.geomspace(5, 0.2, 7) @ rng.normal(size=(7, 7))
    return x + 3, np.tanh(x[:, :5] / 5) + 0.3 * rng.normal(size=(400, 5))


def test_mnist_activations_give_the_values_of_googles_code(shared_data):
    data = np.load(shared_data / "published" / "mnist_activations.npz")
    x, y = data["x"], data["y"]
    assert svcca(x, y, variance=1) == pytest.approx(0.705726, abs=1e-6)
    assert svcca(x, y) == pytest.approx(0.778751, abs=1e-6)
    for view in map(torch.tensor, (x, y)):
        assert PrincipalAxes.of(covariance(view, view)).holding(0.99) == 8


def test_fixed_rank_cca_equals_cca_of_the_leading_singular_vectors(views):
    x, y = views
    expected = np.linalg.svd(leading(x, 3).T @ leading(y, 3), compute_uv=False).mean()
    assert pair(x, y).fixed_rank_cca(3) == pytest.approx(expected)


@pytest.mark.parametrize("order", [1, -1])
def test_pwcca_equals_its_definition_on_the_samples(views, order):
    x, y = views[::order]
    basis = leading(x, 99)
    rotation, correlations, _ = np.linalg.svd(basis.T @ leading(y, 99), full_matrices=False)
    weights = np.abs((basis @ rotation).T @ (x - x.mean(0))).sum(axis=1)
    assert pair(x, y).pwcca() == pytest.approx(weights @ correlations / weights.sum())


def test_cka_equals_the_alignment_of_centred_gram_matrices(views):
    centre = np.eye(400) - 1 / 400
    k, m = (centre @ view @ view.T @ centre for view in views)
    assert pair(*views).cka() == pytest.approx(
        (k * m).sum() / np.linalg.norm(k) / np.linalg.norm(m)
    )


def test_planted_canonical_correlations_are_recovered():
    rng, planted = np.random.default_rng(0), np.array([0.9, 0.6, 0.3])
    x, noise = rng.normal(size=(2, 50_000, 3))
    y = planted * x + np.sqrt(1 - planted**2) * noise
    assert svcca(x, y) == pytest.approx(0.6, abs=0.01)


def test_scores_ignore_shift_scale_unit_order_constant_units_and_rotation_of_y(views):
    x, y = views
    rotation = np.linalg.qr(np.random.default_rng(1).normal(size=(5, 5)))[0]
    changed = np.c_[1e-6 * x[:, ::-1] - 2, np.full(400, 0.1)], 1e4 * y @ rotation + 1e8
    assert all_scores(*changed) == pytest.approx(all_scores(x, y), abs=1e-7)


def test_a_view_scores_one_against_itself_even_at_low_rank(views):
    x = np.tile(views[0][:, :2], 300)  # more units than samples
    assert all_scores(x, x) == pytest.approx([1, 1, 1, 1])


def test_a_constant_view_has_no_score(views):
    assert all(map(math.isnan, all_scores(np.full((400, 3), 0.1), views[1])))


def test_arrays_tensors_and_lists_agree(views):
    x, y = views
    tracked = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    assert svcca(tracked, y.tolist()) == pytest.approx(svcca(x, y), abs=1e-6)
    assert type(svcca(tracked, y)) is float


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((11, 10), (11, 10)), "too few"),
        (((10, 500), (10, 500)), "too few"),
        (((50, 3), (60, 3)), "x has 50 samples and y has 60"),
        (((50,), (50, 3)), r"x has shape \(50,\)"),
        (((0, 3), (0, 3)), r"x has shape \(0, 3\)"),
    ],
)
def test_views_that_cannot_be_compared_are_refused(shapes, message):
    rng = np.random.default_rng(0)
    with pytest.raises(DataError, match=message):
        svcca(*(rng.normal(size=shape) for shape in shapes))


def test_nan_and_a_percentage_are_refused(views):
    x, y = views
    with pytest.raises(SettingError, match="at most 1"):
        svcca(x, y, variance=99)
    y[3, 2] = np.nan
    with pytest.raises(DataError, match="y holds NaN"):
        svcca(x, y)
