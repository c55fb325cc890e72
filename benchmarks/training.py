"""Our training, through the same code as train.py."""

import logging
import warnings
from contextlib import closing, suppress
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pytorch_lightning as pl
import torch

from benchmarks.baselines import WARM_UP
from lm_dynamics.cli.overrides import Grammar, read_overrides
from lm_dynamics.cli.train import TRAIN
from lm_dynamics.cli.tuning import tune_process
from lm_dynamics.training.run import TrainingRun


class Enough(Exception):
    pass


class StepTimes(pl.Callback):
    def __init__(self, steps):
        self.steps, self.times = steps, []

    def on_train_batch_end(self, *_):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(perf_counter())
        if len(self.times) > self.steps + WARM_UP:
            raise Enough


def fitted(overrides, watchers=()):
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    tune_process()
    with TemporaryDirectory() as out:
        values = read_overrides(Grammar("train", TRAIN.settings), [*overrides, f"out={out}"])
        with closing(TrainingRun(TRAIN.settings(**values))) as run, suppress(Enough):
            run.fit(watchers)
    return run


def step(overrides, steps):
    """The median step, with all that Lightning and our callbacks add to it."""
    clock = StepTimes(steps)
    fitted([*overrides, "probes=none", "probes.steps=[]"], [clock])
    return median(np.diff(clock.times[WARM_UP:]))


def whole(overrides):
    """The summary of a whole run."""
    return fitted(overrides).record.summary
