"""The commands as real processes: signals, several devices, and the jobs of a replication."""

import os
import random
import signal
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pandas as pd
import pytest

from lm_dynamics import Results, load
from lm_dynamics.core.tables import read_table
from tests.cli.conftest import ANALYSIS
from tests.cli.forked import Forked
from tests.conftest import ROOT
from tests.training.test_devices import assert_close_runs
from tests.training.test_resume import RECIPES, assert_same_run

TWO = ["trainer.devices=2", "trainer.accelerator=cpu"]
SMOOTH = ["model.dropout=0", "optimizer.learning_rate=1"]  # so that rounding does not grow
TIMEOUT = 300


@pytest.fixture
def start(tiny, tmp_path_factory):
    """Start train.py on a tiny run."""

    def started(*arguments):
        folder, script = tmp_path_factory.mktemp("process"), ROOT / "train.py"
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            process = Forked([sys.executable, script, *tiny, *arguments], stdout=out, stderr=err)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        yield started


@pytest.mark.parametrize(
    ("recipe", "signals"),
    [("classic", (signal.SIGKILL, signal.SIGINT)), ("fast", (signal.SIGTERM, signal.SIGKILL))],
)
def test_a_real_process_survives_signals_at_seeded_moments(start, train, tmp_path, recipe, signals):
    often = ["checkpoint.every_n_steps=2", "trainer.max_steps=150", "probes=none"]
    often += ["trainer.validate_every=7"]
    overrides, out = [*RECIPES[recipe], *often, "probes.steps=null"], tmp_path / "broken"
    last, rng = out / "checkpoints" / "last.ckpt", random.Random(recipe)
    for number in signals:
        process = start(*overrides, f"out={out}", "resume=true")
        for _ in range(rng.randint(2, 6)):
            wait_for_a_save(last, process)
        time.sleep(rng.random() / 20)
        os.kill(process.pid, number)
        assert process.wait(TIMEOUT) is not None
        message = process.errors()
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number and "Traceback" not in message
            assert f"Step {load(last).origin.step} is saved" in message
            assert (out / "report.html").exists()
        assert process.returncode != 0 and load(last).origin.step < 150
    assert_same_run(train(tmp_path / "whole", *overrides), train(out, *overrides, "resume=true"))


@pytest.mark.slow
def test_a_killed_mamba_resumes_from_its_folder_alone(start, train, command, tmp_path):
    overrides = ["model=mamba", "model.num_layers=1", "probes=none", "probes.steps=[]"]
    overrides += ["checkpoint.every_n_steps=2", "trainer.max_steps=60", "trainer.validate_every=30"]
    process, last = start(*overrides, f"out={tmp_path / 'a'}"), tmp_path / "a/checkpoints/last.ckpt"
    for _ in range(3):
        wait_for_a_save(last, process)
    process.kill()
    assert load(last).origin.step < 60
    assert command("train", f"out={tmp_path / 'a'}", "resume=true")[0] == 0
    assert_same_run(train(tmp_path / "whole", *overrides), tmp_path / "a")


def wait_for_a_save(path, process):
    def written():
        return path.exists() and path.stat().st_mtime_ns

    before = written()
    while written() == before:
        assert process.poll() is None, process.errors()
        time.sleep(0.002)


def test_two_processes_equal_one_with_twice_the_batch_even_when_resumed(start, train, tmp_path):
    two = [*TWO, *SMOOTH, f"out={tmp_path / 'two'}", "resume=true"]
    one = [*SMOOTH, "trainer.batch_size=16", "trainer.accelerator=cpu", "resume=true"]
    for steps in (15, 30):
        process = start(*two, f"trainer.max_steps={steps}")
        assert process.wait(TIMEOUT) == 0, process.errors()
        assert process.output().count("Report:") == 1
        train(tmp_path / "one", *one, f"trainer.max_steps={steps}")
    assert_close_runs(tmp_path / "one", tmp_path / "two", 1e-4)


def test_a_sweep_on_two_devices_that_is_terminated_saves_and_stops(start, tmp_path):
    endless = ["trainer.max_steps=1000000", "probes=none"]
    jobs = start("-m", *TWO, *endless, "seed=1,2", f"out={tmp_path}")
    while not (tmp_path / "seed-1" / "checkpoints" / "best.ckpt").exists():
        assert jobs.poll() is None, jobs.errors()
        time.sleep(0.1)
    jobs.terminate()
    assert jobs.wait(TIMEOUT) == 143
    summary = Results.read(tmp_path / "seed-1").summary
    assert summary["status"] == "interrupted" and not (tmp_path / "seed-2").exists()
    assert load(tmp_path / "seed-1" / "checkpoints" / "last.ckpt").origin.step == summary["steps"]
    assert summary["tokens"] == summary["steps"] * 2 * 8 * 12


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize("started", ["forked", pytest.param("afresh", marks=pytest.mark.slow)])
def test_a_study_goes_on_from_where_it_stopped(command, study, tmp_path, monkeypatch, started):
    if started == "forked":
        monkeypatch.setattr("lm_dynamics.cli.replicate.subprocess", SimpleNamespace(Popen=Forked))
    out = tmp_path / "study"
    status, _, error = command("replicate", *study, f"analyze={ANALYSIS} analysis.layer=7")
    assert status == 1
    assert "mine-4-analysis ended with status 1" in error
    assert "the top layer is 1" in error
    weights = out / "runs" / "mine-4" / "checkpoints" / "last.ckpt"
    trained_at = weights.stat().st_mtime_ns

    assert command("replicate", *study)[0] == 0
    assert weights.stat().st_mtime_ns == trained_at
    mine = pd.read_csv(out / "statistics" / "mine-4.csv").set_index("part")["value"]
    claims = pd.read_csv(out / "report" / "claims.csv").query("model == 'mine'").set_index("part")
    assert {"S1a", "C9b"} <= set(claims["value"].dropna().index)
    pd.testing.assert_series_equal(claims["value"], mine[claims.index])
    summary = read_table(out / "runs" / "mine-4-analysis" / "summary.json")
    assert (summary["z"], "second_text" in summary["conditions"]) == (3, True)

    status, _, error = command("replicate", *study, "z=4")
    assert status == 1
    assert "was made with analysis.z=3.0, and this replication has 4.0" in error
