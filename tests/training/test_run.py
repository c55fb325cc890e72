import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lm_dynamics import Results, load
from lm_dynamics.core.errors import DataError, SettingError, StorageError, TrainingError
from lm_dynamics.training.optimizers import rate_share
from lm_dynamics.training.perplexity import split_loss
from lm_dynamics.training.resume import Progress
from lm_dynamics.training.settings import OptimizerSettings

BRISK = ["optimizer=fast", "optimizer.learning_rate=0.03", "model.embedding_gain=17"]


def weights(run, name="last"):
    return torch.load(run / "checkpoints" / f"{name}.ckpt", weights_only=True)["state_dict"]


def curve(run, metric):
    return Results.read(run).metrics.query("metric == @metric").set_index("step")["value"]


@pytest.mark.usefixtures("like_a_large_model")
def test_the_classic_recipe_equals_a_plain_loop_across_an_epochs_end(start_run, tmp_path):
    shape = ["trainer.batch_size=64", "trainer.sequence_length=100", "trainer.max_steps=8"]
    run = start_run(tmp_path, "probes=none", "model.dropout=0", "optimizer.learning_rate=2", *shape)
    run.fit()
    network = load(tmp_path / "checkpoints" / "step-000000.ckpt").network
    ids = torch.tensor(np.array(run.corpus.train.ids, dtype=np.int64))
    columns = ids[: (len(ids) - 1) // 64 * 64].view(64, -1).T
    starts = list(range(0, len(columns) - 100, 100))
    assert len(starts) < 8
    for start in (starts * 8)[:8]:
        if start == 0:
            states = [None, None]
        x = network.embedding(columns[start : start + 100])
        for layer, cell in enumerate(network.cells):
            x, state = cell.rnn(x, states[layer])
            states[layer] = tuple(part.detach() for part in state)
        network.zero_grad()
        targets = columns[start + 1 : start + 101].flatten()
        F.cross_entropy(network.decoder(x).flatten(0, 1), targets).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.25)
        for weight in network.parameters():
            weight.data -= 2 * weight.grad
    torch.testing.assert_close(weights(tmp_path), network.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["word_lstm", "word_gru", "char_lstm", "char_gru"])
def test_every_kind_is_probed_and_probing_changes_no_weight(train, tmp_path, kind):
    probed = train(tmp_path / "probed", f"model={kind}", "trainer.validate_every=30")
    plain = train(tmp_path / "plain", f"model={kind}", "trainer.validate_every=30", "probes=none")
    torch.testing.assert_close(weights(probed), weights(plain), atol=0, rtol=0)
    metrics = Results.read(probed).metrics
    for metric in ("svcca", "fixed_rank_cca", "pwcca", "cka"):
        rows = metrics[metrics.metric == metric]
        assert set(rows.group) == {"pos", "next_pos", "topic"}
        assert set(rows.control) == {"", "untrained", "misaligned"}
        assert set(rows.step) == {0, 5, 30} and rows.value.between(0, 1).all()
    assert curve(probed, "gradient_concentration").notna().any()
    assert ("valid_bits_per_character" in set(metrics.metric)) == kind.startswith("char")


def test_split_loss_covers_every_token(make_model):
    model = make_model()
    ids = np.random.default_rng(0).integers(len(model.vocabulary), size=10_301)
    tokens = model.vocabulary.decode(np.concatenate([ids[-1:], ids]))
    streams = [tokens[: 5151 + 1], tokens[5151:]]
    scores = np.concatenate([model.log_probabilities(stream) for stream in streams])
    assert len(scores) == len(ids)
    assert split_loss(model.network, ids) == pytest.approx(-scores.mean(dtype=float), rel=1e-7)


@pytest.mark.usefixtures("like_a_large_model")
def test_the_summary_gives_the_perplexities_of_the_checkpoints(start_run, tmp_path):
    run = start_run(tmp_path, "probes=none", *BRISK, "trainer.max_steps=35")
    run.fit()
    summary = Results.read(tmp_path).summary
    valid = curve(tmp_path, "valid_perplexity")
    assert summary["status"] == "finished" and summary["best"]["step"] == valid.idxmin()
    for name, reported in (("last", summary), ("best", summary["best"])):
        network = load(tmp_path / "checkpoints" / f"{name}.ckpt").network
        for split in ("valid", "test"):
            loss = split_loss(network, getattr(run.corpus, split).ids)
            assert reported[f"{split}_perplexity"] == pytest.approx(math.exp(loss))


def test_the_rate_is_cut_exactly_when_validation_does_not_improve(train, tmp_path):
    every_step = ["trainer.validate_every=2", "trainer.log_every=1", "probes.steps=null"]
    run = train(tmp_path, "probes=none", *every_step)
    valid, rate = curve(run, "valid_perplexity"), curve(run, "learning_rate")
    cuts = list(valid.index[valid >= valid.cummin().shift()])
    assert cuts and list(curve(run, "rate_cut").index) == cuts
    assert list(rate) == [20 / 4 ** sum(cut < step for cut in cuts) for step in rate.index]
    assert all((run / "checkpoints" / f"step-{cut:06}.ckpt").exists() for cut in cuts)
    assert load(run / "checkpoints" / "best.ckpt").origin.step == valid.idxmin()


def test_warmup_decay_rises_holds_and_falls():
    settings = OptimizerSettings(schedule="warmup_decay", warmup=0.2, decay=0.4)
    shares = [rate_share(settings, Progress(10, "32", step)) for step in range(10)]
    assert shares == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


def test_unequal_widths_can_be_tied_and_trained_in_bfloat16(train, tmp_path):
    shape = ["model.hidden_size=[10,6,14]", "model.embedding_size=8", "trainer.precision=bf16"]
    run = train(tmp_path, "probes=none", *BRISK, *shape, "trainer.max_steps=60")
    network = load(run / "checkpoints" / "last.ckpt").network
    assert network.architecture.widths == (10, 6, 14)
    assert network.decoder.weight is network.embedding.weight
    assert curve(run, "valid_perplexity").iloc[-1] < 37  # word frequencies alone give 39


def test_a_run_of_no_steps_gives_an_untrained_model(train, tmp_path):
    run = train(tmp_path, "probes=none", "trainer.max_steps=0")
    size = len(load(run / "checkpoints" / "best.ckpt").vocabulary)
    assert Results.read(run).summary["valid_perplexity"] == pytest.approx(size, rel=0.05)


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(train, tmp_path):
    import pytorch_lightning as pl

    class Poison(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if module.progress.step == 12:
                module.network.decoder.bias.data[0] = math.nan

    with pytest.raises(TrainingError, match=r"diverged by step 15.*\n.*learning_rate"):
        train(tmp_path, "probes=none", "checkpoint.every_n_steps=5", watchers=[Poison()])
    assert load(tmp_path / "checkpoints" / "last.ckpt").origin.step == 10
    assert Results.read(tmp_path).summary["status"] == "failed"


def test_a_run_that_never_began_leaves_its_folder_free(train, tmp_path):
    with pytest.raises(DataError, match=r"missing\.conllu"):
        train(tmp_path, "probes.treebank=missing.conllu")
    assert Results.read(train(tmp_path, "probes=none")).summary["steps"] == 30


def test_a_model_too_big_for_the_machine_is_refused_before_it_is_built(start_run, tmp_path):
    with pytest.raises(SettingError, match="GB of memory"):
        start_run(tmp_path, "model.hidden_size=1000000")


def test_too_little_disk_is_reported_at_the_start(start_run, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(StorageError, match="3 snapshots"):
        start_run(tmp_path)


def test_the_final_validation_can_give_the_best_checkpoint(train, tmp_path):
    steady = ["optimizer.learning_rate=1", "trainer.max_steps=19"]
    run = train(tmp_path, "probes=none", *steady)
    valid = curve(run, "valid_perplexity")
    assert valid[19] < valid[10] and Results.read(run).summary["best"]["step"] == 19
    torch.testing.assert_close(weights(run, "best"), weights(run), atol=0, rtol=0)


def test_more_epochs_than_could_ever_be_trained_are_refused(start_run, tmp_path):
    with pytest.raises(SettingError, match=r"trainer\.max_epochs=1e\+308 is more than"):
        start_run(tmp_path, "trainer.max_steps=null", "trainer.max_epochs=1e308")


@pytest.mark.parametrize(
    "cause, said", [("model.embedding_gain", "untrained"), ("optimizer.learning_rate", "no best")]
)
def test_early_divergence_promises_no_checkpoints_and_names_its_cause(train, tmp_path, cause, said):
    with pytest.raises(TrainingError, match=rf"{said}.*\nLower {cause}") as raised:
        train(tmp_path, "probes=none", f"{cause}=1e38")
    assert "kept" not in str(raised.value) and not (tmp_path / "checkpoints/best.ckpt").exists()


def test_probe_steps_beyond_the_end_are_a_warning_until_the_run_reaches_them(train, tmp_path):
    def said(steps):
        train(tmp_path, "probes=none", "probes.steps=[5]", "resume=true", steps)
        return [each for each in Results.read(tmp_path).summary["warnings"] if "probes.st" in each]

    (warning,) = said("trainer.max_steps=3")
    assert "which is step 3" in warning and "at step 5" in warning
    assert not said("trainer.max_steps=5") and (tmp_path / "checkpoints/step-000005.ckpt").exists()
