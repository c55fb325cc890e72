"""Recurrent models over the tokenizers of the `tokenizers` library."""

import sys

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch import nn

from lm_dynamics.checkpoints import native
from lm_dynamics.checkpoints.loading import load
from lm_dynamics.core.errors import CheckpointError, SettingError
from lm_dynamics.text.reading import read_text

TEXT = "The quiet farmer crossed a bridge, and a hunter left."


def trained(kind, text):
    if kind == "bytes":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=["<|endoftext|>"])
    else:
        tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
        trainer = trainers.WordPieceTrainer(vocab_size=90, special_tokens=["[UNK]", "<s>", "</s>"])
    tokenizer.train_from_iterator([TEXT, (text / "story-00.txt").read_text()], trainer)
    return tokenizer


def module_of(size):
    return nn.ModuleList([nn.Embedding(size, 5), nn.LSTM(5, 6), nn.Linear(6, size)])


@pytest.fixture
def files(saved, tmp_path, toy_text):
    def write(kind="bytes", spare=0):
        tokenizer = trained(kind, toy_text)
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        module = module_of(tokenizer.get_vocab_size() + spare)
        return saved(module.state_dict()), tmp_path / "tokenizer.json", module, tokenizer

    return write


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_it_scores_the_tokenizers_own_ids_also_after_we_save_it(files, tmp_path, kind):
    path, vocab, (embedding, lstm, decoder), tokenizer = files(kind)
    ids = torch.tensor(tokenizer.encode(TEXT).ids)
    expected = decoder(lstm(embedding(ids))[0]).log_softmax(1)[range(len(ids) - 1), ids[1:]]
    given = [load(path, source) for source in (vocab, None, tmp_path, tokenizer)]
    native.save(given[0], tmp_path / "ours.ckpt")
    for model in [*given, load(tmp_path / "ours.ckpt")]:
        assert model.tokenizer == given[0].tokenizer
        assert model.vocabulary.special_ids == given[0].vocabulary.special_ids
        found = model.log_probabilities(model.tokenize(TEXT))
        np.testing.assert_allclose(found, expected.detach(), atol=1e-5)


def test_a_bare_tokenizer_needs_no_transformers(files, monkeypatch):
    for name in ["transformers", *(n for n in sys.modules if n.startswith("transformers."))]:
        monkeypatch.setitem(sys.modules, name, None)
    assert load(*files()[:2]).tokenizer.level == "subword"


@pytest.mark.parametrize(
    ("kind", "settings", "start", "sentence", "paragraph"),
    [
        ("bytes", {}, [], [], ["Ċ"]),
        ("bytes", {"start_token": "<|endoftext|>", "eos": "none"}, ["<|endoftext|>"], [], []),
        ("pieces", {}, ["<s>"], [], ["</s>"]),
        ("pieces", {"start_token": "none", "eos": "sentence"}, [], ["</s>"], ["</s>"]),
    ],
)
def test_its_first_and_end_tokens_follow_the_tokenizer_or_the_user(
    files, toy_text, warnings, kind, settings, start, sentence, paragraph
):
    tokenizer = load(*files(kind)[:2], **settings).tokenizer
    assert len(warnings) == (kind == "pieces" and not settings)
    sentences = read_text(toy_text / "story-00.txt", tokenizer)[0].sentences
    found = tokenizer.start(), tokenizer.ending(sentences[0]), tokenizer.ending(sentences[4])
    assert found == (start, sentence, paragraph)


def test_a_tokenizer_of_another_size_is_refused_or_said(files, warnings):
    with pytest.raises(CheckpointError, match="embeds only"):
        load(*files(spare=-1)[:2])
    load(*files(spare=6)[:2])
    assert "has 6 fewer" in warnings[0]
    with pytest.raises(SettingError, match=r"load\.eos_token"):
        load(*files()[:2], eos_token="<end>")


def test_a_list_of_subwords_asks_for_the_tokenizer(files):
    path, vocab, *_ = files()
    for tokens in (load(path, vocab).vocabulary, list(load(path, vocab).vocabulary.tokens)):
        with pytest.raises(CheckpointError, match=r"vocab=tokenizer\.json"):
            load(path, tokens)
