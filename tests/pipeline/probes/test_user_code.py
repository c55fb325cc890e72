import copy
import random
import sys

import numpy as np
import pytest
import torch

from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.metrics import Row
from lm_dynamics.pipeline.probes.interface import CustomProbe

SOURCE = """
from __future__ import annotations
from dataclasses import dataclass

def share(model, probe_set, tag="NOUN"):
    yield {"metric": "share", "group": tag, "value": probe_set.tags.count(tag)}

@dataclass
class Width:
    layer: int
    def __call__(self, model, probe_set):
        return [{"metric": "width", "value": probe_set.states(model)[self.layer].shape[1]}]

def broken(model, probe_set):
    yield 1 / 0
"""


@pytest.fixture
def working_folder(tmp_path, monkeypatch):
    (tmp_path / "own_probes.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("own_probes", None)


@pytest.mark.parametrize("prefix", ["own_probes.", "own_probes:", "own_probes.py:"])
def test_functions_and_classes_are_named_with_their_arguments(
    working_folder, prepare, make_model, values, toy_tag, prefix
):
    path, model = list(sys.path), make_model(widths=(8, 5))
    custom = [
        {"_target_": f"{prefix}share", "tag": "DET"},
        {"_target_": f"{prefix}Width", "layer": 1},
    ]
    suite = prepare(model, custom=custom)
    measured = values(suite.measure(model).rows)
    assert measured["share", None, "DET", ""] == [*map(toy_tag, suite.probe_set.words)].count("DET")
    assert measured["width", None, "", ""] == 5
    assert sys.path == path


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("nowhere.py:share", "nowhere.py:share could not be loaded: FileNotFoundError"),
        ("nowhere.share", "No module named 'nowhere'"),
        ("own_probes.py:shore", "own_probes.py defines no shore"),
        ("own_probes.Width", "missing 1 required positional argument: 'layer'"),
        ({"_target_": "own_probes.share", "tog": 1}, "share cannot be called"),
    ],
)
def test_a_probe_that_cannot_run_is_refused_at_once(working_folder, prepare, entry, message):
    with pytest.raises(SettingError, match=message):
        prepare(custom=[entry])


def test_a_probes_own_error_comes_with_its_line(working_folder, prepare, make_model):
    suite = prepare(custom="own_probes.py:broken")
    with pytest.raises(SettingError, match=r"ZeroDivisionError.*own_probes.py, line 15"):
        suite.measure(make_model())


@pytest.mark.parametrize("metric", ["svcca_directions", "train_loss"])
def test_a_probe_cannot_take_a_name_that_is_recorded(prepare, make_model, metric):
    suite = prepare(extra=[lambda model, probe_set: [Row(metric, 1, layer=0)]])
    with pytest.raises(SettingError, match=f"gives {metric} .* already recorded"):
        suite.measure(make_model())


def test_a_careless_probe_repeats_and_disturbs_nothing(prepare, make_model):
    def draw():
        return random.random() + np.random.rand() + torch.rand(()).item()  # noqa: NPY002

    def careless(model, probe_set):
        with torch.enable_grad():
            model.network(torch.tensor([[1], [2]]))[0].sum().backward()
        model.network.embedding.weight.zero_()
        return [Row("noise", draw())]

    def restart():
        random.seed(5), np.random.seed(5), torch.manual_seed(5)  # noqa: NPY002

    model, suite = make_model(), prepare(extra=[careless])
    first = suite.measure(model).rows
    restart()
    undisturbed = draw()
    restart()
    with torch.inference_mode():
        assert suite.measure(model).rows == first
    assert draw() == undisturbed
    assert all(weight.grad is None for weight in model.network.parameters())


def test_a_probe_that_edits_its_copy_computes_with_the_edited_weights(prepare, make_model, values):
    def lesion(model, probe_set):
        cell, hidden = model.network.cells[0], torch.ones(1, 8)
        yield {"metric": "intact", "value": float(cell.recur(hidden).abs().sum())}
        for weight in cell.parameters():
            weight.data.zero_()
        yield {"metric": "lesioned", "value": float(cell.recur(hidden).abs().sum())}

    measured = values(prepare(extra=[lesion]).measure(make_model()).rows)
    assert measured["intact", None, "", ""] > 0
    assert measured["lesioned", None, "", ""] == 0


def saliency(model, probe_set):
    """The slope of the top layer's summed output along a shift of every input."""
    probe_set.states(model)  # this sets the network's mode, and then restores it
    network = model.network
    assert not any(part.training for part in network.modules())
    with torch.enable_grad():
        inputs = network.embed(torch.arange(9, device=network.device)[:, None])
        (gradient,) = torch.autograd.grad(
            network.run_layers(inputs, network.zero_state(1)).top.sum(), inputs
        )
    return [Row("saliency", gradient.sum())]


def saliency_by_differences(model):
    network = copy.deepcopy(model.network).double()
    inputs = network.embed(torch.arange(9)[:, None])
    above, below = (
        network.run_layers(inputs + shift, network.zero_state(1)).top.sum().item()
        for shift in (1e-5, -1e-5)
    )
    return (above - below) / 2e-5


def refuse_backward_as_cudnn_does(rnn, inputs, outputs):
    def refuse(gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    if torch.backends.cudnn.enabled and not rnn.training and outputs[0].requires_grad:
        outputs[0].register_hook(refuse)


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn_tanh"])
@pytest.mark.parametrize("device", ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_probe_can_take_gradients_in_evaluation_mode_on_a_gpu(suite, make_model, cell, device):
    model = make_model(cell)
    expected = saliency_by_differences(model)
    if device == "cuda":
        model.network.cuda()
    else:
        for each in model.network.cells:
            each.rnn.register_forward_hook(refuse_backward_as_cudnn_does)
    (row,) = CustomProbe(saliency, seed=0)(model, suite.probe_set)
    assert float(row.value) == pytest.approx(expected, abs=1e-4) and abs(expected) > 0.01
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize("enabled", [True, False])
def test_a_probe_that_fails_leaves_cudnn_as_it_was(make_model, monkeypatch, enabled):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", enabled)
    with pytest.raises(SettingError, match="ZeroDivisionError"):
        CustomProbe(lambda model, probe_set: 1 / 0, seed=0)(make_model(), None)
    assert torch.backends.cudnn.enabled is enabled
