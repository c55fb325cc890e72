"""What the check runs on the device."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from time import perf_counter
from unittest.mock import patch

import pytest
import torch

from benchmarks import baselines, bodies, timescale_map, training, transformer_map
from lm_dynamics.analyses import ANALYSES
from lm_dynamics.api.results import REPORTED
from lm_dynamics.cli import main
from lm_dynamics.core.errors import SettingError
from lm_dynamics.models.arithmetic import choose_device, describe_device
from lm_dynamics.models.families import family_of
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.settings import ModelSettings
from lm_dynamics.text.corpus import prepare_corpus
from lm_dynamics.text.settings import DataSettings

ROOT = Path(__file__).parents[2]
_OF_REPORTS = (
    "api.reports.write_report",
    "api.reports.draw_report",
    "api.results.Results.findings",
)
_OF_REPORTS += ("training.record.RunRecord.write_samples",)


def device():
    if not torch.cuda.is_available():
        raise SettingError(
            "PyTorch finds no GPU.\nCheck the driver and that PyTorch is a CUDA build. To try the "
            "check on a simulated GPU: make check-gpu DEVICE=cpu"
        )
    return describe_device(choose_device("cuda"))


def command(name, overrides, without, reports):
    """train.py or analyze.py, as if the analyses named in `without` had been deleted."""
    with ExitStack() as stack:
        for analyses in (ANALYSES, REPORTED):
            stack.callback(analyses.__setitem__, slice(None), analyses[:])
            analyses[:] = [each for each in analyses if each.name not in without]
        for writer in () if reports else _OF_REPORTS:
            stack.enter_context(patch(f"lm_dynamics.{writer}", return_value=[]))
        stack.enter_context(patch.object(sys, "argv", [f"{name}.py", *overrides]))
        getattr(main, name)()


def marked_tests(markers):
    """How many of the tests marked `gpu` passed. One that is skipped has failed to check."""
    outcomes = []

    class Outcomes:
        def pytest_runtest_logreport(self, report):
            if report.when == "call" or not report.passed:
                outcomes.append(report)

    files = sorted((ROOT / "tests").rglob("test_*.py"))
    marked = [str(file) for file in files if re.search(r"mark\.gpu\b", file.read_text("utf-8"))]
    options = ["-m", markers, "--tb=short", "-p", "no:cacheprovider"]
    status = pytest.main([*marked, *options], [Outcomes()])
    if (failed := [each.nodeid for each in outcomes if not each.passed]) or status:
        raise AssertionError(f"these did not pass: {', '.join(failed) or 'the collection'}")
    return len(outcomes)


def training_step(model, corpus, words, steps):
    """The seconds of our step and of plain PyTorch's, in float32, for the preset's own shape."""
    overrides = [f"model={model}", f"data.path={corpus}", "trainer.accelerator=cuda"]
    if model not in bodies.SHAPES:
        plain = baselines.step_seconds(words, 200, 200, 2, True, 35, 0.2, steps)
        return training.step(overrides, steps), plain
    loop, seconds = bodies.PlainLoop(model, corpus, "cuda"), []
    for _ in range(baselines.WARM_UP + steps):
        start = perf_counter()
        loop.step()
        torch.cuda.synchronize()
        seconds.append(perf_counter() - start)
    ours = training.step([*overrides, "model.dropout=0"], steps)
    return ours, median(seconds[baselines.WARM_UP :])


def timescales(model, text, width, settings):
    """The seconds of our map and of the plain one, for random weights. Their curves must agree."""
    corpus = prepare_corpus(DataSettings(path=str(text)), "word")
    family = (
        {"family": bodies.SHAPES[model]["model_type"], "context": 512}
        if model in bodies.SHAPES
        else {}
    )
    shape = ModelSettings(hidden_size=width, num_layers=4 if family else 2, **family)
    kind = family_of(shape)
    network = kind.from_seed(kind.config_class.of(shape, len(corpus.vocabulary)), seed=0).to("cuda")
    arguments = [LanguageModel(network, corpus.vocabulary, corpus.tokenizer)]
    arguments += [network.model, text] if family else [text]
    race = transformer_map.race if family else timescale_map.race
    race(*arguments, **settings | {"trials": 10, "random_contexts": 2})  # kernels load at first use
    timings = race(*arguments, **settings)
    return timings["seconds"], timings["baseline_seconds"]
