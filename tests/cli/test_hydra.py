"""What a user knows from Hydra works here."""

import os
import shutil

import pytest
import torch
import yaml

from lm_dynamics import Results
from tests.conftest import ROOT
from tests.training.test_run import weights

BRIEF = ["probes=none", "probes.steps=[]", "trainer.max_steps=3"]


@pytest.fixture(autouse=True)
def elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), os.pathsep)  # for a launcher's workers


@pytest.fixture
def shown(command):
    def show(*arguments):
        status, out, stderr = command("train", *arguments, "--cfg", "job")
        assert status == 0, stderr
        return yaml.safe_load(out)

    return show


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_prefixes_add_replace_and_remove(shown):
    asked = ["experiment=demo", "+seed=3", "++model.dropout=0.5", "~model.hidden_size", "~logger"]
    outcome = shown(*asked, "~trainer.max_epochs", "+trainer.deterministic=true")
    assert (outcome["seed"], outcome["model"]["dropout"]) == (3, 0.5)
    assert outcome["model"]["hidden_size"] == 200 and outcome["trainer"]["deterministic"] is True


def test_interpolation_reaches_defaults_added_names_and_resolvers(shown, monkeypatch):
    monkeypatch.setenv("CORPUS", "my text (é)")
    outcome = shown(
        *["+width=7", "model.embedding_size=${width}", "probes.rank=${trainer.batch_size}"],
        *["data.path=${oc.env:CORPUS}/a=1.txt", "out=runs/${model.cell} é-${seed}"],
    )
    assert (outcome["model"]["embedding_size"], outcome["probes"]["rank"]) == (7, 20)
    assert (outcome["data"]["path"], outcome["out"]) == ("my text (é)/a=1.txt", "runs/lstm é-0")


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["seed=${absent}"], "absent"),
        (["+sed=3"], "Did you mean seed"),
        (["~model.width"], "model.width is not a setting"),
        (["--config-name", "absent"], "absent"),
        (["-m", "hydra/launcher=absent"], "lm-dynamics[sweeps]"),
        (["-m", "model.dropout=0.1,2"], "model.dropout=2 cannot be used"),
    ],
)
def test_a_slip_is_one_message_and_leaves_no_folder(command, tmp_path, arguments, message):
    status, _, stderr = command("train", *arguments)
    assert status == 1 and stderr.count("error: ") == 1 and message in stderr
    assert not list(tmp_path.iterdir())


def test_a_users_own_primary_config_and_groups_are_composed(shown, command, tmp_path):
    write(tmp_path / "my conf/mine.yaml", "defaults: [{model: char_gru}, _self_]\nseed: 4\n")
    write(tmp_path / "more/callbacks/stop.yaml", "stop: {_target_: a.B, patience: '${seed}'}\n")
    flags = ["--config-path", "my conf", "--config-name", "mine", "--config-dir", "more"]
    outcome = shown(*flags, "optimizer=fast", "callbacks=stop")
    assert (outcome["model"]["cell"], outcome["optimizer"]["algorithm"]) == ("gru", "adamw")
    assert outcome["callbacks"] == {"stop": {"_target_": "a.B", "patience": 4}}
    assert (
        yaml.safe_load(command("train", *flags, "-c", "hydra")[1])["hydra"]["job"]["name"]
        == "train"
    )


def test_a_group_that_a_users_config_leaves_open_must_be_chosen(command, tmp_path):
    write(tmp_path / "mine.yaml", "defaults: [{model: '???'}]\n")
    status, _, stderr = command("train", "--config-path", ".", "--config-name", "mine", "--cfg")
    assert status == 1 and "You must specify 'model'" in stderr


def test_a_saved_config_replays_its_run_but_runs_no_code_unasked(
    command, train, tmp_path, no_report, toy_text
):
    shutil.copytree(toy_text, "text ${a} é")
    mine = ["+optimizer._target_=torch.optim.Adam", "+optimizer.eps=0.001"]
    train(
        "first", *BRIEF, *mine, "seed=7", "model=word_gru", "data.path=text ${a} é", "resume=true"
    )
    os.chdir(tmp_path / "first")
    replay = ["train", "--config-path", ".", "--config-name", "config", "out=../again"]
    status, _, stderr = command(*replay)
    assert status == 1 and stderr.endswith("""add 'optimizer._target_="torch.optim.Adam"'\n""")
    status, _, stderr = command(*replay, 'optimizer._target_="torch.optim.Adam"')
    assert status == 0, stderr
    ends = [weights(tmp_path / run) for run in ("first", "again")]
    torch.testing.assert_close(*ends, atol=0, rtol=0)


@pytest.mark.parametrize("place", ["callbacks", "logger", "trainer", "scheduler"])
def test_resuming_runs_no_class_that_only_the_folder_names(command, trained_run, tmp_path, place):
    run = shutil.copytree(trained_run, tmp_path / "run")
    write(tmp_path / "theirs.py", "open('ran', 'w')")
    entry = {"_target_": "theirs.py:Class"}
    config = yaml.safe_load((run / "config.yaml").read_text())
    config[place] |= {"trainer": {"plugins": [entry]}, "scheduler": entry}.get(place, {"a": entry})
    write(run / "config.yaml", yaml.safe_dump(config))
    status, _, stderr = command("train", "out=run", "resume=true")
    assert status == 1 and "only if you name them" in stderr and not (tmp_path / "ran").exists()


def test_a_sweep_goes_on_past_a_failed_job(command, tiny, tmp_path, no_report):
    status, _, stderr = command(
        "train", "-m", *tiny, *BRIEF, "optimizer.learning_rate=1e38,1", "out=s"
    )
    assert status == 1 and "1 of 2 jobs failed" in stderr
    assert Results.read("s/optimizer.learning_rate-1").summary["status"] == "finished"


def test_optuna_finds_the_trial_with_the_lowest_validation_perplexity(
    command, tiny, tmp_path, no_report
):
    write(
        tmp_path / "mine/experiment/search.yaml",
        "# @package _global_\ndefaults: [{override /hydra/sweeper: optuna}]\n"
        "hydra:\n  mode: MULTIRUN\n  sweeper:\n    n_trials: 3\n    sampler: {seed: 0}\n"
        "    params: {optimizer.learning_rate: 'interval(0.1, 10)'}\n",
    )
    status, _, stderr = command("train", "-cd", "mine", "experiment=search", *tiny, *BRIEF, "out=é")
    assert status == 0, stderr
    runs = [Results.read(folder) for folder in tmp_path.glob("é/[0-9]*")]
    scores = {r.summary["valid_perplexity"]: r.config["optimizer"]["learning_rate"] for r in runs}
    outcome = yaml.safe_load((tmp_path / "é" / "optimization_results.yaml").read_text())
    assert len(scores) == 3 and outcome["best_value"] == min(scores)
    assert outcome["best_params"] == {"optimizer.learning_rate": scores[min(scores)]}


@pytest.mark.slow  # each worker imports PyTorch afresh
@pytest.mark.parametrize(
    "launcher",
    [
        ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"],
        ["hydra/launcher=submitit_local"],
    ],
    ids=["joblib", "submitit_local"],
)
def test_a_launchers_runs_equal_lone_ones_and_are_pooled(
    command, train, tiny, tmp_path, no_report, launcher
):
    swept = ["seed=1,2", "model=word_lstm,word_gru"]
    status, _, stderr = command("train", "-m", *launcher, *tiny, *BRIEF, *swept, "out=my runs (é)")
    assert status == 0, stderr
    alone, root = (
        train(tmp_path / "alone", *BRIEF, "seed=2", "model=word_gru"),
        tmp_path / "my runs (é)",
    )
    job = root / "seed-2,model-word_gru"
    torch.testing.assert_close(weights(job), weights(alone), atol=0, rtol=0)
    assert "seed=2 model=word_gru" in Results.read(job).summary["command"]
    status, _, stderr = command("report", *root.glob("[!.]*"), "out=pooled")
    assert status == 0, stderr
    page = (tmp_path / "pooled" / "report.html").read_text()
    assert "LSTM (2 runs)" in page and "GRU (2 runs)" in page


@pytest.mark.slow
@pytest.mark.parametrize(
    "plugins",
    [
        ["hydra/launcher=submitit_local"],
        ["hydra/launcher=joblib", "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid"],
    ],
    ids=["submitit_local", "joblib_and_optuna"],
)
def test_analyses_are_swept(command, trained_run, tmp_path, plugins):
    steps = ",".join(f"{trained_run}/checkpoints/step-{step:06}.ckpt" for step in (0, 30))
    # joblib's workers outlive a test, and stay in the folder in which they began.
    asked = [f"checkpoint={steps}", "analysis=none", f"out={tmp_path / 's'}"]
    status, _, stderr = command("analyze", "-m", *plugins, *asked)
    assert status == 0, stderr
    scores = [Results.read(p.parent).about.model.perplexity for p in tmp_path.glob("s/*/*.html")]
    assert len(set(scores)) == 2
    for path in tmp_path.glob("s/optimization_results.yaml"):
        assert yaml.safe_load(path.read_text())["best_value"] == min(scores)
