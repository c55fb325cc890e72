"""The programs that the user docs of release bb191f6 show still run, as they were written."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import lm_dynamics
from tests.release.conftest import frozen

pytestmark = pytest.mark.parametrize("release", ["v2"])

BLOCKS = frozen("v2", "manual")
COMMAND = re.compile(r"(?:python (train|analyze|replicate)\.py|lm-(train|analyze)) (.*)")
EXAMPLES = ["plain_loop", "custom_probe", "custom_stage", "lightning_module", "huggingface_trainer"]


def code(page, language):
    return [b["code"] for b in BLOCKS if (b["page"], b["language"]) == (page, language)]


def test_every_command_of_the_manual_is_understood(stored, command):
    shell = "".join(b["code"] for b in BLOCKS if b["language"] in ("sh", "")).replace("\\\n", "")
    # A sweep's values and a shell's variables have no one configuration to print.
    lines = [line for line in shell.splitlines() if not re.search(r" -m |\$", line)]
    typed = [match for match in map(COMMAND.search, lines) if match]
    shutil.copytree("finished", "runs/first")
    assert len(typed) > 30
    for match in typed:
        arguments = shlex.split(match[3], comments=True)
        status, _, errors = command(match[1] or match[2], *arguments, "--cfg")
        assert status == 0, (match[0], errors)


def test_the_tutorial_still_merges_two_tables_on_step_layer_and_unit(stored):
    results = lm_dynamics.Results.read("analysis")
    assert ".merge(results.features_over_training)" in "".join(code("tutorial.md", "pycon"))
    shared = results.over_training.columns.intersection(results.features_over_training.columns)
    assert list(shared) == ["step", "layer", "unit"]


@pytest.mark.slow
def test_the_examples_run(stored, monkeypatch):
    monkeypatch.chdir("programs")
    monkeypatch.syspath_prepend(Path.cwd())
    for name in EXAMPLES:
        runpy.run_path(f"{name}.py", run_name="__main__")
    for run in ("plain-loop", "lightning-module", "huggingface"):
        assert lm_dynamics.Results.read(f"runs/{run}").summary["status"] == "finished"


class Theirs(nn.Module):
    """It is wide enough for the unit that the manual silences."""

    def __init__(self, size):
        super().__init__()
        self.embed, self.out = nn.Embedding(size, 6), nn.Linear(500, size)
        self.lower, self.upper = nn.LSTM(6, 8), nn.LSTM(8, 500)

    def forward(self, ids):
        return self.out(self.upper(self.lower(self.embed(ids))[0])[0])


@pytest.mark.slow
def test_the_python_of_the_manual_runs(stored, toy_text, make_model, make_hf):
    for name in ("corpus", "my_corpus"):
        shutil.copytree(toy_text, name)
    Path("novel.txt").write_text("\n".join(map(Path.read_text, sorted(toy_text.iterdir())[:4])))
    words = [*make_model().vocabulary.tokens, "boy", "boys", "often", "is", "are"]
    Path("vocab.txt").write_text("\n".join(words) + "\n")
    torch.save((module := Theirs(len(words))).state_dict(), "theirs.pt")
    names = {"lm_dynamics": lm_dynamics, "module": module, "words": words, "batches": range(3)}
    names["their_model"], names["their_tokenizer"] = make_hf(num_hidden_layers=3)
    names["update"] = lambda *_: 1.0
    silencing, patching, training, _, recording = code("library.md", "python")

    for page in ("README.md", "checkpoints.md", "transformers.md", "probes.md"):
        exec(code(page, "python")[0], names)
    assert len(names["units"]) == 508 and names["third_block"].shape[1] == 16
    exec(silencing + patching, names)
    assert names["cost"].any()
    exec(recording, names | {"model": module})
    exec(training, names)
    assert names["results"].summary["steps"] == 1000

    shutil.copy("finished/checkpoints/best.ckpt", "best.ckpt")
    lm_dynamics.analyze("best.ckpt", "novel.txt", "OUT", preset="timescales", trials=10)
    exec(code("timescales.md", "python")[0], {})  # it ends with an assertion of its own
