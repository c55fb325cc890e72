import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lm_dynamics.checkpoints.loading import load
from lm_dynamics.core.errors import CheckpointError
from lm_dynamics.text.vocabulary import Vocabulary


class Theirs(nn.Module):
    def __init__(self, batch_first=False):
        super().__init__()
        self.table, self.drop = nn.Embedding(23, 6), nn.Dropout(0.5)
        self.core = nn.LSTM(6, 6, 2, dropout=0.5, batch_first=batch_first)
        self.readout = nn.Linear(6, 23)

    def states(self, ids, hidden=None):
        return self.core(self.drop(self.table(ids)), hidden)[0]

    def logits(self, ids):
        return self.readout(self.states(ids))

    def forward(self, ids):
        return self.logits(ids)


def variant(forward, **options):
    return type("Variant", (Theirs,), {"forward": forward})(**options)


class Stateful(Theirs):
    def __init__(self):
        super().__init__()
        self.register_buffer("carried", torch.ones(2, 32, 6))
        self.calls = []

    def forward(self, ids):
        self.calls.append((random.random(), np.random.rand(), torch.rand(1)))  # noqa: NPY002
        output, (self.carried, _) = self.core(self.table(ids), (self.carried, self.carried))
        return self.readout(output)


SAME = {
    "logits": Theirs,
    "batch first": lambda: Theirs(batch_first=True),
    "needs a state": lambda: variant(
        lambda m, x, hidden: (m.readout(m.states(x, hidden)).flatten(0, 1).log_softmax(1), hidden)
    ),
    "probabilities in a dict": lambda: variant(lambda m, x: {"logits": m.logits(x).softmax(-1)}),
    "classes second": lambda: variant(lambda m, x: m.logits(x).transpose(1, 2), batch_first=True),
    "last step": lambda: variant(lambda m, x: m.logits(x)[-1]),
    "stops at the states": lambda: variant(lambda m, x: m.states(x)),
    "carries its state": Stateful,
}


@pytest.mark.parametrize("form", SAME)
def test_a_live_module_is_confirmed_however_it_is_called(words, assert_computes, warnings, form):
    module = SAME[form]()
    assert_computes(load(module, words), module.eval().logits)
    assert warnings == []


DIFFERENT = {
    "residual": lambda m, x: m.readout(m.states(x) + m.table(x)),
    "scaled embedding": lambda m, x: m.readout(m.core(m.table(x) * 6**0.5)[0]),
    "tanh": lambda m, x: m.readout(m.states(x).tanh()),
    "temperature": lambda m, x: m.logits(x) / 1.1,
    "backwards": lambda m, x: m.logits(x.flip(0)).flip(0),
}


@pytest.mark.parametrize("form", DIFFERENT)
def test_what_forward_adds_is_refused_even_while_the_weights_are_zero(words, form):
    module = variant(DIFFERENT[form])
    nn.utils.vector_to_parameters(torch.zeros(10_000), module.parameters())
    with pytest.raises(CheckpointError, match="forward pass gives other values"):
        load(module, words)
    assert load(module, words, verify=False).network.architecture.widths == (6, 6)


def test_loading_leaves_the_module_and_the_random_streams_alone(words):
    module, seen = Stateful().train(), []
    module.drop.eval()
    module.logits(torch.arange(9)).sum().backward()
    before = copy.deepcopy(module.state_dict())
    gradient = module.readout.weight.grad.clone()
    module.core.register_forward_hook(lambda *_: seen.append(1))

    def streams():
        numpy = np.random.get_state()  # noqa: NPY002
        return random.getstate(), numpy[1].tolist(), numpy[2], torch.get_rng_state().tolist()

    start = streams()
    model = load(module, words)
    assert streams() == start
    for weight in model.network.parameters():
        weight.data.zero_()
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(module.readout.weight.grad, gradient)
    assert (module.training, module.core.training, module.drop.training) == (True, True, False)
    assert (seen, module.calls, model.network.training) == ([], [], False)


def test_a_module_loads_inside_autocast_and_inference_mode(words, assert_computes, warnings):
    module = Theirs().bfloat16()
    with torch.autocast("cpu"), torch.inference_mode():
        model = load(module, words)
    assert_computes(model, module.float().eval())
    assert warnings == []


def test_a_lightning_module_without_forward_is_confirmed_inside(words, assert_computes, warnings):
    import pytorch_lightning
    import torchmetrics

    module = pytorch_lightning.LightningModule()
    module.net, module.loss = nn.DataParallel(Theirs()), nn.CrossEntropyLoss(torch.ones(23))
    module.score, module.vocab = torchmetrics.MeanMetric(), Vocabulary(words)
    module.trainer = pytorch_lightning.Trainer(logger=False)
    model = load(module)
    assert model.vocabulary.tokens == tuple(words)
    assert_computes(model, module.net.module.eval())
    assert warnings == []


def test_a_decoder_tied_inside_forward_is_found(words, assert_computes):
    module = variant(lambda m, x: F.linear(m.states(x), m.table.weight)).eval()
    del module.readout
    assert_computes(load(module, words), module)


def test_a_module_that_cannot_be_called_loads_with_a_warning(words, assert_computes, warnings):
    module = variant(lambda m, batch: m.logits(batch["ids"])).eval()
    assert_computes(load(module, words), module.logits)
    assert "could not be called" in warnings[0]
    module.squash = nn.ReLU()
    with pytest.raises(CheckpointError, match="leaves out squash"):
        load(module, words)


def test_an_unused_parameter_is_refused_by_name(words):
    module = Theirs()
    module.start = nn.Parameter(torch.zeros(2, 1, 6))
    with pytest.raises(CheckpointError, match="leaves out start"):
        load(module, words)


def test_a_built_vocabulary_is_used_as_it_is(words):
    vocabulary = Vocabulary(words, unknown="word3")
    assert load(Theirs(), vocabulary).vocabulary is vocabulary
    with pytest.raises(CheckpointError, match="has 22 entries, but Theirs embeds 23"):
        load(Theirs(), Vocabulary(words[1:]))


def test_a_loaded_model_and_its_network_load_as_copies(make_model, warnings):
    model = make_model("gru", (8, 5))
    tokens = model.tokenize("The farmer saw a river.")
    for again in (load(model), load(model.network, model.vocabulary)):
        assert np.array_equal(again.log_probabilities(tokens), model.log_probabilities(tokens))
        assert again.network.decoder.weight.data_ptr() != model.network.decoder.weight.data_ptr()
    assert warnings == []


@pytest.mark.gpu
def test_a_module_on_cuda_stays_there_and_gives_a_copy_on_the_cpu(words, assert_computes, warnings):
    module = Theirs().cuda().eval()
    model = load(module, words)
    assert module.table.weight.is_cuda
    assert model.network.device.type == "cpu"
    assert_computes(model, module.cpu())
    assert warnings == []
