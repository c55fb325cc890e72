import json
import pickle
import shutil
from dataclasses import replace

import pytest

from lm_dynamics.checkpoints import native
from lm_dynamics.checkpoints.loading import load
from lm_dynamics.checkpoints.series import find_series, run_folder_of
from lm_dynamics.errors import CheckpointError
from lm_dynamics.models.language_model import Origin


def folder_of(root, names):
    for name in names.split():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(pickle.dumps({}))
    return root


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (
            "checkpoints/step-000010.ckpt checkpoints/step-000000.ckpt checkpoints/best.ckpt",
            [0, 10],
        ),
        ("checkpoints/step-000000.ckpt checkpoints/last.ckpt", [0]),
        (
            "lm10.pt lm9.pt lm100.pt best.pt final-v2.pt vocab10k.pkl notes1.txt ._lm3.pt",
            [9, 10, 100],
        ),
        ("h650_lr20.0_2.pth.tar h650_lr20.0_11.pth.tar", [2, 11]),
        ("epoch=0-step=90.ckpt epoch=1-step=180.ckpt last.ckpt", [90, 180]),
        ("lm_epoch2_ppl140.25.pt lm_epoch10_ppl98.5.pt", [2, 10]),
        ("model.safetensors config.json vocab.pt optimizer.pt", [0]),
    ],
)
def test_snapshots_are_ordered_by_the_number_in_their_names(tmp_path, names, steps):
    series = find_series(folder_of(tmp_path, names))
    assert [snapshot.step for snapshot in series] == steps
    assert all(str(s.step) in s.path.name for s in series if len(series) > 1)


def test_a_glob_may_put_the_number_in_a_folder(tmp_path):
    folder_of(tmp_path, "run-1000/lm.pt run-200/lm.pt")
    series = find_series(tmp_path / "run-*" / "lm.pt")
    assert [(s.path.parent.name, s.step) for s in series] == [("run-200", 200), ("run-1000", 1000)]


def test_a_file_named_like_a_glob_is_that_file(tmp_path):
    path = folder_of(tmp_path, "lm[1].pt lm1.pt") / "lm[1].pt"
    assert [snapshot.path for snapshot in find_series(path)] == [path]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("notes.txt", "holds no checkpoint"),
        ("best.pt final.pt", "no number in their names"),
        ("lm_1_140.pt lm_2_98.pt", "no one number"),
        ("seed1_step5.pt seed2_step5.pt seed1_step9.pt seed2_step9.pt", "no one number"),
        ("gru1.pt gru2.pt lstm1.pt lstm2.pt", "not of one series"),
    ],
)
def test_an_order_that_cannot_be_told_is_refused(tmp_path, names, cause):
    with pytest.raises(CheckpointError, match=cause):
        find_series(folder_of(tmp_path, names))


def test_a_missing_path_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"no checkpoint at .*absent\.pt"):
        find_series(tmp_path / "absent.pt")


def test_a_checkpoint_knows_its_run_only_while_the_data_is_the_same(tmp_path, make_model):
    run = folder_of(tmp_path, "probes/words.jsonl checkpoints/.keep")
    for step in (5, 20):
        model = replace(make_model(), origin=Origin(step=step, data_hash="abc"))
        native.save(model, run / "checkpoints" / f"step-{step:06}.ckpt")
    (run / "summary.json").write_text(json.dumps({"data_hash": "abc"}))
    model = load(run)
    assert (model.origin.step, run_folder_of(model)) == (20, run.resolve())
    assert run_folder_of(load(shutil.copy(model.origin.path, run / "moved.ckpt"))) is None
    (run / "summary.json").write_text(json.dumps({"data_hash": "other"}))
    assert run_folder_of(model) is None


@pytest.mark.parametrize(
    ("snapshots", "names"),
    [((5, 20), "step-000005 step-000020"), ((5,), "step-000005 last"), ((), "last")],
)
def test_our_run_ends_with_its_latest_weights(tmp_path, make_model, snapshots, names):
    folder = folder_of(tmp_path, "checkpoints/best.ckpt") / "checkpoints"
    for name, step in [("last", 20), *((f"step-{step:06}", step) for step in snapshots)]:
        native.save(replace(make_model(), origin=Origin(step=step)), folder / f"{name}.ckpt")
    series = find_series(tmp_path)
    assert [snapshot.path.stem for snapshot in series] == names.split()
    assert series[-1].step == 20
