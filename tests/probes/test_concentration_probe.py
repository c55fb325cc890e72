import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

from lm_dynamics.probes import reading
from lm_dynamics.probes.concentration_probe import ConcentrationProbe, concentration_rows
from lm_dynamics.probes.passages import Passage
from lm_dynamics.probes.settings import ProbeSettings
from lm_dynamics.probes.word_sample import WordSampler
from lm_dynamics.text.tokenizer import Tokenizer

TEXTS = ["The river saw a river, and left.", "A horse.", "The old river left."]


def ratio(x):
    return (x.norm(2) / x.norm(1)).item()


def by_autograd(model, tokens):
    """For the last token but one of `tokens`, the slow way."""
    network, ids = model.network, torch.tensor(model.vocabulary.encode(tokens))
    layers = [x[:, 0].detach() for x in network.run(network.embed(ids[:, None]))[0]]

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
    monkeypatch.setattr(reading, "_BATCH_TOKENS", batch_tokens)
    model = make_model(cell, level=level)
    passages = [Passage((Tokenizer().sentence(text),), text, None) for text in TEXTS]
    sampler = WordSampler(passages, model, ProbeSettings(warmup=1, min_occurrences=2), 0)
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
    found = probe.words(model).set_index("word").loc["river", expected.index]
    np.testing.assert_allclose(found.astype(float), expected, rtol=1e-5)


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
    found = values(concentration_rows(planted, make_model()))
    metric = "gradient_frequency_correlation"
    assert found[metric, 1, "open", ""] == pytest.approx(1)
    assert found[f"{metric}_pearson", 1, "closed", ""] == pytest.approx(-1)
    assert found[metric, 1, "open", "decoder_row"] == pytest.approx(-1)
    assert found["gradient_concentration", 1, "open", ""] == pytest.approx(
        np.log(np.arange(1, 26)).mean()
    )
    types = {key[2]: n for key, n in found.items() if key[0] == f"{metric}_types"}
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
