"""`model.timescales`."""

import numpy as np
import pytest
import torch
from scipy import stats

import lm_dynamics
from lm_dynamics import load
from lm_dynamics.core.errors import SettingError
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from tests.training.test_run import weights

BRIEF = ["probes.enabled=false", "probes.steps=[0]", "trainer.max_steps=2"]
SET = "model.timescales=[[3,4],null]"


@pytest.mark.parametrize(("cell", "gate"), [("lstm", "forget"), ("gru", "update")])
def test_without_input_a_unit_forgets_at_its_timescale(cell, gate):
    shape = Architecture(cell, 9, 4, (5, 400), timescales=((0.01, 3, 500), "inverse_gamma"))
    kept = []
    for layer, size in zip(RecurrentNetwork.from_seed(shape, 0).cells, (4, 5), strict=True):
        state = (torch.zeros(1, layer.width).double(),) * len(layer.state_names)
        _, gates = layer.double().step(layer.project(torch.zeros(1, size).double()), state)
        torch.testing.assert_close(gates.get("input", 1 - gates[gate]), 1 - gates[gate])
        kept.append(-1 / gates[gate][0].log().detach().numpy())
    np.testing.assert_allclose(kept[0], [0.01, 3, 500, 0.01, 3], rtol=1e-5)
    assert stats.kstest(kept[1], stats.invgamma(0.56).cdf).statistic < 0.002


@pytest.mark.parametrize(
    "recipe",
    [
        ["optimizer.weight_decay=0.01"],
        ["optimizer=fast", "trainer.accumulate_grad_batches=2"],
        # It shrinks every weight, even one with no gradient and no weight decay.
        ["+optimizer._target_=torch.optim.ASGD", "+optimizer.lambd=0.5"],
    ],
)
def test_only_the_set_biases_stay_fixed_also_after_resuming(train, tmp_path, recipe):
    train(tmp_path, *BRIEF, SET, *recipe)
    train(tmp_path, *BRIEF, SET, *recipe, "trainer.max_steps=4", "resume=true")
    first, last = weights(tmp_path, "step-000000"), weights(tmp_path)
    for name in ("bias_ih_l0", "bias_hh_l0"):
        same = [(first[key] == last[key]).tolist() for key in first if key.endswith(name)]
        assert same == [[True] * 24 + [False] * 24, [False] * 48]


@pytest.mark.parametrize("learned", [False, True])
def test_fine_tuning_keeps_them_unless_they_are_to_be_learned(train, story, tmp_path, learned):
    brief = [*BRIEF, f"data.path={story}"]
    first = train(tmp_path / "first", *brief, SET, "model.cell=gru")
    asked = [f"init={first}/checkpoints/last.ckpt", f"model.learn_timescales={learned}"]
    second, key = train(tmp_path / "second", *brief, *asked), "cells.0.rnn.bias_ih_l0"
    assert weights(first)[key][12:24].equal(weights(second)[key][12:24]) != learned


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_the_map_recovers_them(train, toy_text, tmp_path, cell):
    timescales = [1, 2, 4, 8, 16, 32]
    asked = [f"model.timescales=[{timescales}]", "model.num_layers=1", f"model.cell={cell}"]
    run = train(tmp_path, *BRIEF, *asked, "optimizer=fast", "trainer.max_steps=20")
    model = load(run / "checkpoints" / "last.ckpt")
    units = lm_dynamics.analyze(model, toy_text, preset="timescales", trials=12).units
    assert stats.spearmanr(units.area, timescales * 2).statistic > 0.9


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ([SET, "model.cell=rnn_tanh"], "lstm or gru"),
        ([SET, "model=transformer"], "for a recurrent model"),
        (["model.timescales=[[3,4]]"], "each layer"),
        *[
            ([f"model.timescales={value}"], r"\[\[3,4\],inverse_gamma\]")
            for value in ("[3,4]", "[[0],null]", "[[],null]", "[gamma,null]", "inverse_gamma")
        ],
    ],
)
def test_timescales_that_cannot_be_set_are_refused(start_run, tmp_path, asked, named):
    with pytest.raises(SettingError, match=named):
        start_run(tmp_path / "run", *asked)
    assert not (tmp_path / "run").exists()
