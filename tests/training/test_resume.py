from contextlib import closing

import pytest
import pytorch_lightning as pl
import torch

from lm_dynamics import Results, load
from lm_dynamics.checkpoints import native
from lm_dynamics.core.errors import CheckpointError, SettingError, StorageError
from lm_dynamics.training.module import LanguageModelling
from lm_dynamics.training.run import TrainingRun

# Short epochs, and enough validations for the classic recipe to cut its rate.
SHAPE = ["trainer.batch_size=64", "trainer.sequence_length=50", "trainer.validate_every=3"]
RECIPES = {"classic": SHAPE, "fast": [*SHAPE, "optimizer=fast", "optimizer.sparse_rows=true"]}


class Crash(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, module, *_):
        if module.progress.step == self.step:
            raise MemoryError


def assert_same_run(a, b):
    names = sorted(path.name for path in (a / "checkpoints").iterdir())
    assert names == sorted(path.name for path in (b / "checkpoints").iterdir())
    for name in names:
        first, second = (load(run / "checkpoints" / name).network.state_dict() for run in (a, b))
        torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert (a / "metrics.csv").read_text() == (b / "metrics.csv").read_text()
    first, second = ([p.read_text() for p in run.glob("probes/words.jsonl")] for run in (a, b))
    assert first == second


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_resumed_after_crashes_equals_an_unbroken_one(train, tmp_path, recipe):
    whole, broken = train(tmp_path / "whole", *RECIPES[recipe]), tmp_path / "broken"
    assert ("rate_cut" in set(Results.read(whole).metrics.metric)) == (recipe == "classic")
    for step in (1, 6, 11, 23, 30):  # at step 6, a snapshot and its rows are ahead of last.ckpt
        with pytest.raises(MemoryError):
            train(broken, *RECIPES[recipe], "resume=true", watchers=[Crash(step)])
    assert_same_run(whole, train(broken, *RECIPES[recipe], "resume=true"))
    assert Results.read(broken).summary["status"] == "finished"


def test_what_was_ahead_of_last_is_rolled_back_and_the_rest_untouched(train, start_run, tmp_path):
    with pytest.raises(MemoryError):
        train(tmp_path, "probes.steps=[5,15]", watchers=[Crash(17)])
    early, late = (tmp_path / "checkpoints" / f"step-{step:06}.ckpt" for step in (5, 15))
    written = early.stat().st_mtime_ns
    assert "valid_perplexity" not in Results.read(tmp_path).summary  # step 10's is not step 17's
    assert late.exists() and Results.read(tmp_path).metrics.step.max() == 15
    start_run(tmp_path, "probes.steps=[5,15]", "resume=true").close()
    results = Results.read(tmp_path)
    assert results.metrics.step.max() == 10 and set(results.words.step) == {5}
    assert not late.exists() and early.stat().st_mtime_ns == written


def test_more_steps_extend_the_run_as_a_marked_phase(train, tmp_path):
    fast = ["probes=none", "optimizer=fast", "trainer.log_every=1", "resume=true"]
    before = (train(tmp_path, *fast) / "metrics.csv").read_text()
    metrics = Results.read(train(tmp_path, *fast, "trainer.max_steps=50")).metrics
    assert (tmp_path / "metrics.csv").read_text().startswith(before)
    assert metrics.query("metric == 'phase'")[["step", "value"]].values.tolist() == [[31, 2]]
    rate = metrics.query("metric == 'learning_rate'").set_index("step").value
    assert rate[35] == rate.max() and rate[50] == pytest.approx(rate.max() / 10)


def test_an_extended_run_gives_the_commands_of_all_its_phases(start_run, tmp_path):
    (first := start_run(tmp_path / "a", "probes=none", "resume=true")).close()
    for command, steps in (("one", 2), ("one again", 2), ("two", 4)):
        trainer = first.module.settings.trainer.model_copy(update={"max_steps": steps})
        settings = first.module.settings.model_copy(update={"trainer": trainer})
        with closing(TrainingRun(settings, command)) as run:
            run.fit()
    assert Results.read(tmp_path / "a").summary["command"] == "one && two"


@pytest.mark.parametrize(
    "change, named",
    [
        ("model.hidden_size=13", "model.hidden_size was 12 and is now 13"),
        ("seed=4", "seed was 0"),
        ("data.vocab_size=20", "data.vocab_size was 50000"),
        ("trainer.precision=bf16", "trainer.precision was 32"),
        ("trainer.max_steps=20", "cannot be shortened"),
        ("data.path={text}/story-00.txt", "the data in .*story-00.txt is not"),
    ],
)
def test_resuming_as_another_run_is_refused(start_run, trained_run, toy_text, change, named):
    with pytest.raises(SettingError, match=named):
        start_run(trained_run, "optimizer=fast", "resume=true", change.format(text=toy_text))


def test_nothing_is_overwritten_or_rolled_back_without_a_last_checkpoint(train, tmp_path):
    train(tmp_path, "probes=none")
    with pytest.raises(StorageError, match="add resume=true"):
        train(tmp_path, "probes=none")
    (tmp_path / "checkpoints" / "last.ckpt").unlink()
    with pytest.raises(StorageError, match=r"no checkpoints/last\.ckpt"):
        train(tmp_path, "probes=none", "resume=true")
    assert (tmp_path / "checkpoints" / "step-000030.ckpt").exists()


def test_two_runs_cannot_write_one_folder(start_run, tmp_path):
    first = start_run(tmp_path, "probes=none", "resume=true")
    with pytest.raises(StorageError, match="another process"):
        # Refused before anything is read, since last.ckpt may yet be replaced.
        start_run(tmp_path, "probes=none", "resume=true", "data.path=absent.txt")
    first.close()


def test_the_final_validation_never_drives_the_plateau_rule(train, tmp_path, monkeypatch):
    real = LanguageModelling._note_validation

    def scripted(out, steps, losses):
        monkeypatch.setattr(
            LanguageModelling, "_note_validation", lambda module, _: real(module, losses.pop(0))
        )
        often = ["probes=none", "resume=true", "trainer.validate_every=2"]
        return train(out, *often, f"trainer.max_steps={steps}")

    whole = scripted(tmp_path / "whole", 8, [5, 4, 4.5, 3.5])
    # Step 3 beats all that follow, and step 5 is worse than all. Only step 6 may cut the rate.
    for steps, losses in ((3, [5, 1]), (5, [4, 9]), (8, [4.5, 3.5])):
        extended = scripted(tmp_path / "extended", steps, losses)
    assert list(Results.read(extended).metrics.query("metric == 'rate_cut'").step) == [6]
    ends = [load(run / "checkpoints/last.ckpt").network.state_dict() for run in (whole, extended)]
    torch.testing.assert_close(*ends, atol=0, rtol=0)
    assert load(extended / "checkpoints" / "best.ckpt").origin.step == 3


def test_a_checkpoint_without_a_plateau_loss_takes_its_best_and_lets_its_end_win():
    saved = {"max_steps": 19, "precision": "32", "valid_loss": 2, "best_loss": 3, "best_step": 10}
    old = {"format_version": 1, "architecture": {"widths": (2,)}}
    for step, expected in ((19, [3, 2, 19]), (15, [3, 3, 10])):
        resume = {"progress": saved | {"step": step}, "state": None}
        progress = native.upgrade(old | {"resume": resume})["resume"]["progress"]
        assert [progress[key] for key in ("plateau_loss", "best_loss", "best_step")] == expected


def test_a_last_checkpoint_with_a_damaged_weight_is_not_resumed(train, tmp_path):
    brief = ["probes=none", "probes.steps=[]", "resume=true"]
    path = train(tmp_path, *brief, "trainer.max_steps=1") / "checkpoints" / "last.ckpt"
    data = bytearray(path.read_bytes())
    data[data.index(load(path).network.decoder.weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match="damaged"):
        train(tmp_path, *brief, "trainer.max_steps=2")
