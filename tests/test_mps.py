"""Models on Apple's MPS, which is simulated: the CPU computes, under that device's rules."""

import pandas as pd
import pytest
import torch

import lm_dynamics
from benchmarks.gpu.simulated import Simulated
from lm_dynamics.analyses import ANALYSES, AnalysisSettings
from lm_dynamics.pipeline.choosing import choose_stages
from lm_dynamics.pipeline.probes.interface import CustomProbe
from lm_dynamics.pipeline.stages import run_stages
from lm_dynamics.training.perplexity import split_loss

MPS = torch.device("mps", 0)


@pytest.fixture(autouse=True)
def generator(monkeypatch):
    """The device's own random generator."""
    generator = torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: generator)
    monkeypatch.setattr(torch.mps, "manual_seed", generator.manual_seed)
    return generator


def test_the_simulation_refuses_what_mps_refuses():
    with Simulated("mps"):
        x = torch.ones(3).to(MPS) * 2
        assert (x.device, x.cpu().double().tolist()) == (MPS, [2, 2, 2])
        for refused in (x.double, x.numpy, lambda: x + torch.ones(3)):
            with pytest.raises(RuntimeError, match=r"^MPS: "):
                refused()


def test_svcca_takes_views_on_mps_and_beside_an_array():
    x, noise = torch.randn(2, 300, 4, generator=torch.Generator().manual_seed(0))
    y = x + noise
    expected = lm_dynamics.svcca(x, y)
    with Simulated("mps"):
        for pair in ((x.to(MPS), y.to(MPS)), (x.to(MPS), y.numpy()), (x.numpy(), y.to(MPS))):
            assert lm_dynamics.svcca(*pair) == pytest.approx(expected, abs=1e-12)


def test_a_recorder_gives_the_cpus_numbers_on_mps(make_model, toy_text, tmp_path, monkeypatch):
    monkeypatch.setattr("lm_dynamics.api.reports.write_report", lambda folder: None)
    small = {"tagger_steps": 15, "tagger_width": 8, "rank": 4, "words": 1500, "taggers": ["topic"]}
    small |= {"concentration_tokens": 4000, "steps": [0]}

    def record(device):
        def where(model, probe_set):
            assert probe_set.states(model)[0].device.type == device
            return [lm_dynamics.Row("custom", 1)]

        model, out = make_model(), tmp_path / device
        given = model.network.to(device), toy_text, model.vocabulary, out
        with lm_dynamics.Recorder(*given, custom_probes=[where], **small) as recorder:
            recorder.step(torch.tensor(2.0).to(device))
        return lm_dynamics.Results.read(out)

    expected = record("cpu").metrics
    with Simulated("mps"):
        found = record("mps")
    assert {"svcca", "gradient_concentration", "custom", "train_loss"} <= set(expected.metric)
    pd.testing.assert_frame_equal(found.metrics, expected, atol=1e-4, rtol=0)
    assert found.summary["device"] == "mps"


def test_a_probe_draws_the_same_on_mps_each_time_and_spares_its_generator(make_model, generator):
    def draw(model, probe_set):
        return [lm_dynamics.Row("draw", torch.rand((), generator=generator))]

    before = generator.get_state()
    with Simulated("mps"):
        model = make_model()
        model.network.to(MPS)
        (row,) = CustomProbe(draw, seed=7)(model, None)
    assert row.value == torch.rand((), generator=torch.Generator().manual_seed(7)).item()
    assert torch.equal(generator.get_state(), before)


def test_a_study_and_a_perplexity_on_mps_are_the_cpus(make_model, make_job, toy_documents):
    small = {"trials": 10, "random_contexts": 2, "normalisation_tokens": 200, "resamples": 0}
    small |= {"passages": 2, "passage_tokens": 40, "matched_groups": 2, "untrained": False}
    model, settings = make_model(), AnalysisSettings(ablate=[1], **small)

    def measure():
        job = make_job(model, toy_documents[:2], settings)
        tables = run_stages(choose_stages(job, ANALYSES), job)
        units = tables["units.csv"].query("layer == 1")
        return [
            *tables["curves.npz"]["difference_1"].flat,
            *units.gate_timescale,
            *units.outgoing_norm,
            *tables["ablation.csv"].delta_log_p,
            split_loss(model.network, torch.arange(50).numpy()),
        ]

    expected = measure()
    with Simulated("mps"):
        model.network.to(MPS)
        assert measure() == pytest.approx(expected, abs=1e-4)
