"""The softmax in tiles, and its estimate from a shortlist."""

import numpy as np
import pytest
import torch

from lm_dynamics.models import softmax
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from lm_dynamics.models.shortlist import Shortlist
from lm_dynamics.models.units import Site, holding


@pytest.mark.parametrize("tokens", [0, 1, 7, 30])
def test_tiles_give_the_plain_softmax(monkeypatch, tokens):
    monkeypatch.setattr(softmax, "_TILE", 8)
    torch.manual_seed(0)
    x, weight, bias = 9 * torch.randn(tokens, 5), torch.randn(75, 5), torch.randn(75) + 300
    bias[8:24] = -torch.inf  # whole tiles of words that are never predicted
    targets, logits = torch.randint(24, 75, (tokens,)), x.double() @ weight.double().T + bias
    expected = logits.log_softmax(1).float()
    scores = softmax.log_probabilities(x, weight, bias, targets)
    torch.testing.assert_close(scores, expected[range(tokens), targets], atol=1e-4, rtol=1e-5)
    norms = softmax.probability_norms(x, weight, bias, logits.logsumexp(1).float())
    torch.testing.assert_close(norms, expected.exp().norm(dim=0), atol=1e-4, rtol=1e-3)


def test_a_word_that_is_never_predicted_is_scored_as_impossible_and_not_as_missing(monkeypatch):
    monkeypatch.setattr(softmax, "_TILE", 8)
    bias = torch.tensor([-torch.inf] * 8 + [0.0] * 8)
    scores = softmax.log_probabilities(torch.ones(8, 2), torch.ones(16, 2), bias, torch.arange(8))
    assert scores.isneginf().all()


@pytest.fixture(scope="module")
def held_rows():
    """A model whose 5,000 words have Zipf's frequencies, and its rows with each unit held."""
    network = RecurrentNetwork.from_seed(Architecture("lstm", 5000, 8, (8,)), seed=0)
    network.decoder.bias.data = -torch.arange(1.0, 5001).log()
    network.decoder.weight.data *= 60
    rows = np.random.default_rng(0).zipf(1.3, (2, 20)) % 5000
    held = holding([{network.space(Site(0, "hidden")): [n // 2]} for n in range(16)])
    return network, rows, [range(1, 20), range(3, 20, 2)], held


def test_a_shortlist_is_exact_for_the_intact_model_and_close_for_held_units(held_rows):
    network, rows, at, held = held_rows
    shortlist = Shortlist(network, rows, at, [1], np.random.default_rng(0))
    assert 1024 < shortlist.words < 1100
    intact = network.score(rows, at, [1])
    torch.testing.assert_close(shortlist.score([0, 1], ()), intact, equal_nan=True)
    exact = network.score([*rows] * 8, at * 8, [1], held)
    errors, effects = shortlist.score([0, 1] * 8, held) - exact, exact - intact.repeat(8, 1)
    assert 0 < errors.abs().nanmean() < 0.03 * effects.abs().nanmean()


def test_without_a_generator_a_shortlist_is_exact(held_rows):
    network, rows, at, held = held_rows
    shortlist = Shortlist(network, rows, at, [1], None)
    assert shortlist.words is None
    exact = network.score([*rows] * 8, at * 8, [1], held)
    torch.testing.assert_close(shortlist.score([0, 1] * 8, held), exact, equal_nan=True)
