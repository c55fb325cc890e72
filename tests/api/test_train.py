"""Training from Python, and fine-tuning."""

import random

import hydra
import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping
from torch import nn

import lm_dynamics
from lm_dynamics import LMDynamicsError, Results, load
from lm_dynamics.report import training as learning
from tests.checkpoints.foreign_rnn.test_subwords import trained
from tests.training.test_run import curve, weights

pytestmark = pytest.mark.usefixtures("no_report")

SMALL = {"batch_size": 8, "sequence_length": 12}


@pytest.fixture(scope="module")
def backwards(toy_text, tmp_path_factory):
    """The same words in another grammar."""
    folder = tmp_path_factory.mktemp("backwards")
    for path in sorted(toy_text.iterdir())[:12]:
        lines = (" ".join(reversed(line.split())) for line in path.read_text().splitlines())
        (folder / path.name).write_text("\n".join(lines))
    return folder


def test_the_library_gives_the_commands_weights_and_resumes_from_the_folder(
    command, story, tmp_path
):
    asked = ["experiment=study_char", f"data.path={story}", "model.hidden_size=8", "probes=none"]
    asked += ["probes.enabled=false", "trainer.max_steps=3", f"out={tmp_path / 'command'}"]
    asked += ["trainer.batch_size=8", "trainer.sequence_length=12"]
    assert command("train", *asked)[0] == 0
    streams = torch.get_rng_state(), random.getstate()
    results = lm_dynamics.train(
        tmp_path / "library",
        experiment="study_char",
        data={"path": story},
        model={"hidden_size": 8},
        probes="none",
        trainer=SMALL | {"max_steps": 3},
    )
    assert streams[0].equal(torch.get_rng_state()) and streams[1] == random.getstate()
    torch.testing.assert_close(
        weights(results.folder), weights(tmp_path / "command"), atol=0, rtol=0
    )
    longer = lm_dynamics.train(results.folder, resume=True, trainer={"max_steps": 4})
    assert (longer.summary["steps"], longer.config["model"]["level"]) == (4, "char")


def test_presets_are_composed_inside_a_users_own_hydra_application(story, tmp_path):
    small = {"data": {"path": story}, "model": {"hidden_size": 4}, "probes": "none"}
    small["trainer"] = SMALL | {"max_steps": 0}
    with hydra.initialize(version_base="1.2", job_name="theirs"):
        results = lm_dynamics.train(tmp_path, experiment="wikitext2_quick", **small)
        assert hydra.compose(return_hydra_config=True).hydra.job.name == "theirs"
        assert not hydra.version.base_at_least("1.3")
    assert results.config["optimizer"]["algorithm"] == "adamw"
    with pytest.raises(LMDynamicsError, match="classic, default, fast"):
        lm_dynamics.train(tmp_path / "other", optimizer="quick")


def test_the_library_takes_live_callbacks_and_refuses_what_it_cannot_store(story, tmp_path):
    asked = {"data": {"path": story}, "model": {"hidden_size": 8}, "probes": "none"}
    stop = EarlyStopping("valid_loss", min_delta=1e9, patience=1)
    trainer = SMALL | {"validate_every": 2}
    results = lm_dynamics.train(tmp_path / "a", **asked, trainer=trainer, callbacks=[stop])
    assert results.summary["steps"] == 4
    with pytest.raises(LMDynamicsError, match="profiler holds an object"):
        lm_dynamics.train(tmp_path / "b", **asked, trainer={"profiler": object()})


def test_fine_tuning_starts_from_the_model_and_shows_what_it_forgets(
    train, toy_text, backwards, tmp_path
):
    brisk = ["optimizer=fast", "optimizer.learning_rate=0.03", "trainer.max_steps=100"]
    brisk += ["trainer.validate_every=100"]
    first = train(tmp_path / "first", *brisk, "probes=none", "model.embedding_gain=17")
    asked = [f"init={first}/checkpoints/last.ckpt", f"init_corpus={toy_text}", "probes.taggers=[]"]
    asked += [f"data.path={backwards}", "probes.steps=[0,100]", "model.hidden_size=200"]
    tuned = train(tmp_path / "tuned", *brisk, *asked)
    torch.testing.assert_close(weights(tuned, "step-000000"), weights(first), atol=0, rtol=0)
    old, new = curve(tuned, "init_corpus_perplexity"), curve(tuned, "valid_perplexity")
    assert old[0] == pytest.approx(Results.read(first).summary["valid_perplexity"])
    assert old[100] > 1.5 * old[0] and new[100] < new[0] / 1.5
    assert set(curve(tuned, "gradient_concentration").index) == {0, 100}
    assert Results.read(tuned).config["model"]["hidden_size"] == 12


def test_someone_elses_model_is_fine_tuned_and_resumes_without_its_file(
    make_model, story, tmp_path
):
    words = list(make_model().vocabulary.tokens)
    (vocab := tmp_path / "vocab.txt").write_text("\n".join(words) + "\n")
    torch.manual_seed(0)
    layers = {"a": nn.Embedding(len(words), 6), "b": nn.GRU(6, 9), "c": nn.Linear(9, len(words))}
    torch.save(nn.ModuleDict(layers).state_dict(), theirs := tmp_path / "theirs.pt")
    asked = {"init": theirs, "vocab": vocab, "data": {"path": story}, "probes": "none"}
    whole = lm_dynamics.train(tmp_path / "whole", **asked, trainer=SMALL | {"max_steps": 6})
    lm_dynamics.train(tmp_path / "parts", **asked, trainer=SMALL | {"max_steps": 3})
    theirs.unlink()
    parts = lm_dynamics.train(tmp_path / "parts", resume=True, trainer={"max_steps": 6})
    torch.testing.assert_close(weights(parts.folder), weights(whole.folder), atol=0, rtol=0)
    assert weights(whole.folder, "step-000000")["decoder.weight"].equal(layers["c"].weight)
    assert list(load(whole.folder).vocabulary.tokens) == words


def test_a_projected_lstm_over_subwords_is_fine_tuned_on_its_tokenizers_own_ids(
    start_run, toy_text, tmp_path
):
    (coder := trained("bytes", toy_text)).save(str(tmp_path / "tokenizer.json"))
    size = coder.get_vocab_size()
    layers = [nn.Embedding(size, 5), nn.LSTM(5, 6, proj_size=4), nn.Linear(4, size)]
    torch.save(nn.ModuleList(layers).state_dict(), tmp_path / "theirs.pt")
    asked = [f"init={tmp_path}/theirs.pt", f"vocab={tmp_path}/tokenizer.json", "probes.taggers=[]"]
    asked += [f"data.path={toy_text}/story-00.txt", "probes.steps=[0,3]", "trainer.max_steps=3"]
    (run := start_run(tmp_path / "run", *asked)).fit()
    paragraph = (toy_text / "story-00.txt").read_text().split("\n")[0]
    assert list(run.corpus.train.ids[:50]) == coder.encode(paragraph).ids[:50]
    before, after = weights(tmp_path / "run", "step-000000"), weights(tmp_path / "run")
    assert not any(before[name].equal(after[name]) for name in before)
    assert set(curve(tmp_path / "run", "activation_concentration").index) == {0, 3}


def test_a_run_keeps_samples_that_its_snapshots_give_again(story, tmp_path):
    asked = {"data": {"path": story}, "model": {"hidden_size": 8}}
    probes = {"enabled": False, "steps": [0, 1, 2, 3, 4, 5]}
    results = lm_dynamics.train(tmp_path, **asked, probes=probes, trainer=SMALL | {"max_steps": 5})
    assert list(results.samples.step) == [1] * 3 + [3] * 3 + [5] * 3
    for row in results.samples.iloc[::4].itertuples():
        model = load(tmp_path / "checkpoints" / f"step-{row.step:06}.ckpt")
        assert model.generate(tokens=30, seed=row.seed) == row.text
    assert list(learning.samples(results).cells.Text) == [
        text.replace("\n", " ¶ ") for text in results.samples.text
    ]
