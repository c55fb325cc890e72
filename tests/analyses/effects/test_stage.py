"""Networks that are built by hand, so that the units which carry number are known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import lm_dynamics
from lm_dynamics.analyses.effects import sweep
from lm_dynamics.analyses.effects.stage import Effects
from lm_dynamics.analyses.pairs.stage import Pairs
from lm_dynamics.api.results import Results
from lm_dynamics.core.sections import WHAT_UNITS_DO, answers
from lm_dynamics.models.language_model import LanguageModel, Origin
from lm_dynamics.models.pairs import PairSet, holding_at_means
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from lm_dynamics.models.units import Site, UnitSpace, holding
from lm_dynamics.pipeline.stages import run_stages
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary
from tests.conftest import contents, findings

SUBJECTS = ["boy", "girl", "dog", "cat", "king", "friend", "farmer", "author"]
VERBS = ["say", "make", "take", "know", "seem", "want", "see", "tell"]
OTHERS = ["The", "the", "often", "never", "near", "behind", "car", "cars", "tree", "trees"]
WORDS = ["<unk>", "<eos>", *OTHERS, *(w + s for w in SUBJECTS + VERBS for s in ("", "s")), '"']
WIDTH, NUMBER_UNIT, QUOTE_UNIT = 12, 5, 11


def build(seed=0, carriers=(NUMBER_UNIT,), step=0):
    """A random LSTM, whose `carriers` in the top layer store the subject's number for the verb."""
    network = RecurrentNetwork.from_seed(Architecture("lstm", len(WORDS), 6, (WIDTH, WIDTH)), seed)
    with torch.no_grad():
        network.embedding.weight.mul_(15)
        network.decoder.weight.mul_(20)
        if carriers:
            plant(network, list(carriers))
    return LanguageModel(network, Vocabulary(WORDS), Tokenizer(), Origin(step=step))


def plant(network, carriers):
    """Embedding column 0 is a subject's number, which half of layer 0 passes on."""
    sign = {w + s: 1.0 if s else -1.0 for w in SUBJECTS + VERBS for s in ("", "s")}
    nouns, verbs = (
        torch.tensor([sign[w] if w.removesuffix("s") in some else 0 for w in WORDS])
        for some in (SUBJECTS, VERBS)
    )
    network.embedding.weight[:, 0] = nouns
    relays = list(range(WIDTH // 2))
    for cell, units, sources, keep in zip(
        network.cells, (relays, carriers), ([0], relays), (-9, 9), strict=True
    ):
        ih, hh, *biases = (weight.view(4, WIDTH, -1) for weight in cell.rnn.all_weights[0])
        for weight in (ih, hh, *biases):
            weight[:, units] = 0
        ih[:, :, sources], hh[:, :, units] = 0, 0
        biases[0][:, units] = torch.tensor([9.0, keep, 0, 9])[:, None, None]
        ih[2, torch.tensor(units)[:, None], sources] = 1.0
    network.decoder.weight[:, carriers] = -4 * verbs[:, None] / len(carriers)


@torch.no_grad()
def plant_quotes(network):
    """One unit of layer 0 flips at each quotation mark.

    The others take a mark for "the", and a line's end too, since it says that none is open.
    """
    embedding, cell = network.embedding.weight, network.cells[0]
    embedding[[-1, WORDS.index("<eos>")]] = embedding[WORDS.index("the")].clone()
    embedding[:, 1] = torch.eye(len(WORDS))[-1]
    ih, hh, *biases = (weight.view(4, WIDTH, -1) for weight in cell.rnn.all_weights[0])
    for weight in (ih, hh, *biases):
        weight[:, QUOTE_UNIT] = 0
    ih[:, :, 1], hh[:, :, QUOTE_UNIT], network.cells[1].rnn.weight_ih_l0[:, QUOTE_UNIT] = 0, 0, 0
    biases[0][:, QUOTE_UNIT, 0] = torch.tensor([-40.0, 40, 20, 40])
    ih[:2, QUOTE_UNIT, 1], hh[2, QUOTE_UNIT, QUOTE_UNIT] = torch.tensor([80.0, -80]), -80


@pytest.fixture(scope="module")
def run(make_job, small, toy_documents):
    def run(model, earlier=(), source=None, **settings):
        job = make_job(model, toy_documents[:1], small(**settings))
        job = replace(job, steps=[m.origin.step for m in (*earlier, model)] if earlier else ())
        tables = run_stages([pairs := Pairs(source), Effects(pairs)], job, earlier)
        tables["summary.json"]["kind"] = "analysis"
        return Results(tables)

    return run


@pytest.fixture(scope="module")
def planted(run):
    return run(build(step=20), [build(carriers=(), step=0), build(step=10)])


def confirmed(results):
    rows = results.unit_effects.query("confirmed")
    return set(zip(rows.layer, rows.unit, strict=True))


def test_the_one_number_unit_is_confirmed_in_every_condition_and_no_other_is(planted):
    assert confirmed(planted) == {(1, NUMBER_UNIT)}
    assert planted.unit_effects.confirmed.sum() == 8
    assert planted.pairs.query("step == 20").accuracy.tolist() == [1] * 8


def test_an_analysis_finds_exactly_the_number_unit_and_the_quote_unit_of_one_network():
    plant_quotes((model := build()).network)
    rng = np.random.default_rng(0)
    parts = [" ".join(rng.choice(WORDS[2:-1], rng.integers(1, 9))) for _ in range(600)]
    text = ('{} " {} " {}\n' * 200).format(*parts)
    results = lm_dynamics.analyze(model, text, enabled=False, function=["effects", "features"])
    quoting = results.unit_features.query("feature == 'inside_quotes' and selective")
    assert quoting[["layer", "unit", "score"]].to_numpy().tolist() == [[0, QUOTE_UNIT, 1]]
    assert confirmed(results) == {(1, NUMBER_UNIT)}
    leading = answers(contents(results.tables).findings)[WHAT_UNITS_DO]
    named = [unit for finding in leading for unit in finding.units]
    assert named[:2] == [(1, NUMBER_UNIT), (0, QUOTE_UNIT)]


def test_a_units_accuracy_is_what_the_library_gives_without_it(planted):
    rows = lm_dynamics.minimal_pairs(build(), "agreement", {1: [NUMBER_UNIT]})
    expected = rows.groupby(["task", "condition"], sort=False).correct.mean()
    found = planted.unit_effects.query(f"layer == 1 and unit == {NUMBER_UNIT}")
    assert found.accuracy.tolist() == expected.tolist()
    assert found.change.tolist() == pytest.approx((expected - 1).tolist())
    assert found.z.tolist() == pytest.approx([-np.sqrt(WIDTH - 1)] * 8)


def test_networks_without_a_number_unit_have_none_confirmed():
    """Half know nothing of number, and half spread it over the whole of their top layer."""
    sample = sweep.SweptPairs.of(PairSet.read(None, build()).pairs, np.random.default_rng(0))
    units = {UnitSpace(Site(layer, "hidden"), WIDTH): list(range(WIDTH)) for layer in (0, 1)}
    models = [build(seed, range(WIDTH * (seed % 2))) for seed in range(20)]
    tasks = {task for task, _ in sample.cells}
    tables = [sweep.sweep(m.network, sample, units, holding, 0.1, tasks) for m in models]
    assert sum(table.confirmed.any() for table in tables) <= 1
    assert all(table.above_chance.all() for table in tables[1::2])


def pairs_like_anaphors():
    """Four in five want "says", and the others "say", whatever stands in between."""
    middles = ["often", "never", *(f"{p} the {n}" for p in OTHERS[4:6] for n in OTHERS[6:])]
    rows = [
        (f"The {noun}{s} {middle} {good}", f"The {noun}{s} {middle} {bad}")
        for noun in SUBJECTS
        for s, good, bad, some in (("", "says", "say", middles), ("s", "say", "says", middles[:3]))
        for middle in some
    ]
    return pd.DataFrame(rows, columns=["good", "bad"])


@torch.no_grad()
def prefer(model, by=30.0, offset=0.25):
    """Unit 2 of the top layer is always about half on, and adds to the forms that end in -s."""
    network = model.network
    ih, hh, *biases = (w.view(4, WIDTH, -1) for w in network.cells[1].rnn.all_weights[0])
    for weight in (hh, *biases):
        weight[:, 2] = 0
    ih[:3, 2], biases[0][:, 2, 0] = 0, torch.tensor([9.0, -9, 9, 1])
    ih[3, 2] /= 20
    for verb in VERBS:
        network.decoder.weight[WORDS.index(f"{verb}s"), 2] = by
        network.decoder.bias[WORDS.index(verb)] += by * offset
    return model


def test_a_fixed_preference_is_no_finding_and_confirms_no_unit(run):
    earlier, last = prefer(build(carriers=()), -30), prefer(build(carriers=(), step=10))
    results = run(last, [earlier], pairs_like_anaphors())
    assert results.pairs.accuracy.tolist() == pytest.approx([3 / 13, 10 / 13])
    assert not confirmed(results) and not results.unit_effects.above_chance.any()
    assert results.pairs.control.tolist() == pytest.approx([3 / 13, 10 / 13])
    said = findings(results.tables)
    assert set(said) == {"pair_accuracy", "confirmed_units"}
    assert not any(each.clear or each.step for each in said.values())


def test_a_model_that_has_learned_is_clear_on_pairs_that_reuse_one_word(run):
    results = run(build(), source=pairs_like_anaphors())
    (row,) = results.pairs.itertuples()
    assert (row.accuracy, row.control) == pytest.approx((1, (10 / 13) ** 2 + (3 / 13) ** 2))
    assert row.accuracy > row.threshold and results.unit_effects.above_chance.all()


def test_a_unit_that_only_shifts_a_preference_is_not_confirmed_in_a_model_that_has_learned(run):
    results = run(prefer(build(), 20, offset=np.tanh(1) / (1 + np.exp(-1))))  # which cancels it
    assert results.unit_effects.query("layer == 1 and unit == 2").chosen.any()
    assert (1, 2) not in confirmed(results)


def test_dead_units_are_not_swept(run):
    model = build()
    with torch.no_grad():
        for weight in model.network.cells[1].rnn.all_weights[0][:2]:
            weight.view(4, WIDTH, -1)[:, 6:] = 0
    results = run(model)
    assert set(results.unit_effects.query("layer == 1").unit) == set(range(6))
    assert confirmed(results) == {(1, NUMBER_UNIT)}


def test_the_trace_holds_the_subjects_number_from_the_subject_on(planted):
    rows = planted.unit_traces.query("task == 'attractor'")
    cell = rows.query("site == 'cell'").pivot(index="condition", columns="position", values="mean")
    np.testing.assert_allclose(cell, np.outer([1, 1, -1, -1], [0, 1, 1, 1, 1, 1]), atol=0.01)
    assert (rows.query("site == 'forget'")["mean"] > 0.99).all()


def test_a_patch_flips_the_verb_from_the_subject_on_and_other_units_do_not(planted):
    rows = planted.unit_patches.query("task == 'attractor'")
    assert rows.groupby("position").flipped.mean().tolist() == [0, 1, 1, 1, 1]
    assert (rows.control == 0).all()


@pytest.mark.parametrize("held_at", ["zero", "mean"])
def test_a_sweep_over_its_budget_says_so_and_still_finds_the_unit(run, monkeypatch, held_at):
    monkeypatch.setattr(sweep, "_FEWEST_UNITS", 3)
    results = run(build(), effect_budget=1e-9, ablate_to=held_at)
    assert results.unit_effects.groupby("layer").unit.nunique().tolist() == [3, 3]
    assert confirmed(results) == {(1, NUMBER_UNIT)}
    assert any("6 of the 24 live units" in note for note in results.summary["notes"])


@pytest.mark.parametrize("site", ["block", "mlp"])
def test_the_gradient_predicts_the_harm_of_a_small_change_in_a_transformer(make_hf, site):
    model = lm_dynamics.load(*make_hf())
    spaces = [model.network.space(Site(layer, site)) for layer in (0, 1)]
    pairs = PairSet.read([("The farmer saw", "The farmer left")] * 2, model).pairs
    sample, network = sweep.SweptPairs({("task", "all"): pairs}), model.network
    hold = holding_at_means(model, pairs, spaces)
    for space, harm in sweep.likely_harm(network, sample, spaces, hold).items():
        (whole,) = hold([{space: [harm.argmax()]}])
        slight = replace(whole, units=whole.units * torch.tensor([[-0.01], [0.01]]))
        below, above = sweep.margins(network, sample.rows, [slight])[:, 0]
        assert (below - above) / 0.02 == pytest.approx(harm.max(), rel=0.02)


@pytest.mark.gpu
def test_the_number_unit_is_traced_and_patched_on_cuda_as_on_the_cpu(run):
    model = build()
    cpu = run(model, effect_pairs=20)
    model.network.cuda()
    cuda = run(model, effect_pairs=20)
    assert confirmed(cuda) == {(1, NUMBER_UNIT)}
    for name in ("unit_traces", "unit_patches"):
        pd.testing.assert_frame_equal(cuda[name], cpu[name], atol=1e-4, rtol=1e-4)
