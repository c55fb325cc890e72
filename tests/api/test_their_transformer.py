"""`ProbeCallback` and `Recorder` on a `transformers` model."""

import math
import runpy
from pathlib import Path

import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import lm_dynamics
from lm_dynamics import Results
from lm_dynamics.core.metrics import TRAINING_METRICS
from tests.text.test_bpe import RAW, comes_split

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = {"tagger_steps": 15, "tagger_width": 8, "rank": 4, "words": 800, "taggers": ["topic"]}
SMALL["concentration_tokens"] = 2000
WINDOWS = torch.randint(330, (16, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr("lm_dynamics.api.reports.write_report", lambda folder: None)


class Wrapper(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, ids):
        return self.model(input_ids=ids, labels=ids).loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def test_a_wrapped_model_trains_as_it_would_and_its_run_is_a_series(make_hf, toy_text, tmp_path):
    def fit(*callbacks):
        pl.seed_everything(0, verbose=False)
        module = Wrapper(make_hf()[0])
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
        trainer = pl.Trainer(max_epochs=1, accelerator="cpu", callbacks=[*callbacks], **quiet)
        trainer.fit(module, DataLoader(WINDOWS, batch_size=4, shuffle=True))
        return module.state_dict(), torch.get_rng_state()

    callback = lm_dynamics.ProbeCallback(toy_text, make_hf()[1], tmp_path, steps=[0, 2], **SMALL)
    torch.testing.assert_close(fit(callback), fit(), atol=0, rtol=0)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        f"checkpoint-{step}" for step in (0, 2, 4)
    ]
    # A setting of the probes has them measured afresh, from the saved folders.
    again = lm_dynamics.analyze(tmp_path, toy_text / "story-00.txt", preset="none", probes=SMALL)
    live = Results.read(tmp_path).metrics
    live = live[~live.metric.isin(TRAINING_METRICS)].reset_index(drop=True)
    assert again.summary["probes"]["recorded_steps"] == [] and "svcca" in set(live.metric)
    for about in (again.about, Results.read(tmp_path).about):  # neither has a map
        assert (about.recurrent, about.cell, about.widths) == (False, "gpt2", [16, 16])
    assert again.about.snapshots == [0, 2, 4]
    pd.testing.assert_frame_equal(again.metrics, live, check_dtype=False)
    mine = again.self_similarity.query("layer == other_layer == 1 and metric == 'cka'")
    first, middle, last = mine.query("control == ''").value
    assert first < middle < last == pytest.approx(1)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "mamba"])
def test_a_snapshot_opens_as_the_model_and_tokenizer_that_it_was(make_hf, story, tmp_path, family):
    module, tokenizer = make_hf(family)
    module.to(torch.bfloat16)
    unmeasured = {"enabled": False, "validate": False}
    with lm_dynamics.Recorder(module, story, tokenizer, tmp_path, **unmeasured) as recorder:
        recorder.step(tokens=7)
    saved, live = lm_dynamics.load(tmp_path), lm_dynamics.load(module, tokenizer)
    torch.testing.assert_close(
        saved.network.state_dict(), live.network.state_dict(), atol=0, rtol=0
    )
    text = 'The farmer  left,\n"naïve" 123.'
    assert saved.tokenize(text) == live.tokenize(text) and saved.vocabulary == live.vocabulary
    assert saved.tokenizer.start() == ["<|end|>"] and module.dtype == torch.bfloat16
    assert (saved.origin.step, saved.origin.tokens) == (1, 7)


def test_a_full_disk_is_a_warning_and_leaves_no_half_of_a_snapshot(
    make_hf, toy_text, tmp_path, monkeypatch
):
    def full(self, folder):
        self.config.save_pretrained(folder)
        raise OSError("No space left on device")

    module, tokenizer = make_hf()
    with lm_dynamics.Recorder(module, toy_text, tokenizer, tmp_path, enabled=False) as recorder:
        monkeypatch.setattr(type(module), "save_pretrained", full)
        recorder.step()
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["checkpoint-0"]
    assert "No space left" in Results.read(tmp_path).summary["warnings"][-1]
    assert "does not come split" in " ".join(Results.read(tmp_path).summary["warnings"])


def test_the_examples_callback_leaves_the_trainer_unchanged_and_resumes_with_it(
    make_hf, toy_text, tmp_path, monkeypatch
):
    from transformers import Trainer, TrainingArguments

    monkeypatch.syspath_prepend(EXAMPLES)
    probes = runpy.run_path(str(EXAMPLES / "huggingface_trainer.py"))["Probes"]
    run, data = tmp_path / "run", [{"input_ids": ids, "labels": ids} for ids in WINDOWS]

    def train(*callbacks, resume=None):
        options = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "use_cpu": True}
        options |= {"gradient_checkpointing": True, "per_device_train_batch_size": 2}
        arguments = TrainingArguments(tmp_path / "theirs", disable_tqdm=True, **options)
        trainer = Trainer(make_hf()[0], arguments, train_dataset=data, callbacks=[*callbacks])
        trainer.train(resume)
        return trainer.model.state_dict()

    def callback(steps):
        return probes(toy_text, make_hf()[1], run, steps=steps, **SMALL | {"taggers": []})

    torch.testing.assert_close(train(callback([0, 3])), train(), atol=0, rtol=0)
    whole = Results.read(run).metrics
    assert set(whole.step) == {0, 3, 4}
    train(callback([0]), resume=str(tmp_path / "theirs" / "checkpoint-2"))
    expected = whole.query("step != 3").reset_index(drop=True)
    pd.testing.assert_frame_equal(Results.read(run).metrics, expected)
    assert not (run / "checkpoints" / "checkpoint-3").exists()


def test_its_bits_per_byte_are_those_of_a_plain_forward_pass(make_hf, tmp_path, no_report):
    model, tokenizer = make_hf()
    data = comes_split(tmp_path / "text", RAW).model_dump(exclude_unset=True)
    lm_dynamics.Recorder(model, data, tokenizer, tmp_path / "run", enabled=False).close()
    text = (tmp_path / "text" / "valid.txt").read_bytes()
    ids = torch.tensor([[0, *tokenizer(text.decode()).input_ids]])
    bits = model(ids, labels=ids).loss.item() * (ids.numel() - 1) / math.log(2)
    scored = lm_dynamics.Results.read(tmp_path / "run").curve("valid_bits_per_byte")
    assert scored[0] == pytest.approx(bits / len(text), rel=1e-5)
