import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lm_dynamics.models import arithmetic
from lm_dynamics.models.arithmetic import chunks
from lm_dynamics.models.trainable import exact_loss, sampled_loss
from lm_dynamics.training.batches import CandidateSampler, make_batch

pytestmark = pytest.mark.usefixtures("like_a_large_model")


def problem(tokens, vocabulary):
    torch.manual_seed(0)
    features = torch.randn(tokens, 8, requires_grad=True)
    return features, nn.Linear(8, vocabulary), torch.randint(vocabulary, (tokens,))


def with_gradients(loss, features, decoder):
    return loss, *torch.autograd.grad(3 * loss, [features, decoder.weight, decoder.bias])


@pytest.mark.parametrize("tokens, vocabulary, parts", [(1, 5, 1), (301, 40_000, 3)])
def test_the_chunked_loss_and_its_gradients_equal_autograds(tokens, vocabulary, parts):
    features, decoder, targets = problem(tokens, vocabulary)
    assert chunks(tokens, vocabulary, features.device) == parts
    ours = with_gradients(exact_loss(features, decoder, targets), features, decoder)
    plain = with_gradients(F.cross_entropy(decoder(features), targets), features, decoder)
    torch.testing.assert_close(ours, plain, atol=1e-7, rtol=1e-4)


def test_under_bfloat16_the_loss_and_gradients_stay_float32_and_close():
    features, decoder, targets = problem(50, 100)
    with torch.autocast("cpu"):
        loss = exact_loss(features, decoder, targets)
    plain = with_gradients(F.cross_entropy(decoder(features), targets), features, decoder)
    torch.testing.assert_close(with_gradients(loss, features, decoder), plain, atol=3e-3, rtol=0.02)


def test_a_sample_that_takes_in_every_word_gives_the_exact_loss():
    features, decoder, targets = problem(20, 50)
    window = np.stack([targets, targets])
    batch = make_batch(window, CandidateSampler(np.arange(50), 100), np.random.default_rng(0))
    loss = sampled_loss(features, decoder, batch.targets, batch.candidates)
    torch.testing.assert_close(loss, F.cross_entropy(decoder(features), targets))


def test_the_sampled_softmax_sum_is_unbiased():
    features, decoder, targets = problem(1, 2000)
    sampler, rng = CandidateSampler(5000 // np.arange(1, 2001), 100), np.random.default_rng(0)
    batches = [make_batch(np.stack([targets, targets]), sampler, rng) for _ in range(1000)]
    with torch.no_grad():
        # exp(loss) is the softmax's sum over the target's own term.
        sums = [sampled_loss(features, decoder, b.targets, b.candidates).exp() for b in batches]
        exact = F.cross_entropy(decoder(features), targets).exp()
    assert len(batches[0].candidates[0]) == 128
    assert np.mean(sums) == pytest.approx(float(exact), rel=0.015)


@pytest.mark.parametrize("changed", [lambda x, *_: x.missing, lambda x, weight, _: x @ x.T])
def test_a_private_operator_that_has_gone_or_changed_is_not_used(monkeypatch, changed):
    monkeypatch.setattr(arithmetic, "_onednn_linear", changed)
    monkeypatch.setattr(arithmetic, "_has_onednn", arithmetic._has_onednn.__wrapped__)
    x, weight, bias = torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)
    with torch.no_grad():
        torch.testing.assert_close(arithmetic.linear(x, weight, bias), x @ weight.T + bias)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build has no oneDNN")
def test_the_tested_torch_has_the_fast_operators():
    assert arithmetic._has_onednn()
