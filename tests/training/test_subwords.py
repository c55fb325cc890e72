"""Runs at the subword level."""

import math
import shutil

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models

import lm_dynamics
from lm_dynamics import Results, load
from lm_dynamics.core.errors import SettingError
from tests.checkpoints.foreign_rnn.test_subwords import trained
from tests.text.test_bpe import RAW, comes_split
from tests.training.test_run import curve, weights

SUBWORDS = ["model.level=subword", "data.vocab_size=330"]
BRIEF = ["probes.enabled=false", "probes.steps=[0]", "trainer.max_steps=2"]


@pytest.fixture(scope="module")
def subword_run(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("subwords") / "run", *SUBWORDS, "data.seed=0")


def test_it_is_probed_on_a_word_models_probe_set(subword_run, trained_run):
    ours, words = (Results.read(run) for run in (subword_run, trained_run))
    assert ours.summary["probes"]["fingerprint"] == words.summary["probes"]["fingerprint"]
    assert set(ours.metrics.metric) >= {*words.metrics.metric, "valid_bits_per_byte"}


def test_its_checkpoint_alone_writes_and_gives_corrected_surprisal(subword_run, tmp_path):
    model = load(shutil.copy(subword_run / "checkpoints" / "last.ckpt", tmp_path))
    assert model.generate("The", 5).startswith("The") and len(model.vocabulary) == 330
    tokens = ["Ċ", *model.tokenize("The merchant")]
    plain, corrected = (model.surprisal(["The merchant"], boundary=b) for b in (False, True))
    assert plain.surprisal.sum() == pytest.approx(
        -model.log_probabilities(tokens).sum() / np.log(2)
    )
    first, after = model.next_token(), model.next_token("The merchant")
    starts = first[~first.index.str.startswith("Ġ")].sum()
    ends = after[after.index.str.startswith(("Ġ", "Ċ"))].sum()
    gained = corrected.surprisal.sum() - plain.surprisal.sum()
    assert gained == pytest.approx(np.log2(starts / ends), abs=1e-4)


@pytest.mark.parametrize("size", [256, 290])
def test_bits_per_byte_are_the_files_bits_over_its_size(train, tmp_path, size):
    data = comes_split(tmp_path / "text", RAW)
    asked = [f"data.path={data.path}", "data.lines=paragraphs", f"data.vocab_size={size}"]
    run = train(tmp_path / "run", *BRIEF, "model.level=subword", *asked)
    model, text = (
        load(run / "checkpoints" / "last.ckpt"),
        (tmp_path / "text/valid.txt").read_bytes(),
    )
    bits = -model.log_probabilities(model.tokenize("\n" + text.decode())).sum() / math.log(2)
    assert curve(run, "valid_bits_per_byte")[2] == pytest.approx(bits / len(text), rel=1e-5)
    assert Results.read(run).about.valid_bits_per_byte == pytest.approx(bits / len(text), rel=1e-5)


@pytest.mark.parametrize(("kind", "end"), [("bytes", "Ċ"), ("pieces", None)])
def test_a_published_tokenizer_is_kept_so_that_the_run_resumes_without_it(
    train, toy_text, tmp_path, kind, end
):
    (coder := trained(kind, toy_text)).save(str(file := tmp_path / "tokenizer.json"))
    asked = [*BRIEF, "model.level=subword", f"data.tokenizer={file}"]
    asked += [f"data.path={toy_text}/story-00.txt"]
    whole = train(tmp_path / "whole", *asked, "trainer.max_steps=4")
    part = train(tmp_path / "part", *asked)
    file.unlink()
    train(part, *asked, "trainer.max_steps=4", "resume=true")
    torch.testing.assert_close(weights(part), weights(whole), rtol=0, atol=0)
    model = load(part / "checkpoints" / "last.ckpt")
    assert model.tokenize("A horse.") == coder.encode("A horse.", add_special_tokens=False).tokens
    assert (model.tokenizer.start_token, model.tokenizer.end_token) == (None, end)


@pytest.mark.usefixtures("no_report")
def test_a_checkpoint_outside_its_run_is_probed_on_the_text_that_it_held_out(
    train, toy_text, tmp_path
):
    probes = ["probes.taggers=[]", "probes.steps=[2]", "trainer.max_steps=2"]
    run = train(tmp_path / "run", *SUBWORDS, *probes, "data.seed=5")
    alone = shutil.copy(run / "checkpoints" / "last.ckpt", tmp_path)
    asked = {"data": {"path": str(toy_text)}, "probes": {"taggers": [], "words": 1500}}
    results = lm_dynamics.analyze(alone, preset="none", **asked)
    recorded = Results.read(run).summary["probes"]
    assert results.summary["probes"]["fingerprint"] == recorded["fingerprint"]


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        (["data.tokenizer=hf:org/name"], "model.level=subword"),
        (["model.level=char", "data.tokenizer=hf:org/name"], "model.level is char"),
        (["model.level=subword", "data.vocab_size=100"], "256 bytes"),
        (["model.level=subword", "data.tokenizer=hf:org/name", "data.lowercase=true"], "lowercase"),
        (["init=model.ckpt", "data.tokenizer=hf:org/name"], "its own tokeniser"),
        (["model.level=subword", "data.tokenizer={}/absent"], "data.tokenizer cannot be used"),
        (["model.level=subword", "data.tokenizer={}/words.json"], "model.level=word"),
    ],
)
def test_a_tokenizer_at_odds_with_the_run_is_refused_at_once(start_run, tmp_path, asked, named):
    Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(tmp_path / "words.json"))
    with pytest.raises(SettingError, match=named):
        start_run(tmp_path / "run", *(each.format(tmp_path) for each in asked))
    assert not (tmp_path / "run").exists()
