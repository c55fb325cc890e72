"""A family that is not recurrent, and carries no state, trains with no change to training."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lm_dynamics
from lm_dynamics.models.families import FAMILIES
from lm_dynamics.models.protocol import Chunk, Readout
from lm_dynamics.models.trainable import Config, Trainable
from lm_dynamics.models.trees import chosen_positions
from lm_dynamics.models.units import Site
from lm_dynamics.training.perplexity import split_loss
from tests.training.test_resume import Crash, assert_same_run
from tests.training.test_run import curve

SPAN, HIDDEN = 4, Site(0, "hidden")


@dataclass(frozen=True)
class Shape(Config):
    tokens: int
    width: int

    @staticmethod
    def kinds():
        return ["convolution"]

    @classmethod
    def of(cls, settings, vocabulary_size):
        return cls(vocabulary_size, settings.hidden_size)

    def settings(self):
        return {"cell": "convolution", "hidden_size": self.width}

    def describe(self):
        return f"convolution of width {self.width}"

    @property
    def parameters(self):
        return 2 * self.tokens * self.width


class Convolution(Trainable):
    """Each unit sees the last four tokens."""

    family, kind, config_class = "convolution", "convolution", Shape
    outputs, state_names, max_context = (HIDDEN,), ("hidden",), 256

    def __init__(self, shape):
        super().__init__(shape)
        self.sites = {HIDDEN: shape.width}
        self.embedding = nn.Embedding(shape.tokens, shape.width)
        self.mix = nn.Conv1d(shape.width, shape.width, SPAN)
        self.decoder = nn.Linear(shape.width, shape.tokens)

    @property
    def readout(self):
        return Readout(HIDDEN, None, self.decoder)

    def top_states(self, ids, carried, dropout=0.0, sparse=False):
        x = F.dropout(self.embedding(ids), dropout).permute(1, 2, 0)
        return self.mix(F.pad(x, (SPAN - 1, 0))).tanh().permute(2, 0, 1), []

    @torch.no_grad()
    def _read(self, row, prefix):
        """The state before the row, and after each of its tokens."""
        top = self.top_states(torch.tensor([*prefix, *row])[:, None], [])[0][:, 0]
        return F.pad(top, (0, 0, 1, 0))[len(prefix) :]

    def activations(self, rows, sites, at=None, prefix=()):
        for number, wanted in enumerate(chosen_positions(rows, at, 0)):
            places = wanted.nonzero()[:, 0]
            values = {HIDDEN: self._read(rows[number], prefix)[places + 1]}
            yield Chunk(torch.full_like(places, number), places, values)

    def predict(self, rows, wanted, prefix, interventions, take):
        for number, row in enumerate(rows):
            places = wanted[number].nonzero()[:, 0]
            take(torch.full_like(places, number), places, self._read(row, prefix)[places])


@pytest.fixture(autouse=True)
def family(monkeypatch):
    monkeypatch.setitem(FAMILIES, Convolution.family, Convolution)


def test_it_is_trained_probed_resumed_and_analysed(train, tmp_path):
    settings = ["model.cell=convolution", "optimizer.learning_rate=2", "resume=true"]
    settings += ["probes.taggers=[]", "probes.steps=[0,30]"]
    whole, broken = train(tmp_path / "whole", *settings), tmp_path / "broken"
    with pytest.raises(MemoryError):
        train(broken, *settings, watchers=[Crash(15)])
    assert_same_run(whole, train(broken, *settings))
    assert curve(whole, "valid_perplexity")[30] < len(lm_dynamics.load(whole).vocabulary) / 2
    assert set(curve(whole, "gradient_concentration").index) == {0, 30}
    small = {"trials": 10, "random_contexts": 2, "normalisation_tokens": 200}
    last = whole / "checkpoints" / "last.ckpt"
    units = lm_dynamics.analyze(last, preset="timescales", **small).units
    assert len(units) == 12 and 0 < units.timescale.max() <= SPAN


def test_validation_gives_every_token_its_context():
    network = Convolution.from_seed(Shape(20, 6), seed=0)
    network.max_context = 2 * SPAN + 1
    ids = np.random.default_rng(0).integers(20, size=101)
    in_one_row = -network.score([[ids[-1], *ids]])[0, 1:].double().mean()
    assert split_loss(network, ids) == pytest.approx(float(in_one_row), rel=1e-6)
