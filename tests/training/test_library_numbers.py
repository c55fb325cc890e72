"""What the library's calls make of the steps and other numbers that they are given."""

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from lm_dynamics import (
    LMDynamicsError,
    ProbeCallback,
    Recorder,
    Results,
    analyze,
    fit_timescales,
    svcca,
)


class Theirs(pl.LightningModule):
    def __init__(self, size):
        super().__init__()
        torch.manual_seed(0)
        self.emb, self.rnn, self.out = nn.Embedding(size, 4), nn.GRU(4, 6), nn.Linear(6, size)

    def forward(self, ids):
        return self.out(self.rnn(self.emb(ids))[0])

    def training_step(self, ids, _):
        return self(ids).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.fixture
def words(make_model, monkeypatch):
    monkeypatch.setattr("lm_dynamics.api.reports.write_report", lambda folder: folder)
    return list(make_model().vocabulary.tokens)


def unreached(folder):
    return [each for each in Results.read(folder).summary["warnings"] if "probes.steps" in each]


@pytest.mark.parametrize("planned", [3, None, 2000])
def test_a_recorder_names_the_steps_that_the_loop_never_reached(words, story, tmp_path, planned):
    settings = {"max_steps": planned, "steps": [2, 999], "enabled": False}
    with Recorder(Theirs(len(words)), story, words, tmp_path, **settings) as recorder:
        for _ in range(3):
            recorder.step(1.0)
    (warning,) = unreached(tmp_path)
    assert "which is step 3" in warning and "at step 999" in warning


def test_a_callback_names_the_steps_beyond_the_trainers_end(words, story, tmp_path):
    callback = ProbeCallback(story, words, tmp_path, steps=[999], enabled=False)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(max_steps=3, accelerator="cpu", callbacks=[callback], **quiet)
    trainer.fit(Theirs(len(words)), iter([torch.ones(5, 2, dtype=torch.long)] * 3))
    (warning,) = unreached(tmp_path)
    assert "at step 999" in warning


@pytest.mark.parametrize("name", ["max_steps", "first_step", "rank"])
def test_true_is_no_number_for_a_recorder(words, toy_text, tmp_path, name):
    with pytest.raises(LMDynamicsError, match=f"{name}=True.*not true or false"):
        Recorder(Theirs(len(words)), toy_text, words, tmp_path, enabled=False, **{name: True})


@pytest.mark.parametrize("name", ["layer", "ablate", "seed", "z"])
def test_true_is_no_number_for_an_analysis(make_model, toy_text, name):
    with pytest.raises(LMDynamicsError, match=f"{name}=True.*not true or false"):
        analyze(make_model(), toy_text / "story-00.txt", preset="none", **{name: True})


def test_true_is_no_number_for_a_measure():
    values = torch.rand(20, 8, generator=torch.Generator().manual_seed(0))
    with pytest.raises(LMDynamicsError, match="variance"):
        svcca(values, values, variance=True)
    with pytest.raises(LMDynamicsError, match="onset"):
        fit_timescales(values, onset=True)
