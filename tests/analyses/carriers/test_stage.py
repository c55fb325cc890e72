from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import lm_dynamics
from lm_dynamics.analyses.carriers import stage
from lm_dynamics.analyses.carriers.report import findings
from lm_dynamics.api.results import Results
from lm_dynamics.models.units import Site, holding
from lm_dynamics.text.reading import parse_text
from tests.conftest import NOUNS

ASKED = {"enabled": False, "function": ("windows",), "carrier_passages": 12}


def topical(words, tokenizer):
    """Each stretch of the text has words of its own."""
    rng = np.random.default_rng(0)
    topics = [rng.choice(words, 3, replace=False) for _ in range(12)]
    lines = [" ".join(rng.choice(topic, 44)) + "." for topic in topics for _ in range(4)]
    return parse_text("\n\n".join(lines), tokenizer)


@pytest.fixture(scope="module")
def remembering(make_model):
    """An LSTM of 60 units, of which the first 6 each tally one word and predict it again."""
    model = make_model(widths=(60,))
    ids, network = model.vocabulary.find(NOUNS[:6]).tolist(), model.network
    rnn = network.cells[0].rnn
    with torch.no_grad():
        for weights in (rnn.weight_hh_l0, rnn.bias_hh_l0, rnn.bias_ih_l0, network.decoder.weight):
            weights.zero_()
        inputs, biases = rnn.weight_ih_l0.view(4, 60, -1), rnn.bias_ih_l0.view(4, 60)
        network.embedding.weight[ids, :6], inputs[:, :6] = torch.eye(6), 0
        inputs[2, :6, :6], biases[1, :6] = 0.3 * torch.eye(6), 4
        network.decoder.weight[ids, :6] = 8 * torch.eye(6)
    return model, topical(NOUNS[:6], model.tokenizer)


def test_planted_slow_units_and_directions_carry_the_whole_gain(remembering, analyse):
    model, documents = remembering
    trials = {"condition": "position", "directions": 6, "direction_passages": 0}
    results = Results(analyse(model, documents, **ASKED | trials | {"window_after": 32}))
    rows = results.carriers.set_index("kind")
    assert rows["size"].to_dict() == {"units": 6, "directions": 6} and rows["gain_low"].min() > 0.01
    assert rows.loc["units", ["share", "random_share"]].tolist() == pytest.approx([1, 0], abs=1e-4)
    assert rows["share"]["directions"] == pytest.approx(1, abs=0.05)
    assert abs(rows["random_share"]["directions"] - 1) > 0.1 and rows["overlap"]["directions"] > 0
    shares = rows[["share", "share_low", "share_high"]].to_numpy().tolist()
    assert [[f.value, f.ci_low, f.ci_high] for f in findings(results)][1:] == shares
    assert shares[0] == pytest.approx([1, 1, 1], abs=1e-3) and shares[1][1] < shares[1][2]


@pytest.mark.gpu
def test_slow_groups_are_held_on_cuda_as_on_the_cpu(remembering, analyse, monkeypatch):
    """The models that the check of a GPU trains have too little gain for any group to be held."""

    def numbers(device):
        model, documents = remembering
        model = replace(model, network=model.network.copy().to(device))
        asked = {"condition": "position", "directions": 6, "direction_passages": 2}
        tables = analyse(model, documents, **ASKED | asked | {"window_after": 32})
        together = tables["direction_costs.csv"]["cost"].iloc[-1]
        return [*tables["carriers.csv"][["gain", "share"]].to_numpy().ravel(), together]

    monkeypatch.setattr("lm_dynamics.analyses.directions.holding.VERDICT_GROUPS", 2)
    expected = numbers("cpu")
    assert len(expected) == 5 and np.min(expected) > 0.01
    assert numbers("cuda") == pytest.approx(expected, rel=1e-2)


def test_the_gain_is_that_of_reading_token_by_token(
    lively, toy_documents, make_job, small, read_slowly
):
    model = lively(widths=(6,))
    model.network.cells[0].rnn.bias_hh_l0.data[6:12] = 4  # so that it remembers
    job = make_job(model, toy_documents[:1], small())
    passages = job.material.text.passages(2, 88, "any")

    def score(row):
        _, probabilities = read_slowly(model, model.vocabulary.decode(row), layer=0, units=[2])
        return np.log(probabilities[np.arange(63, 87), row[64:]]).mean()

    expected = score(passages[0]) - score(np.append(passages[1, :56], passages[0, 56:]))
    gains = stage._gains(job, passages, {model.network.space(Site(0, "hidden")): [2]}, holding)
    assert gains[0] == pytest.approx(expected, abs=1e-5) and abs(expected) > 1e-3


def test_random_heads_are_others_of_the_slowest_heads_layers(
    make_hf, toy_documents, make_job, small
):
    job = make_job(lm_dynamics.load(*make_hf(num_attention_heads=4)), toy_documents[:1], small())
    far = {"layer": [0] * 4 + [1] * 4, "unit": [0, 1, 2, 3] * 2, "far": [1, 1, 1, 1, 2, 9, 3, None]}
    job.tables["head_windows.csv"] = pd.DataFrame(far)
    ((kind, variants, hold, _),) = stage._slow_units(job, job.material.text)
    held = [{(s.site.layer, n) for s in units for n in units[s]} for units in variants]
    assert (kind, held[0], set().union(*held[1:])) == ("heads", {(1, 1)}, {(1, 0), (1, 2)})
    (slowest,) = hold(variants[:1])
    assert slowest.values.shape == (16,) and slowest.values.any()  # their means, and not 0


def test_an_untrained_model_has_no_gain_to_divide(make_model, analyse):
    results = Results(analyse(make_model(), **ASKED))
    assert results.carriers[["share", "random_share"]].isna().all(axis=None)
    assert [each.measure for each in findings(results)] == ["distant_gain"]
