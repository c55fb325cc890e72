import shlex
import shutil

import pytest
import torch
import yaml

from lm_dynamics import Results, load

OWN = ["probes=none", "model=word_gru", "seed=5", "trainer.max_steps=4", "logger.project=mine"]


@pytest.fixture(scope="module")
def mine(toy_text):
    return [*OWN, f"data.path={toy_text / 'story-00.txt'}"]


@pytest.fixture(scope="module")
def original(train, mine, tmp_path_factory):
    return train(tmp_path_factory.mktemp("original"), *mine)


@pytest.fixture
def run(original, tmp_path, monkeypatch):
    """A run that has been moved."""
    monkeypatch.setattr("lm_dynamics.api.reports.write_report", lambda folder: folder)
    return shutil.copytree(original, tmp_path / "moved")


@pytest.fixture
def settings(command, run):
    def resolved(*overrides):
        status, out, stderr = command("train", f"out={run}", "resume=true", *overrides, "--cfg")
        assert status == 0, stderr
        return yaml.safe_load(out)

    return resolved


@pytest.mark.parametrize("repeated", [False, True])
def test_the_folder_is_enough_to_extend_a_run(command, train, tiny, mine, run, tmp_path, repeated):
    old = [*tiny, *mine] * repeated
    status, _, stderr = command("train", *old, f"out={run}", "resume=true", "trainer.max_steps=7")
    assert status == 0, stderr
    whole = train(tmp_path / "whole", *mine, "trainer.max_steps=7")
    ends = [load(each / "checkpoints" / "last.ckpt").network.state_dict() for each in (run, whole)]
    torch.testing.assert_close(*ends, atol=0, rtol=0)
    assert Results.read(run).config["logger"]["project"] == "mine"


def test_epochs_replace_the_saved_number_of_steps(settings):
    trainer = settings("trainer.max_epochs=2")["trainer"]
    assert (trainer["max_epochs"], trainer["max_steps"], trainer["batch_size"]) == (2, None, 8)


def test_a_preset_counts_even_if_it_holds_only_defaults(command, settings, run):
    assert settings("trainer=gpu")["trainer"]["batch_size"] == 8
    status, _, stderr = command("train", f"out={run}", "resume=true", "model=word_lstm")
    assert status == 1 and "model.cell was gru and is now lstm" in stderr


def test_a_run_killed_before_its_first_save_lends_its_settings_only_to_itself(settings, run):
    (run / "checkpoints" / "last.ckpt").unlink()
    assert settings("trainer.max_steps=9")["seed"] == 5
    assert settings("optimizer=fast")["optimizer"]["learning_rate"] is None


def test_a_folders_own_probes_run_only_when_they_are_named(command, settings, run, tmp_path):
    (code := tmp_path / "my probe (é).py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = yaml.safe_load((run / "config.yaml").read_text())
    custom = [{"_target_": f"{code}:probe", "sizes": [1, 2.5], "name": "7", "limit": None}]
    config["probes"] |= {"enabled": True, "custom": custom}
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    status, _, stderr = command("train", f"out={run}", "resume=true")
    assert status == 1 and "probes of its own" in stderr and not (tmp_path / "ran").exists()
    assert settings(*shlex.split(stderr.partition(", add ")[2]))["probes"]["custom"] == custom
