import numpy as np
import pytest
import torch

from lm_dynamics.measures.directions import Rotations, area_by_trial, slow_directions


def moments(rows):
    return torch.from_numpy(rows.T @ rows / len(rows))


def differences(seed, width=6, samples=300):
    """Before the onset and after it, in dimensions of very different sizes."""
    rng = np.random.default_rng(seed)
    sizes = 10.0 ** rng.uniform(-3, 3, width)
    mixings = rng.normal(size=(2, width, width))
    return [rng.normal(size=(samples, width)) @ mixing * sizes for mixing in mixings]


def directions(before, after, live=None):
    live = torch.ones(before.shape[1], dtype=bool) if live is None else torch.tensor(live)
    return [x.numpy() for x in slow_directions(moments(before), moments(after), live)]


@pytest.mark.parametrize("seed", range(3))
def test_the_directions_are_the_eigenvectors_of_the_plain_quotient(seed):
    before, after = differences(seed)
    size = np.sqrt((before**2).mean(0))
    b, s = (sum(np.outer(row, row) for row in x / size) / len(x) for x in (before, after))
    values, expected = np.linalg.eig(np.linalg.inv(0.95 * b + 0.05 * np.eye(6)) @ s)
    expected = expected[:, np.argsort(-values)].T
    vectors, writes = directions(before, after)
    scaled = vectors * size / np.linalg.norm(vectors * size, axis=1, keepdims=True)
    assert np.abs((scaled * expected).sum(1)) == pytest.approx(1)
    assert vectors @ writes.T == pytest.approx(np.eye(6), abs=1e-9)


def test_the_units_of_the_dimensions_change_no_coordinate():
    before, after = differences(0)
    scale = np.geomspace(1e-3, 1e3, 6)
    rescaled = before * scale @ directions(before * scale, after * scale)[0].T
    assert rescaled == pytest.approx(before @ directions(before, after)[0].T)


def test_constant_and_repeated_dimensions_add_no_direction():
    before, after = (np.hstack([x, 0 * x[:, :1], -2 * x[:, :2]]) for x in differences(0, width=4))
    vectors, writes = directions(before, after, [True] * 4 + [False, True, True])
    assert len(vectors) == 4 and not vectors[:, 4].any() and not writes[:, 4].any()
    assert before @ vectors.T @ writes == pytest.approx(before)


def test_fewer_states_than_dimensions_give_as_many_directions_as_states():
    vectors, writes = directions(*differences(0, width=20, samples=7))
    assert vectors @ writes.T == pytest.approx(np.eye(7), abs=1e-8)


def test_the_trials_parts_give_the_area_and_the_error_of_a_bootstrap():
    rng = np.random.default_rng(0)
    curves = rng.gamma(3, size=(200, 1, 1)) * rng.gamma(2, size=(200, 1, 8)) * 0.7 ** np.arange(8)

    def area(trials):
        return trials[..., 3:].mean() / trials[..., :3].mean()

    parts = area_by_trial(curves, 3)
    resampled = [area(rng.choice(curves, 200)) for _ in range(1000)]
    assert parts.mean() == pytest.approx(area(curves))
    assert parts.std() / np.sqrt(200) == pytest.approx(np.std(resampled), rel=0.1)
    assert np.isnan(area_by_trial(0 * curves, 3)).all()


def test_rotations_are_other_directions_with_the_same_variances():
    before, after = differences(0, width=40)
    vectors, writes = (torch.from_numpy(x[:3]) for x in directions(before, after))
    rotations, rng = Rotations(covariance := moments(before)), np.random.default_rng(0)
    others, their_writes = rotations.draw(vectors, writes, 2000, rng)
    own, size = vectors @ covariance @ vectors.T, covariance.diagonal().sqrt()
    assert torch.allclose(others @ covariance @ others.mT, own)
    assert torch.allclose(others @ their_writes.mT, torch.eye(3).double())
    moved = (their_writes / size).square().sum(2) / (writes / size).square().sum(1)
    assert moved.min() > 1 / 1.5 and moved.max() < 1.5
    cross = others @ covariance @ vectors.T
    explained = (own.inverse() @ cross @ own.inverse() @ cross.mT).diagonal(0, 1, 2).mean().item()
    assert rotations.overlap(vectors) == pytest.approx(explained, abs=0.01) and explained < 0.5


def test_a_direction_of_no_special_use_ranks_in_the_first_five_one_time_in_twenty():
    """Its variance is far from the usual, which would fool a rank among all random directions."""
    rng, covariance = np.random.default_rng(0), moments(differences(0, width=16)[0])
    rotations, size = Rotations(covariance), covariance.diagonal().sqrt()
    variances, axes = torch.linalg.eigh(covariance / torch.outer(size, size))
    decoder, ranks = torch.from_numpy(rng.normal(size=(16, 4))) / size[:, None], []
    for _ in range(300):
        vector = (axes @ (variances * torch.from_numpy(rng.normal(size=16))) / size)[None]
        write = vector @ covariance / (vector @ covariance @ vector.T)
        others = rotations.draw(vector, write, 99, rng)[1]
        costs = (torch.cat([write[None], others]) @ decoder).square().sum((1, 2))
        ranks.append(int((costs >= costs[0]).sum()))
    assert 0.02 < np.mean(np.array(ranks) <= 5) < 0.09
