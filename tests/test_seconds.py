"""summary.json's phases, on a clock that moves only when a chosen function is called."""

import pytest

from lm_dynamics import Results, analyze
from lm_dynamics.analyses.concentration.probe import WordSampler
from lm_dynamics.analyses.timescales import stage
from lm_dynamics.core import summary as store_summary
from lm_dynamics.models import trainable
from lm_dynamics.pipeline import suite
from lm_dynamics.pipeline.probes import interface
from lm_dynamics.training import batches, callbacks, module, record
from tests.conftest import LITTLE_FUNCTION


@pytest.fixture
def takes(monkeypatch):
    now = [0]

    def charge(seconds, owner, name):
        work = getattr(owner, name)

        def slow(*arguments):
            now[0] += seconds
            return work(*arguments)

        monkeypatch.setattr(owner, name, slow)

    for reader in (interface, store_summary, callbacks):
        monkeypatch.setattr(reader, "perf_counter", lambda: now[0])
    return charge


def test_training_time_is_optimisation_alone(takes, train, tmp_path):
    takes(1, batches, "make_batch")
    takes(2, trainable, "exact_loss")
    takes(100, interface.TaggerStore, "obtain")
    takes(7, WordSampler, "draw")  # in every run, even if the taggers are cached
    takes(1000, suite.ProbeSuite, "measure")
    takes(500, module.SplitLoss, "compute")
    takes(11, record.native, "save")
    seconds = Results.read(train(tmp_path)).summary["seconds"]
    assert seconds["train"] == pytest.approx(30 * 1 + 30 * 2)
    assert seconds["taggers"] == 3 * 100
    assert seconds["probes"] == 7 + 3 * 1000
    assert seconds["validation"] == 3 * 500


def test_the_maps_time_is_the_main_conditions_curves_and_fits(takes, make_model, toy_text):
    takes(1, stage, "measure_curves")
    takes(2, stage.fits, "fit_units")
    takes(100, stage, "calibrate")
    takes(1000, stage.fits, "with_intervals")
    small = {"trials": 12, "passages": 0, "resamples": 5, "normalisation_tokens": 1000}
    small |= LITTLE_FUNCTION
    seconds = analyze(make_model(), toy_text, untrained=True, **small).summary["seconds"]
    assert (seconds["map"], seconds["normalisation"], seconds["intervals"]) == (3, 100, 1000)
