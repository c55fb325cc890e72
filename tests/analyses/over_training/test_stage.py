from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from lm_dynamics import analyze
from lm_dynamics.analyses import ANALYSES
from lm_dynamics.checkpoints import native
from lm_dynamics.core.errors import CheckpointError
from lm_dynamics.models.language_model import Origin
from lm_dynamics.pipeline.choosing import choose_stages
from lm_dynamics.pipeline.stages import run_stages

FINAL, CORE = np.geomspace(0.5, 12, 96), [4, 11, 30, 52, 77, 90]


@pytest.fixture(scope="module")
def series(toy_documents, small, make_job):
    def run(models, **settings):
        *earlier, last = (replace(m, origin=Origin(step=step)) for step, m in models.items())
        job = replace(
            make_job(last, toy_documents[:2], small(function=(), **settings)), steps=list(models)
        )
        return run_stages(choose_stages(job, ANALYSES), job, earlier)

    return run


@pytest.fixture(scope="module")
def models(plant):
    """The core comes, goes and comes back; the map is scrambled until step 20."""
    early = np.random.default_rng(0).permutation(FINAL) / 6
    stages = {0: (early, []), 10: (early, CORE), 20: (FINAL, []), 30: (FINAL, CORE)}
    return {step: plant(lives.tolist(), core) for step, (lives, core) in stages.items()}


@pytest.fixture(scope="module")
def tables(series, models):
    return series(models, connectivity=True, passages=0)


def test_it_is_found_when_the_map_settles_and_the_controllers_join(tables):
    about, layers = tables["summary.json"]["over_training"], tables["over_training_layers.csv"]
    assert about["settled"] == [{"layer": 0, "half_time": 20, "area": 20}]
    assert about["controllers"] == [{"unit": u, "first_step": 10, "since_step": 30} for u in CORE]
    assert layers.final_controllers.tolist() == [0, 6, 0, 6]
    assert (layers.share_long > 0).tolist() == [False, False, True, True]


def test_each_step_is_mapped_as_it_would_be_alone_at_the_last_ones_z(tables, models, analyse):
    assert tables["summary.json"]["z"] == 4
    alone = analyse(models[0], connectivity=True, passages=0, z=4)["units.csv"]
    columns = alone.columns.drop(["map_x", "map_y"])
    first = tables["over_training.csv"].query("step == 0")
    pd.testing.assert_frame_equal(first[columns], alone[columns])


def test_a_series_of_one_needs_no_connectivity(series, make_model):
    tables = series({7: make_model()})
    assert tables["over_training.csv"].step.tolist() == [7] * 16
    assert tables["over_training_layers.csv"].strong_projections.isna().tolist() == [True] * 2


def test_the_last_snapshots_curves_are_stacked_after_the_others(tables):
    stacked = tables["curves_over_training.npz"]
    assert stacked["steps"].tolist() == [0, 10, 20, 30] and len(stacked["state_0"]) == 4
    np.testing.assert_allclose(
        stacked["difference_0"][-1], tables["curves.npz"]["difference_0"], atol=2e-3
    )


def test_snapshots_of_different_models_are_refused(make_model, toy_text, tmp_path):
    native.save(make_model(widths=(8, 9)), tmp_path / "step-1.ckpt")
    native.save(make_model(), tmp_path / "step-2.ckpt")
    with pytest.raises(CheckpointError, match="differ in architecture"):
        analyze(tmp_path, toy_text, preset="none")
