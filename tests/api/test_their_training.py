import random
import shutil

import lightning.pytorch
import numpy as np
import pandas as pd
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import lm_dynamics
from lm_dynamics import LMDynamicsError, Results, Row
from lm_dynamics.study.comparison import read_comparison
from lm_dynamics.text.corpus import prepare_corpus
from lm_dynamics.text.settings import DataSettings

SMALL = {"tagger_steps": 15, "tagger_width": 8, "rank": 4, "words": 1500, "taggers": ["topic"]}
SMALL["concentration_tokens"] = 4000


@pytest.fixture(scope="module")
def words(make_model):
    return list(make_model().vocabulary.tokens)


@pytest.fixture(autouse=True)
def no_figures(monkeypatch, request):
    """Drawing is most of these tests' time, so only the one that looks at the report draws it."""
    if "report" not in request.node.name:
        monkeypatch.setattr("lm_dynamics.api.reports.write_report", lambda folder: None)


def theirs(package, size, halving=False):
    class Theirs(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.head, self.drop = nn.Linear(10, size), nn.Dropout(0.3)
            self.core = nn.GRU(7, 10, 2, batch_first=True, dropout=0.3)
            self.table = nn.Embedding(size, 7)

        def training_step(self, ids):
            logits = self.head(self.drop(self.core(self.table(ids[:, :-1]))[0]))
            return F.cross_entropy(logits.mT, ids[:, 1:]) * (1 + random.random() + np.random.rand())  # noqa: NPY002

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)] * halving

    return Theirs()


def fit(package, size, callbacks, resume_from=None, halving=False, **options):
    package.seed_everything(0, verbose=False)
    module = theirs(package, size, halving)
    loader = DataLoader(torch.randint(size, (40, 12)), batch_size=4, shuffle=True)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
    options = {**quiet, "max_epochs": 2, "accelerator": "cpu", **options}
    trainer = package.Trainer(callbacks=callbacks, enable_model_summary=False, **options)
    trainer.fit(module, loader, ckpt_path=resume_from)
    return module


def noisy_probe(model, probe_set):
    torch.rand(1), random.random(), np.random.rand()  # noqa: NPY002
    return [Row("words_seen", len(probe_set.words))]


@pytest.mark.parametrize("package", [pytorch_lightning, lightning.pytorch])
def test_the_callback_leaves_their_training_bit_for_bit(package, toy_text, words, tmp_path):
    plain = fit(package, len(words), [])
    after = torch.get_rng_state()
    callback = lm_dynamics.ProbeCallback(
        toy_text, words, tmp_path / "run", steps=[0, 3, 10], custom_probes=[noisy_probe], **SMALL
    )
    logger = package.loggers.CSVLogger(tmp_path / "log", name="", version="")
    probed = fit(package, len(words), [callback], logger=logger)
    torch.testing.assert_close(probed.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), after) and probed.core.training
    metrics = Results.read(tmp_path / "run").metrics
    assert list(metrics.query("metric == 'words_seen'").step) == [0, 3, 10, 20]
    logged = pd.read_csv(tmp_path / "log" / "metrics.csv").filter(like="words_seen").dropna()
    assert len(logged) == 4
    last = lm_dynamics.load(tmp_path / "run" / "checkpoints" / "step-000020.ckpt")
    assert torch.equal(last.network.cells[1].rnn.weight_hh_l0, probed.core.weight_hh_l1)


def test_steps_are_updates_when_gradients_accumulate(story, words, tmp_path):
    callback = lm_dynamics.ProbeCallback(story, words, tmp_path, enabled=False)
    fit(pytorch_lightning, len(words), [callback], accumulate_grad_batches=2)
    steps = [int(path.stem[5:]) for path in sorted((tmp_path / "checkpoints").iterdir())]
    assert steps == list(range(11))
    (loss,) = Results.read(tmp_path).metrics.query("metric == 'train_loss'").value
    assert 1.5 < loss / np.log(len(words)) < 2.5  # they scale it by 2 on average


def test_a_resumed_trainer_finds_every_row_up_to_its_checkpoint(story, words, tmp_path):
    """Under mixed precision, with a rate that halves after every tenth update."""
    package, run = pytorch_lightning, tmp_path / "run"

    def go(epochs, *others, resume_from=None):
        callback = lm_dynamics.ProbeCallback(story, words, run, enabled=False, steps=[0])
        options = {"max_epochs": epochs, "precision": "bf16-mixed", "enable_checkpointing": True}
        options["default_root_dir"] = tmp_path
        fit(package, len(words), [callback, *others], resume_from, halving=True, **options)

    class Killed(package.Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch == 2:
                shutil.copytree(run, tmp_path / "as killed")

    go(3, Killed(), package.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1))
    shutil.rmtree(run)
    (tmp_path / "as killed").rename(run)
    go(4, resume_from=tmp_path / "step=20.ckpt")
    rates = Results.read(run).metrics.query("metric == 'learning_rate'")
    assert dict(zip(rates.step, rates.value, strict=True)) == pytest.approx(
        {10: 0.01, 20: 0.005, 30: 0.0025, 40: 0.00125}
    )


def test_a_rate_given_now_and_then_is_cut_once(story, words, tmp_path):
    module = theirs(pytorch_lightning, len(words))
    with lm_dynamics.Recorder(module, story, words, tmp_path, enabled=False) as recorder:
        for rate in [1, 1, 0.25, None, None]:
            recorder.step(learning_rate=rate)
    assert list(Results.read(tmp_path).metrics.query("metric == 'rate_cut'").step) == [3]


def test_a_module_that_cannot_be_read_is_refused_before_the_first_step(toy_text, words, tmp_path):
    module = theirs(pytorch_lightning, len(words))
    module.norm = nn.LayerNorm(10)
    callback = lm_dynamics.ProbeCallback(toy_text, words, tmp_path / "run")
    trainer = pytorch_lightning.Trainer(callbacks=[callback], logger=False, max_steps=3)
    with pytest.raises(LMDynamicsError, match="norm"):
        trainer.fit(module, DataLoader(torch.zeros(8, 5, dtype=torch.long)))
    assert trainer.global_step == 0 and not (tmp_path / "run").exists()


@pytest.mark.usefixtures("no_pictures")
def test_a_plain_loop_gets_probes_and_a_report_and_keeps_its_gradients(toy_text, words, tmp_path):
    module = theirs(pytorch_lightning, len(words))
    module.training_step(torch.randint(len(words), (4, 9))).backward()
    module.drop.eval()
    gradient = module.head.weight.grad.clone()
    with lm_dynamics.Recorder(module, toy_text, words, tmp_path, **SMALL) as recorder:
        for step, rate in enumerate([1, 1, 0.25, 0.25, 0.25], start=1):
            recorder.step(2.0, learning_rate=rate, tokens=32 * step)
    assert torch.equal(module.head.weight.grad, gradient)
    assert module.training and not module.drop.training
    metrics = Results.read(tmp_path).metrics
    assert sorted(set(metrics.query("metric == 'svcca'").step)) == [0, 1, 2, 3, 4, 5]
    assert metrics.query("metric == 'rate_cut'")[["step", "value"]].values.tolist() == [[3, 0.25]]
    assert "SVCCA" in (tmp_path / "report.html").read_text()


def test_a_loop_that_resumes_continues_its_run_and_no_other(story, words, tmp_path):
    def loop(first, last):
        module = theirs(pytorch_lightning, len(words))
        options = {"first_step": first, "enabled": False, "steps": [0, 15], "validate": False}
        with lm_dynamics.Recorder(module, story, words, tmp_path, **options) as recorder:
            for _ in range(first, last):
                recorder.step(first)

    loop(0, 25)
    with pytest.raises(LMDynamicsError, match="not empty"):
        loop(0, 5)
    loop(10, 30)
    assert Results.read(tmp_path).metrics[["step", "value"]].values.tolist() == [
        [10, 0],
        [20, 10],
        [30, 10],
    ]
    assert not (tmp_path / "checkpoints" / "step-000025.ckpt").exists()


def test_sentences_that_a_vocabulary_with_no_unknown_token_lacks_are_left_out(
    toy_text, words, tmp_path
):
    def horses(model, probe_set):
        return [Row("count", probe_set.words.count(w), group=w) for w in ("horse", "the")]

    known = [word for word in words if word not in ("<unk>", "horse")]
    module = theirs(pytorch_lightning, len(known))
    lm_dynamics.Recorder(module, toy_text, known, tmp_path, custom_probes=[horses], **SMALL).close()
    results = Results.read(tmp_path)
    counts = results.metrics.query("metric == 'count'").set_index("group").value
    assert counts["horse"] == 0 < counts["the"]
    assert {"svcca", "gradient_concentration"} <= set(results.metrics.metric)
    assert any("no unknown token" in warning for warning in results.summary["warnings"])


@pytest.mark.parametrize("package", [pytorch_lightning, lightning.pytorch])
def test_snapshots_hold_what_a_later_callback_sets(package, make_model, story, tmp_path):
    class Setter(package.Callback):
        def on_train_start(self, trainer, module):
            module.head.bias.data.fill_(7)

        def on_train_batch_end(self, trainer, module, *_):
            module.head.bias.data.fill_(trainer.global_step)

    words = list(make_model().vocabulary.tokens)
    probes = lm_dynamics.ProbeCallback(story, words, tmp_path, enabled=False, steps=[0, 1])
    fit(package, len(words), [probes, Setter()], max_steps=2)
    for step, bias in ((0, 7), (1, 1)):
        network = lm_dynamics.load(tmp_path / "checkpoints" / f"step-{step:06}.ckpt").network
        assert set(network.decoder.bias.tolist()) == {bias}


def test_each_snapshot_is_scored_on_the_validation_split(toy_text, words, tmp_path):
    data = {"path": toy_text / "story-00.txt"}
    callback = lm_dynamics.ProbeCallback(data, words, tmp_path, enabled=False, steps=[0, 3])
    module = fit(pytorch_lightning, len(words), [callback]).eval()
    model, results = lm_dynamics.load(module, words), Results.read(tmp_path)
    corpus = prepare_corpus(DataSettings(**data), "word", model.vocabulary, model.tokenizer)
    ids = torch.tensor(corpus.valid.ids.tolist())
    logits = module.head(module.core(module.table(ids.roll(1)))[0])
    expected = F.cross_entropy(logits, ids).exp().item()
    curve = results.curve("valid_perplexity")
    assert list(curve.index) == [0, 3, 20]
    assert [curve[20], results.about.valid_perplexity] == pytest.approx([expected] * 2, rel=1e-5)


def test_seeds_are_pooled_and_other_differences_are_not(toy_text, words, tmp_path):
    def run(name, seed, rate=1.0, dropout=0.3, **arguments):
        torch.manual_seed(seed)
        module, text = theirs(pytorch_lightning, len(words)), toy_text / "story-00.txt"
        module.drop.p, out = dropout, tmp_path / name
        with lm_dynamics.Recorder(module, text, words, out, enabled=False, **arguments) as recorder:
            recorder.step(learning_rate=rate)
        return out

    runs = [run("a", 1), run("b", 2), run("rate", 3, rate=0.5), run("dropout", 4, dropout=0.1)]
    runs += [run("named", 5, config={"warmup": 9}), run("named too", 5, config={"warmup": 9})]
    pools = [sorted(pool.runs) for pool in read_comparison(runs).pools]
    assert sorted(pools) == [["a", "b"], ["dropout"], ["named"], ["named too"], ["rate"]]
    assert [Results.read(each).config["seed"] for each in runs] == [1, 2, 3, 4, 5, 5]


def test_the_callback_names_the_trainers_recipe(story, words, tmp_path):
    callback = lm_dynamics.ProbeCallback(story, words, tmp_path, enabled=False, steps=[0], seed=7)
    fit(pytorch_lightning, len(words), [callback], max_epochs=1)
    config = Results.read(tmp_path).config
    recipe = {"optimizer": "Adam", "lr": 0.01, "batch_size": 4, "max_steps": 10}
    assert config["seed"] == 7 and recipe.items() <= config["loop"].items()
