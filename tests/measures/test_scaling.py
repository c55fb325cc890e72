import numpy as np
import pytest
from scipy.spatial.distance import pdist

from lm_dynamics.measures.scaling import mds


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
