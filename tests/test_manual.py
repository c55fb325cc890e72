"""Runs what the manual tells people to type: the tutorial, its Python, and docstrings' examples."""

import doctest
import re
import shlex
import shutil
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import lm_dynamics
from lm_dynamics.api import reports
from lm_dynamics.models.recurrent.cells import CELLS
from lm_dynamics.report.page import Contents
from tests.conftest import LITTLE_FUNCTION

ROOT = Path(__file__).parents[1]
TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted(ROOT.glob("lm_dynamics/**/*.py"))
    if ">>> " in path.read_text("utf-8")
]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^ *```py(?:thon3?)?\n(.*?)^ *```", page.read_text("utf-8"), re.M | re.S)
    )
}
SMALL_ANALYSIS = [
    "probes=none",
    "analysis.trials=10",
    "analysis.random_contexts=3",
    "analysis.resamples=5",
    "analysis.normalisation_tokens=200",
    "analysis.connectivity=false",
    "analysis.untrained=false",
    "analysis.function=[features]",
    "analysis.feature_words=1024",
]


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", TUTORIAL, re.MULTILINE | re.DOTALL)


def draw_only(patch, names):
    """Figures take most of a report's time, and tests/report draws them all."""

    plots = Contents.plots.fget
    patch.setattr(
        Contents, "plots", property(lambda self: [p for p in plots(self) if p.name in names])
    )


def run_doctest(test, checker=None):
    runner, report = doctest.DocTestRunner(checker, False, doctest.ELLIPSIS), []
    failed, attempted = runner.run(test, out=report.append, clear_globs=False)
    assert attempted and not failed, "".join(report)
    return test.globs


class SameHeadings(doctest.OutputChecker):
    """Numbers differ by model and by CPU, but the words of an output's first line do not."""

    def check_output(self, want, got, optionflags):
        wanted, found = (re.findall(r"[a-z_]+", text.partition("\n")[0]) for text in (want, got))
        return wanted == found and bool(want) == bool(got)


def follow_tutorial(command, **further):
    """Type its commands, each with `further` overrides, and its Python -> the variables made."""
    install, *steps = blocks("sh")
    assert re.search(r"^make install$", install, re.MULTILINE)
    for line in "".join(steps).splitlines():
        program, *arguments = shlex.split(line)
        if program == "python":
            program, *arguments = arguments
            assert (ROOT / program).is_file()
        name = program.removesuffix(".py").removeprefix("lm-")
        if name == "report":  # as the shell expands it
            arguments = [*sorted(Path().glob(arguments[0])), *arguments[1:]]
        status, _, errors = command(name, *arguments, *further.get(name, ()))
        assert status == 0, errors
    for path in re.findall(r"`(runs/[^`]+)`", TUTORIAL):
        assert Path(path).exists()
    session = "\n".join(blocks("pycon"))
    test = doctest.DocTestParser().get_doctest(session, {}, "tutorial.md", None, 0)
    return run_doctest(test, SameHeadings())


def test_the_tutorial_runs_on_a_tiny_model(command, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw_only(monkeypatch, re.findall(r"figures/(\w+)\.png", TUTORIAL))
    train = [*tiny, "probes.steps=[0,30]", "probes=none", "trainer.validate_every=30"]
    train += ["model.hidden_size=16", "data.vocab_size=300"]
    made = follow_tutorial(command, train=train, analyze=SMALL_ANALYSIS)
    assert set(made["history"].step) == {0, 30}


@pytest.mark.slow
def test_the_tutorial_finds_a_unit_that_became_slower_and_selective(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history = follow_tutorial(command)["history"]
    first, last = history.query("step == 0"), history.query("step == step.max()")
    assert len(first) and set(first.speed) != {"long"}
    assert last.selective.any() and last.area.max() > 2 * first.area.max()


class Theirs(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.embed, self.lstm, self.out = nn.Embedding(size, 6), nn.LSTM(6, 8), nn.Linear(8, size)

    def forward(self, ids):
        return self.out(self.lstm(self.embed(ids))[0])


@pytest.fixture(scope="module")
def readers_folder(train, toy_text, tmp_path_factory):
    """The files that the examples name, at a tiny size."""
    folder = tmp_path_factory.mktemp("reader")
    corpus = shutil.copytree(toy_text, folder / "corpus")
    for path in corpus.iterdir():
        path.write_text(path.read_text() + "\nThe house is old. The houses are old.\n")
    (folder / "novel.txt").write_text("\n".join(map(Path.read_text, sorted(corpus.iterdir())[:4])))
    run = folder / "runs" / "demo"
    train(
        run,
        f"data.path={corpus}",
        "probes.steps=[30]",
        "probes.taggers=[]",
        "trainer.validate_every=30",
    )
    small = {"preset": "timescales", "trials": 10, "normalisation_tokens": 200}
    small |= {"random_contexts": 2}
    with mock.patch.object(reports, "draw_report"):
        lm_dynamics.analyze(run / "checkpoints" / "best.ckpt", out=f"{run}-analysis", **small)
    words = list(lm_dynamics.load(run).vocabulary.tokens)
    (folder / "vocab.txt").write_text("\n".join(words) + "\n")
    torch.save(Theirs(len(words)).state_dict(), folder / "theirs.pt")
    return folder


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_in_docstrings_run(name, readers_folder, no_report, monkeypatch):
    monkeypatch.chdir(readers_folder)
    words = Path("vocab.txt").read_text().split()
    theirs = {"module": Theirs(len(words)), "words": words, "batches": [torch.tensor([[2], [3]])]}
    theirs["update"] = lambda module, batch: module(batch).square().mean()
    found = doctest.DocTestFinder().find(
        import_module(name), extraglobs={"lm_dynamics": lm_dynamics, "torch": torch, **theirs}
    )
    tests = [test for test in found if test.examples]
    assert tests
    with mock.patch.dict(CELLS):  # an example defines a cell
        for test in tests:
            run_doctest(test)


@pytest.fixture(scope="module")
def with_a_transformer(readers_folder, train):
    run = readers_folder / "runs" / "transformer"
    shape = ["model=transformer", "model.hidden_size=16", "probes=none", "probes.steps=[]"]
    train(run, f"data.path={readers_folder / 'corpus'}", *shape, "trainer.validate_every=30")
    lm_dynamics.load(run).save_pretrained(readers_folder / "my_model")
    return readers_folder


@pytest.mark.parametrize(
    "name",  # one that downloads a model is slow
    [pytest.param(n, marks=[pytest.mark.slow] * ("hf:" in code)) for n, code in SNIPPETS.items()],
)
def test_each_python_snippet_runs_alone(name, with_a_transformer, no_report, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(with_a_transformer, tmp_path / "reader"))
    draw_only(monkeypatch, re.findall(r'"(\w+)"', SNIPPETS[name]))
    probes = {"steps": [], "taggers": [], "words": 1500, "concentration_tokens": 4000}
    analysis = {"trials": 10, "random_contexts": 3, "normalisation_tokens": 200, "resamples": 0}
    small = {
        "analyze": analysis | LITTLE_FUNCTION | {"passages": 0, "direction_passages": 2},
        "train": {"model": {"hidden_size": 8}, "trainer": {"max_steps": 2}, "probes": probes},
        "Recorder": probes,
    }
    for call, sizes in small.items():
        monkeypatch.setitem(vars(lm_dynamics), call, partial(getattr(lm_dynamics, call), **sizes))
    exec(compile(SNIPPETS[name], name, "exec"), {"__name__": "__main__"})


@pytest.mark.slow
def test_every_command_of_the_manual_is_understood(readers_folder, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(readers_folder / "runs" / "demo", "runs/first")
    text = "".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", "")
    typed = re.findall(r"^(?:python |lm-)(train|analyze|replicate)(?:\.py)? (.*)", text, re.M)
    assert len(typed) > 30
    for name, line in typed:
        if "hydra/" not in line:  # a plugin's sweep has no one configuration to print
            status, _, errors = command(name, *shlex.split(line, comments=True), "--cfg")
            assert status == 0, (line, errors)
