import json
import pickle
import shutil
from dataclasses import replace

import pytest

from lm_dynamics.checkpoints import native
from lm_dynamics.checkpoints.lineage import run_folder_of
from lm_dynamics.checkpoints.loading import load
from lm_dynamics.checkpoints.series import find_series
from lm_dynamics.core.errors import CheckpointError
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
        ("model.safetensors config.json vocab.pt optimizer.pt training_args.bin", [0]),
        ("seed1_epochs40_200.pt seed1_epochs40_1000.pt", [200, 1000]),
        ("lm_20240105_5000.pt lm_20240105_20000000.pt", [5000, 20000000]),
        ("epoch1_step500_lr20.pt epoch2_step100_lr5.pt", [1, 2]),
        ("epoch-1-of-9.bin epoch-2-of-9.bin", [1, 2]),
        ("10epochs_120ppl.pt 20epochs_98ppl.pt", [10, 20]),
        ("lm_10_epochs_120_ppl.pt lm_20_epochs_98_ppl.pt", [10, 20]),
        ("10epoch_5.2.pt 20epoch_4.9.pt", [10, 20]),
        ("lstm_2layer_100.pt lstm_2layer_200.pt", [100, 200]),
        ("lstm_2_layer_100.pt lstm_2_layer_200.pt", [100, 200]),
        ("lstm_650h_1000.pt lstm_650h_2000.pt", [1000, 2000]),
        ("model_best_100.pt model_best_200.pt", [100, 200]),
        ("lm_2_000.pt lm_2_100.pt", [0, 100]),
        ("weights.01-5.25.pt weights.02-4.75.pt", [1, 2]),
        ("epoch0.5_step50.pt epoch1_step100.pt", [50, 100]),
        ("step1.pt step2.PT step3.pt", [1, 2, 3]),
        ("step1.pt step2.pt step1.pt.json step2.pt.json", [1, 2]),
    ],
)
def test_snapshots_are_ordered_by_the_number_in_their_names(tmp_path, names, steps):
    series = find_series(folder_of(tmp_path, names))
    assert [snapshot.step for snapshot in series] == steps
    assert all(str(s.step) in s.path.name for s in series if len(series) > 1)


@pytest.mark.parametrize(
    "names",
    [
        "step500.pt step2k.pt step2.5k.pt step1M.pt",
        "checkpoint-500.pt checkpoint-2k.pt checkpoint-2.5K.pt checkpoint-1m.pt",
        "step_500.pt step_2_000.pt step_2_500.pt step_1_000_000.pt",
        "step5e2.pt step2e3.pt step2.5e+03.pt step1e6.pt",
    ],
)
def test_thousands_of_steps_may_be_abbreviated_or_grouped(tmp_path, warnings, names):
    series = find_series(folder_of(tmp_path, names))
    assert [snapshot.step for snapshot in series] == [500, 2000, 2500, 1_000_000]
    assert not warnings


@pytest.mark.parametrize(
    ("names", "steps", "said"),
    [
        ("step100_650.pt step200_650.pt", [100, 200], "100_650 in the checkpoints' names was read"),
        ("ep0-step9.pt ep1-step9.pt ep2-step20.pt", [0, 1, 2], "both claim step 9, so the count"),
        ("ep0-step9.pt ep1-step9.pt", [0, 1], "both claim step 9, so the count in ep0"),
        ("ep1-step9.pt ep2-step5.pt", [1, 2], "the step falls from ep1-step9.pt to ep2-step5.pt"),
    ],
)
def test_a_doubtful_step_is_reported(tmp_path, warnings, names, steps, said):
    assert [snapshot.step for snapshot in find_series(folder_of(tmp_path, names))] == steps
    assert len(warnings) == 1
    assert said in warnings[0]


@pytest.mark.parametrize("pattern", ["", "*"])
def test_a_folder_or_a_broken_link_among_the_snapshots_is_named(tmp_path, warnings, pattern):
    folder_of(tmp_path, "step1.pt step2.pt step3.pt/weights step4/weights logs/events")
    (tmp_path / "step5.pt").symlink_to(tmp_path / "gone")
    assert [snapshot.step for snapshot in find_series(tmp_path / pattern)] == [1, 2]
    causes = ["step3.pt is a folder", "step4 is a folder", "step5.pt is a link to a missing file"]
    assert all(cause in warning for cause, warning in zip(causes, warnings, strict=True))


def test_a_number_without_a_label_is_a_step_only_with_a_warning(tmp_path, warnings):
    folder_of(tmp_path, "a/step2.pt a/step6.pt b/checkpoint2.pt b/checkpoint6.pt")
    assert len(find_series(tmp_path / "a")) == len(find_series(tmp_path / "b")) == 2
    assert not warnings
    find_series(folder_of(tmp_path, "lstm_200.pt lstm_650.pt"))
    assert "200 in lstm_200.pt was taken as a training step" in warnings[0]


def test_a_name_that_lightning_has_versioned_is_part_of_the_series(tmp_path, warnings):
    names = "epoch=0-step=30.ckpt epoch=1-step=60.ckpt epoch=3-step=200-v1.ckpt"
    series = find_series(folder_of(tmp_path, names))
    assert [(s.path.name, s.step) for s in series] == list(
        zip(names.split(), [30, 60, 200], strict=True)
    )
    assert not warnings


@pytest.mark.parametrize(
    ("used", "unused"),
    [
        ("step=9-v1.ckpt", "step=9.ckpt"),
        ("step=9-v10.ckpt", "step=9-v2.ckpt"),
        ("step=9.ckpt", "step=9-best.ckpt"),
    ],
)
def test_two_files_that_claim_one_step_are_both_named(tmp_path, warnings, used, unused):
    series = find_series(folder_of(tmp_path, f"step=5.ckpt {used} {unused}"))
    assert [snapshot.path.name for snapshot in series] == ["step=5.ckpt", used]
    assert len(warnings) == 1
    assert f"{unused} and {used} both claim step 9. {used} was used" in warnings[0]


def test_every_checkpoint_left_out_is_named_in_a_warning(tmp_path, warnings):
    others = ["a.pt", "b.pt", "best.pt", "last.ckpt", "last-v1.ckpt", "step7.pth"]
    inside = " ".join(f"checkpoints/{name}" for name in ["step1.pt", "step2.pt", *others])
    assert len(find_series(folder_of(tmp_path, f"{inside} final.pt"))) == 2
    assert all(name in " ".join(warnings) for name in [*others, "final.pt"])


def test_our_run_warns_only_of_checkpoints_that_it_did_not_write(tmp_path, make_model, warnings):
    folder_of(tmp_path, "best.ckpt step-000005.ckpt step-000020.ckpt")
    native.save(replace(make_model(), origin=Origin(step=20)), tmp_path / "last.ckpt")
    assert len(find_series(tmp_path)) == 2
    assert not warnings
    assert len(find_series(folder_of(tmp_path, "epoch=3.ckpt"))) == 2
    assert "epoch=3.ckpt" in warnings[0]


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
        ("seed1_step5.pt seed2_step5.pt seed1_step9.pt seed2_step9.pt", "seed1 and seed2 are not"),
        ("seed1_step5.pt seed2_step9.pt", "seed1 and seed2 are not"),
        ("seed1.pt seed2.pt", "seed1 and seed2 are not"),
        ("lstmHidden200.pt lstmHidden650.pt", "Hidden200 and Hidden650 are not"),
        ("lm_h200.pt lm_h650.pt", "h200 and h650 are not"),
        ("lm_rank0.pt lm_rank1.pt", "rank0 and rank1 are not"),
        ("val_loss=4.25.ckpt val_loss=4.75.ckpt", "loss=4.25 in .* is not a step"),
        ("lm_ppl98.pt lm_ppl140.pt", "ppl140 in .* is not a step"),
        ("lm_3.25.pt lm_3.75.pt", "3.25 in .* is not a step"),
        ("lm_v1.pt lm_v2.pt", "v1 in .* is not a step"),
        ("lm_2024-01-05.pt lm_2024-01-06.pt", "2024-01-05 in .* is not a step"),
        ("lm_20240105-093000.pt lm_20240105-113000.pt", "093000 in .* is not a step"),
        ("lm_1700000000.pt lm_1700003600.pt", "1700000000 in .* is not a step"),
        ("step5.pt step05.pt step9.pt", "step05.pt and step5.pt both claim step 5"),
        ("epoch0.5.pt epoch1.pt epoch1.5.pt", r"epoch0\.5 in .* is not a step"),
        ("lstm_200h.pt lstm_650h.pt", "200h and 650h are not"),
        ("98ppl.pt 140ppl.pt", "140ppl in .* is not a step"),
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
