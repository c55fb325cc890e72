import re
import subprocess
import sys

import pytest
import yaml
from omegaconf import OmegaConf

from lm_dynamics.api.composing import Grammar
from lm_dynamics.api.settings import CONF
from lm_dynamics.cli.overrides import read_overrides
from lm_dynamics.cli.runs import ANALYZE, TRAIN
from lm_dynamics.core.errors import SettingError

TRAINING, ANALYSIS = Grammar("train", TRAIN.settings), Grammar("analyze", ANALYZE.settings)
PATHS = ["epoch=3-step=100.ckpt", "my runs/a (1).pt", "~/données/é", "a,b", "[x]", "${HOME}", "007"]


def settings(grammar, *arguments):
    return grammar.settings(**read_overrides(grammar, arguments))


@pytest.mark.parametrize("path", [*PATHS, "C:\\it's", "true", "{x}.pt"])
def test_a_path_needs_no_quotes_whatever_it_holds(path):
    outcome = settings(ANALYSIS, f"checkpoint={path}", f"analysis.stimuli={path}", f"out={path}")
    assert outcome.checkpoint == outcome.analysis.stimuli == outcome.out == path


def test_hydras_own_spellings_still_work():
    outcome = settings(TRAINING, "data.path='a b'", "+trainer.max_steps=5", "data.vocab_size=null")
    assert (outcome.data.path, outcome.trainer.max_steps, outcome.data.vocab_size) == (
        "a b",
        5,
        None,
    )
    outcome = settings(TRAINING, "probes.labels.ner=é.tsv", "probes.custom=[{_target_: a.b, k: 2}]")
    assert outcome.probes.labels["ner"].path == "é.tsv" and outcome.probes.custom[0]["k"] == 2


def test_an_override_beats_a_preset_wherever_it_stands():
    outcome = settings(TRAINING, "model.hidden_size=7", "experiment=demo", "optimizer=fast")
    assert (outcome.model.hidden_size, outcome.data.vocab_size) == (7, 10_000)
    assert outcome.optimizer.algorithm == "adamw"


def assert_holds(outcome, written):
    for name, value in written.items():
        if isinstance(value, dict):
            assert_holds(outcome[name], value)
        else:
            assert outcome[name] == value, name


@pytest.mark.parametrize("path", sorted(CONF.glob("*/*.yaml")), ids=lambda p: p.stem)
def test_every_value_of_a_preset_reaches_the_settings(path):
    grammar = ANALYSIS if path.parent.name == "analysis" else TRAINING
    chosen = [f"{path.parent.name}={path.stem}"]
    if path.parent.name == "matched":  # an experiment and a model choose it together
        chosen = map("{}={}".format, ("experiment", "model"), path.stem.split("_", 1))
    outcome = settings(grammar, *chosen)
    if written := OmegaConf.to_container(OmegaConf.load(path)):
        written.pop("defaults", None)
        is_global = path.read_text().startswith("# @package _global_")
        is_global |= path.parent.name == "matched"
        assert_holds(
            outcome.model_dump(mode="json"), written if is_global else {path.parent.name: written}
        )
    else:
        assert outcome == settings(grammar)


def test_a_users_own_folder_of_presets_is_searched(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text("# @package _global_\nseed: 9\n")
    assert settings(Grammar("train", TRAIN.settings, tmp_path), "experiment=mine").seed == 9


@pytest.mark.parametrize(
    "argument, message",
    [
        ("model.hiden_size=3", r"Did you mean model\.hidden_size"),
        ("colour=red", "colour is not a setting"),
        ("seed.x=1", "seed=.* cannot be used"),
        ("model=perceptron", "Choose from: char_gru"),
        ("data=my.txt", r"data\.path="),
        ("model.hidden_size=-3", "greater than 0"),
        ("model.hidden_size=0", r"used: it should be greater than 0\.\n"),
        ("model.hidden_size=[4,0]", r"used: it should be greater than 0\.\n"),
        ("model.hidden_size=true", "a number, not true or false"),
        ("model.hidden_size=[4,true]", "a number, not true or false"),
        ("model.dropout=false", "a number, not true or false"),
        ("probes.steps=[true]", "a number, not true or false"),
        ("seed=true", "a number, not true or false"),
        ("model.hidden_size=" + "9" * 30, "too large"),
        ("model.num_layers=1000000000", "less than or equal to 10000"),
        ("trainer.max_steps=9223372036854775807", "less than or equal to"),
        ("probes.tagger_width=1000000000", "less than or equal to"),
        ("trainer.max_epochs=inf", "finite"),
        ("optimizer.clip=nan", "finite"),
        ("model.dropout=1", r"model\.dropout=1 cannot be used"),
        ("trainer.precision=8", "bf16"),
        ("seed=1,2", "Add -m"),
        ("probes.steps=[1,2", "cannot be read"),
        ("novel.txt", "NAME=VALUE"),
        ("resume=true", "out="),
    ],
)
def test_a_wrong_override_is_named_with_its_cure(argument, message):
    with pytest.raises(SettingError, match=message):
        settings(TRAINING, argument)


def test_a_sweep_is_the_product_of_its_values_and_spares_lists_and_paths(command, tmp_path):
    (path := tmp_path / "a,b.txt").touch()
    fixed = ["probes.steps=[1,2]", f"data.path={path}"]
    swept = ["seed=range(2)", "model=word_lstm,word_gru"]
    jobs = list(yaml.safe_load_all(command("train", "-m", *swept, *fixed, "out=s", "--cfg")[1]))
    assert [(job["seed"], job["model"]["cell"], job["out"]) for job in jobs] == [
        (seed, cell, f"s/seed-{seed},model-word_{cell}")
        for seed in (0, 1)
        for cell in ("lstm", "gru")
    ]
    assert all((j["probes"]["steps"], j["data"]["path"]) == ([1, 2], str(path)) for j in jobs)


def test_cfg_prints_the_settings(command):
    status, out, _ = command("train", "--cfg", "job", "model=char_gru")
    assert status == 0 and yaml.safe_load(out)["model"]["level"] == "char"


def run_script(name, argument):
    """Its status, what it said, and the packages that it imported."""
    arguments = [sys.executable, "-X", "importtime", CONF.parent / f"{name}.py", argument]
    done = subprocess.run(arguments, capture_output=True, text=True)
    packages = set(re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE))
    assert "lm_dynamics" in packages
    return done.returncode, done.stdout + done.stderr, packages


@pytest.mark.parametrize("name, shown", [("train", "experiment=demo"), ("analyze", "checkpoint=")])
def test_help_imports_nothing_slow(name, shown):
    status, said, packages = run_script(name, "--help")
    assert status == 0 and shown in said
    assert not {"torch", "pandas", "hydra"} & packages


@pytest.mark.parametrize(
    "name, slip, message",
    [
        ("train", "model.hiden_size=3", "Did you mean model.hidden_size"),
        ("train", "trainer.detect_anomally=true", "Did you mean trainer.detect_anomaly"),
        ("analyze", "analysis.trails=20", "Did you mean analysis.trials"),
        ("analyze", "analysis.trials=ten", "analysis.trials=ten cannot be used"),
    ],
)
def test_a_mistyped_override_imports_nothing_slow(name, slip, message):
    status, said, packages = run_script(name, slip)
    assert status == 1 and message in said
    assert not {"torch", "pandas", "scipy", "matplotlib", "wandb"} & packages


def test_a_conjunction_is_one_value_in_a_sweep_and_a_probes_file_is_a_path(command):
    asked = ["analysis.conjunction=, und", "probes.custom=mes sondes (é)/a=1.py:probe"]
    jobs = list(yaml.safe_load_all(command("analyze", "-m", *asked, "text=é,b c", "--cfg")[1]))
    assert [job["text"] for job in jobs] == ["é", "b c"]
    for job in jobs:
        assert job["analysis"]["conjunction"] == ", und"
        assert job["probes"]["custom"] == [{"_target_": "mes sondes (é)/a=1.py:probe"}]


@pytest.mark.parametrize("argument", ["analysis.z=1e308", "analysis.resamples=1000000000000"])
def test_an_analysis_refuses_numbers_too_large_to_compute_with(argument):
    with pytest.raises(SettingError, match="less than or equal to"):
        settings(ANALYSIS, argument)
