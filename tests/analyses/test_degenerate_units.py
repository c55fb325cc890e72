"""Dead units, counters and untrained weights give no finding about memory or connections."""

import numpy as np
import pytest
import torch

from lm_dynamics import Results, load
from lm_dynamics.report.gains import has_learned
from tests.conftest import contents

LIVE = [1, 6, 7, 12, 19, 20, 26, 31]
DEAD = sorted(set(range(32)) - set(LIVE))


@pytest.fixture(scope="module")
def mostly_dead(lively):
    """One layer of 32 units with Gaussian weights, of which only `LIVE` have any."""

    def make(seed):
        model = lively(widths=(32,), seed=seed)
        rnn = model.network.cells[0].rnn
        rnn.weight_hh_l0.data.normal_(0, 0.2, generator=torch.Generator().manual_seed(seed))
        for weight in rnn.parameters():
            weight.data.view(4, 32, -1)[:, DEAD] = 0
        rnn.weight_hh_l0.data[:, DEAD] = 0
        return model

    return make


def test_live_units_among_dead_ones_are_wired_as_if_they_were_alone(analyse, mostly_dead, lively):
    for seed in range(3):
        model, alone = mostly_dead(seed), lively(widths=(8,))
        weights = model.network.cells[0].rnn.weight_hh_l0.data.view(4, 32, 32)[:, LIVE][..., LIVE]
        alone.network.cells[0].rnn.weight_hh_l0.data.copy_(weights.reshape(32, 8))
        tables, expected = (
            analyse(m, connectivity=True, z=1.5, passages=0) for m in (model, alone)
        )
        summary, wanted = (each["summary.json"]["connectivity"] for each in (tables, expected))
        assert summary["core"] == wanted["core"] and summary["core"]["k"] > 0
        assert summary["counts"] == wanted["counts"] and summary["controllers"] == []
        units = tables["units.csv"]
        for column in ("distance_from_centre", "strong_projections", "core_number"):
            assert units[column][LIVE].tolist() == pytest.approx(expected["units.csv"][column])
        assert units.query("excluded == 'dead'").unit.tolist() == DEAD
        assert tables["correlations.csv"].n.max() == 8
        assert (tables["layers.csv"].dead[0], summary["dead"]) == (24, 24)
    said = [each for each in contents(tables).findings if "24 dead units" in each.sentence]
    assert {finding.analysis for finding in said} == {"timescales", "connectivity"}


def test_a_group_is_ranked_among_as_many_live_units_even_without_a_map(analyse, mostly_dead):
    tables = analyse(mostly_dead(0), enabled=False, ablate=[*LIVE[:2], DEAD[0]], random_groups=20)
    others = tables["ablation_draws.csv"].query("kind != 'group'")
    assert set(others.kind) == {"random", "fixed", "matched"}
    for units in others.units.str.split():
        assert len(units) == 2 and set(map(int, units)) <= set(LIVE)


def test_a_group_of_dead_units_is_not_ranked(analyse, mostly_dead):
    row = analyse(mostly_dead(0), enabled=False, ablate=DEAD[:2])["ablation.csv"].iloc[0]
    assert (row.delta_p, row.fixed_groups, row.verdict) == (0, 0, "inconclusive")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("cell", "warmup"), [("lstm", 100), ("lstm", 0), ("gru", 0)])
def test_units_that_only_settle_from_their_first_state_are_dead(analyse, make_model, cell, warmup):
    model = make_model(cell)
    for name, weight in model.network.named_parameters():
        if "bias" not in name:
            weight.data.zero_()
        elif "bias_ih" in name:
            weight.data[8:16] = torch.linspace(0, 2.2, 8)  # the gate that keeps the old state
    tables = analyse(
        model, warmup=warmup, normalisation_tokens=400, connectivity=True, resamples=5, ablate=[1]
    )
    assert tables["units.csv"].half_time.isna().all()
    assert set(tables["units.csv"].excluded) == {"dead"}
    assert not clear_findings(tables)


@pytest.fixture(scope="module")
def counting(plant):
    """Units 0 and 1 add about 1 for each token. Units 2 and 3 keep the words, and 4 to 7 do not."""
    model = plant([1e6, 1e6, 30, 1e6, 1, 1, 1, 1])
    rnn = model.network.cells[0].rnn
    rnn.weight_hh_l0.data.zero_()
    rnn.bias_ih_l0.data.view(4, 8)[2, :2] = 3
    rnn.weight_ih_l0.data.view(4, 8, -1)[2, 0] = 0
    rnn.weight_ih_l0.data.view(4, 8, -1)[2, 1] *= 0.5
    # Unit 3 sums a value of each word that is 0 on average, so length alone does not move it.
    embedding, words = model.network.embedding.weight.data, model.vocabulary
    embedding[:, 0] = 0
    embedding[words.encode(["near", "in", "behind"]), 0] = 1
    embedding[words.encode(["with", "under", "from"]), 0] = -1
    rnn.weight_ih_l0.data.view(4, 8, -1)[2, 3] = torch.eye(6)[0]
    return model


def test_a_unit_that_counts_tokens_is_not_long_in_any_condition(analyse, counting):
    tables = analyse(counting, trials=20, conditions=["shuffled"], resamples=5)
    units, layer = tables["units.csv"], tables["layers.csv"].iloc[0]
    assert units.speed.tolist() == ["counter"] * 2 + ["long"] * 2 + ["short"] * 4
    assert units[["half_time", "area", "slow_rank", "ci_low"]][:2].isna().all(axis=None)
    assert set(units.nsmallest(2, "slow_rank").unit) == {2, 3}
    assert (layer.counters, layer.share_long, layer.slower_than_window) == (2, 2 / 8, 2)
    assert tables["curves.npz"]["area_0"].mean() == pytest.approx(units.area[2:].mean())
    assert "long" not in set(tables["conditions.csv"].query("unit < 2").speed)


def test_the_papers_method_calls_counters_long(analyse, counting):
    assert analyse(counting, find_counters=False)["units.csv"].speed[:2].tolist() == ["long"] * 2


def clear_findings(tables):
    return [finding for finding in contents(tables).findings if finding.clear]


@pytest.mark.parametrize("kind", ["lstm", "gru", "gpt2"])
def test_an_untrained_model_gets_no_finding(analyse, make_model, make_hf, kind):
    for seed in range(3):
        model = load(*make_hf(seed=seed)) if kind == "gpt2" else make_model(kind, seed=seed)
        tables = analyse(model, untrained=True, connectivity=True, z=1.5, passages=0)
        assert not clear_findings(tables)


def test_the_most_harmful_units_of_an_untrained_model_do_not_matter(analyse, make_model):
    model, few = make_model(widths=(40,)), {"enabled": False, "passages": 1, "matched_groups": 0}
    draws = analyse(model, ablate=[0], **few)["ablation_draws.csv"].query("tokens == 'all'")
    worst = draws.sort_values("delta_p").units.drop_duplicates()[:4].astype(int).tolist()
    tables = analyse(model, ablate=worst, **few)
    row = tables["ablation.csv"].iloc[0]
    assert row.fixed_rank <= 5 and row.delta_p < 0
    assert row.verdict == "no clear harm" and not clear_findings(tables)


def test_short_units_are_no_integrators_however_central(analyse, plant):
    model = plant(np.linspace(0.5, 2, 48).tolist())
    model.network.cells[0].rnn.weight_hh_l0.data[:, -20:] *= 0.2
    summary = analyse(model, connectivity=True, passages=0)["summary.json"]["connectivity"]
    assert summary["integrator_test"]["p"] < 0.01 and summary["integrators"] == []


def test_only_a_model_that_uses_the_order_of_words_has_learned(analyse, lively, toy_documents):
    model = lively(widths=(16,))
    ids, decoder = model.codec.encode(toy_documents[:2]).ids, model.network.decoder
    decoder.weight.data.zero_()
    decoder.bias.data = (
        torch.tensor(np.bincount(ids, minlength=len(decoder.bias)) + 0.1).log().float()
    )
    assert not has_learned(Results(analyse(model)))
    states = torch.tensor(model.states(model.vocabulary.decode(ids))[0]["hidden"])
    optimizer = torch.optim.Adam(decoder.requires_grad_().parameters(), 0.3)
    for _ in range(30):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(decoder(states[:-1]), torch.tensor(ids[1:])).backward()
        optimizer.step()
    assert has_learned(Results(analyse(model)))
