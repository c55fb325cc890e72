import os

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint

import lm_dynamics
from lm_dynamics import LMDynamicsError, Results, analyze, load
from lm_dynamics.models.pairs import PairSet, find_donors, patched
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from lm_dynamics.models.shortlist import Shortlist
from lm_dynamics.models.units import holding

KEYS = ["step", "metric", "layer", "group", "control"]
BODY = ["model.hidden_size=16", "model.num_layers=1", "trainer.sequence_length=64"]
BODY += ["trainer.batch_size=2", "optimizer.learning_rate=3e-4"]
RECIPES = {  # the rates are low, so that rounding does not grow
    "classic": ["optimizer.learning_rate=1"],
    "fast": ["optimizer=fast"],
    "transformer": ["model=transformer", *BODY],
    "mamba": ["model=mamba", *BODY],
}
MAMBA2 = {"num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 16, "chunk_size": 16}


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
@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_training_on_cuda_follows_the_cpu(train, tmp_path, recipe):
    steady = ["model.dropout=0", "probes.steps=[30]", "probes.taggers=[pos]", *RECIPES[recipe]]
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
@pytest.mark.slow
def test_an_analysis_on_cuda_equals_the_cpus(trained_run):
    small = {"trials": 12, "passages": 4, "passage_tokens": 100, "resamples": 10}
    cpu, cuda = (analyze(trained_run, accelerator=device, **small) for device in ("cpu", "cuda"))
    for name in ("difference_0", "difference_1"):
        assert np.allclose(cpu.curves[name], cuda.curves[name], atol=1e-4)
    assert np.allclose(cpu.ablation.delta_p, cuda.ablation.delta_p, atol=1e-6)
    cka = cpu.metrics.metric == "cka"
    assert cka.any() and np.allclose(cpu.metrics.value[cka], cuda.metrics.value[cka], atol=1e-4)


@pytest.fixture
def tf32_allowed():
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32"
    yield
    products.fp32_precision = before


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["lstm", "gru", "gpt2", "llama", "mamba", "mamba2"])
def test_a_model_on_cuda_gives_the_cpus_numbers_though_tf32_is_allowed(
    kind, make_model, make_hf, tf32_allowed
):
    def numbers():
        states = model.word_states(text.split(), layer=1)
        silenced = model.surprisal([text], silenced={0: [1, 2]})["surprisal"]
        pairs, unit = PairSet.read([pair], model).pairs, {network.space(network.outputs[1]): [1]}
        patches = patched(network, find_donors(model, pairs, pairs), [unit])["patched"]
        return [*np.ravel(states), *silenced, *patches, np.log(model.perplexity(text))]

    text = "The old farmer saw a horse near the river, and the doctor crossed the narrow bridge."
    pair = {"good": "The old farmer saw", "bad": "The old farmer left", "donor": "A young horse"}
    if kind in ("lstm", "gru"):
        model = make_model(kind, widths=(64, 64))
    else:
        model = load(*make_hf(kind, **MAMBA2 if kind == "mamba2" else {}))
    network = model.network
    expected, drawn = numbers(), model.generate("The old", tokens=3)
    network.cuda()
    assert numbers() == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert model.generate("The old", tokens=3) == drawn


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["lstm", "llama"])
def test_a_shortlist_of_a_large_vocabulary_scores_on_cuda_as_on_the_cpu(kind, make_hf):
    def scores():
        shortlist = Shortlist(network, rows, [range(1, 12)] * 2, [1], np.random.default_rng(0))
        assert shortlist.words < 3000
        return shortlist.score([1], holding([{network.space(network.outputs[1]): [2]}])).cpu()

    if kind == "lstm":
        network = RecurrentNetwork.from_seed(Architecture(kind, 3000, 8, (8, 8)), seed=0)
    else:
        network = load(*make_hf(kind, vocab_size=3000)).network
    rows = np.random.default_rng(0).integers(300, size=(2, 12))
    expected = scores()
    network.cuda()
    torch.testing.assert_close(scores(), expected, atol=1e-3, rtol=0, equal_nan=True)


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
