"""Metric multidimensional scaling: vectors as points on a page, at much the same distances."""

import numpy as np
from numpy.typing import NDArray
from sklearn.decomposition import PCA
from sklearn.manifold import smacof
from sklearn.metrics import euclidean_distances


def mds(vectors: NDArray[np.float64]) -> tuple[NDArray[np.float64], float]:
    """(n, d) -> the points (n, 2), centred and along their principal axes, and Kruskal's stress."""
    if not np.ptp(vectors, axis=0).any():
        return np.zeros((len(vectors), 2)), 0.0
    distances = euclidean_distances(vectors)
    # From random points the search often folds the map. From the principal plane it does not.
    start = PCA(2, random_state=0).fit_transform(vectors)
    points, _ = smacof(distances, init=start, n_init=1, max_iter=1000, eps=1e-6)
    points -= points.mean(0)
    misfit = np.linalg.norm(euclidean_distances(points) - distances) / np.linalg.norm(distances)
    return points @ np.linalg.svd(points, full_matrices=False).Vh.T, float(misfit)
