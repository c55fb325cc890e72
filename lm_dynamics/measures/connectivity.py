"""Strong projections, the graph of the largest weights with its core, and the MDS map of units.

`weights` is always one layer's hidden-to-gate matrices: (gates, target, source).
"""

import warnings
from collections.abc import Sequence

import networkx as nx
import numpy as np
from numpy.typing import NDArray
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.manifold import smacof
from sklearn.metrics import euclidean_distances

Weights = NDArray[np.float64]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]


def outgoing_z(weights: Weights, join_gates: bool) -> Weights:
    """Each weight as a z-score among its source's outgoing ones; 0 if those are all equal."""
    axes = (0, 1) if join_gates else (1,)
    varies = np.ptp(weights, axes, keepdims=True) > 0
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of constant weights
        return np.where(varies, stats.zscore(weights, axes, ddof=1), 0.0)


def chance_count(weights: Weights, z: float, join_gates: bool) -> float:
    """How many strong projections Gaussian weights of this shape have on average."""
    n = weights.shape[1] * (len(weights) if join_gates else 1)
    if n < 3:
        return 0.0
    # A weight is part of its own mean and deviation, so its z has thinner tails than a Gaussian.
    return float(weights.size * stats.beta.sf(z**2 * n / (n - 1) ** 2, 0.5, (n - 2) / 2))


def distinct_pairs(strong: Mask) -> int:
    """K: the source-target pairs that a strong projection joins, self-pairs left out."""
    joined = strong.any(0)
    return int(joined.sum() - np.trace(joined))


def largest_edges(weights: Weights, count: int) -> Integers:
    """Gate, target and source (3, edges) of the graph of the `count` largest weights."""
    largest = np.argsort(-np.abs(weights), axis=None, kind="stable")[:count]
    return _edges(largest[weights.flat[largest] != 0], weights.shape)


def core_numbers(edges: Integers, units: int) -> Integers:
    """The highest k whose k-core holds each unit, with degree counted in plus out."""
    _, targets, sources = edges.tolist()
    numbers = np.zeros(units, dtype=np.int64)
    for unit, k in nx.core_number(nx.DiGraph(list(zip(sources, targets, strict=True)))).items():
        numbers[unit] = k
    return numbers


def shuffled_cores(
    weights: Weights,
    count: int,
    shuffles: int,
    rng: np.random.Generator,
    among: Mask | bool = True,
    factors: Sequence[Weights] = (),
) -> list[int]:
    """The main core's k after each permutation of the weights at the (target, source) `among`.

    If the weights are a product of two `factors`, each of those is permuted instead. Even a product
    of random matrices has large rows and columns, which make a denser core.
    """
    mask, cores = np.broadcast_to(among, weights.shape), []
    free = np.flatnonzero(mask)
    factors = [factor[:, mask[0].any(axis)] for factor, axis in zip(factors, (1, 0), strict=False)]
    for _ in range(shuffles):
        if factors and count:
            first, second = (rng.permuted(factor.astype(np.float32)) for factor in factors)
            largest = free[np.argpartition(-np.abs(first @ second), count, axis=None)[:count]]
        else:  # all that a permutation does is to put the largest weights in random places
            largest = rng.choice(free, count, replace=False)
        cores.append(int(core_numbers(_edges(largest, mask.shape), mask.shape[2]).max()))
    return cores


def _edges(places: Integers, shape: tuple[int, ...]) -> Integers:
    """Flat indices as edges, without self-loops and with only the first of each pair."""
    _, target, source = edges = np.array(np.unravel_index(places, shape))
    first = np.sort(np.unique(target * shape[2] + source, return_index=True)[1])
    return edges[:, first[target[first] != source[first]]]


def mds(vectors: NDArray[np.float64]) -> tuple[NDArray[np.float64], float]:
    """Metric multidimensional scaling of (n, d) vectors: the points (n, 2), and Kruskal's stress.

    The points are centred, and rotated to their principal axes.
    """
    if (vectors == vectors[:1]).all():
        return np.zeros((len(vectors), 2)), 0.0
    distances = euclidean_distances(vectors)
    # From random points the search often ends in a poor local minimum, so it starts from PCA.
    start = PCA(2, random_state=0).fit_transform(vectors)
    points, _ = smacof(distances, init=start, n_init=1, max_iter=1000, eps=1e-6)
    points -= points.mean(0)
    misfit = np.linalg.norm(euclidean_distances(points) - distances) / np.linalg.norm(distances)
    return points @ np.linalg.svd(points, full_matrices=False).Vh.T, float(misfit)
