import numpy as np
import pytest
import torch

from lm_dynamics.core.errors import DataError

SHORT_WINDOW = {"context_words": 4, "shared_words": 6}


@pytest.mark.parametrize(
    ("cell", "level", "settings"),
    [
        ("lstm", "word", {"warmup": 0}),
        ("lstm", "word", {"warmup": 5, "site": "hidden", **SHORT_WINDOW}),
        ("gru", "word", {"warmup": 5, "condition": "sentence", **SHORT_WINDOW}),
        ("rnn_tanh", "word", {"warmup": 0, "condition": "position", **SHORT_WINDOW}),
        ("gru", "char", {"warmup": 0, "random_contexts": 1}),
    ],
)
def test_batched_curves_equal_a_token_at_a_time_loop(
    analyse, lively, read_slowly, cell, level, settings
):
    model = lively(cell, (7, 5), level)
    tables = analyse(model, **{"random_contexts": 2} | settings)
    curves, (warmup,) = tables["curves.npz"], tables["warmup.jsonl"]
    window, state = len(curves["positions"]), 0 if "site" in settings else -1
    difference, correlation = [[], []], [[], []]
    for trial in tables["trials.jsonl"].itertuples():
        contexts = [trial.context, *trial.random_contexts]
        runs = [read_slowly(model, c + trial.shared, warmup, state=state)[0] for c in contexts]
        for n in range(2):
            states = np.array([run[n][-window:] for run in runs])
            intact, *others = (states - curves[f"mean_{n}"]) / curves[f"deviation_{n}"]
            difference[n].append(abs(np.array(others) - intact).mean(0).T)
            r = [np.corrcoef(intact, other).diagonal(window) for other in others]
            correlation[n].append(np.mean(r, 0))
    for n in range(2):
        error = np.std(difference[n], 0, ddof=1) / np.sqrt(10)
        assert curves[f"difference_{n}"] == pytest.approx(np.mean(difference[n], 0), abs=2e-5)
        assert curves[f"error_{n}"] == pytest.approx(error, abs=2e-5)
        assert curves[f"correlation_{n}"] == pytest.approx(np.array(correlation[n]), abs=2e-5)


def test_many_batches_of_runs_give_the_curves_of_one(analyse, lively, tmp_path):
    model = lively()
    once = analyse(model, condition="conjunction")
    pairs = once["stimuli.jsonl"]
    pairs.assign(random_contexts=[c * 40 for c in pairs.random_contexts]).to_json(
        tmp_path / "many.jsonl", orient="records", lines=True
    )
    many = analyse(model, condition="stimuli", stimuli=str(tmp_path / "many.jsonl"))
    assert many["summary.json"]["trials"]["random_contexts"] == 120
    expected = once["curves.npz"]["difference_1"]
    assert many["curves.npz"]["difference_1"] == pytest.approx(expected, abs=2e-5)


def test_units_are_z_scored_over_the_sample_that_is_painted(analyse, lively, read_slowly):
    model = lively()
    tables = analyse(model, normalisation_tokens=200)
    (tokens,), (warmup,) = tables["activation_tokens.jsonl"], tables["warmup.jsonl"]
    states = read_slowly(model, tokens, warmup)[0][1]
    assert tables["curves.npz"]["mean_1"] == pytest.approx(states.mean(0), abs=1e-5)
    assert tables["curves.npz"]["deviation_1"] == pytest.approx(states.std(0), abs=1e-5)
    expected = (states - states.mean(0)) / states.std(0)
    assert tables["activations.npz"]["state_1"] == pytest.approx(expected, abs=5e-3)


@pytest.mark.filterwarnings("error")
def test_a_dead_unit_is_excluded_and_spoils_no_other(analyse, lively):
    model = lively(widths=(8,))
    with torch.no_grad():
        for weight in model.network.cells[0].parameters():
            weight[2 * 8 + 3] = 0
    tables = analyse(model, resamples=10)
    assert tables["units.csv"].query("excluded != ''")[["unit", "excluded"]].values.tolist() == [
        [3, "dead"]
    ]
    assert np.isfinite(tables["curves.npz"]["correlation_0"]).all()


def test_states_that_overflow_are_refused(analyse, lively):
    model = lively("rnn_relu")
    with torch.no_grad():
        model.network.cells[0].rnn.weight_hh_l0.fill_(5)
    with pytest.raises(DataError, match="overflow"):
        analyse(model)
