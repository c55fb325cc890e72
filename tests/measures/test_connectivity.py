import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import pdist

from lm_dynamics.measures import connectivity
from lm_dynamics.measures.connectivity import mds


def peeled_core_numbers(pairs, units):
    numbers, k = np.zeros(units, int), 1
    while pairs:
        degree = np.bincount(np.ravel(list(pairs)), minlength=units)
        left = {pair for pair in pairs if min(degree[list(pair)]) >= k}
        if left == pairs:
            numbers[degree > 0], k = k, k + 1
        pairs = left
    return numbers


def test_weights_are_z_scored_down_each_source_column_with_the_sample_deviation():
    weights = np.random.default_rng(0).normal(size=(2, 7, 7)) * np.array([1, 9])[:, None, None]
    joined = stats.zscore(weights.reshape(14, 7), axis=0, ddof=1).reshape(2, 7, 7)
    assert connectivity.outgoing_z(weights, False) == pytest.approx(
        stats.zscore(weights, axis=1, ddof=1)
    )
    assert connectivity.outgoing_z(weights, True) == pytest.approx(joined)


def test_a_unit_whose_weights_are_all_alike_projects_to_none():
    assert not connectivity.outgoing_z(np.full((2, 7, 7), 0.1), False).any()


@pytest.mark.parametrize("join_gates", [False, True])
def test_the_chance_count_is_what_gaussian_weights_give(join_gates):
    draws = np.random.default_rng(0).normal(size=(600, 2, 32, 32))
    counts = [(abs(connectivity.outgoing_z(weights, join_gates)) > 3).sum() for weights in draws]
    assert connectivity.chance_count(draws[0], 3, join_gates) == pytest.approx(
        np.mean(counts), rel=0.08
    )


def test_self_loops_and_duplicates_use_up_places_among_the_largest_weights():
    weights = np.zeros((2, 4, 4))
    weights[0, 1, 1], weights[1, 2, 0], weights[0, 2, 0] = 9, -8, 7
    weights[0, 0, 2], weights[0, 3, 0] = 6, 5
    assert connectivity.distinct_pairs(weights != 0) == 3
    assert connectivity.largest_edges(weights, 4).T.tolist() == [[1, 2, 0], [0, 0, 2]]
    assert connectivity.largest_edges(weights, 30).shape == (3, 3)


@pytest.mark.parametrize("count", [0, 10, 60, 200])
def test_core_numbers_equal_peeling_by_in_plus_out_degree(count):
    edges = connectivity.largest_edges(np.random.default_rng(count).normal(size=(2, 20, 20)), count)
    pairs = {(source, target) for _, target, source in edges.T.tolist()}
    assert len(pairs) >= count / 2
    assert connectivity.core_numbers(edges, 20).tolist() == peeled_core_numbers(pairs, 20).tolist()


def test_the_null_cores_are_those_of_really_shuffled_weights():
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(2, 12, 12))
    shuffles = (rng.permutation(weights.ravel()).reshape(2, 12, 12) for _ in range(400))
    slow = [
        connectivity.core_numbers(connectivity.largest_edges(w, 40), 12).max() for w in shuffles
    ]
    assert np.mean(connectivity.shuffled_cores(weights, 40, 400, rng)) == pytest.approx(
        np.mean(slow), abs=0.12
    )


def test_vectors_in_a_plane_keep_their_distances():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(30, 2)) @ rng.normal(size=(2, 12))
    points, stress = mds(vectors)
    assert pdist(points) == pytest.approx(pdist(vectors), abs=0.1)
    assert stress < 0.01


def test_the_map_is_the_same_every_time_and_reports_its_own_stress():
    vectors = np.random.default_rng(0).normal(size=(20, 12))
    points, stress = mds(vectors)
    assert (points == mds(vectors)[0]).all()
    misfit = np.linalg.norm(pdist(points) - pdist(vectors)) / np.linalg.norm(pdist(vectors))
    assert stress == pytest.approx(misfit)


def test_identical_vectors_share_one_point():
    assert not mds(np.ones((5, 4)))[0].any()
