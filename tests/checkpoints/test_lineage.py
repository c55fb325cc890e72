import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from lm_dynamics import analyze
from lm_dynamics.checkpoints import native
from lm_dynamics.checkpoints.lineage import Lineage
from lm_dynamics.checkpoints.loading import load
from lm_dynamics.checkpoints.series import Snapshot, find_series
from lm_dynamics.models.language_model import Origin

STEPS = (0, 3, 20, 60)


def trained(model, ids, rate):
    """The state dict at each of STEPS."""
    network, weights = model.network.train(), {}
    optimizer = torch.optim.AdamW(network.parameters(), rate)
    for step in range(STEPS[-1] + 1):
        if step in STEPS:
            weights[step] = {name: w.clone() for name, w in network.state_dict().items()}
        batch = ids[step * 7 % 500 :][:88].view(8, 11).T
        logits = network.decoder(network(batch[:-1])[0])
        optimizer.zero_grad()
        F.cross_entropy(logits.flatten(0, 1), batch[1:].flatten()).backward()
        optimizer.step()
    return weights


@pytest.fixture(scope="module")
def runs(make_model, toy_text):
    """By rate and seed. All read the same batches."""
    model = make_model()
    tokens = model.tokenize((toy_text / "story-00.txt").read_text())
    ids = torch.from_numpy(model.vocabulary.encode(tokens))
    return {
        (rate, seed): trained(make_model(seed=seed), ids, rate)
        for rate in (1e-5, 0.1)
        for seed in (0, 1)
    }


def lineage_of(weights):
    lineage = Lineage()
    for step in sorted(weights, reverse=True):
        lineage.add(Snapshot(Path(f"step{step}.pt"), step), weights[step])
    return lineage


def unrelated(weights):
    return [snapshot.step for snapshot in lineage_of(weights).unrelated()]


@pytest.mark.parametrize("steps", [STEPS, (0, 60), (3, 60), (0, 3)])
def test_true_series_raise_no_warning_at_a_high_or_a_low_rate(runs, warnings, steps):
    for run in runs.values():
        lineage_of({step: run[step] for step in steps}).warn()
    assert not warnings


@pytest.mark.parametrize("rate", [1e-5, 0.1])
@pytest.mark.parametrize("steps", [[3], [20], [60], [0, 20]])
def test_exactly_the_snapshots_of_another_seed_are_unrelated(runs, rate, steps):
    assert unrelated(runs[rate, 0] | {step: runs[rate, 1][step] for step in steps}) == steps


def test_a_frozen_embedding_does_not_relate_two_runs(runs):
    frozen = {"embedding.weight": runs[0.1, 0][0]["embedding.weight"]}
    mixed = runs[0.1, 0] | {20: runs[0.1, 1][20]}
    assert unrelated({step: weights | frozen for step, weights in mixed.items()}) == [20]


def test_a_start_that_training_may_have_erased_is_not_called_unrelated(runs):
    start = {0: runs[0.1, 1][0]}
    assert unrelated(start | {step: runs[0.1, 0][step] for step in (20, 60)}) == []
    assert unrelated(runs[1e-5, 0] | start) == [0]  # weights that barely moved erased nothing


def test_an_analysis_and_its_report_name_a_copy_and_another_runs_snapshot(
    runs, make_model, toy_text, tmp_path
):
    model = make_model()
    for step, seed in [(0, 0), (20, 1), (60, 0)]:
        model.network.load_state_dict(runs[1e-5, seed][step])
        native.save(model, tmp_path / f"step{step}.ckpt")
    shutil.copy(tmp_path / "step60.ckpt", tmp_path / "step30.ckpt")
    results = analyze(tmp_path, toy_text / "story-00.txt", tmp_path / "out", enabled=False)
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    for said in (page, " ".join(results.summary["warnings"])):
        assert "step30.ckpt (step 30) and step60.ckpt (step 60) have identical weights" in said
        assert "the weights of step20.ckpt (step 20) are unrelated" in said


def test_a_run_of_ours_is_one_lineage(trained_run, warnings):
    series = find_series(trained_run)
    assert len(series) == 3
    lineage_of({s.step: load(s.path).network.state_dict() for s in series}).warn()
    assert not warnings


@pytest.mark.parametrize("other", [Origin(data_hash="a", seed=1), Origin(data_hash="b")])
@pytest.mark.parametrize("odd", [0, 1000])
def test_what_a_file_stores_shows_another_run_at_either_end(runs, other, odd):
    """The weights alone cannot: they differ as much as long training would make them."""
    run = runs[0.1, 0]
    weights = {0: run[0], 20: run[20], 60: run[60], 1000: run[60]}
    weights[odd] = {name: w * (5 if odd else 1) for name, w in runs[0.1, 1][odd and 60].items()}
    assert unrelated(weights) == []
    lineage = Lineage()
    for step in weights:
        origin = other if step == odd else Origin(data_hash="a", seed=0)
        lineage.add(Snapshot(Path(f"step{step}.pt"), step), weights[step], origin)
    assert [snapshot.step for snapshot in lineage.unrelated()] == [odd]


def test_a_run_stores_its_seed_in_every_checkpoint(trained_run):
    assert {load(path).origin.seed for path in trained_run.glob("checkpoints/*")} == {0}


def test_a_stored_step_that_differs_from_the_name_is_reported(runs, warnings):
    Lineage().add(Snapshot(Path("step20.ckpt"), 20), runs[0.1, 0][20], Origin(step=20))
    assert not warnings
    Lineage().add(Snapshot(Path("step30.ckpt"), 30), runs[0.1, 0][20], Origin(step=20))
    assert "step30.ckpt was saved at step 20, but is reported as step 30" in warnings[0]
