"""Our training, through the same code as train.py."""

import logging
import warnings
from contextlib import closing, contextmanager, suppress
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pytorch_lightning as pl
import torch

from benchmarks.baselines import WARM_UP
from benchmarks.processes import alone
from lm_dynamics.api.composing import Grammar
from lm_dynamics.cli.overrides import read_overrides
from lm_dynamics.cli.process import speed_up_process
from lm_dynamics.cli.runs import TRAIN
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


class BaselineBetween(pl.Callback):
    """A machine's speed drifts, so training pauses at even intervals for the baseline's steps."""

    def __init__(self, run, samples):
        middles = (np.arange(samples) + 0.5) / samples
        self.run, self.due, self.seconds = run, np.ceil(middles * run.progress.max_steps), []

    def on_train_batch_end(self, *_):
        if self.run.progress.step in self.due:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            with self.run.record.watch("baseline"):
                self.seconds.append(alone("baselines.word_step", 10))


@contextmanager
def prepared(overrides):
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    speed_up_process()
    with TemporaryDirectory() as out:
        values = read_overrides(Grammar("train", TRAIN.settings), [*overrides, f"out={out}"])
        with closing(TrainingRun(TRAIN.settings(**values))) as run:
            yield run


def step(overrides, steps):
    """The median step, with all that Lightning and our callbacks add to it."""
    clock = StepTimes(steps)
    with prepared([*overrides, "probes=none", "probes.steps=[]"]) as run, suppress(Enough):
        run.fit([clock])
    return median(np.diff(clock.times[WARM_UP:]))


def whole(overrides, samples):
    """The summary of a whole run, and the baseline's step at `samples` times during it."""
    with prepared(overrides) as run:
        baseline = BaselineBetween(run, samples)
        run.fit([baseline])
    return run.about.entries(), baseline.seconds
