import os
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

from lm_dynamics.core.errors import DataError, SettingError
from lm_dynamics.models.arithmetic import measuring, strict_float32
from lm_dynamics.models.protocol import gathered
from lm_dynamics.models.recurrent.cells import CELLS
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from lm_dynamics.models.units import Site, holding

PYTORCH = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "rnn_tanh": nn.RNN,
    "rnn_relu": lambda *sizes: nn.RNN(*sizes, nonlinearity="relu"),
}
TOKENS = ["The", "old", "farmer", "saw", "a", "zeppelin", "near", "the", "river", "."]


@pytest.mark.parametrize("cell", PYTORCH)
def test_step_by_step_states_equal_those_of_a_pytorch_stack(cell):
    torch.manual_seed(0)
    stack, x = PYTORCH[cell](5, 7, 2), torch.randn(9, 3, 5)
    network = RecurrentNetwork.from_seed(Architecture(cell, 11, 5, (7, 7)), seed=0)
    for name, weight in stack.state_dict().items():
        network.state_dict()[f"cells.{name[-1]}.rnn.{name[:-1]}0"].copy_(weight)
    with measuring(network):
        sites = [site for site in network.sites if site.layer >= 0]
        kept = network.run_layers(x, network.zero_state(3), stepwise=True, keep=sites).kept
        torch.testing.assert_close(network.run_layers(x, network.zero_state(3)).top, stack(x)[0])
        for time in range(len(x)):
            last = stack(x[: time + 1])[1]
            expected = {"hidden": last[0], "cell": last[1]} if cell == "lstm" else {"hidden": last}
            for name, states in expected.items():
                torch.testing.assert_close(
                    torch.stack([kept[n, name][time] for n in (0, 1)]), states
                )


def test_the_gates_that_are_reported_explain_the_states(make_model):
    lstm = make_model("lstm").states(TOKENS)[1]
    kept = lstm["forget"][1:] * lstm["cell"][:-1]
    assert np.allclose(lstm["cell"][1:], kept + (lstm["input"] * lstm["candidate"])[1:], atol=1e-6)
    gru = make_model("gru").states(TOKENS)[1]
    fresh = ((1 - gru["update"]) * gru["candidate"])[1:]
    assert np.allclose(gru["hidden"][1:], gru["update"][1:] * gru["hidden"][:-1] + fresh, atol=1e-6)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("silenced", [{}, {0: [1, 4]}, {0: [2], 1: [0, 5]}])
def test_log_probabilities_equal_a_token_at_a_time_loop(make_model, cell, silenced):
    model = make_model(cell, widths=(8, 6))
    tokens = TOKENS * 60  # longer than one window
    ids, network = torch.tensor(model.vocabulary.encode(tokens)), model.network
    states, expected = [None, None], []
    with torch.no_grad():
        for read, following in pairwise(ids):
            x = network.embedding.weight[read][None]
            for layer, each in enumerate(network.cells):
                x, states[layer] = each.rnn(x, states[layer])
                hidden = states[layer][0] if cell == "lstm" else states[layer]
                x[:, silenced.get(layer, [])] = hidden[:, silenced.get(layer, [])] = 0
            expected.append(network.decoder(x[0]).log_softmax(0)[following])
    assert np.allclose(model.log_probabilities(tokens, silenced), expected, atol=1e-5)


def test_a_bare_string_and_units_that_do_not_exist_are_refused(make_model):
    with pytest.raises(DataError, match="tokenize"):
        make_model().log_probabilities("The farmer")
    for silenced in ({1: [8]}, {2: [0]}, {1: [-1]}):
        with pytest.raises(SettingError, match="from 0"):
            make_model().log_probabilities(TOKENS, silenced)


def test_untrained_weights_follow_the_seed_and_spare_the_global_generator():
    shape, before = Architecture("lstm", 9, 4, (4,), tied=True), torch.get_rng_state()
    a, b, c = (RecurrentNetwork.from_seed(shape, seed).embedding.weight for seed in (1, 1, 2))
    assert torch.equal(a, b) and not torch.equal(a, c)
    assert torch.equal(torch.get_rng_state(), before)


def test_measuring_is_strict_float32_and_puts_everything_back(make_model):
    network, rnn = make_model().network.train(), torch.backends.cudnn.rnn
    before = rnn.fp32_precision
    with torch.autocast("cpu"), measuring(network):
        assert network(torch.zeros(3, 2, dtype=torch.long))[0].dtype == torch.float32
        assert rnn.fp32_precision != "tf32" and not network.training
        assert torch.backends.cudnn.conv.fp32_precision != "tf32"  # Mamba has a convolution
    assert network.training and rnn.fp32_precision == before


def test_triton_is_told_to_leave_out_tf32_only_while_a_gpu_measures(monkeypatch):
    monkeypatch.delenv("TRITON_F32_DEFAULT", raising=False)
    with strict_float32(torch.device("cuda")):
        with strict_float32(torch.device("cuda")):
            pass
        assert os.environ["TRITON_F32_DEFAULT"] == "ieee"
    assert "TRITON_F32_DEFAULT" not in os.environ


@pytest.mark.parametrize(
    "shape",
    [Architecture("lstm", 30, 4, (5, 7), True, 4), Architecture("gru", 30, 4, (5, 7), False)],
)
def test_the_size_worked_out_from_a_shape_is_the_real_one(shape):
    assert shape.parameters == sum(w.numel() for w in RecurrentNetwork(shape).parameters())


def test_a_subclass_of_a_cell_does_not_take_its_place():
    lstm = CELLS["lstm"]

    class Mine(lstm):
        pass

    with pytest.raises(SettingError, match="a kind of its own"):

        class Other(lstm):
            kind = "lstm"

    assert type(RecurrentNetwork(Architecture("lstm", 9, 4, (4,))).cells[0]) is lstm


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_wide_first_layer_projects_each_token_once_and_reads_the_same(
    make_model, monkeypatch, cell
):
    network, rows = make_model(cell).network, np.random.default_rng(0).integers(2, 9, size=(4, 30))
    held = holding([{network.space(Site(1, "hidden")): [n]} for n in range(4)])

    def read():
        sites = [network.outputs, list(network.sites)]
        states = [gathered(network.activations(rows, some, prefix=[3])) for some in sites]
        return states, network.score(rows, prefix=[3]), network.score(rows, interventions=held)

    plain, project, tokens = read(), network.cells[0].project, []
    monkeypatch.setattr("lm_dynamics.models.recurrent.network._WIDE", 1)
    network.cells[0].project = lambda x: tokens.append(x.shape[:-1].numel()) or project(x)
    torch.testing.assert_close(read(), plain, equal_nan=True)
    assert tokens == [7] * 4


def test_a_wide_cell_may_project_a_token_to_several_vectors(make_model, monkeypatch):
    network, rows = make_model().network, np.random.default_rng(0).integers(2, 9, size=(4, 30))
    plain, cell = network.score(rows), network.cells[0]
    project, step = cell.project, cell.step
    cell.project = lambda x: project(x).unflatten(-1, (4, -1))
    cell.step = lambda x, state: step(x.flatten(-2), state)
    monkeypatch.setattr("lm_dynamics.models.recurrent.network._WIDE", 1)
    torch.testing.assert_close(network.score(rows), plain, equal_nan=True)
