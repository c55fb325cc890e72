import math
from dataclasses import replace

import pytest
import torch

from lm_dynamics.checkpoints import check
from lm_dynamics.checkpoints.check import check_loaded
from lm_dynamics.core.errors import CheckpointError
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from lm_dynamics.text.codec import Codec
from lm_dynamics.text.reading import parse_text
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary


def checked_on(model, documents):
    return check_loaded(model, model.codec.encode(documents))


@pytest.fixture
def bigram(make_model, toy_documents):
    """A network that is exactly the text's bigram model, and that model's perplexity."""

    def make(eos="paragraph", backward=False):
        vocabulary, tokenizer = make_model().vocabulary, Tokenizer(eos=eos)
        ids = torch.from_numpy(Codec(tokenizer, vocabulary).encode(toy_documents).ids)
        ids, size = ids.flip(0) if backward else ids, len(vocabulary)
        counts = torch.full((size, size), 0.01).index_put_((ids[:-1], ids[1:]), torch.ones(1), True)
        table = (counts / counts.sum(1, keepdim=True)).log()
        weights = {
            "cells.0.rnn.weight_ih_l0": torch.eye(size),
            "cells.0.rnn.weight_hh_l0": torch.zeros(size, size),
            "decoder.weight": table.T,
        }
        network = RecurrentNetwork.from_weights(
            Architecture("rnn_relu", size, None, (size,)), weights
        )
        perplexity = math.exp(-table[ids[:-1], ids[1:]].mean())
        return LanguageModel(network, vocabulary, tokenizer), perplexity

    return make


@pytest.mark.parametrize("eos", ["paragraph", "sentence"])
def test_a_rightly_loaded_model_shows_its_perplexity_and_no_warning(
    bigram, toy_documents, warnings, eos
):
    model, perplexity = bigram(eos)
    checked = checked_on(model, toy_documents)
    assert checked.perplexity == pytest.approx(perplexity, rel=0.02)
    assert checked.shuffled_perplexity > 10 * perplexity
    assert (checked.tokens, checked.unknown_rate, warnings) == (20_000, 0.0, [])


def test_a_vocabulary_off_by_one_gets_the_warning(bigram, toy_documents, warnings):
    model, _ = bigram()
    tokens = sorted(model.vocabulary.tokens, key=lambda token: token[::-1])
    order = torch.tensor(model.vocabulary.encode(tokens))
    weights = model.network.state_dict()
    weights["cells.0.rnn.weight_ih_l0"] = weights["cells.0.rnn.weight_ih_l0"][:, order]
    weights["decoder.weight"] = weights["decoder.weight"][order]
    network = RecurrentNetwork.from_weights(model.network.architecture, weights)
    checked_on(LanguageModel(network, Vocabulary(tokens), model.tokenizer), toy_documents)
    assert warnings == []
    shifted = Vocabulary([*tokens[1:], tokens[0]])
    checked_on(LanguageModel(network, shifted, model.tokenizer), toy_documents)
    assert "vocabulary is in the wrong order" in warnings[0]


def test_a_backward_model_is_refused(bigram, toy_documents):
    with pytest.raises(CheckpointError, match="backward model"):
        checked_on(bigram(backward=True)[0], toy_documents)


@pytest.mark.parametrize(("trained", "fed"), [("sentence", "paragraph"), ("paragraph", "sentence")])
def test_the_wrong_place_for_the_end_token_is_noticed(
    bigram, toy_documents, warnings, trained, fed
):
    checked_on(replace(bigram(trained)[0], tokenizer=Tokenizer(eos=fed)), toy_documents)
    assert f"load.eos={trained}" in warnings[0]


def test_a_large_model_reads_a_smaller_sample(make_model, toy_documents, monkeypatch):
    model = make_model()
    parameters = sum(weight.numel() for weight in model.network.parameters())
    monkeypatch.setattr(check, "FULL_SAMPLE_PARAMETERS", parameters / 4)
    assert checked_on(model, toy_documents).tokens == 5_000


def test_many_unknown_words_get_a_warning(make_model, warnings):
    model = make_model()
    checked = checked_on(model, parse_text("The zebra saw a yak quickly.", model.tokenizer))
    assert (checked.unknown_tokens, checked.unknown_rate, checked.tokens) == (3, 3 / 8, 7)
    assert "38% of this text as unknown" in warnings[0]


def test_a_model_without_a_decoder_says_what_is_skipped(make_model, toy_documents, warnings):
    model = make_model()
    network = RecurrentNetwork.from_seed(replace(model.network.architecture, decoder=False), 0)
    assert checked_on(replace(model, network=network), toy_documents).perplexity is None
    assert "no decoder" in warnings[0]
