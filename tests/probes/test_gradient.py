import copy

import pytest
import torch
import torch.nn.functional as F

from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from lm_dynamics.probes import gradient
from lm_dynamics.probes.gradient import decoder_rows, output_gradients


def make_case(projection):
    network = RecurrentNetwork.from_seed(
        Architecture("lstm", 30, 6, (7,), projection_size=projection), 0
    )
    generator = torch.Generator().manual_seed(0)
    network.decoder.bias.data.normal_(generator=generator)
    return network, torch.randn(50, 7, generator=generator), torch.arange(50) % 30


@pytest.mark.parametrize("projection", [None, 4])
@pytest.mark.parametrize("tile", [(50, 30), (7, 8), (9, 1)])
def test_the_closed_form_equals_autograd(projection, tile, monkeypatch):
    monkeypatch.setattr(gradient, "_CPU_TILE", tile)
    network, top, targets = make_case(projection)
    found = output_gradients(network, top, targets)
    logits = network.decoder(network.features(top.requires_grad_()))
    F.cross_entropy(logits, targets, reduction="sum").backward()
    torch.testing.assert_close(found, top.grad)


@pytest.mark.parametrize(("word", "bias"), [(3, 22.0), (3, -200.0), (20, 200.0)])
def test_a_probability_that_rounds_to_0_or_1_costs_the_gradient_no_digits(word, bias, monkeypatch):
    monkeypatch.setattr(gradient, "_CPU_TILE", (16, 8))
    network, top, _ = make_case(None)
    network.decoder.bias.data[word] = bias
    targets = torch.full((50,), 3)
    exact = top.double().requires_grad_()
    logits = copy.deepcopy(network).double().decoder(exact)
    F.cross_entropy(logits, targets, reduction="sum").backward()
    found = output_gradients(network, top, targets).double()
    assert ((found - exact.grad).norm(dim=1) / exact.grad.norm(dim=1)).max() < 1e-4


@pytest.mark.parametrize("projection", [None, 4])
def test_a_decoder_row_is_the_gradient_of_its_logit(projection):
    network, top, targets = make_case(projection)
    logits = network.decoder(network.features(top.requires_grad_()))
    logits.gather(1, targets[:, None]).sum().backward()
    torch.testing.assert_close(decoder_rows(network, targets), top.grad)
