import doctest
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lm_dynamics

DOCS = Path(__file__).parents[2] / "docs"
UNTOUCHED = """
import gc; gc.disable()  # it slows the imports
import logging, os, random, signal, sys, warnings
import matplotlib, numpy as np, torch

def state():
    root = logging.getLogger()
    return (
        root.level, list(root.handlers), torch.get_num_threads(), torch.is_grad_enabled(),
        torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate(),
        {k: repr(v) for k, v in dict.items(matplotlib.rcParams)}, signal.getsignal(signal.SIGTERM),
    )

before = state()
import lm_dynamics
small = dict(trials=10, passages=2, passage_tokens=50, resamples=5, matched_groups=2)
small |= dict(random_contexts=2, normalisation_tokens=200, feature_words=1024)
small |= dict(context_distances=[2, 16], context_passages=8, window_passages=16)
assert lm_dynamics.analyze(sys.argv[1], **small).figures()
assert not (changed := [n for n, (a, b) in enumerate(zip(before, state())) if a != b]), changed
unwanted = {"pytorch_lightning", "torchmetrics", "wandb", "hydra", "matplotlib.pyplot"}
assert not unwanted & set(sys.modules)
"""


@pytest.mark.parametrize("name", lm_dynamics.__all__)
def test_the_reference_gives_every_public_name_with_its_real_arguments(name):
    """test_manual.py runs the docstrings' examples."""
    reference, public = (DOCS / "library.md").read_text(), getattr(lm_dynamics, name)
    assert doctest.DocTestParser().get_examples(inspect.getdoc(public))
    assert re.search(rf"`{name}[`(]", reference)
    for arguments in re.findall(rf"^#.*?`{name}\((.*?)\)`", reference, re.M):
        listed = inspect.signature(eval(f"lambda {arguments}: None")).parameters.values()
        real = inspect.signature(public).parameters
        for place, argument in enumerate(listed):
            assert argument.kind == real[argument.name].kind
            assert argument.default in (argument.empty, real[argument.name].default)
            if argument.kind == argument.POSITIONAL_OR_KEYWORD:
                assert list(real)[place] == argument.name


def test_an_analysis_changes_no_global_state_and_imports_no_training_framework(trained_run):
    done = subprocess.run([sys.executable, "-c", UNTOUCHED, trained_run], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_a_mistyped_path_is_not_taken_for_a_text(make_model):
    with pytest.raises(lm_dynamics.LMDynamicsError, match=r"my novel\.txt"):
        lm_dynamics.analyze(make_model(), "my novel.txt")


def test_a_misspelt_setting_raises_our_error(make_model, toy_text):
    with pytest.raises(lm_dynamics.LMDynamicsError, match=r"Did you mean analysis\.trials"):
        lm_dynamics.analyze(make_model(), toy_text, trails=20)
