import dataclasses

import numpy as np
import pytest
import torch

from lm_dynamics.analyses import ProbeSettings
from lm_dynamics.core.errors import CheckpointError
from lm_dynamics.pipeline.probes.probe_set import (
    Passage,
    ProbeSet,
    choose_probe_passages,
    cut_passages,
    divide,
)
from lm_dynamics.text.documents import Document, Sentence
from lm_dynamics.text.tokenizer import Tokenizer

SETTINGS = ProbeSettings()


def numbered(name, length):
    """Each word says which document it is from, and where."""
    words = [f"{name}:{place}" for place in range(length)]
    groups = [tuple(words[i : i + 47]) for i in range(0, length, 47)]
    return Document(tuple(Sentence(g, (True,) * len(g), True) for g in groups), None, name)


def places(passages):
    return [int(word.split(":")[1]) for passage in passages for word in passage.words]


@pytest.mark.parametrize(("length", "sizes"), [(300, [128, 128, 44]), (272, [128, 128]), (16, [])])
def test_passages_follow_each_other_and_a_remainder_within_the_warm_up_is_dropped(length, sizes):
    passages = cut_passages(numbered("a", length), SETTINGS)
    assert [len(passage.words) for passage in passages] == sizes
    assert places(passages) == list(range(sum(sizes)))


def test_a_sentence_cut_short_ends_no_paragraph():
    first = cut_passages(numbered("a", 300), SETTINGS)[0]
    assert [sentence.ends_paragraph for sentence in first.sentences] == [True, True, False]


def test_a_contiguous_quarter_of_each_document_is_kept_from_the_taggers():
    text = divide([numbered(name, 128 * 16) for name in "abc"], SETTINGS, seed=0)
    for name in "abc":
        reserved, training = (
            sorted(places(p for p in side if p.words[0].startswith(name)))
            for side in (text.reserved, text.training)
        )
        assert reserved == list(range(reserved[0], reserved[0] + 128 * 4))
        assert sorted(reserved + training) == list(range(128 * 16))


def test_documents_of_one_passage_also_give_about_a_quarter():
    text = divide([numbered(str(n), 40) for n in range(1000)], SETTINGS, seed=0)
    assert 200 < len(text.reserved) < 300


def test_narrow_models_share_a_probe_set_and_a_wide_one_extends_it():
    reserved = divide([numbered("a", 200_000)], SETTINGS, seed=0).reserved
    small, medium, wide = (choose_probe_passages(reserved, n, SETTINGS) for n in (64, 200, 400))
    assert small == medium
    assert set(small) < set(wide)
    assert 40_000 <= sum(len(passage.words) - 16 for passage in wide) < 40_000 + 112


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
    monkeypatch.setattr("lm_dynamics.pipeline.probes.probe_set._BATCH_TOKENS", batch_tokens)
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
        measured = states[probe_set.words.index(word)]
        np.testing.assert_allclose(measured, state_after(model, read, 1), atol=1e-6)


def test_a_diverged_model_is_refused(probe_set, make_model):
    model = make_model()
    model.network.cells[1].rnn.weight_hh_l0.data.fill_(torch.nan)
    with pytest.raises(CheckpointError, match="NaN or infinite"):
        probe_set.states(model)


def test_a_long_passage_is_read_in_windows_that_overlap_by_half(make_model, held_out):
    model, passages = make_model(), cut_passages(held_out.documents[0], SETTINGS)[:2]
    model.network.max_context = 40
    expected = []
    for text in (passage.encoded(model) for passage in passages):
        for last in text.word_ends[16:] - 1:
            end = min(max((last // 20 + 1) * 20, 40), len(text.ids))
            tokens = model.vocabulary.decode(text.ids[end - 40 : last + 1])
            expected.append(model.states(tokens)[1]["hidden"][-1])
    np.testing.assert_allclose(ProbeSet(passages, 16).states(model)[1], expected, atol=1e-6)


@pytest.mark.parametrize("level", ["word", "char"])
def test_unknown_words_are_counted_beyond_the_warm_up(make_model, level):
    passage = Passage((Tokenizer().sentence("Ææ saw ææ and the old øæ farmer."),), "d", None)
    assert ProbeSet([passage], warmup=2).unknown_words(make_model(level=level)) == 2
