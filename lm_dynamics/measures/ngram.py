"""N-gram models with interpolated Kneser-Ney smoothing, for the tokens that are asked about.

Only what follows their contexts is counted, in a part of the training text at a time, so that a
long text needs no more memory than a short one.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Ids = NDArray[np.integer]

DISCOUNT = 0.75
_PART = 2**21  # tokens


def ngram_loss(train: Ids, test: Ids, order: int, vocabulary_size: int) -> float:
    """Mean nats for each token of `test`.

    `test` is read as if it followed `train`, so that its first tokens have a context too.
    """
    grams = sliding_window_view(np.concatenate([train[len(train) - order + 1 :], test]), order)
    return float(-ngram_log_probabilities(train, grams, vocabulary_size)[-1].mean())


def ngram_log_probabilities(train: Ids, grams: Ids, vocabulary_size: int) -> NDArray[np.float64]:
    """Of the last token of each of the `grams`, under the models of order 1 to their length.

    (training tokens,), (grams, length) -> (length, grams).
    """
    size, length = vocabulary_size, grams.shape[1]
    backwards = grams[:, ::-1].astype(np.int64)
    # The contexts of each length are numbered, each by its shorter context and its first token.
    contexts, numbers = [pd.Index([0])], [np.zeros(len(grams), np.int64)]
    for back in range(1, length):
        number, distinct = pd.factorize(numbers[-1] * size + backwards[:, back])
        contexts.append(pd.Index(distinct))
        numbers.append(number)
    # By order; as a model's top order or a lower one; a gram's count, its context's, and how many
    # different tokens follow that context.
    tallies, unigrams = np.zeros((length, 2, 3, len(grams))), np.zeros((2, size))
    for seen in _parts(train, length):
        number = np.zeros(len(seen), np.int64)
        for back, known in enumerate(contexts):
            if back:
                number = known.get_indexer(pd.Index(number * size + seen[:, back]))
                seen, number = seen[number >= 0], number[number >= 0]
            pairs, wanted = number * size + seen[:, 0], numbers[back] * size + backwards[:, 0]
            counted: list[Ids] = [pairs]
            if back + 1 < length:  # below the top, a gram counts once for each token before it
                counted.append(_distinct(pairs * size + seen[:, back + 1])[0] // size)
            for role, keys in enumerate(counted):
                if back:
                    tallies[back, role] += _tallies(keys, wanted, len(known), size)
                else:
                    unigrams[role] += np.bincount(keys, minlength=size)
    for role, counts in enumerate(unigrams):
        whole = counts.sum(), np.count_nonzero(counts)
        tallies[0, role] = np.broadcast_arrays(counts[grams[:, -1]], *whole)
    tops, lower = [], np.full(len(grams), 1 / size)
    for count, total, kinds in tallies.swapaxes(1, 2):
        kept = np.maximum(count - DISCOUNT, 0) + DISCOUNT * kinds * lower
        top, lower = np.where(total > 0, kept / np.maximum(total, 1), lower)
        tops.append(top)
    return np.log(tops)


def _parts(train: Ids, length: int) -> Iterator[Ids]:
    """Every gram of the text, backwards. Those that end in the same two tokens are in one part."""
    grams = sliding_window_view(train, length)[:, ::-1]
    mask = min(2 ** (len(train) // _PART).bit_length(), 256) - 1 if length > 1 else 0
    for part in range(mask + 1):
        blocks = (grams[first : first + _PART] for first in range(0, len(grams), _PART))
        if mask:
            blocks = (b[np.flatnonzero((b[:, 0] + 3 * b[:, 1]) & mask == part)] for b in blocks)
        yield np.concatenate(list(blocks))


def _distinct(keys: Ids) -> Sequence[Ids]:
    """With their counts. Asked for no counts, NumPy hashes, which is several times slower."""
    return np.unique(keys, return_counts=True)


def _tallies(keys: Ids, wanted: Ids, contexts: int, size: int) -> NDArray[np.float64]:
    distinct, counts = _distinct(keys)
    at = np.searchsorted(distinct, wanted)
    own = np.append(counts, 0)[at] * (np.append(distinct, -1)[at] == wanted)
    totals, kinds = (np.bincount(distinct // size, each, contexts) for each in (counts, None))
    return np.stack([own, totals[wanted // size], kinds[wanted // size]])
