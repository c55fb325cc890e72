"""A row for each word as written, against a plain reading of the text up to that word."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import lm_dynamics
from lm_dynamics.core.errors import DataError, SettingError, collected_warnings
from lm_dynamics.text.vocabulary import Vocabulary

WORDS = ["The", "farmer's", "horse,", "the river", "left.", "A", "baker", "saw", "naïve", "quokka!"]


def after(model, tokens, layer, site):
    return model.states(tokens)[layer][site][-1]


@pytest.mark.parametrize("site", [None, "hidden", "forget"])
@pytest.mark.parametrize("level", ["word", "char"])
def test_a_row_is_the_state_after_the_last_token_of_its_word(make_model, level, site):
    model = make_model(level=level)
    with collected_warnings() as warnings:
        rows = model.word_states(pd.Series(WORDS, index=range(5, 15)), 1, site)
    assert len(warnings) == 1
    assert "farmer's" in warnings[0]
    texts = [model.tokenize(" ".join(WORDS[: n + 1]))[:-1] for n in range(len(WORDS))]
    expected = [after(model, ["<eos>", *tokens], 1, site or "cell") for tokens in texts]
    np.testing.assert_allclose(rows, expected, atol=1e-6)


def test_an_end_token_between_sentences_is_read_and_gets_no_row(make_model):
    model = make_model()
    model = replace(model, tokenizer=replace(model.tokenizer, eos="sentence"))
    tokens = ["<eos>", "The", "horse", "left", ".", "<eos>", "A", "baker", "left", "."]
    rows = model.word_states(["The", "horse", "left.", "A", "baker", "left."], 0)
    np.testing.assert_allclose(rows, model.states(tokens)[0]["cell"][[1, 2, 4, 6, 7, 9]], atol=1e-6)


def test_a_word_that_cannot_be_read_repeats_the_row_before_it(make_model):
    model = make_model()
    model = replace(model, vocabulary=Vocabulary(["spare", *model.vocabulary.tokens[1:]], None))
    with collected_warnings() as warnings:
        rows = model.word_states(["quokka", "The", "quokka", "horse"], 1)
    assert "left out" in warnings[0]
    assert np.isnan(rows[0]).all()
    expected = model.states(["<eos>", "The", "horse"])[1]["cell"][[1, 1, 2]]
    np.testing.assert_allclose(rows[1:], expected, atol=1e-6)


@torch.no_grad()
def test_past_the_context_each_word_follows_half_a_window_or_more(make_hf):
    theirs, tokenizer = make_hf(max_position_embeddings=16)
    model, words = lm_dynamics.load(theirs, tokenizer), WORDS * 2
    rows = model.word_states(words, 0)
    assert rows.shape == (len(words), 16)
    for n, row in enumerate(rows):
        ids = tokenizer(" ".join(words[: n + 1])).input_ids
        lengths = [len(ids)] if len(ids) < 16 else range(9, 16)
        readings = (torch.tensor([[0, *ids[-length:]]]) for length in lengths)
        states = [theirs(x, output_hidden_states=True).hidden_states[1][0, -1] for x in readings]
        assert min(np.abs(row - state.numpy()).max() for state in states) < 1e-4


@pytest.mark.parametrize(
    ("family", "site", "shape"),
    [("gpt2", "head", (2, 8)), ("gpt2", "mlp", (24,)), ("mamba", "forget", (32,))],
)
def test_any_site_of_a_subword_model_has_a_row_for_each_word(make_hf, family, site, shape):
    model = lm_dynamics.load(*make_hf(family))
    rows = model.word_states(WORDS[:3], 1, site)
    texts = [model.tokenize(" ".join(WORDS[:n])) for n in (1, 2, 3)]
    assert rows.shape == (3, *shape)
    np.testing.assert_allclose(
        rows, [after(model, ["<|end|>", *t], 1, site) for t in texts], atol=1e-4
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("The horse", 0), DataError, "list.*\n.*split"),
        (([], 0), DataError, "one or more"),
        ((["The", " "], 0), DataError, "word 1 .*blank"),
        ((["The", np.nan], 0), DataError, "word 1 .*\n.*keep_default_na"),
        ((["The"], 2), SettingError, r"layer 2 .*\n.*\[0, 1\]"),
        ((["The"], -1), SettingError, r"layer -1 .*\n.*\[0, 1\]"),
        ((["The"], 0, "head"), SettingError, "no heads .* lstm.*\n.*cell"),
    ],
)
def test_what_names_no_words_or_no_site_is_refused(make_model, arguments, error, message):
    with pytest.raises(error, match=message):
        make_model().word_states(*arguments)
