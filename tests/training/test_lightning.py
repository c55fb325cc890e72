"""What a user knows from Lightning works here, and a run that uses it still resumes exactly."""

import inspect
import math
import os

import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LearningRateMonitor

import lm_dynamics
from lm_dynamics import Results, load
from lm_dynamics.core.errors import SettingError
from lm_dynamics.training.settings import LIGHTNING_ARGUMENTS, TrainerSettings
from tests.training.test_resume import Crash, assert_same_run
from tests.training.test_run import curve, weights

BARE = ["probes=none", "probes.steps=[]"]
OWN = """
import pytorch_lightning as pl, torch

class Counter(pl.Callback):
    def __init__(self, by):
        self.by, self.total = by, 0

    def on_validation_end(self, trainer, module):
        self.total += self.by

    def on_train_batch_end(self, trainer, module, *_):
        module.log("counted", float(self.total))

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]

class Halving(torch.optim.SGD):
    def __init__(self, params, lr=0.5):
        super().__init__(params, lr=lr)

    def step(self, closure):
        closure()
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data *= group["lr"]
"""


def callback(name, kind, **arguments):
    entry = {"_target_": f"lightning.pytorch.callbacks.{kind}", **arguments}
    return [f"+callbacks.{name}.{key}={value}" for key, value in entry.items()]


@pytest.fixture(scope="module")
def users(tmp_path_factory):
    (path := tmp_path_factory.mktemp("own") / "my code (é).py").write_text(OWN)
    return path


def test_early_stopping_ends_the_run_at_its_patience_even_across_a_crash(train, tmp_path):
    stop = callback("stop", "EarlyStopping", monitor="valid_perplexity", patience=3, min_delta=1e9)
    asked = [*BARE, *stop, "trainer.validate_every=2", "resume=true"]
    with pytest.raises(MemoryError):
        train(tmp_path, *asked, watchers=[Crash(7)])
    summary = Results.read(train(tmp_path, *asked)).summary
    assert (summary["status"], summary["steps"]) == ("finished", 2 + 3 * 2)
    assert summary["valid_perplexity"] == pytest.approx(curve(tmp_path, "valid_perplexity")[8])
    assert any("stopped early, at step 8" in each for each in summary["warnings"])


def test_a_model_checkpoint_keeps_the_best_step_in_a_file_that_load_opens(train, tmp_path):
    train(tmp_path, *BARE, *callback("keep", "ModelCheckpoint", monitor="val_loss"))
    (path,) = (tmp_path / "lightning_checkpoints").iterdir()
    assert f"step={curve(tmp_path, 'valid_perplexity').idxmin()}." in path.name
    kept = load(path).network.state_dict()
    torch.testing.assert_close(kept, weights(tmp_path, "best"), atol=0, rtol=0)
    assert load(tmp_path).origin.step == 30


def test_a_users_callback_scheduler_and_optimiser_resume_exactly(train, users, tmp_path):
    asked = [
        *BARE,
        *callback("rate", "LearningRateMonitor", logging_interval="step"),
        *[f"+callbacks.mine._target_={users}:Counter", "+callbacks.mine.by=5"],
        *["+optimizer._target_=torch.optim.RMSprop", "+optimizer.momentum=0.5"],
        *["+scheduler._target_=torch.optim.lr_scheduler.ExponentialLR", "+scheduler.gamma=0.5"],
        *["+scheduler.interval=epoch", "trainer.limit_train_batches=8"],
        *["trainer.accumulate_grad_batches=2", "trainer.max_steps=14", "trainer.log_every=1"],
        *["trainer.validate_every=3", "checkpoint.every_n_steps=4", "resume=true"],
    ]
    whole, broken = train(tmp_path / "whole", *asked), tmp_path / "broken"
    for step in (5, 7, 13):  # from an epoch's end, from a validation, and from both
        with pytest.raises(MemoryError):
            train(broken, *asked, watchers=[Crash(step)])
    assert_same_run(whole, train(broken, *asked))
    rates = {step: pytest.approx(0.01 * 0.5 ** ((step - 1) // 4)) for step in range(1, 15)}
    assert dict(curve(whole, "learning_rate")) == dict(curve(whole, "lr-RMSprop/pg1")) == rates
    assert dict(curve(whole, "counted")) == {step: (step - 1) // 3 * 5 for step in range(1, 15)}


def setting_weights(hook):
    """A callback that adds 1 to a bias when `hook` is first called."""

    def add(self, trainer, module, *_, **__):
        if not vars(self).get("done"):
            self.done = True
            module.network.decoder.bias.data[3] += 1

    return type("Setter", (pl.Callback,), {hook: add})()


def fit_with(toy_text, out, *callbacks, steps=3):
    shape = {"batch_size": 4, "sequence_length": 8, "max_steps": steps}
    small = {"data": {"path": toy_text}, "model": {"hidden_size": 4}, "trainer": shape}
    probes = {"enabled": False, "steps": [0]}
    return lm_dynamics.train(out, resume=True, callbacks=list(callbacks), probes=probes, **small)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    "hook, steps",
    [("setup", 1), ("on_fit_start", 1), ("on_train_start", 0), ("on_train_batch_start", 1)],
)
def test_step_0_holds_the_weights_that_a_callback_sets(toy_text, tmp_path, hook, steps):
    summary = fit_with(toy_text, tmp_path, setting_weights(hook), steps=steps).summary
    assert weights(tmp_path, "step-000000")["decoder.bias"][3] == 1
    assert (summary["status"], summary["steps"]) == ("finished", steps)


@pytest.mark.usefixtures("no_report")
def test_a_callback_that_sets_the_first_weights_does_not_reset_a_resumed_run(toy_text, tmp_path):
    def callbacks():
        return setting_weights("on_train_start"), LearningRateMonitor("step")

    whole, broken = fit_with(toy_text, tmp_path / "whole", *callbacks()).folder, tmp_path / "broken"
    with pytest.raises(MemoryError):
        fit_with(toy_text, broken, *callbacks(), Crash(2))
    assert_same_run(whole, fit_with(toy_text, broken, *callbacks()).folder)
    fit_with(toy_text, tmp_path / "extended", *callbacks(), steps=2)
    fit_with(toy_text, tmp_path / "extended", *callbacks())
    torch.testing.assert_close(weights(tmp_path / "extended"), weights(whole), atol=0, rtol=0)


@pytest.mark.usefixtures("no_report")
def test_the_test_score_is_of_last_ckpt_whatever_a_callback_does_afterwards(toy_text, tmp_path):
    changed = fit_with(toy_text, tmp_path / "a", setting_weights("on_fit_end"), steps=1).summary
    plain = fit_with(toy_text, tmp_path / "b", steps=1).summary
    assert changed["test_perplexity"] == plain["test_perplexity"]


def test_lightnings_counters_go_on_in_a_resumed_run_as_in_an_unbroken_one(train, tmp_path):
    class Counters(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            seen.append((trainer.current_epoch, trainer.global_step, index))

    seen, short = [], [*BARE, "trainer.limit_train_batches=6", "trainer.accumulate_grad_batches=2"]
    for steps in (3, 4, 7):  # to an epoch's end, and into the next
        train(tmp_path, *short, f"trainer.max_steps={steps}", "resume=true", watchers=[Counters()])
    assert seen == [(n // 6, n // 2, n % 6) for n in range(14)]


def test_a_users_own_optimiser_makes_the_updates(train, users, tmp_path):
    asked = [f"+optimizer._target_={users}:Halving", "trainer.max_steps=3"]
    train(tmp_path, "probes=none", "probes.steps=[0]", *asked)
    expected = {name: weight / 8 for name, weight in weights(tmp_path, "step-000000").items()}
    torch.testing.assert_close(weights(tmp_path), expected, atol=0, rtol=0)


def test_accumulated_batches_equal_one_larger_batch(train, tmp_path):
    smooth = [*BARE, "model.dropout=0", "optimizer.learning_rate=1", "trainer.max_steps=12"]
    large = train(tmp_path / "large", *smooth, "trainer.batch_size=24")
    parts = train(tmp_path / "parts", *smooth, "trainer.accumulate_grad_batches=3")
    torch.testing.assert_close(weights(parts), weights(large), atol=1e-5, rtol=0)
    pd.testing.assert_frame_equal(Results.read(parts).metrics, Results.read(large).metrics)


def test_a_profiler_a_strategy_and_a_sanity_check_change_no_result(train, tmp_path):
    profiler = "{_target_: pytorch_lightning.profilers.SimpleProfiler, filename: times}"
    asked = [f"trainer.profiler={profiler}", "trainer.strategy=ddp_spawn", "trainer.devices=auto"]
    asked += ["trainer.num_sanity_val_steps=2", "trainer.accelerator=cpu"]
    short = [*BARE, "trainer.max_steps=12"]
    assert_same_run(train(tmp_path / "a", *short), train(tmp_path / "b", *short, *asked))
    assert "validation_step" in (tmp_path / "b" / "fit-times.txt").read_text()
    assert "LOCAL_RANK" not in os.environ  # a later run on two devices would start only one


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_on_a_cpu_is_bfloat16_as_in_lightning(start_run, tmp_path, precision):
    class Watch(pl.Callback):
        def on_train_start(self, trainer, _):
            seen.append(trainer.precision)

    seen, asked = [], [f"trainer.precision={precision}", "trainer.max_steps=1"]
    start_run(tmp_path, *BARE, *asked).fit([Watch()])
    assert seen == ["bf16-mixed"]


@pytest.mark.gpu
@pytest.mark.slow
def test_float16_on_a_gpu_learns_and_resumes_with_its_loss_scale(train, tmp_path):
    asked = [*BARE, "trainer.accelerator=gpu", "trainer.devices=auto", "optimizer=fast"]
    full = train(tmp_path / "full", *asked)
    asked += ["trainer.precision=16-mixed", "resume=true"]
    with pytest.raises(MemoryError):
        train(tmp_path / "half", *asked, watchers=[Crash(15)])
    half = train(tmp_path / "half", *asked)
    ends = [curve(run, "valid_perplexity")[30] for run in (half, full)]
    assert ends[0] == pytest.approx(ends[1], rel=0.05) and ends[0] != ends[1]
    state = torch.load(half / "checkpoints" / "last.ckpt")["resume"]["state"]
    assert state["scaler"]["_growth_tracker"] > 20


def test_fast_dev_run_trains_and_validates_and_writes_nothing(command, tiny, tmp_path, users):
    mine = [f"+callbacks.mine._target_={users}:Counter", "+callbacks.mine.by=1"]
    status, out, _ = command("train", *tiny, *mine, "trainer.fast_dev_run=3", f"out={tmp_path}/o")
    assert status == 0 and "at step 3" in out and not list(tmp_path.iterdir())


def test_every_argument_of_the_trainer_can_be_passed():
    taken = {*LIGHTNING_ARGUMENTS, *TrainerSettings.model_fields, "callbacks", "logger"}
    assert set(inspect.signature(pl.Trainer).parameters) <= taken


def test_an_argument_that_breaks_exact_resuming_says_so(train, tmp_path):
    train(tmp_path, *BARE, "trainer.max_steps=1", "trainer.max_time=00:01:00:00")
    assert any("resumed exactly" in each for each in Results.read(tmp_path).summary["warnings"])


@pytest.mark.parametrize(
    "override, message",
    [
        ("trainer.val_check_interval=00:00:01:00", "could not be resumed exactly"),
        ("trainer.strategy=none", "Lightning refuses"),
        ("trainer.detect_anomally=true", "Did you mean trainer.detect_anomaly"),
        ("+callbacks.a._target_=absent.Class", "callbacks.a: absent.Class could not be loaded"),
        ("+callbacks.a._target_=collections.Counter", "is not a Callback"),
        ("+callbacks.a.patience=3", "names no class"),
        ("+scheduler._target_=torch.optim.lr_scheduler.StepLR", "step_size"),
        ("optimizer.momentum=0.9", "optimizer.momentum is not a setting"),
    ],
)
def test_a_slip_is_refused_before_anything_is_written(start_run, tmp_path, override, message):
    with pytest.raises(SettingError, match=message):
        start_run(tmp_path, *BARE, override)
    assert not list(tmp_path.glob("[!.]*"))


@pytest.mark.parametrize("name", ["csv", "tensorboard"])
def test_a_logger_gets_the_numbers_of_metrics_csv(command, tiny, tmp_path, monkeypatch, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setattr("lm_dynamics.api.reports.write_report", lambda folder: folder)
    other = ["+logger.mine._target_=lightning.pytorch.loggers.CSVLogger", "+logger.mine.name=mine"]
    asked = [f"logger={name}", *other, "probes.taggers=[]", "probes.steps=[0,30]"]
    status, _, stderr = command("train", *tiny, *asked, f"out={tmp_path}")
    assert status == 0, stderr

    def logged(folder, key):
        if folder == "tensorboard":
            events = EventAccumulator(str(tmp_path / folder)).Reload().Scalars(key)
            return {event.step: event.value for event in events}
        table = pd.read_csv(tmp_path / folder / "version_0" / "metrics.csv")
        return dict(table.set_index("step")[key].dropna())

    for folder in (name, "mine"):
        for metric in ("train_loss", "valid_perplexity"):
            assert logged(folder, metric) == pytest.approx(dict(curve(tmp_path, metric)))
        probed = logged(folder, "concentration/gradient_concentration/all/layer_1")
        assert set(probed) == {0, 30} and all(map(math.isfinite, probed.values()))
