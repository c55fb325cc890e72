"""Each word's probability, and the files that `lm-surprisal` reads and writes."""

import csv
import io
import json
import re
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import lm_dynamics
from lm_dynamics.core.errors import collected_warnings

TEXTS = ["The farmer saw a quokka.", "A: What fell?\nB:  10\u00a0000\tcups", " the river", "old"]
WORDS = ["The", '"old', "farmer", 'left"', "A", "baker", "saw"]
ROWS = "text\tposition\tword\n" + "".join(
    f"{1 + n // 4}\t{n % 4}\t{word}\n" for n, word in enumerate(WORDS)
)


@pytest.fixture(scope="module")
def byte_level(make_hf):
    return make_hf()


@pytest.fixture(scope="module")
def llama_style(make_hf, toy_text):
    """Its tokenizer marks a space with U+2581, and puts one before every text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trained.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(
        vocab_size=120,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=sorted(set("".join(TEXTS)) - {" "}),
        show_progress=False,
    )
    trained.train_from_iterator((toy_text / "story-00.txt").read_text().splitlines(), trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained, bos_token="<s>", eos_token="</s>")
    return make_hf("llama", vocab_size=len(tokenizer), eos_token_id=1)[0], tokenizer


@torch.no_grad()
def slowly(network, tokenizer, text, boundary):
    """Each word's bits and tokens, from one forward pass for each beginning of the text."""
    names = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    spaced = torch.tensor([name[0] in "Ġ\u2581" for name in names])
    breaks = torch.tensor([name[0] in "ĊĉčċČĜĝĞğ\n\t" for name in names])
    ends = torch.tensor([name in tokenizer.all_special_tokens for name in names])
    rows, before, read = [], None, 0
    for word in re.finditer(r"[^ \t\n]+", text):
        ids = [0, *tokenizer.encode(text[: word.end()], add_special_tokens=False)]
        p = network(torch.tensor([ids])).logits[0].double().softmax(1)
        if before is None:
            before = p[0, ends | (spaced == spaced[ids[1]])].sum() if boundary else 1
        joint = p[range(len(ids) - 1), ids[1:]].prod()
        has_break = text[word.end() :].startswith(("\n", "\t"))
        joint *= p[-1, spaced | ends | (breaks & has_break)].sum() if boundary else 1
        rows.append((word[0], -float((joint / before).log2()), len(ids) - 1 - read))
        before, read = joint, len(ids) - 1
    return pd.DataFrame(rows, columns=["word", "surprisal", "tokens"])


@pytest.mark.parametrize("boundary", [True, False])
@pytest.mark.parametrize("kind", ["byte_level", "llama_style"])
def test_a_word_is_as_likely_as_the_text_up_to_its_end_makes_it(kind, boundary, request):
    parts = request.getfixturevalue(kind)
    options = {} if boundary else {"boundary": False}
    words = lm_dynamics.load(*parts).surprisal(["", *TEXTS], **options)
    expected = pd.concat([slowly(*parts, text, boundary) for text in TEXTS], ignore_index=True)
    pd.testing.assert_frame_equal(words[list(expected)], expected, atol=1e-4, rtol=0)


def test_a_tokenizer_without_a_decoder_has_the_same_boundaries(byte_level):
    from tokenizers import Tokenizer

    network, tokenizer = byte_level
    definition = json.loads(tokenizer.backend_tokenizer.to_str()) | {"decoder": None}
    bare = lm_dynamics.load(network, Tokenizer.from_str(json.dumps(definition)))
    expected = slowly(*byte_level, TEXTS[0], True).surprisal
    np.testing.assert_allclose(bare.surprisal(TEXTS[:1]).surprisal, expected, atol=1e-4)


def test_windows_move_a_boundary_between_words_and_lose_none(make_hf):
    model = lm_dynamics.load(*make_hf(max_position_embeddings=16))
    text = " ".join([TEXTS[0]] * 5)
    whole, first = model.surprisal([text]), model.surprisal([TEXTS[0][:14]])
    np.testing.assert_allclose(whole.surprisal[:3], first.surprisal, atol=1e-4)
    assert whole.surprisal.gt(0).all() and whole.tokens.sum() == len(model.tokenize(text))


@pytest.mark.parametrize("level", ["word", "char"])
def test_word_and_character_models_need_no_correction(make_model, level):
    model, texts = make_model(level=level), ["The farmer, left.", "a\u00a0horse"]
    words = model.surprisal(texts)
    pd.testing.assert_frame_equal(words, model.surprisal(texts, boundary=False))
    assert words.tokens.tolist() == {"word": [1, 2, 2, 2], "char": [4, 8, 5, 7]}[level]


def test_a_pair_is_read_with_its_own_white_space(byte_level, tmp_path):
    pair = {"good": TEXTS[1], "bad": "A: What fell?\nB: Tuesday."}
    pd.DataFrame([pair]).to_csv(tmp_path / "a.csv", index=False)
    model = lm_dynamics.load(*byte_level)
    expected = [-slowly(*byte_level, s, False).surprisal.sum() * np.log(2) for s in pair.values()]
    for source in ([pair], tmp_path / "a.csv"):
        scores = lm_dynamics.minimal_pairs(model, source)[["good", "bad"]]
        np.testing.assert_allclose(scores.iloc[0], expected, atol=1e-3)


def test_a_pair_that_differs_in_its_white_space_is_warned_of(byte_level):
    with collected_warnings() as warnings:
        lm_dynamics.minimal_pairs(lm_dynamics.load(*byte_level), [("A\u00a0baker", "A bakers")])
    assert any("white space" in warning for warning in warnings)


def test_running_text_starts_as_a_llama_style_tokenizer_starts_it(llama_style, tmp_path):
    model, text = lm_dynamics.load(*llama_style), "The farmer saw the river.\n"
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text}))
    assert model.tokenize(text)[0].startswith("\u2581")
    assert model.perplexity(tmp_path / "a.jsonl") == pytest.approx(model.perplexity(text), 1e-5)


@pytest.fixture
def run(command, byte_level, monkeypatch, tmp_path):
    """The command's table for a file with this text, or its error."""
    model = lm_dynamics.load(*byte_level)
    monkeypatch.setattr("lm_dynamics.checkpoints.loading.load", lambda *_, **__: model)

    def run(text, *arguments, name="a.tsv"):
        (tmp_path / name).write_text(text, "utf-8")
        status, out, error = command(
            "surprisal", "checkpoint=x", f"text={tmp_path / name}", *arguments
        )
        return error if status else out and pd.read_csv(io.StringIO(out))

    run.model = model
    return run


def test_rows_of_words_are_read_as_texts_and_keep_their_order(run):
    texts = [" ".join(WORDS[:4]), " ".join(WORDS[4:])]
    expected = run.model.surprisal(texts)
    assert "group=" in run(ROWS, "column=word")
    table = run(ROWS, "column=word", "group=text")
    pd.testing.assert_frame_equal(table[list(expected)], expected, check_dtype=False)
    assert table.position.tolist() == [0, 1, 2, 3, 0, 1, 2]

    heading, *rows = ROWS.splitlines()
    order = [2, 0, 5, 1, 6, 3, 4, 0, 1, 6]  # shuffled, and again for a second participant
    table = run("\n".join([heading, *(rows[n] for n in order)]), "group=text", "boundary=false")
    plain = run.model.surprisal(texts, boundary=False).surprisal
    np.testing.assert_allclose(table.surprisal, plain[order], atol=1e-4)


def test_a_row_of_several_words_has_their_sum(run):
    regions = "item,list,region\n1,a,The old farmer\n1,a,left\n1,b,A baker\n"
    table = run(regions, "column=region", "group=[item,list]", name="a.csv")
    words = run.model.surprisal(["The old farmer left", "A baker"])[["surprisal", "tokens"]]
    np.testing.assert_allclose(table[list(words)], words.groupby([0, 0, 0, 1, 2, 2]).sum(), 1e-5)


def test_the_table_is_utf_8_and_holds_no_formula(run, monkeypatch, tmp_path, command):
    sheet = "sentence\t=note\nZoë =1+1\t@SUM(1)\n"
    printed = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", printed)
        run(sheet)
        table = printed.buffer.getvalue()
        run(sheet, f"out={tmp_path / 'Zoë.csv'}")
    assert table == (tmp_path / "Zoë.csv").read_bytes()
    rows = list(csv.reader(table.decode().splitlines()))
    assert [(row[2], row[-1]) for row in rows] == [
        ("word", "'=note"),
        ("Zoë", "'@SUM(1)"),
        ("'=1+1", "'@SUM(1)"),
    ]


@pytest.mark.slow
def test_both_published_surprisals_of_provo_are_matched(command, shared_data):
    provo = shared_data / "reading" / "provo.tsv"
    for column, boundary in (("pythia_70m", "true"), ("pythia_70m_plain", "false")):
        arguments = f"text={provo}", "group=text", f"boundary={boundary}"
        out = command("surprisal", "checkpoint=hf:EleutherAI/pythia-70m", *arguments)[1]
        table = pd.read_csv(io.StringIO(out))
        assert len(table) == 2745
        np.testing.assert_allclose(table.surprisal * np.log(2), table[column], atol=0.02, rtol=0)


@pytest.mark.slow
def test_pythia_gives_the_values_of_its_own_forward_pass():
    model = lm_dynamics.load("hf:EleutherAI/pythia-14m")
    words = model.surprisal(["The kettle is on the stove."], boundary=False)
    np.testing.assert_allclose(words.surprisal, [4.4, 19.8, 3.3, 8.8, 1.2, 15.5], atol=0.051)
    pair = "A: What fell?\nB: A cup.", "A: What fell?\nB: Tuesday."
    scores = lm_dynamics.minimal_pairs(model, [pair])[["good", "bad"]]
    np.testing.assert_allclose(scores.iloc[0], [-67.19, -67.63], atol=0.01)
