"""What is particular to one tokeniser or input. test_contract.py has the scores of every kind."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import lm_dynamics
from lm_dynamics.core.errors import LMDynamicsError, collected_warnings
from lm_dynamics.models.contrasts import margins
from lm_dynamics.models.pairs import PairSet
from lm_dynamics.models.protocol import log_softmax_at
from lm_dynamics.models.units import Site, holding
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary

PAIR = "The farmer saw the river", "The farmer saw the old house"


def total(model, tokens):
    return model.log_probabilities(["<eos>", *tokens]).sum()


def test_a_pair_is_skipped_only_if_an_unknown_word_is_among_those_that_differ(make_model):
    pairs = [
        ("The zebra saw", "The zebra left"),
        ("The farmer saw", "The farmer sees"),
        ("The farmer sees", "The farmer see"),
        ("A zebra saw", "The zebra left"),
    ]
    found = lm_dynamics.minimal_pairs(model := make_model(), pairs)
    assert found.skipped.tolist() == ["", "unknown word: sees", "unknown word: sees", ""]
    assert found[["good", "bad", "correct"]].isna().sum(axis=1).tolist() == [0, 3, 3, 0]
    assert found.good[0] == pytest.approx(total(model, ["The", "<unk>", "saw"]), abs=1e-4)
    about = {"built_in": False, "pairs": 2, "skipped": 2, "with_unknown_words": 2}
    about["skipped_for"] = {"unknown word": 2}
    assert PairSet.read(pairs, model).summary == about
    assert lm_dynamics.minimal_pairs(model, pairs[1:3]).good.isna().all()


def test_a_character_model_reads_the_space_that_tells_a_word_from_a_longer_one(make_model):
    model = make_model(level="char")
    found = lm_dynamics.minimal_pairs(
        model, [("the river", "the rivers"), ("a horse.", "a house.")]
    )
    expected = [
        total(model, text) for text in ("the river ", "the rivers ", "a horse.", "a house.")
    ]
    np.testing.assert_allclose(found[["good", "bad"]].to_numpy().ravel(), expected, atol=1e-4)
    bits = -model.log_probabilities(["<eos>", *"a horse."]) / np.log(2)
    found = model.surprisal([" a\thorse. "]).surprisal
    np.testing.assert_allclose(found, [bits[:2].sum(), bits[2:].sum()], atol=1e-4)


@pytest.mark.parametrize("level", ["word", "char"])
def test_a_pair_in_which_one_sentence_begins_the_other_is_skipped(make_model, level):
    pairs = [("The farmer", "The farmer saw"), ("The farmer saw", "The farmer"), PAIR]
    with collected_warnings() as warnings:
        table = lm_dynamics.minimal_pairs(make_model(level=level), pairs)
    assert table.correct.isna().tolist() == [True, True, False]
    assert "beginning" in table.skipped[0] and "full stop" in warnings[0]


def test_a_unit_is_held_at_its_mean_over_the_good_sentences(make_model):
    model, rows = make_model(), [["<eos>", *sentence.split()] for sentence in PAIR]
    mean = torch.from_numpy(model.states(rows[0])[1]["hidden"][1:].mean(0))
    ids = [model.vocabulary.encode(row) for row in rows]
    found = lm_dynamics.minimal_pairs(model, [PAIR], {1: [2, 5]}, held_at="mean")
    with torch.no_grad():  # it starts from zeros, where `score` starts from the held value
        cell, state, expected = model.network.cells[1], model.network.zero_state(1)[1], 0.0
        below = torch.from_numpy(model.states(rows[0])[0]["hidden"])
        for x, target in zip(below, ids[0][1:], strict=False):
            state = cell(x[None, None], state)[1]
            state[0][0, [2, 5]] = mean[[2, 5]]
            expected += float(model.network.decoder(state[0])[0].log_softmax(0)[target])
    assert found.good[0] == pytest.approx(expected, abs=1e-5)
    assert abs(expected - lm_dynamics.minimal_pairs(model, [PAIR], {1: [2, 5]}).good[0]) > 1e-3


def test_neurons_of_a_model_that_caps_its_logits_are_swept_as_they_are_ablated(make_hf):
    shape = {"head_dim": 8, "num_key_value_heads": 2, "final_logit_softcapping": 2.0}
    model = lm_dynamics.load(*make_hf("gemma2", **shape))
    network, rows = model.network, PairSet.read([PAIR], model).pairs[0].rows
    for space in map(network.space, [Site(0, "mlp"), Site(1, "mlp")]):
        values = {space: torch.full((24,), 0.7)}
        found = margins(network, [rows], holding([{space: [4]}, {}], values))
        for margin, units in zip(found[:, 0], ([4], []), strict=True):
            good, bad = network.score(rows, None, (), holding([{space: units}] * 2, values)).nansum(
                1
            )
            assert margin == pytest.approx(float(good - bad), abs=1e-4)


def test_a_sentence_beyond_the_context_is_skipped_as_a_pair_and_read_in_windows_as_words(make_hf):
    model, long = lm_dynamics.load(*make_hf(max_position_embeddings=16)), " ".join([PAIR[0]] * 6)
    assert "context of 16" in lm_dynamics.minimal_pairs(model, [(long, PAIR[1])]).skipped[0]
    bits = model.surprisal([long], boundary=False).surprisal.sum(skipna=False)
    assert 2 ** (bits / len(model.tokenize(long))) == pytest.approx(model.perplexity(long), 1e-4)


def test_the_many_unlikely_tokens_of_a_large_vocabulary_are_not_rounded_away():
    logits, first = torch.full((1, 200_000), -17.0), torch.tensor([0])
    logits[0, :64] = 0
    expected = float(logits.double().log_softmax(1)[0, 0])
    assert float(log_softmax_at(logits, first, first)) == pytest.approx(expected, abs=2e-6)


def test_an_unknown_word_has_no_surprisal_and_the_next_one_does(make_model):
    found = make_model().surprisal(["The zebra, saw", "", "farmer."])
    assert found[["sentence", "index", "word", "unknown"]].to_numpy().tolist() == [
        [0, 0, "The", False],
        [0, 1, "zebra,", True],
        [0, 2, "saw", False],
        [2, 0, "farmer.", False],
    ]
    assert found.surprisal.isna().tolist() == found.unknown.tolist()


def test_a_vocabulary_without_an_unknown_token_loses_only_what_it_lacks(make_model):
    model = make_model()
    model = replace(model, vocabulary=Vocabulary(["x", *model.vocabulary.tokens[1:]], None))
    found = model.surprisal(["The zebra saw", "The saw"]).surprisal
    assert np.isnan(found[1]) and found[2] == pytest.approx(found[4])
    found = lm_dynamics.minimal_pairs(model, [("The zebra saw", "The zebra left"), PAIR])
    assert found.skipped.tolist() == ["unknown word: zebra", ""]


@pytest.mark.parametrize(
    ("eos", "tokens", "last"),
    [("sentence", "<eos> The farmer left . <eos> A", 5), ("none", ". The farmer left . A", 4)],
)
def test_sentences_start_as_they_did_in_training(make_model, eos, tokens, last):
    model = replace(make_model(), tokenizer=Tokenizer(eos=eos))
    bits = -model.log_probabilities(tokens.split()) / np.log(2)
    expected = [bits[0], bits[1], bits[2] + bits[3], bits[last]]
    np.testing.assert_allclose(model.surprisal("The farmer left. A").surprisal, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: m.surprisal(["a", float("nan")]), "sentence 1 is nan"),
        (lambda m: m.surprisal(["a"], {2: [0]}), "do not all exist"),
        (lambda m: m.surprisal(["a"], [3]), "by layer"),
        (lambda m: lm_dynamics.minimal_pairs(m, list(PAIR)), "is not a pair"),
        (lambda m: lm_dynamics.minimal_pairs(m, "absent.csv"), "does not exist"),
        (lambda m: lm_dynamics.minimal_pairs(m), "too few common English"),
        (lambda m: lm_dynamics.minimal_pairs("best.ckpt"), "lm_dynamics.load"),
        (lambda m: lm_dynamics.patch_pairs(m, [PAIR], {0: [1]}), "Give each a `donor`"),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(make_model, call, cause):
    with pytest.raises(LMDynamicsError, match=cause):
        call(make_model())


def test_the_command_keeps_the_users_columns_as_they_were_written(command, trained_run, tmp_path):
    sheet, out = tmp_path / "items.csv", tmp_path / "out.csv"
    sheet.write_text("Study 1;;\nItem;Stimulus;word\n007;The farmer, left.;1,5\nNA;A zebra;x\n")
    path = trained_run / "checkpoints" / "best.ckpt"
    arguments = f"checkpoint={path}", f"text={sheet}", "silenced={1:[3]}", f"out={out}"
    assert "column=NAME" in command("surprisal", *arguments)[2]
    assert command("surprisal", *arguments, "column=stimulus")[0] == 0
    found = pd.read_csv(out, dtype={"Item": str}, keep_default_na=False, na_values=[""])
    expected = lm_dynamics.load(path).surprisal(["The farmer, left.", "A zebra"], {1: [3]})
    pd.testing.assert_frame_equal(found[list(expected)], expected, check_dtype=False)
    assert found.iloc[[0, -1], 6:].to_dict("list") == {
        "Item": ["007", "NA"],
        "word_given": ["1,5", "x"],
    }
    assert "exists already" in command("surprisal", *arguments, "column=stimulus")[2]
    printed = command("surprisal", arguments[0], "text=The farmer, left.")[1]
    assert pd.read_csv(io.StringIO(printed)).word.tolist() == ["The", "farmer,", "left."]
