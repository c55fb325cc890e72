from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import lm_dynamics
from lm_dynamics.analyses.context.report import SECTIONS
from lm_dynamics.analyses.context.stage import Context
from lm_dynamics.analyses.context.tables import CONTEXT
from lm_dynamics.api.results import Results
from lm_dynamics.models.language_model import LanguageModel, Origin
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from lm_dynamics.pipeline.stages import run_stages
from lm_dynamics.text.reading import parse_text
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary

TOKENS = ["ka", "mi", "<unk>"]


def findings(results):
    return {each.measure: each for each in SECTIONS[0].findings(results) if each}


def sees_only(k, step=None):
    """A shift register of k tokens, which predicts that the oldest of them comes again."""
    network = RecurrentNetwork.from_seed(Architecture("rnn_tanh", 3, 1, (k,)), 0)
    with torch.no_grad():
        for weight in network.parameters():
            weight.zero_()
        network.embedding.weight[:2, 0] = torch.tensor([1.0, -1])
        network.cells[0].rnn.weight_ih_l0[0] = 10
        network.cells[0].rnn.weight_hh_l0.diagonal(-1).fill_(10)
        network.decoder.weight[:2, -1] = torch.tensor([1.5, -1.5])
        network.decoder.bias[2] = -30
    return LanguageModel(network, Vocabulary(TOKENS), Tokenizer(eos="none"), Origin(step=step))


def echoing(k):
    """Each word repeats the one k before it, 19 times in 20."""
    flips = np.random.default_rng(0).random((5000 // k, k)) < 0.05
    flips[0] = np.arange(k) % 3 == 0
    return parse_text(" ".join(TOKENS[n] for n in flips.cumsum(0).ravel() % 2), Tokenizer())


@pytest.fixture(scope="module")
def measure(make_job, small):
    def run(model, documents, earlier=(), stage=None, **settings):
        job = make_job(model, documents, small(enabled=False, **settings))
        return Results(run_stages([stage or Context()], job, earlier))

    return run


@pytest.mark.parametrize("k", [1, 2, 5, 10, 20, 50])
def test_a_model_that_sees_only_k_tokens_has_effective_context_k(measure, k):
    results = measure(sees_only(k), echoing(k))
    ((reach, low, high),) = results.effective_context[
        ["effective_context", "ci_low", "ci_high"]
    ].values
    assert reach == high == k and 0.4 * k <= low <= k
    rows = results.context
    assert rows[rows.distance >= k].loss_increase.abs().max() < 1e-5
    assert (rows.query(f"distance < {k} and manipulation == 'cut'").ci_low > 0.2).all()
    said = findings(results)["effective_context"]
    assert (said.value, said.ci_low, said.ci_high, said.clear) == (k, low, high, k > 1)
    assert f" {k} word" in said.sentence


def test_the_interval_holds_a_context_that_lies_between_two_distances(measure):
    reach = measure(sees_only(7), echoing(7)).effective_context.iloc[0]
    assert 5 < reach.ci_low <= 7 <= reach.ci_high <= 10


def settling(step=None):
    """It reads nothing. Its one unit climbs from zero, and then gives each word its share."""
    model = sees_only(1, step)
    with torch.no_grad():
        rnn = model.network.cells[0].rnn
        rnn.weight_ih_l0.zero_(), rnn.weight_hh_l0.fill_(1), rnn.bias_ih_l0.fill_(0.05)
        model.network.decoder.weight[:, 0] = torch.tensor([0, 0, -16.0])
        model.network.decoder.bias[2] = 4
    return model


def test_settling_from_a_zero_state_is_not_context(measure):
    results = measure(settling(step=9), echoing(5), [settling(step=3)])
    cuts = results.context.query("manipulation == 'cut' and distance == 5")
    assert (cuts.ci_low > 0.05).all()
    assert results.effective_context.effective_context.tolist() == [1, 1]
    assert [(each.value, each.clear) for each in findings(results).values()] == [(1, False)]


@pytest.mark.parametrize("seed", range(12))
def test_random_weights_that_heed_the_context_do_not_use_it(measure, toy_documents, lively, seed):
    model = lively(seed=seed)
    for weight in model.network.cells.parameters():
        weight.data.mul_(4)
    results = measure(model, toy_documents[:2], context_distances=[1, 2, 5, 10])
    assert results.effective_context[["effective_context", "ci_high"]].values.tolist() == [[1, 1]]


def test_a_small_change_in_the_model_makes_a_small_change_in_its_effective_context(measure):
    reaches, documents = [], echoing(15)
    for weight in (0.008, 0.016, 0.024):  # what lies 15 words back is worth 0.7%, 1.4% and 2.1%
        model = sees_only(15)
        model.network.decoder.weight.data[:2, -1] = torch.tensor([weight, -weight])
        results = measure(model, documents, context_distances=[5, 10, 20])
        reaches.append(results.summary["context"]["effective_context"])
    assert reaches[0] == 5 and 10 < reaches[1] < reaches[2] < 20


def test_other_distances_find_any_k_and_too_short_ones_say_so(measure):
    measured = measure(sees_only(7), echoing(7), context_distances=range(1, 10))
    assert measured.summary["context"]["effective_context"] == 7
    measured = measure(sees_only(7), echoing(7), context_distances=[2, 3])
    said = findings(measured)["effective_context"]
    assert said.clear and np.isnan(said.value) and "more than 3 words" in said.sentence
    unsure = measured.tables | {
        "effective_context.csv": measured.effective_context.assign(ci_low=3)
    }
    sentence = findings(Results(unsure))["effective_context"].sentence
    assert "seems to use more than 3 words" in sentence and "down to 3 words" in sentence


def test_the_methods_name_only_the_distances_at_which_each_thing_was_done(measure):
    measured = measure(sees_only(7), echoing(7), context_distances=[2, 5, 9])
    rows = measured.context.query("manipulation == 'cut' or distance == 9")
    for ways, said in {
        ("cut", "shuffled"): "was cut beyond 2, 5 and 9; shuffled beyond 9 words",
        ("cut",): "was cut beyond 2, 5 and 9 words",
    }.items():
        tables = measured.tables | {"context.csv": rows[rows["manipulation"].isin(ways)]}
        assert said in next(SECTIONS[0].methods(Results(tables)))


def test_the_default_and_the_function_preset_give_one_effective_context():
    text = " ".join(np.random.default_rng(0).choice(TOKENS[:2], 20_000))
    only = {"function": ["context"], "enabled": False, "context_distances": [1, 2, 5]}
    default, function = (
        lm_dynamics.analyze(sees_only(2), text, preset=preset, **only)
        for preset in ("default", "function")
    )
    assert default.context.equals(function.context)
    assert default.effective_context.equals(function.effective_context)


def test_a_series_gives_the_effective_context_at_each_step(measure):
    blind = sees_only(5, step=0)
    blind.network.decoder.weight.data.zero_()
    results = measure(sees_only(5, step=9), echoing(5), [blind])
    spiking = [blind, sees_only(5, step=1), replace(blind, origin=Origin(step=2))]
    assert findings(measure(sees_only(5, step=9), echoing(5), spiking))["context_gain"].step == 9
    assert results.effective_context[["step", "effective_context"]].values.tolist() == [
        [0, 1],
        [9, 5],
    ]
    assert results.context.groupby("step").manipulation.nunique().tolist() == [1, 3]
    gain = findings(results)["context_gain"]
    assert (gain.value, gain.control, gain.clear, gain.step) == (5, 1, True, 9)
    everything = measure(sees_only(5, step=9), echoing(5), [blind], context_over_training="all")
    assert everything.context.groupby("step").manipulation.nunique().tolist() == [3, 3]


@pytest.mark.parametrize("kind", ["word", "char", "subword"])
def test_losses_and_intervals_equal_a_plain_loop(kind, measure, lively, make_hf, toy_documents):
    if kind == "subword":
        network, tokenizer = make_hf(max_position_embeddings=72)
        model = lm_dynamics.load(network, vocab=tokenizer)
    else:
        model = lively(level=kind)
    stage = Context()
    documents = [
        replace(
            toy_documents[0], sentences=toy_documents[0].sentences[: 40 if kind == "word" else 16]
        )
    ]
    results = measure(model, documents, stage=stage, context_distances=[2, 10, 500])
    assert "stops at a distance of 10" in " ".join(results.summary["notes"]) or kind == "char"
    passages, start = stage.disturbances[0].rows, model.tokenizer.start()
    history = passages.shape[1] - 16

    def losses(ids, n):
        return -model.log_probabilities(start + model.vocabulary.decode(ids))[-n:]

    def assert_row(manipulation, distance, rises):
        row = results.row(
            CONTEXT,
            manipulation=manipulation,
            distance=distance,
            group="all",
        )
        interval = stats.ttest_1samp(np.mean(rises, axis=1), 0).confidence_interval()
        measured = [row[name] for name in ("loss_increase", "ci_low", "ci_high", "targets")]
        assert measured == pytest.approx([np.mean(rises), *interval, np.size(rises)], abs=1e-4)

    intact = np.array([losses(ids, 16) for ids in passages])
    targets = range(history, history + 16)
    assert_row(
        "cut", 2, [[losses(p[t - 2 : t + 1], 1)[0] for t in targets] for p in passages] - intact
    )
    for name, distance, rows, numbers in stage.disturbances:
        if name in ("shuffled", "replaced") and distance == 10:
            far, block = history - 10, numbers.shape[1]
            for row, passage in zip(rows.tolist(), passages.tolist(), strict=False):
                assert row[far:] == passage[far : history + block] and row[:far] != passage[:far]
                assert (Counter(row[:far]) == Counter(passage[:far])) == (name == "shuffled")
            assert_row(name, 10, [losses(r, block) for r in rows] - intact[: len(rows), :block])
    assert set(results.context.manipulation) == {"cut", "shuffled", "replaced"}


def test_targets_are_divided_by_the_class_of_their_words(measure, lively, toy_documents):
    model, stage = lively(), Context()
    rows = measure(model, toy_documents[:2], stage=stage, context_distances=1).context
    targets = model.vocabulary.decode(stage.disturbances[0].rows[:, -16:].ravel())
    closed = {"the", "a", "and", "near", "in", "behind", "with", "under", "from"}
    counts = Counter("closed" if t.lower() in closed else "open" for t in targets if t.isalpha())
    measured = rows.query("manipulation == 'cut'").set_index("group").targets.to_dict()
    assert measured == pytest.approx({"all": len(targets), **counts}, rel=0.05)  # HanTa errs


def test_a_short_text_gets_a_note(measure):
    results = measure(sees_only(2), parse_text("ka mi " * 100, Tokenizer()))
    assert list(results) == ["summary"] and "not measured" in results.summary["notes"][0]
