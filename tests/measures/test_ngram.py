from collections import Counter
from math import log

import numpy as np
import pytest

from lm_dynamics.measures import ngram
from lm_dynamics.measures.ngram import ngram_log_probabilities, ngram_loss


def kneser_ney(train, order, size):
    """The textbook's recursion, on counters of tuples."""
    counts = {order: Counter(zip(*(train[n:] for n in range(order)), strict=False))}
    for k in range(order - 1, 0, -1):
        counts[k] = Counter(gram[1:] for gram in counts[k + 1])

    def p(gram):
        if not gram:
            return 1 / size
        following = {g: n for g, n in counts[len(gram)].items() if g[:-1] == gram[:-1]}
        if not following:
            return p(gram[1:])
        return (max(following.get(gram, 0) - 0.75, 0) + 0.75 * len(following) * p(gram[1:])) / sum(
            following.values()
        )

    return p


@pytest.mark.parametrize("order", [1, 2, 5])
def test_it_is_kneser_ney(order):
    rng = np.random.default_rng(order)
    train, test = rng.zipf(1.6, 300) % 9, rng.zipf(1.6, 80) % 11  # 9 and 10 are never seen
    p, text = kneser_ney(train.tolist(), order, 11), [*train.tolist(), *test.tolist()]
    grams = [tuple(text[n - order + 1 : n + 1]) for n in range(len(train), len(text))]
    assert sum(p((*grams[0][:-1], token)) for token in range(11)) == pytest.approx(1)
    expected = -np.mean([log(p(gram)) for gram in grams])
    assert ngram_loss(train.astype(np.uint16), test, order, 11) == pytest.approx(expected)


def test_it_finds_the_entropy_of_a_markov_chain():
    text = np.cumsum(np.random.default_rng(0).integers(1, 3, 22_000)) % 50  # two choices a token
    assert ngram_loss(text[:20_000], text[20_000:], 2, 50) == pytest.approx(log(2), abs=0.01)


@pytest.mark.parametrize("part", [2**21, 40])
@pytest.mark.parametrize(
    ("first", "dtype"), [(0, np.uint16), (65_520, np.uint16), (9**6, np.int32)]
)
def test_each_order_is_its_own_model_in_however_many_parts(part, first, dtype, monkeypatch):
    monkeypatch.setattr(ngram, "_PART", part)
    rng, size = np.random.default_rng(0), first + 11
    train, grams = first + rng.zipf(1.6, 400) % 9, first + rng.zipf(1.6, (60, 5)) % 11
    measured = ngram_log_probabilities(train.astype(dtype), grams.astype(dtype), size)
    for order in range(1, 6):
        p = kneser_ney(train[5 - order :].tolist(), order, size)
        expected = [log(p(tuple(gram[-order:]))) for gram in grams.tolist()]
        assert measured[order - 1] == pytest.approx(expected)
