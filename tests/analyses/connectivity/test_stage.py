import numpy as np
import pandas as pd
import pytest
import torch

from lm_dynamics.analyses.connectivity.stage import choose_z, summarise, unit_columns, wire
from lm_dynamics.pipeline.plan import make_plan


def recurrent_weights(model):
    return model.network.cells[-1].rnn.weight_hh_l0.data


@pytest.mark.parametrize(("seed", "width"), [(0, 128), (1, 128), (2, 128), (3, 128), (4, 300)])
def test_gaussian_weights_have_a_core_but_no_controllers(make_model, small, seed, width):
    model = make_model(widths=(width,))
    recurrent_weights(model).normal_(generator=torch.Generator().manual_seed(seed))
    plan = make_plan(model, small(), seed)
    dead = np.zeros(width, bool)
    wiring = wire(model.network, 0, choose_z(model.network, plan, dead), False, dead)
    unmapped = dict.fromkeys(["slow_rank", "half_time", "area"], np.nan)
    roles = summarise(wiring, unit_columns(wiring).assign(speed="", **unmapped), plan)
    assert wiring.z == 3
    assert roles.core.size > 0
    assert roles.controllers == []


@pytest.mark.parametrize(
    ("cell", "gates"),
    [("lstm", {0: "input", 1: "forget"}), ("gru", {1: "update"}), ("rnn_tanh", {0: "candidate"})],
)
def test_a_source_is_a_column_of_the_gates_that_count(analyse, make_model, cell, gates):
    model = make_model(cell, widths=(8, 40))
    weights = recurrent_weights(model)
    for block in range(len(weights) // 40):
        weights[40 * block + 10 + block, 3] = -9
    tables = analyse(model, connectivity=True, z=5, passages=0)
    expected = [[1, 3, 10 + block, gate, -9] for block, gate in gates.items()]
    for name in ("projections.csv", "edges.csv"):
        assert tables[name].iloc[:, :5].values.tolist() == expected
    counts = tables["units.csv"].query("strong_projections > 0")
    assert counts[["layer", "unit", "strong_projections"]].values.tolist() == [[1, 3, len(gates)]]
    listed = tables["connections.csv"].query("weight == -9").groupby("direction")
    targets = [10 + block for block in gates]
    assert listed.unit.agg(list).to_dict() == {"out": [3] * len(gates), "in": targets}
    assert listed.other.agg(list).to_dict() == {"out": targets, "in": [3] * len(gates)}


@pytest.mark.parametrize(("strong", "asked", "z"), [(10, None, 5), (9, None, 3), (10, 3.5, 3.5)])
def test_z_is_the_highest_with_a_projection_for_every_four_units(
    make_model, small, strong, asked, z
):
    model = make_model(widths=(40,))
    recurrent_weights(model)[0, :strong] = 9
    assert choose_z(model.network, make_plan(model, small(z=asked), 0), np.zeros(40, bool)) == z


def test_an_untrained_model_has_no_projections_and_says_so(analyse, make_model):
    tables = analyse(make_model(widths=(32,)), connectivity=True)
    assert all(tables[name].empty for name in ("projections.csv", "edges.csv", "profile.csv"))
    assert not tables["units.csv"].core_number.any()
    assert any("no strong projections" in note for note in tables["summary.json"]["notes"])
    r = tables["correlations.csv"].query("x == 'strong_projections'").r
    assert set(pd.isna(r)) == {True}
