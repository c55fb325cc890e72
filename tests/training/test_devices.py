import os

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint

import lm_dynamics
from lm_dynamics import LMDynamicsError, Results, analyze, load

KEYS = ["step", "metric", "layer", "group", "control"]
SMOOTH = ["model.dropout=0", "optimizer.learning_rate=1"]  # so that rounding does not grow


def assert_close_runs(a, b, tolerance):
    first, second = (load(run / "checkpoints" / "last.ckpt").network for run in (a, b))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=tolerance, rtol=0)
    first, second = (Results.read(run).metrics for run in (a, b))
    assert first[[*KEYS, "tokens"]].equals(second[[*KEYS, "tokens"]])
    smooth = first.metric.isin(["train_loss", "valid_perplexity", "cka", "gradient_concentration"])
    assert first.metric[smooth].nunique() == 4
    assert np.allclose(first.value[smooth], second.value[smooth], rtol=10 * tolerance)


def test_fewer_slurm_tasks_than_devices_are_refused(start_run, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "1")
    with pytest.raises(LMDynamicsError, match="--ntasks-per-node=2"):
        start_run(tmp_path, "trainer.devices=2", "trainer.accelerator=cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["classic", "fast"])
def test_training_on_cuda_follows_the_cpu(train, tmp_path, recipe):
    steady = SMOOTH if recipe == "classic" else ["model.dropout=0", "optimizer=fast"]
    cpu, cuda = (train(tmp_path / d, *steady, f"trainer.accelerator={d}") for d in ("cpu", "cuda"))
    assert_close_runs(cpu, cuda, 1e-2)


@pytest.mark.gpu
def test_mixed_precision_on_cuda_keeps_the_cells_out_of_float16(start_run, tmp_path):
    mixed = ["trainer.accelerator=cuda", "trainer.precision=bf16"]
    run, seen = start_run(tmp_path, "probes=none", *mixed), set()
    for cell in run.module.network.cells:
        cell.register_forward_hook(lambda _cell, _inputs, outputs: seen.add(outputs[0].dtype))
    run.fit()
    assert seen == {torch.float32}


@pytest.mark.gpu
def test_an_analysis_on_cuda_equals_the_cpus(trained_run):
    small = {"trials": 12, "passages": 4, "passage_tokens": 100, "resamples": 10}
    cpu, cuda = (analyze(trained_run, accelerator=device, **small) for device in ("cpu", "cuda"))
    for name in ("difference_0", "difference_1"):
        assert np.allclose(cpu.curves[name], cuda.curves[name], atol=1e-4)
    assert np.allclose(cpu.ablation.delta_p, cuda.ablation.delta_p, atol=1e-6)
    cka = cpu.metrics.metric == "cka"
    assert cka.any() and np.allclose(cpu.metrics.value[cka], cuda.metrics.value[cka], atol=1e-4)


@pytest.fixture
def card_without_kernels(monkeypatch):
    ones = torch.ones

    def failing(*shape, device=None, **options):
        if str(device).startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available for execution\nDetails")
        return ones(*shape, device=device, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "ones", failing)


def test_auto_passes_over_a_card_without_kernels_and_names_the_cure(
    start_run, trained_run, tmp_path, card_without_kernels
):
    (run := start_run(tmp_path, "probes=none")).close()
    analysis = analyze(trained_run / "checkpoints" / "best.ckpt", preset="none")
    for summary in (run.about.entries(), analysis.summary):
        (warning,) = [each for each in summary["warnings"] if "no kernel image" in each]
        assert "install a PyTorch build" in warning and "threads" in summary["device"]


@pytest.mark.parametrize("asked", ["trainer.accelerator=cuda", "trainer.devices=2"])
def test_a_card_without_kernels_is_refused_where_it_is_needed(
    start_run, tmp_path, card_without_kernels, asked
):
    with pytest.raises(LMDynamicsError, match=r"no kernel image.*\n.*install a PyTorch build"):
        start_run(tmp_path, "probes=none", asked)


@pytest.mark.slow
def test_python_trains_on_two_devices_twice_with_lightnings_callbacks(toy_text, tmp_path):
    trainer = {"devices": 2, "accelerator": "cpu", "batch_size": 4, "validate_every": 2}
    typed = {"data": {"path": toy_text}, "model": {"hidden_size": 8}, "probes": "none"}
    before = dict(os.environ)
    for patience in (1, 2):
        callbacks = [EarlyStopping("val_loss", 1e9, patience), ModelCheckpoint(monitor="val_loss")]
        out = tmp_path / str(patience)
        outcome = lm_dynamics.train(
            out, **typed, trainer=trainer, callbacks=callbacks, logger="csv"
        )
        assert outcome.summary["tokens"] == (2 + 2 * patience) * 2 * 4 * 35
        assert load(callbacks[1].best_model_path).origin.step == outcome.summary["best"]["step"]
    assert "LOCAL_RANK" not in os.environ.keys() - before.keys()
