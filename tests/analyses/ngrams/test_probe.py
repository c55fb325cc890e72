import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import lm_dynamics
from lm_dynamics.analyses.ngrams.probe import NgramProbe, draw_sample
from lm_dynamics.core.tables import read_tables
from lm_dynamics.text.corpus import prepare_corpus
from lm_dynamics.text.settings import DataSettings
from tests.conftest import contents, findings
from tests.measures.test_ngram import kneser_ney

FEW = {"taggers": [], "words": 200, "concentration_tokens": 2000, "ngram_tokens": 1500}


def curves(tables):
    rows = tables["metrics.csv"].query("metric == 'ngram_correlation' and control == ''")
    return rows.pivot(index="step", columns="group", values="value")


def test_it_is_the_correlation_of_each_tokens_probabilities(make_model, toy_text, values):
    model = make_model()
    data = DataSettings(path=str(toy_text / "story-00.txt"))
    corpus = prepare_corpus(data, "word", model.vocabulary, model.tokenizer)
    sample, train = draw_sample(corpus, 40, 16, seed=0), corpus.train.ids.tolist()
    measured = values(NgramProbe(sample, 0)(model, None))
    held_out = np.concatenate([corpus.valid.ids, corpus.test.ids]).astype(np.int64).tobytes()
    assert all(row.tobytes() in held_out for row in sample.rows)
    rows = sample.rows.tolist()
    own = [x for row in rows for x in model.log_probabilities(model.vocabulary.decode(row))[3:]]
    for order in (1, 2, 3, 5):
        p = kneser_ney(train[5 - order :], order, len(model.vocabulary))
        theirs = np.log([p(tuple(row[n - order : n])) for row in rows for n in range(5, 17)])
        r, lead = (
            measured[f"ngram_{name}", None, str(order), ""] for name in ("correlation", "lead")
        )
        assert (r, lead) == pytest.approx(
            (np.corrcoef(own, theirs)[0, 1], np.mean(own - theirs)), abs=1e-4
        )


class Table(nn.Module):
    """Row t of its decoder's transpose is the logits after token t."""

    def __init__(self, size):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(size, size), nn.RNN(size, size)
        self.out = nn.Linear(size, size)
        for weight in self.parameters():
            weight.data.zero_()
        self.embed.weight.data, self.rnn.weight_ih_l0.data = torch.eye(size), 20 * torch.eye(size)

    def forward(self, ids):
        return self.out(self.rnn(self.embed(ids))[0])


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A run on a Markov chain: random, then its unigram, its bigram, and a noisy copy of that."""
    rng, folder, size = np.random.default_rng(0), tmp_path_factory.mktemp("planted"), 40
    words = [
        "<unk>",
        "<eos>",
        *(f"w{chr(97 + n % 20)}{chr(97 + n // 20)}" for n in range(size - 2)),
    ]
    chain = rng.lognormal(0, 1.5, (size, size)) / np.arange(1, size + 1) + 1e-9
    chain[:, :2] = 1e-9
    chain /= chain.sum(1, keepdims=True)
    ids, sums = [2], chain.cumsum(1)
    for draw in rng.random(18_000):
        ids.append(int(np.searchsorted(sums[ids[-1]], draw)))
    (folder / "corpus").mkdir()
    for name, part in zip(("train", "valid", "test"), np.split(ids, [15_000, 16_500]), strict=True):
        (folder / "corpus" / f"{name}.txt").write_text(" ".join(words[n] for n in part) + "\n")
    unigram = np.tile(np.log(np.bincount(ids, minlength=size) + 0.01), (size, 1))
    noise = rng.normal(size=(size, size))
    model = Table(size)
    model.out.weight.data = torch.tensor(0.1 * noise).float()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lm_dynamics.api.reports.write_report", lambda *_: None)
        arguments = model, folder / "corpus", words, folder / "run"
        with lm_dynamics.Recorder(*arguments, steps=[0, 1, 2, 3], **FEW) as recorder:
            for logits in (unigram, np.log(chain), np.log(chain) + noise):
                model.out.weight.data = torch.tensor(logits.T).float()
                recorder.step()
    return folder / "run"


def test_a_planted_bigram_model_peaks_on_bigrams(planted, legible):
    tables = read_tables(planted)
    r, said = curves(tables), findings(tables, "ngrams")
    assert r.loc[1].idxmax() == "1" and r.loc[2].idxmax() == "2" and r.loc[2, "2"] > 0.95
    assert [said[f"{order}_gram_correlation"].step for order in (1, 2)] == [1, 2]
    assert said["ngram_phases"].clear and "skips" not in said["ngram_phases"].sentence
    drawn = {plot.name: figure for plot, _, figure in contents(tables).figures()}
    legible({"ngram_phases": drawn["ngram_phases"]})


def test_no_peak_is_dated_without_step_0_or_without_a_lead_over_the_unigram(planted):
    tables = read_tables(planted)
    metrics = tables["metrics.csv"]
    later = findings(tables | {"metrics.csv": metrics.query("step > 0")}, "ngrams")
    assert later and not any(each.clear or each.step for each in later.values())
    early = findings(tables | {"metrics.csv": metrics.query("step < 2")}, "ngrams")
    assert early["1_gram_correlation"].clear and not early["2_gram_correlation"].clear


def test_a_decoder_bias_at_the_unigram_is_said_to_skip_that_phase(trained_run):
    tables = read_tables(trained_run)
    finding = findings(tables)["1_gram_correlation"]
    assert curves(tables).loc[0, "1"] > 0.95
    assert "bias" in finding.sentence and not finding.clear


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("kept", ["n-grams", "corpus", "neither"])
def test_a_run_is_measured_again_from_what_it_kept_or_from_its_corpus(kept, trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    if kept != "n-grams":
        (run / "probes" / "ngrams.npz").unlink()
    if kept != "corpus":
        config = run / "config.yaml"
        config.write_text(config.read_text().replace("toy_text", "moved"))
    results = lm_dynamics.analyze(run, preset="none", probes={"taggers": []})
    assert results.summary["probes"]["recorded_steps"] == []
    if kept == "neither":
        assert "data.path=" in results.summary["probes"]["skipped"]["n-gram"]
    else:
        pd.testing.assert_frame_equal(curves(results.tables), curves(read_tables(run)), atol=1e-5)


@pytest.mark.usefixtures("no_report")
def test_someone_elses_subword_series_needs_its_corpus_but_for_recall(make_hf, toy_text, tmp_path):
    (model, tokenizer), corpus = make_hf(), toy_text / "story-00.txt"
    with lm_dynamics.Recorder(model, corpus, tokenizer, tmp_path / "run", **FEW) as recorder:
        model.load_state_dict(make_hf(seed=1)[0].state_dict())
        recorder.step()
    series = shutil.copytree(tmp_path / "run" / "checkpoints", tmp_path / "theirs" / "series")
    live = lm_dynamics.Results.read(tmp_path / "run")
    named = lm_dynamics.analyze(series, preset="none", data={"path": str(corpus)}, probes=FEW)
    pd.testing.assert_frame_equal(curves(named.tables), curves(live.tables), atol=1e-5)
    pd.testing.assert_frame_equal(named.heads, live.heads, atol=1e-6)
    assert named.curve("recall_gain").tolist() == pytest.approx(live.curve("recall_gain").tolist())
    alone = lm_dynamics.analyze(series, corpus, preset="none")
    assert list(alone.curve("recall_gain").index) == [0, 1] and len(alone.heads) == 8
    assert sum("data.path=" in note for note in alone.summary["notes"]) == 2
    assert "acquisition" not in alone and not len(curves(alone.tables))
