"""Each project's files are laid out here as its own scripts save them."""

import pickle
from functools import reduce
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lm_dynamics.checkpoints.loading import load
from lm_dynamics.core.errors import CheckpointError
from lm_dynamics.text.tokenizer import Tokenizer

LEGACY = {"_use_new_zipfile_serialization": False}


class SplitCrossEntropyLoss(nn.Module):
    pass


def forward_of(embedding, layers, *linears):
    def forward(ids):
        top = reduce(lambda x, layer: layer(x)[0], layers, embedding(ids))
        return reduce(lambda x, linear: linear(x), linears, top)

    return forward


def examples_model(size):
    parts = {
        "encoder": nn.Embedding(size, 4),
        "rnn": nn.LSTM(4, 4, 2),
        "decoder": nn.Linear(4, size),
    }
    return nn.ModuleDict(parts), forward_of(parts["encoder"], [parts["rnn"]], parts["decoder"])


def test_gulordavas_vocabulary_gives_her_conventions(shared_data, saved, assert_computes):
    module, forward = examples_model(50_001)
    model = load(saved(module, **LEGACY), shared_data / "published" / "gulordava_vocab.txt")
    assert model.tokenizer == Tokenizer(eos="sentence", style="gulordava")
    tokens = model.tokenize("“She didn’t go.” It’s late.")
    assert " ".join(tokens) == "\" She did n't go . \" <eos> It 's late . <eos>"
    assert model.vocabulary.unknown_id not in model.vocabulary.encode(tokens)
    assert_computes(model, forward)


def test_pytorch_examples_numbers_words_as_they_first_appear(tmp_path, saved, assert_computes):
    texts = {"train": " \n = A b = \n b @-@ a \n", "valid": "a <unk> c\n", "test": "d e b"}
    for split, text in texts.items():
        (tmp_path / f"{split}.txt").write_text(text)
    module, forward = examples_model(10)
    model = load(saved(module), tmp_path)
    assert " ".join(model.vocabulary.tokens) == "<eos> = A b @-@ a <unk> c d e"
    assert model.tokenizer == Tokenizer(eos="paragraph", style="wikitext")
    assert_computes(model, forward)


def hahn_baroni(size):
    embedding, rnn, output = nn.Embedding(size, 4), nn.LSTM(4, 7, 3), nn.Linear(7, size)
    raw = {f"{k}_raw" if "weight" in k else k: v for k, v in rnn.state_dict().items()}
    content = {
        "rnn": raw,
        "output": output.state_dict(),
        "char_embeddings": embedding.state_dict(),
        "optim": torch.optim.SGD(rnn.parameters()).state_dict(),
    }
    return content, forward_of(embedding, [rnn], output)


def test_hahn_and_baronis_ids_are_line_numbers_plus_three(shared_data, saved, assert_computes):
    vocab = shared_data / "published" / "hahn_baroni_vocab.txt"
    lines = vocab.read_text(encoding="utf-8").strip().split("\n")
    content, forward = hahn_baroni(63)
    model = load(saved(content, "model.pth.tar", **LEGACY), vocab)
    assert model.vocabulary.encode(lines).tolist() == list(range(3, 63))
    assert "\xa0" in lines
    assert model.vocabulary.encode(["ж"]).tolist() == [2]
    assert model.tokenize("The Cat sat.\n\nYes") == list("thecatsat.yes")
    assert_computes(model, forward)


def test_hahn_and_baronis_model_with_spaces_needs_the_space_listed_last(saved):
    path = saved(hahn_baroni(14)[0])
    with pytest.raises(CheckpointError, match=r"10 entries, .* 14 tokens \(3 of them reserved"):
        load(path, list("abcdefghij"))
    model = load(path, list("abcdefghij "))
    assert model.vocabulary.encode(model.tokenize("A j"))[:3].tolist() == [3, 13, 12]


def awd_layers(size):
    embedding, decoder = nn.Embedding(size, 4), nn.Linear(4, size)
    decoder.weight = embedding.weight
    return embedding, [nn.LSTM(4, 9), nn.LSTM(9, 9), nn.LSTM(9, 4)], decoder


def awd_lstm(embedding, layers, decoder):
    def weight_drop(layer):
        inner = nn.Module()
        for name, weight in layer.named_parameters():
            inner.register_parameter(f"{name}_raw" if name == "weight_hh_l0" else name, weight)
        inner.weight_hh_l0 = nn.Parameter(torch.dropout(layer.weight_hh_l0, 0.5, True))
        inner.mode = "LSTM"
        return nn.ModuleDict({"module": inner})

    rnns = nn.ModuleList(map(weight_drop, layers))
    model = nn.ModuleDict({"encoder": embedding, "rnns": rnns, "decoder": decoder})
    return [model, SplitCrossEntropyLoss(), torch.optim.ASGD(model.parameters())]


def test_awd_lstm_uses_the_raw_recurrent_weights(opened, assert_computes, warnings):
    parts = awd_layers(23)
    model = opened(awd_lstm(*parts))
    assert model.network.architecture.widths == (9, 9, 4)
    assert model.network.architecture.tied
    assert_computes(model, forward_of(*parts))
    assert warnings == []


def test_awd_lstm_with_a_split_softmax_goes_without_its_decoder(opened, warnings):
    content = awd_lstm(*awd_layers(23))
    content[1].tail_vectors = nn.Parameter(torch.randn(3, 4))
    content[1].tail_bias = nn.Parameter(torch.randn(3))
    assert not opened(content).network.architecture.decoder
    assert "softmax is split" in warnings[0]


def test_a_qrnn_is_refused(opened):
    weights = {
        "encoder.weight": torch.randn(23, 4),
        "rnns.0.linear.module.weight_raw": torch.randn(12, 8),
        "rnns.0.linear.module.bias": torch.randn(12),
    }
    with pytest.raises(CheckpointError, match="QRNN"):
        opened(weights)


FASTAI_WORDS = [
    "xxunk",
    "xxpad",
    "xxbos",
    "xxup",
    "xxmaj",
    "the",
    "usa",
    ".",
    "\n",
    "xxfake",
    "xxfake",
]


def fastai(embedding, layers, decoder):
    weights = {"0.encoder.weight": embedding.weight, "0.encoder_dp.emb.weight": embedding.weight}
    for i, layer in enumerate(layers):
        weights[f"0.rnns.{i}.weight_hh_l0_raw"] = layer.weight_hh_l0
        weights |= {f"0.rnns.{i}.module.{k}": v for k, v in layer.state_dict().items()}
        weights[f"0.rnns.{i}.module.weight_hh_l0"] = torch.dropout(layer.weight_hh_l0, 0.5, True)
    return weights | {"1.decoder.weight": decoder.weight, "1.decoder.bias": decoder.bias}


@pytest.mark.parametrize("nested", [False, True])
def test_fastai_loads_with_its_markers(saved, tmp_path, assert_computes, warnings, nested):
    parts = awd_layers(len(FASTAI_WORDS))
    (tmp_path / "itos_wt103.pkl").write_bytes(pickle.dumps(FASTAI_WORDS))
    moments = {"state": [{"grad_avg": torch.zeros_like(parts[0].weight)}], "hypers": [{"lr": 0.1}]}
    content = {"model": fastai(*parts), "opt": moments} if nested else fastai(*parts)
    model = load(saved(content, "lstm_fwd.pth"), tmp_path / "itos_wt103.pkl")
    assert " ".join(model.tokenize("The USA.")) == "xxbos xxmaj the xxup usa ."
    assert model.vocabulary.unknown == "xxunk"
    assert_computes(model, forward_of(*parts))
    assert warnings == []


def test_a_fastai_encoder_alone_has_no_decoder(saved):
    weights = fastai(*awd_layers(len(FASTAI_WORDS)))
    encoder = {name[2:]: weight for name, weight in weights.items() if name[0] == "0"}
    assert not load(saved(encoder), FASTAI_WORDS).network.architecture.decoder


def flair(*readout, **fields):
    items = [token.encode() for token in ["<unk>", " ", "\n", *"Aabcdeé€"]]
    parts = {"encoder": nn.Embedding(11, 4), "rnn": nn.LSTM(4, 8)}
    parts |= {"proj": nn.Linear(8, 5)} if "proj" in readout else {}
    parts |= (
        {"decoder": nn.Linear(5 if "proj" in readout else 8, 11)} if "decoder" in readout else {}
    )
    content = {
        "state_dict": nn.ModuleDict(parts).state_dict(),
        "dictionary": SimpleNamespace(item2idx={b: i for i, b in enumerate(items)}, idx2item=items),
        "is_forward_lm": True,
        "document_delimiter": "\n",
    }
    return content | fields, forward_of(parts["encoder"], [parts["rnn"]], *map(parts.get, readout))


@pytest.mark.parametrize("readout", [("decoder",), ("proj", "decoder")])
def test_flair_brings_its_own_characters(saved, assert_computes, warnings, readout):
    content, forward = flair(*readout)
    model = load(saved(content, pickle_protocol=4))
    assert model.vocabulary.encode(model.tokenize("Aé €z")).tolist() == [3, 9, 1, 10, 0, 2]
    assert_computes(model, forward)
    assert warnings == []


def test_flair_without_a_decoder_loads_and_backwards_does_not(saved):
    assert not load(saved(flair("proj")[0])).network.architecture.decoder
    with pytest.raises(CheckpointError, match="backward model"):
        load(saved(flair("decoder", is_forward_lm=False)[0]))
