"""The probes on `transformers` models, against that library's own forward pass and autograd."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

from lm_dynamics import load, svcca
from lm_dynamics.analyses import ProbeSettings
from lm_dynamics.analyses.concentration.probe import (
    ConcentrationProbe,
    WordSampler,
    concentration_rows,
    gradients_and_rows,
)
from lm_dynamics.analyses.similarity.probe import ModelComparison
from lm_dynamics.pipeline.probes.probe_set import Passage, ProbeSet
from lm_dynamics.text.tokenizer import Tokenizer

FAMILIES = ["gpt2", "gpt_neox", "llama", "mamba"]


def plainly(module, ids):
    """Each block's output and the logits after the start token and `ids`, with their graph."""
    base, outputs = module.base_model, []
    hooks = [
        block.register_forward_hook(lambda _, __, x: outputs.append(x))
        for block in (base.h if hasattr(base, "h") else base.layers)
    ]
    logits = module(input_ids=torch.tensor([[0, *ids]]), use_cache=False).logits
    for hook in hooks:
        hook.remove()
    return outputs, logits[0]


def with_uneven_norms(module):
    """A trained model's final norm stretches some units far more than others."""
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if "ln_f" in name or "norm" in name:
                weight.add_(torch.linspace(-0.9, 3, len(weight)))
    return module


def passage_of(text):
    return Passage((Tokenizer().sentence(text),), text, None)


def ratio(x):
    return (x.norm(2) / x.norm(1)).item()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_per_word_table_equals_autograd_through_the_whole_model(make_hf, family):
    module, tokenizer = make_hf(family)
    model = load(with_uneven_norms(module), tokenizer)
    texts = ["The river saw a quay, and left.", "A horse.", "The old quay left."]
    settings = ProbeSettings(warmup=1, min_occurrences=2)
    sample = WordSampler(list(map(passage_of, texts)), model, settings, 1, 0).draw(
        {"quay": 9}, None
    )
    with torch.inference_mode():  # as during a Trainer's validation
        measured = ConcentrationProbe(sample).words(model).iloc[0]

    rows = []
    for text in texts[::2]:
        ids = tokenizer(text)["input_ids"]
        first, end = (len(tokenizer(text[: text.index(" quay") + n])["input_ids"]) for n in (0, 5))
        outputs, logits = plainly(module, ids)

        def gradient(value, step, top=outputs[-1]):
            return ratio(torch.autograd.grad(value, top, retain_graph=True)[0][0, step])

        losses = F.cross_entropy(logits[:-1], torch.tensor(ids), reduction="none")
        rows += [
            {
                "gradient_concentration": gradient(losses[i], i),
                "input_gradient_concentration": gradient(losses[i + 1], i + 1),
                "decoder_row_concentration": gradient(logits[i, ids[i]], i),
                **{f"activation_concentration_{n}": ratio(outputs[n][0, i + 1]) for n in (0, 1)},
            }
            for i in range(first, end)
        ]
    expected = pd.DataFrame(rows).mean()
    np.testing.assert_allclose(measured[expected.index].astype(float), expected, rtol=1e-4)
    assert (
        measured["length"] == end - first == 5 and measured["occurrences"] == 2
    )  # " quay" is spelt out


def test_the_gradient_of_a_token_that_is_all_but_certain_keeps_its_digits(make_hf):
    module, tokenizer = make_hf("llama")
    module.lm_head.weight.data.mul_(30)
    top = torch.randn(40, 16, generator=torch.Generator().manual_seed(0))
    network, exact = load(module, tokenizer).network, top.double().requires_grad_()
    module.double()
    normed = exact * exact.square().mean(1, keepdim=True).add(module.config.rms_norm_eps).rsqrt()
    logits = module.lm_head(normed)
    losses = F.cross_entropy(logits, logits.argmax(1), reduction="none")
    (expected,) = torch.autograd.grad(losses.sum(), exact)
    sure = (losses > 1e-11) & (losses < 1e-7)
    measured = gradients_and_rows(network, top, logits.argmax(1))[0]
    errors = (measured - expected).norm(dim=1) / expected.norm(dim=1)
    assert sure.any() and errors[sure].max() < 1e-3


@pytest.mark.parametrize("family", ["gpt2", "mamba"])
def test_a_words_state_is_that_of_the_token_where_it_ends(make_hf, family):
    from tokenizers import Tokenizer as Pieces

    module, tokenizer = make_hf(family, vocab_size=331)
    pieces = Pieces.from_str(tokenizer.backend_tokenizer.to_str())
    pieces.add_tokens([',"'])
    model = load(module, pieces)
    texts = ['The quay saw "a river," and left.', 'A "horse," left.']
    probe_set = ProbeSet(list(map(passage_of, texts)), warmup=1)
    expected = []
    for text, words in zip(texts, probe_set.passages, strict=True):
        encoded, end, tokens = pieces.encode(text), 0, []
        for word in words:
            end = text.index(word, end) + len(word)
            tokens.append(1 + encoded.char_to_token(end - 1))
        assert len(set(tokens)) == len(tokens) - 1
        expected.append(plainly(module, encoded.ids)[0][1][0, tokens[1:]])
    torch.testing.assert_close(probe_set.states(model)[1], torch.cat(expected), atol=1e-4, rtol=0)


def test_a_short_context_changes_no_probe_set(make_hf, prepare, values):
    model = load(*make_hf(max_position_embeddings=40))
    suite = prepare(model, words=1500, concentration_tokens=5000, taggers=["pos"])
    long = prepare(load(*make_hf()), words=1500, concentration_tokens=5000, taggers=["pos"])
    assert suite.probe_set.passages == long.probe_set.passages and not suite.summary["skipped"]
    assert suite.summary["concentration"] == long.summary["concentration"]
    measured = values(suite.measure(model).rows)
    assert (
        measured["fixed_rank_cca", 1, "pos", ""]
        > measured["fixed_rank_cca", 1, "pos", "misaligned"]
    )
    assert measured["gradient_frequency_correlation_types", 1, "all", ""] > 30


def test_a_transformer_and_an_lstm_are_probed_on_the_same_words(make_hf, prepare, suite):
    ours = prepare(load(*make_hf()))
    assert ours.probe_set.words == suite.probe_set.words
    assert ours.probe_set.frequencies == suite.probe_set.frequencies


@pytest.mark.parametrize("other", ["lstm", "llama"])
def test_models_of_other_architectures_and_tokenisers_are_aligned_by_word(
    make_hf, make_model, held_out, other
):
    """In these two, each word is one token, so the other's embedding says which word it is."""
    model = load(*make_hf(max_position_embeddings=100))
    model.network.model.transformer.wpe.weight.data.zero_()
    other = make_model() if other == "lstm" else load(*make_hf(other, tokens=600))
    comparison = ModelComparison(other, model, held_out.documents[:2], 0, *[ProbeSettings()] * 2)
    measured = comparison(model).query("metric == 'svcca' and layer == -1 and other_layer == -1")
    aligned, chance = measured.set_index("control").loc[["", "misaligned"], "value"]
    assert aligned > chance + 0.3
    views = (comparison.probe_set.states(each)[-1] for each in (model, other))
    assert aligned == pytest.approx(svcca(*views), abs=1e-6)


def test_a_subword_models_correlation_is_net_of_the_number_of_tokens(values, make_hf):
    rng = np.random.default_rng(0)
    words = pd.DataFrame({"length": rng.integers(1, 9, 2000), "tag": "", "word_class": ""})
    words["frequency"] = np.exp(12 - words["length"] + rng.normal(size=2000))
    words["activation_concentration_0"] = -words["length"] + rng.normal(size=2000)
    measured = values(concentration_rows(words, load(*make_hf())))
    assert abs(measured["activation_frequency_correlation_pearson", 0, "all", ""]) < 0.06
