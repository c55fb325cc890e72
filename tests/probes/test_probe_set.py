import dataclasses

import numpy as np
import pytest
import torch

from lm_dynamics.errors import CheckpointError
from lm_dynamics.probes import reading
from lm_dynamics.probes.passages import Passage
from lm_dynamics.probes.probe_set import ProbeSet
from lm_dynamics.text.tokenizer import Tokenizer

TEXTS = ["The old farmer saw a river, and left.", "A horse left.", "The baker saw the tower."]


@pytest.fixture
def probe_set():
    return ProbeSet([Passage((Tokenizer().sentence(text),), "d", None) for text in TEXTS], warmup=2)


def state_after(model, tokens, layer):
    return model.states(list(tokens))[layer]["hidden"][-1]


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("batch_tokens", [20, 1000])
def test_batched_states_equal_reading_up_to_each_word_alone(
    probe_set, make_model, monkeypatch, cell, batch_tokens
):
    monkeypatch.setattr(reading, "_BATCH_TOKENS", batch_tokens)
    model = make_model(cell, widths=(8, 5))
    states = probe_set.states(model)
    prefixes = [words[: n + 1] for words in probe_set.passages for n in range(2, len(words))]
    assert probe_set.words == tuple(prefix[-1] for prefix in prefixes)
    for layer in (0, 1):
        expected = [state_after(model, prefix, layer) for prefix in prefixes]
        np.testing.assert_allclose(states[layer], expected, atol=1e-6)
    ids = model.vocabulary.encode(probe_set.words)
    assert torch.equal(states[-1], model.network.embedding.weight[ids])


@pytest.mark.parametrize(
    ("spaces", "after_farmer", "after_river"),
    [
        ("original", "The old farmer ", "The old farmer saw a river"),
        ("between_words", "The old farmer ", "The old farmer saw a river "),
        ("none", "Theoldfarmer", "Theoldfarmersawariver"),
    ],
)
def test_a_character_models_word_state_follows_the_space_if_there_is_one(
    probe_set, make_model, spaces, after_farmer, after_river
):
    probe_set.states(make_model())  # what a word model read must not be reused
    model = dataclasses.replace(
        make_model(level="char"), tokenizer=Tokenizer("char", spaces=spaces)
    )
    states = probe_set.states(model)[1]
    for word, read in (("farmer", after_farmer), ("river", after_river)):
        found = states[probe_set.words.index(word)]
        np.testing.assert_allclose(found, state_after(model, read, 1), atol=1e-6)


def test_a_diverged_model_is_refused(probe_set, make_model):
    model = make_model()
    model.network.cells[1].rnn.weight_hh_l0.data.fill_(torch.nan)
    with pytest.raises(CheckpointError, match="NaN or infinite"):
        probe_set.states(model)
