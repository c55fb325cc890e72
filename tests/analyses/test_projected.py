"""An LSTM with a `proj_size` is a plain LSTM of low rank, and is measured as one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import lm_dynamics
from lm_dynamics.analyses.concentration.probe import gradients_and_rows
from lm_dynamics.analyses.connectivity.stage import wire
from lm_dynamics.checkpoints import native
from lm_dynamics.measures.connectivity import core_numbers, shuffled_cores
from lm_dynamics.models.recurrent.network import RecurrentNetwork

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(scope="module")
def pair(make_model):
    """A model with a further projection below its decoder, and the same with all multiplied out."""
    model = make_model("projected_lstm", widths=(12, 10))
    shape = replace(model.network.architecture, projection_size=4)
    network = RecurrentNetwork.from_seed(shape, 0)
    weights = {name: 3 * weight for name, weight in network.state_dict().items()}
    network.load_state_dict(weights)
    for n, above in enumerate(["cells.1.rnn.weight_ih_l0", "projection.weight"]):
        narrowing = weights.pop(f"cells.{n}.rnn.weight_hr_l0")
        for name in (f"cells.{n}.rnn.weight_hh_l0", above):
            weights[name] = weights[name] @ narrowing
    plain = RecurrentNetwork.from_weights(replace(shape, proj_sizes=()), weights)
    return replace(model, network=network), replace(model, network=plain)


def test_its_map_connections_and_ablation_are_those_of_the_plain_lstm(pair, analyse):
    ours, plain = (analyse(model, connectivity=True, ablate=[9], z=1.5) for model in pair)
    for table, columns in {
        "units.csv": ["area", "outgoing_norm", "strong_projections"],
        "edges.csv": ["source", "target", "weight"],
        "ablation.csv": ["delta_log_p"],
    }.items():
        found, expected = ours[table][columns], plain[table][columns]
        assert len(found)
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


def test_its_gradients_are_taken_at_its_units(pair):
    top, targets = torch.linspace(-1, 1, 30).view(3, 10), torch.tensor([4, 9, 2])
    found, expected = (gradients_and_rows(model.network, top, targets)[0] for model in pair)
    torch.testing.assert_close(found, expected)


def test_its_projected_state_is_what_pytorch_returns(make_model):
    vocabulary = make_model().vocabulary
    embedding, lstm = nn.Embedding(len(vocabulary), 5), nn.LSTM(5, 9, 2, proj_size=4)
    forward = {"forward": lambda module, ids: module[1](module[0](ids))}
    model = lm_dynamics.load(type("Model", (nn.Sequential,), forward)(embedding, lstm), vocabulary)
    states = model.states(vocabulary.tokens)[1]
    output, (_, cell) = lstm(embedding.weight)
    np.testing.assert_allclose(states["projected"], output.detach(), atol=1e-6)
    np.testing.assert_allclose(states["cell"][-1], cell[1].detach(), atol=1e-6)


def test_it_is_saved_and_counted(pair, tmp_path):
    native.save(pair[0], tmp_path / "ours.ckpt")
    network = lm_dynamics.load(tmp_path / "ours.ckpt").network
    torch.testing.assert_close(network.state_dict(), pair[0].network.state_dict())
    assert network.architecture == pair[0].network.architecture
    assert network.architecture.parameters == sum(map(torch.numel, network.parameters()))


def test_random_products_have_the_cores_of_shuffled_factors_and_not_of_shuffled_entries(make_model):
    rng, found = np.random.default_rng(0), []
    for seed in range(6):
        network = make_model("projected_lstm", widths=(64,), seed=seed).network
        wiring = wire(network, 0, 1, False, np.zeros(network.widths[0], bool))
        entries = shuffled_cores(wiring.weights, wiring.pairs, 3, rng)
        found.append(
            [core_numbers(wiring.edges, 64).max(), *wiring.shuffled_cores(3, rng), *entries]
        )
    real, factors, entries = (part.mean() for part in np.split(np.array(found), [1, 4], axis=1))
    assert abs(factors - real) < 1 < abs(entries - real)


def test_a_core_planted_through_the_projection_beats_shuffled_factors(make_model):
    network = make_model("projected_lstm", widths=(128,)).network
    rnn = network.cells[0].rnn
    rnn.weight_hr_l0.data[0, :8], rnn.weight_hh_l0.data[:8, 0] = 1, 1
    wiring = wire(network, 0, 3, False, np.zeros(network.widths[0], bool))
    cores = core_numbers(wiring.edges, 128)
    assert (cores[:8] == cores.max()).all()
    assert cores.max() > max(wiring.shuffled_cores(19, np.random.default_rng(0)))
