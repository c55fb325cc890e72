"""What a model reads before anything else, by default and under `load.start_token`."""

import math

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, processors
from transformers import PreTrainedTokenizerFast

import lm_dynamics
from lm_dynamics.core.errors import CheckpointError, SettingError, collected_warnings

TEXT = "The farmer saw a horse"
SPECIAL = ["<s>", "</s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|user|>"]
CHAT = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
USUAL = {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.mark.parametrize(
    ("template", "names", "start"),
    [
        ("</s> $A", USUAL, "</s>"),  # XGLM
        ("<s> $A", CHAT, "<s>"),
        ("$A </s>", USUAL, "<s>"),
        ("$A", CHAT, "<|endoftext|>"),  # SmolLM2-Instruct
        ("$A", {"eos_token": "<|user|>", "chat_template": "{{ '<|user|>' }}"}, "<|endoftext|>"),
        ("$A", USUAL | {"chat_template": "{{ bos_token }}<|user|>"}, "<s>"),
        ("$A", {"eos_token": "</s>"}, "</s>"),
    ],
)
def test_a_model_starts_as_its_plain_text_does(template, names, start, make_hf, tmp_path):
    model, plain = make_hf(vocab_size=336)
    backend = Tokenizer.from_str(plain.backend_tokenizer.to_str())
    backend.add_special_tokens(SPECIAL)
    ids = [(token, backend.token_to_id(token)) for token in SPECIAL]
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=ids)
    ours = lm_dynamics.load(model, PreTrainedTokenizerFast(tokenizer_object=backend, **names))
    ours.save_pretrained(tmp_path / "snapshot")
    for text in (TEXT, f"{TEXT}</s><s>"):
        row = torch.tensor(
            [[backend.token_to_id(start), *backend.encode(text, None, False, False).ids]]
        )
        expected = math.exp(model(row, labels=row).loss.item())
        assert ours.perplexity(text) == pytest.approx(expected, rel=1e-5)
    assert lm_dynamics.load(tmp_path / "snapshot").tokenizer.start() == [start]


@pytest.mark.parametrize("choice", ["a", "none"])
@pytest.mark.parametrize("kind", ["ours", "foreign", "transformer"])
def test_any_model_starts_with_the_token_that_is_named(kind, choice, make_hf, trained_run):
    words = ["<unk>", "<eos>", ".", *TEXT.split()]
    layers = {"encoder": torch.nn.Embedding(8, 4), "rnn": torch.nn.LSTM(4, 6)}
    foreign = torch.nn.ModuleDict(layers | {"decoder": torch.nn.Linear(6, 8)})
    source = {"ours": [trained_run], "foreign": [foreign, words], "transformer": make_hf()}[kind]
    settings = {"verify": False} if kind == "foreign" else {}
    with collected_warnings() as warnings:
        model = lm_dynamics.load(*source, start_token=choice, **settings)
    assert not warnings
    start, tokens = ["a"] * (choice == "a"), model.tokenize(TEXT)
    scores = model.log_probabilities([*start, *tokens])
    assert model.perplexity(TEXT) == pytest.approx(np.exp(-scores.mean()), rel=1e-5)
    pair = lm_dynamics.minimal_pairs(model, [(TEXT, "The farmer a saw horse")])
    expected = scores.sum() - scores[-1] * (tokens[-1] == "<eos>")
    assert pair.good.item() == pytest.approx(expected, abs=1e-4)
    assert math.isnan(model.surprisal([TEXT]).surprisal[0]) == (choice == "none")
    with pytest.raises(SettingError, match=r"'<absent>'.*\n.*load.start_token"):
        lm_dynamics.load(*source, start_token="<absent>", **settings)


@pytest.mark.parametrize("choice", ["a", "none"])
def test_a_snapshot_keeps_the_start_that_was_named(choice, make_hf, tmp_path):
    ours = lm_dynamics.load(*make_hf(), start_token=choice)
    ours.save_pretrained(tmp_path / "snapshot")
    reopened = lm_dynamics.load(tmp_path / "snapshot")
    assert reopened.tokenizer.start() == ["a"] * (choice == "a")
    assert reopened.perplexity(TEXT) == pytest.approx(ours.perplexity(TEXT))


def test_a_start_token_that_the_model_does_not_embed_can_be_replaced(make_hf):
    model, plain = make_hf()
    backend = Tokenizer.from_str(plain.backend_tokenizer.to_str())
    added = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<new>")
    with pytest.raises(CheckpointError, match=r"'<new>'.*\n.*load.start_token"):
        lm_dynamics.load(model, added)
    ours = lm_dynamics.load(model, added, start_token=plain.eos_token)
    assert ours.perplexity(TEXT) == pytest.approx(lm_dynamics.load(model, plain).perplexity(TEXT))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["EleutherAI/pythia-14m", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"],
)
def test_published_models_start_with_the_token_between_their_documents(name):
    assert lm_dynamics.load(f"hf:{name}").tokenizer.start() == ["<|endoftext|>"]
