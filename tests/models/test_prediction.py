"""Perplexity, the next token and drawn text, against one forward pass of the same weights."""

import math
from collections import Counter

import numpy as np
import pytest
import torch

import lm_dynamics
from lm_dynamics import LMDynamicsError
from lm_dynamics.models.protocol import Network

TEXT = "The farmer saw a river.\n\nA doctor built the old bridge, and the horse left the tower.\n"


def sharpened(model):
    """An untrained model predicts almost uniformly, whatever it has read."""
    for weight in model.network.parameters():
        weight.data *= 6
    return model


def log_softmax(model, tokens):
    ids = torch.tensor(model.vocabulary.encode(tokens))[:, None]
    with torch.no_grad():
        return model.network.decoder(model.network(ids)[0][:, 0]).log_softmax(-1)


@pytest.mark.parametrize("level", ["word", "char"])
def test_perplexity_scores_every_token_of_a_string_or_a_file(make_model, tmp_path, level):
    model = sharpened(make_model(level=level))
    tokens = model.tokenize(TEXT)
    scores = log_softmax(model, ["<eos>", *tokens])[
        range(len(tokens)), model.vocabulary.encode(tokens)
    ]
    (path := tmp_path / "my text.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    for text in (TEXT, path, str(path)):
        assert model.perplexity(text) == pytest.approx(math.exp(-scores.mean()), rel=1e-5)


@pytest.mark.parametrize(
    "level, prompt, read",
    [
        ("word", "", []),
        ("word", "The farmer saw", ["The", "farmer", "saw"]),
        ("word", "A river.\n", ["A", "river", ".", "<eos>"]),
        ("char", "the fa", list("the fa")),
        ("char", "the ", list("the ")),
    ],
)
def test_the_next_token_follows_the_prompt_as_an_open_text(make_model, level, prompt, read):
    model = sharpened(make_model(level=level))
    found, expected = model.next_token(prompt), log_softmax(model, ["<eos>", *read])[-1].exp()
    assert found.is_monotonic_decreasing
    assert found[list(model.vocabulary.tokens)].to_numpy() == pytest.approx(expected, abs=1e-6)


def test_greedy_text_takes_the_likeliest_token_with_or_without_a_kept_state(
    make_model, monkeypatch
):
    model, tokens = sharpened(make_model("gru", seed=1)), ["<eos>", "The", "farmer"]
    for _ in range(12):
        tokens.append(model.vocabulary.tokens[log_softmax(model, tokens)[-1].argmax()])
    text = model.generate("The farmer", tokens=12, temperature=0)
    assert len(set(tokens[3:])) > 2 and text.replace("\n", " <eos> ").split() == tokens[1:]
    monkeypatch.setattr(type(model.network), "reader", Network.reader)
    assert model.generate("The farmer", tokens=12, temperature=0) == text


def test_tokens_are_drawn_as_often_as_the_tempered_distribution_says(make_model):
    model = sharpened(make_model())
    expected = model.next_token("The") ** 2
    drawn = Counter(model.generate("The", 1, 0.5, seed).split(" ")[-1] for seed in range(200))
    for token, share in (expected / expected.sum()).drop("<eos>").head(3).items():
        assert drawn[token] / 200 == pytest.approx(share, abs=3 * math.sqrt(share / 200))
    assert model.generate(seed=1) == model.generate(seed=1) != model.generate(seed=2)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda model: model.perplexity("absent novel.txt"), "absent novel.txt"),
        (lambda model: model.perplexity(" \n"), "no token"),
        (lambda model: model.perplexity(["The", "river"]), "one string"),
        (lambda model: model.generate(temperature=-1), "temperature=-1"),
        (lambda model: model.generate(tokens=10**9), "less than or equal"),
    ],
)
def test_a_slip_is_named(make_model, call, message):
    with pytest.raises(LMDynamicsError, match=message):
        call(make_model())


def test_a_transformer_reads_after_its_start_token_and_within_its_context(tmp_path):
    import tokenizers
    import transformers

    coder = tokenizers.ByteLevelBPETokenizer()
    coder.train_from_iterator([TEXT], 270, special_tokens=["<s>"], show_progress=False)
    coder.save(str(tmp_path / "tokenizer.json"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json"), bos_token="<s>"
    )
    torch.manual_seed(0)
    shape = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 9, "initializer_range": 0.5}
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **shape
    )
    theirs = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)
    model, ids = lm_dynamics.load(theirs, vocab=tokenizer), tokenizer.encode(TEXT)

    def after(context):
        return theirs(torch.tensor([[0, *context]])).logits[0, -1].log_softmax(-1)

    # Windows of 8 tokens end at 8, 12, 16 and so on, and the last at the text's end.
    ends = [min(max(8, n // 4 * 4 + 4), len(ids)) for n in range(len(ids))]
    scores = [after(ids[end - 8 : n])[ids[n]] for n, end in enumerate(ends)]
    (path := tmp_path / "text.txt").write_text(TEXT)
    assert model.perplexity(TEXT) == pytest.approx(np.exp(-np.mean(scores)), rel=1e-4)
    assert model.perplexity(path) == model.perplexity(TEXT)
    ids = tokenizer.encode("The farmer")
    assert model.next_token("The farmer").iloc[0] == pytest.approx(
        math.exp(after(ids).max()), rel=1e-4
    )
    for _ in range(10):
        ids.append(int(after(ids[-8:]).argmax()))
    assert model.generate("The farmer", 10, 0) == coder.decode(ids, skip_special_tokens=False)


def test_the_commands_print_what_the_methods_give(command, trained_run, toy_text):
    model, given, story = (
        lm_dynamics.load(trained_run),
        f"checkpoint={trained_run}",
        toy_text / "story-00.txt",
    )
    prompt = "The river, and (a) horse's $5"
    assert (
        command("generate", given, f"prompt={prompt}", "seed=2")[1]
        == model.generate(prompt, seed=2) + "\n"
    )
    printed = command("perplexity", given, f"text={story}")[1]
    assert float(printed) == pytest.approx(model.perplexity(story), rel=1e-5)
