import copy
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

from lm_dynamics.analyses import ProbeSettings
from lm_dynamics.analyses.concentration.probe import (
    ConcentrationProbe,
    WordSampler,
    concentration_rows,
    gradients_and_rows,
)
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from lm_dynamics.pipeline.probes.probe_set import Passage, cut_passages
from lm_dynamics.text.tokenizer import Tokenizer


def draw(texts, model, frequencies):
    passages = [Passage((Tokenizer().sentence(text),), name, None) for name, text in texts]
    return WordSampler(passages, model, ProbeSettings(), 1, 0).draw(frequencies, None)


def test_only_known_words_seen_five_times_and_in_training_are_sampled(make_model):
    text = "The " + "river " * 20 + "horse " * 5 + "tower " * 4 + "zebra " * 9 + "baker " * 9 + "."
    sample = draw([("a", text)], make_model(), {"river": 3, "horse": 8, "tower": 2, "zebra": 5})
    measured = sample.types[["word", "frequency", "occurrences"]].to_numpy().tolist()
    assert measured == [["horse", 8, 5], ["river", 3, 8]]


def test_occurrences_come_from_as_many_documents_as_possible(make_model):
    texts = [("long", "The " + "river " * 99), *((name, "The river .") for name in "abcde")]
    sample = draw(texts, make_model(), {"river": 1})
    lengths = [len(ids) for ids in sample.ids]
    assert Counter(np.repeat(lengths, lengths)[sample.tokens]) == {3: 5, 100: 3}


def test_types_span_the_range_of_frequency_within_the_budget_of_tokens(held_out, make_model):
    model = make_model()

    def sample(types):
        settings = ProbeSettings(types=types, concentration_tokens=3000)
        passages = [p for d in held_out.documents for p in cut_passages(d, settings)]
        return WordSampler(passages, model, settings, 16, 0).draw(held_out.word_counts, None)

    few, every = sample(3), list(sample(999).types["word"])
    assert list(few.types["word"]) == [every[0], every[round((len(every) - 1) / 2)], every[-1]]
    assert 2850 < sum(map(len, few.ids)) <= 3000
    tokens = model.vocabulary.decode(np.concatenate(few.ids)[few.tokens])
    assert tokens == list(few.types["word"][few.token_types])


def make_case(projection):
    network = RecurrentNetwork.from_seed(
        Architecture("lstm", 30, 6, (7,), projection_size=projection), 0
    )
    generator = torch.Generator().manual_seed(0)
    network.decoder.bias.data.normal_(generator=generator)
    return network, torch.randn(50, 7, generator=generator), torch.arange(50) % 30


@pytest.mark.parametrize("projection", [None, 4])
@pytest.mark.parametrize("tile", [(50, 30), (7, 8), (9, 1)])
def test_the_closed_form_equals_autograd(projection, tile, monkeypatch):
    monkeypatch.setattr("lm_dynamics.analyses.concentration.probe._CPU_TILE", tile)
    network, top, targets = make_case(projection)
    measured = gradients_and_rows(network, top, targets)[0]
    logits = network.decoder(network.features(top.requires_grad_()))
    F.cross_entropy(logits, targets, reduction="sum").backward()
    torch.testing.assert_close(measured, top.grad)


@pytest.mark.parametrize(("word", "bias"), [(3, 22.0), (3, -200.0), (20, 200.0)])
def test_a_probability_that_rounds_to_0_or_1_costs_the_gradient_no_digits(word, bias, monkeypatch):
    monkeypatch.setattr("lm_dynamics.analyses.concentration.probe._CPU_TILE", (16, 8))
    network, top, _ = make_case(None)
    network.decoder.bias.data[word] = bias
    targets = torch.full((50,), 3)
    exact = top.double().requires_grad_()
    logits = copy.deepcopy(network).double().decoder(exact)
    F.cross_entropy(logits, targets, reduction="sum").backward()
    measured = gradients_and_rows(network, top, targets)[0].double()
    assert ((measured - exact.grad).norm(dim=1) / exact.grad.norm(dim=1)).max() < 1e-4


@pytest.mark.parametrize("projection", [None, 4])
def test_a_decoder_row_is_the_gradient_of_its_logit(projection):
    network, top, targets = make_case(projection)
    logits = network.decoder(network.features(top.requires_grad_()))
    logits.gather(1, targets[:, None]).sum().backward()
    torch.testing.assert_close(gradients_and_rows(network, top, targets)[1], top.grad)


TEXTS = ["The river saw a river, and left.", "A horse.", "The old river left."]


def ratio(x):
    return (x.norm(2) / x.norm(1)).item()


def by_autograd(model, tokens):
    """For the last token but one of `tokens`, the slow way."""
    network, ids = model.network, torch.tensor(model.vocabulary.encode(tokens))
    sites = network.outputs[1:]
    kept = network.run_layers(network.embed(ids[:, None]), network.zero_state(1), keep=sites).kept
    layers = [kept[site][:, 0].detach() for site in sites]

    def gradient(step):
        top = layers[-1][step].clone().requires_grad_()
        return torch.autograd.grad(F.cross_entropy(network.decoder(top), ids[step + 1]), top)[0]

    return {
        "gradient_concentration": ratio(gradient(-3)),
        "input_gradient_concentration": ratio(gradient(-2)),
        "decoder_row_concentration": ratio(network.decoder.weight[ids[-2]]),
        **{f"activation_concentration_{n}": ratio(x[-2]) for n, x in enumerate(layers)},
    }


@pytest.mark.parametrize("level", ["word", "char"])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("batch_tokens", [1, 1000])
def test_the_per_word_table_equals_autograd_a_token_at_a_time(
    make_model, monkeypatch, cell, level, batch_tokens
):
    monkeypatch.setattr("lm_dynamics.pipeline.probes.probe_set._BATCH_TOKENS", batch_tokens)
    model = make_model(cell, level=level)
    passages = [Passage((Tokenizer().sentence(text),), text, None) for text in TEXTS]
    sampler = WordSampler(passages, model, ProbeSettings(min_occurrences=2), 1, 0)
    probe = ConcentrationProbe(sampler.draw({"river": 9, "left": 4}, None))

    prefixes = []
    for passage, text in zip(passages, TEXTS, strict=True):
        if level == "word":
            words = passage.words
            prefixes += [words[: i + 2] for i, word in enumerate(words) if word == "river"]
        else:  # each of its five characters, and not the space
            starts = [i for i in range(len(text)) if text.startswith("river", i)]
            prefixes += [text[: i + offset + 2] for i in starts for offset in range(5)]
    expected = pd.DataFrame([by_autograd(model, list(prefix)) for prefix in prefixes]).mean()
    measured = probe.words(model).set_index("word").loc["river", expected.index]
    np.testing.assert_allclose(measured.astype(float), expected, rtol=1e-5)


@pytest.fixture
def planted():
    """Gradients rise with frequency in open classes and fall in closed ones; numerals are wild."""
    frequency = np.tile(np.arange(1, 26), 3)
    words = pd.DataFrame({"frequency": frequency, "tag": np.repeat(["NOUN", "ADP", "NUM"], 25)})
    words.loc[25:34, "tag"] = "DET"
    words["word_class"] = np.repeat(["open", "closed", ""], 25)
    words["gradient_concentration"] = np.repeat([1, -1, 50], 25) * np.log(frequency)
    words["decoder_row_concentration"] = -words["gradient_concentration"]
    return words


def test_planted_correlations_reach_their_classes_and_control(planted, values, make_model):
    measured = values(concentration_rows(planted, make_model()))
    metric = "gradient_frequency_correlation"
    assert measured[metric, 1, "open", ""] == pytest.approx(1)
    assert measured[f"{metric}_pearson", 1, "closed", ""] == pytest.approx(-1)
    assert measured[metric, 1, "open", "decoder_row"] == pytest.approx(-1)
    assert measured["gradient_concentration", 1, "open", ""] == pytest.approx(
        np.log(np.arange(1, 26)).mean()
    )
    types = {key[2]: n for key, n in measured.items() if key[0] == f"{metric}_types"}
    assert types == {"all": 75, "open": 25, "closed": 25, "NOUN": 25, "NUM": 25}


def test_a_character_models_correlation_is_net_of_word_length(values, make_model):
    rng = np.random.default_rng(0)
    length = rng.integers(1, 12, 2000)
    words = pd.DataFrame({"length": length, "tag": "", "word_class": ""})
    words["frequency"] = np.exp(12 - length + rng.normal(size=2000))
    words["activation_concentration_0"] = -length + rng.normal(size=2000)
    key = "activation_frequency_correlation_pearson", 0, "all", ""
    assert values(concentration_rows(words, make_model(widths=(8,))))[key] > 0.8
    assert abs(values(concentration_rows(words, make_model(widths=(8,), level="char")))[key]) < 0.06
