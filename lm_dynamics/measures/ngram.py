"""An n-gram model's loss: the baseline that shows whether a language model has learned much."""

import numpy as np
from numpy.typing import NDArray

_DISCOUNT = 0.75


def ngram_loss(
    train: NDArray[np.integer], test: NDArray[np.integer], order: int, vocabulary_size: int
) -> float:
    """Mean nats for each token of `test`, with interpolated Kneser-Ney smoothing.

    `test` is read as if it followed `train`, so that its first tokens have a context too.
    """
    ids = np.concatenate([train, test]).astype(np.int64)
    seen, scored = np.arange(order - 1, len(train)), np.arange(len(train), len(ids))
    # grams[k] numbers the different k-grams, and holds the one that ends at each place.
    grams = [np.zeros_like(ids)]
    for k in range(order):
        longer = grams[k] * vocabulary_size + np.roll(ids, k)
        grams.append(np.unique(longer, return_inverse=True)[1])

    def once_each(k: int, places: NDArray[np.int64]) -> NDArray[np.int64]:
        return places[np.unique(grams[k][places], return_index=True)[1]]

    def tally(k: int, places: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.bincount(grams[k][places], minlength=grams[k].max() + 1)

    p = np.full(len(scored), 1 / vocabulary_size)
    for k in range(1, order + 1):
        # Below the top order, a k-gram counts once for each token that has come before it.
        counted = seen if k == order else once_each(k + 1, seen)
        context = grams[k - 1][scored - 1]
        discounted = np.maximum(tally(k, counted)[grams[k][scored]] - _DISCOUNT, 0)
        total = tally(k - 1, counted - 1)[context]
        kinds = tally(k - 1, once_each(k, counted) - 1)[context]
        p = np.where(total > 0, (discounted + _DISCOUNT * kinds * p) / np.maximum(total, 1), p)
    return float(-np.log(p).mean())
