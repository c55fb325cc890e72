"""SLURM is simulated by the variables that it sets, and by a script in place of scontrol."""

import os
import signal

import pytest
import pytorch_lightning as pl
import torch

from lm_dynamics import LMDynamicsError, Results, load
from lm_dynamics.training.callbacks import ProgressLine
from tests.conftest import ROOT

BRIEF = ["probes=none", "probes.steps=[]", "trainer.max_steps=4"]


@pytest.fixture
def slurm(monkeypatch, tmp_path):
    def enter(**variables):
        first = {"NTASKS": 1, "JOB_ID": 77, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
        for name, value in (first | variables).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/asked"\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return enter


def assert_same_weights(*runs):
    ends = [load(run / "checkpoints" / "last.ckpt").network.state_dict() for run in runs]
    torch.testing.assert_close(*ends, atol=0, rtol=0)


def test_another_runs_hpc_checkpoint_is_never_loaded(train, slurm, tmp_path):
    class Leave(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint(tmp_path / "hpc_ckpt_1.ckpt")

    alone = train(tmp_path / "alone", *BRIEF, "seed=2")
    train(tmp_path / "other", *BRIEF, watchers=[Leave()])
    slurm()
    assert_same_weights(alone, train(tmp_path / "job", *BRIEF, "seed=2"))


@pytest.mark.parametrize(
    "resume, job, asked",
    [
        ("true", {}, ["requeue 77"]),
        ("true", {"ARRAY_JOB_ID": 70, "ARRAY_TASK_ID": 3}, ["requeue 70_3"]),
        ("false", {}, []),
    ],
)
def test_sigusr1_saves_in_the_runs_folder_and_requeues_a_job_that_would_resume(
    command, tiny, train, slurm, tmp_path, monkeypatch, resume, job, asked
):
    def warn_at_step_2(_bar, _trainer, module, *_):
        if module.progress.step == 2:
            signal.raise_signal(signal.SIGUSR1)

    whole, out = train(tmp_path / "whole", *BRIEF), tmp_path / "job"
    slurm(**job)
    monkeypatch.setattr(ProgressLine, "on_train_batch_end", warn_at_step_2)
    monkeypatch.setattr("lm_dynamics.api.reports.write_report", lambda folder: folder)
    status, _, stderr = command("train", *tiny, *BRIEF, f"out={out}", f"resume={resume}")
    assert status == 128 + signal.SIGUSR1 and "Step 2 is saved" in stderr
    assert [line for f in tmp_path.glob("asked") for line in f.read_text().splitlines()] == asked
    assert not list(tmp_path.rglob("hpc_*"))
    assert_same_weights(whole, train(out, *BRIEF, "resume=true"))


def test_one_device_trains_in_a_job_of_four_tasks(train, slurm, tmp_path, caplog):
    slurm(NTASKS=4)
    assert Results.read(train(tmp_path / "job", *BRIEF)).summary["tokens"] == 4 * 8 * 12
    assert caplog.text.count("4 tasks, and this run uses one") == 1


@pytest.mark.parametrize("job", [{"NTASKS": 2}, {"NTASKS": 2, "NTASKS_PER_NODE": 1}])
def test_tasks_that_are_not_laid_out_as_the_devices_are_refused(start_run, slurm, tmp_path, job):
    slurm(**job)
    with pytest.raises(LMDynamicsError, match="--nodes=1 and --ntasks-per-node=2"):
        start_run(tmp_path / "job", *BRIEF, "trainer.devices=2", "trainer.accelerator=cpu")


@pytest.mark.slow
def test_submitit_requeues_a_job_that_then_resumes(command, tiny, train, tmp_path, monkeypatch):
    """Its local executor handles the signal of a time limit as its SLURM one does."""
    (tmp_path / "limit.py").write_text(
        "import signal, pytorch_lightning as pl\n"
        "class Limit(pl.Callback):\n"
        "    def on_train_batch_end(self, trainer, *_):\n"
        "        if trainer.global_step == 2:\n"
        "            signal.raise_signal(signal.SIGUSR2)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(ROOT), os.pathsep)
    limit, out = f"+callbacks.limit._target_={tmp_path}/limit.py:Limit", tmp_path / "job"
    typed = ["-m", "hydra/launcher=submitit_local", *tiny, *BRIEF, limit, f"out={out}"]
    status, _, stderr = command("train", *typed)
    assert status == 0, stderr
    assert "Resuming at step 2" in next(out.glob(".submitit/*/*.err")).read_text()
    assert_same_weights(train(tmp_path / "whole", *BRIEF), out)
